"""Single prompts and resources, and tasks. `serve` enforces these with the same session."""

import json

import pytest

from tests.gateway.fronts import META, denial, wrapped, written
from tests.gateway.scripted_mcp import STATELESS
from tests.gateway.test_wrap import RICH, policy, wanting
from tests.support.waiting import eventually

TASKS = f"extension:{META}tasks"
WITH_TASKS = RICH | {"extensions": {f"{META}tasks": {}}}


async def test_a_single_prompt_opens_no_other(script):
    listed = {"prompts": [{"name": "review"}, {"name": "review:deep"}, {"name": "leak"}, {}]}
    script.set(capabilities=RICH, results={"prompts/list": listed})
    async with wrapped(script, wanting("prompts:review", "completions")) as client:
        assert list((await client.greet())["result"]["capabilities"]) == [
            "tools", "prompts", "completions",
        ]  # fmt: skip
        assert (await client.ask("prompts/list"))["result"]["prompts"] == [{"name": "review"}]
        for name, code in (("review", None), ("review:deep", "not_granted"), ("", "not_granted")):
            assert denial(await client.ask("prompts/get", name=name)) == code
            reference = {"type": "ref/prompt", "name": name}
            assert denial(await client.ask("completion/complete", ref=reference)) == code
        assert denial(await client.ask("resources/list")) == "not_granted"
        await client.call("emit", messages=[{"method": "notifications/prompts/list_changed"}])
        await client.hear(method="notifications/prompts/list_changed")


async def test_a_single_resource_opens_no_other(script):
    both = [{"uri": "memo://a"}, {"uri": "memo://a/b"}]
    templates = {"resourceTemplates": [{"uriTemplate": "memo://{id}"}]}
    results = {"resources/list": {"resources": both}, "resources/read": {"contents": both}}
    skills = {"extensions": {f"{META}skills": {}}}
    script.set(
        capabilities=RICH | skills, results=results | {"resources/templates/list": templates}
    )
    wanted = "resources:memo://a", "resources.subscribe", "completions", f"extension:{META}skills"
    async with wrapped(script, wanting(*wanted)) as client:
        assert (await client.greet())["result"]["capabilities"]["resources"] == RICH["resources"]
        assert (await client.ask("resources/list"))["result"] == {"resources": both[:1]}
        assert (await client.ask("resources/templates/list"))["result"]["resourceTemplates"] == []
        read = await client.ask("resources/read", uri="memo://a")
        assert read["result"] == {"contents": both[:1]}
        assert denial(await client.ask("resources/subscribe", uri="memo://a")) is None
        for method, params in [
            ("resources/read", both[1]),
            ("resources/subscribe", both[1]),
            ("completion/complete", {"ref": {"type": "ref/resource", "uri": "memo://{id}"}}),
            ("skills/list", {}),
        ]:
            assert denial(await client.ask(method, **params)) == "not_granted", method
        updates = [{"method": "notifications/resources/updated", "params": each} for each in both]
        await client.call("emit", messages=updates)
        assert [each["params"] for each in client.heard] == both[:1]


async def test_a_single_resource_is_still_held_to_the_scope(script):
    script.set(capabilities=RICH)
    codes = {"file:///p/a": None, "file:///etc/x": "not_granted", "notes://../x": "unmapped"}
    request = wanting(*(f"resources:{uri}" for uri in codes), scope={"read": ["/p/**"]})
    async with wrapped(script, request) as client:
        await client.greet()
        for uri, code in (codes | {"file:///p/b": "not_granted"}).items():
            assert denial(await client.ask("resources/read", uri=uri)) == code, uri


async def test_a_client_hears_only_of_its_own_tasks(script):
    def news(task_id, **more):
        return {"method": "notifications/tasks", "params": {"taskId": task_id, **more}}

    script.set(capabilities=WITH_TASKS)
    async with wrapped(script, wanting(TASKS)) as client:
        await client.greet(STATELESS, extensions=WITH_TASKS["extensions"])
        await client.call("read", result={"resultType": "task", "taskId": "mine"})
        client.start("subscriptions/listen", notifications={"taskIds": ["mine", "theirs", 5]})
        (listen,) = await eventually(lambda: script.received("subscriptions/listen"))
        assert listen["params"]["notifications"] == {"taskIds": ["mine"]}
        asking = news("mine", inputRequests={"k": {"method": "roots/list"}})
        await client.call("emit", messages=[news("theirs"), asking, news("mine")])
        assert client.heard == [{"jsonrpc": "2.0"} | news("mine")]


@pytest.mark.parametrize("revision", ["2025-11-25", STATELESS])
async def test_a_task_is_cancelled_when_its_tool_is_no_longer_granted(script, tmp_path, revision):
    async def start(name, task_id, status="working"):
        task = {"taskId": task_id, "status": status}
        began = task | {"resultType": "task"} if revision == STATELESS else {"task": task}
        assert denial(await client.call(name, result=began)) is None

    script.set(capabilities=WITH_TASKS)
    rules = written(tmp_path, policy())
    async with wrapped(script, wanting(TASKS, "tasks"), rules) as client:
        await client.greet(revision)
        await start("send", "done", "completed")
        await start("read", "kept")
        await start("send", "lost")
        rules.write_text(json.dumps(policy(deny={"tools": ["send"]})))
        # A change of the tools brings the next decision forward.
        await client.call("read", set={"varies": [{"title": "T"}]})
        await client.tools()
        await eventually(lambda: script.received("tasks/cancel"))
        assert denial(await client.ask("tasks/get", taskId="kept")) is None
        assert denial(await client.ask("tasks/get", taskId="lost")) == "unknown_task"
        (cancel,) = script.received("tasks/cancel")
    assert cancel["params"]["taskId"] == "lost"
    assert ("_meta" in cancel["params"]) == (revision == STATELESS)
