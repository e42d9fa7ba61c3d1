"""A task is its holder's alone."""

import asyncio
import json
import re
import uuid

import pytest
from starlette.responses import JSONResponse

import capneg
from capneg._gateway.a2a import owners
from tests.a2a.callers import HOOK, code_of, configured, old_send, rpc, send
from tests.support.waiting import eventually, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

FEATURES = ("streaming", "pushNotifications")


def calls_about(task):
    hooks = (f"{verb}TaskPushNotificationConfig" for verb in ("Create", "Get", "Delete"))
    return [
        *(rpc(method, id=task) for method in ("GetTask", "CancelTask", "SubscribeToTask")),
        *(rpc(method, task_id=task, id="hook") for method in hooks),
        rpc("ListTaskPushNotificationConfigs", taskId=task),
        *(send(taskId=task), send(task_id=task)),
        *(send(referenceTaskIds=[task]), send(reference_task_ids=[task])),
        configured(taskPushNotificationConfig=HOOK | {"taskId": task}),
    ]


def old_calls_about(task):
    hooks = (f"pushNotificationConfig/{verb}" for verb in ("get", "list", "delete"))
    return [
        *(rpc(f"tasks/{verb}", id=task) for verb in ("get", "cancel", "resubscribe", *hooks)),
        rpc("tasks/pushNotificationConfig/set", taskId=task, pushNotificationConfig=HOOK),
        *(old_send(taskId=task), old_send(referenceTaskIds=[task])),
    ]


async def test_another_holders_task_looks_like_an_unknown_one(served, rival):
    task = (await (await served.caller()).result(send("ask")))["task"]
    new = await served.caller(*FEATURES, agent=rival)
    old = await served.caller(*FEATURES, agent=rival, version="0.3")
    for caller, calls in ((new, calls_about), (old, old_calls_about)):
        for body in calls(task["id"]):
            assert await caller.refusal(body) == (200, -32001, "unknown_task")
    context = task["contextId"]
    for body in (send(contextId=context), send(context_id=context)):
        assert await new.refusal(body) == (200, -32602, "unknown_context")
    real, made_up = rpc("GetTask", id=task["id"]), rpc("GetTask", id="none")
    assert (await new.post(real)).content == (await new.post(made_up)).content
    assert len(served.upstream.received) == 1
    for name in (context, "none"):
        assert (await new.result(rpc("ListTasks", contextId=name)))["tasks"] == []


@pytest.mark.environment
async def test_a_task_outlasts_its_grant_and_its_version_and_the_proxy(serve, rival):
    served = await serve()
    first = await served.caller(version="0.3")
    task = await first.result(old_send("ask"))
    await first.agent.revoke(first.grant)
    second = await served.caller()
    assert (await second.result(rpc("GetTask", id=task["id"])))["id"] == task["id"]
    await second.result(send(contextId=task["contextId"], referenceTaskIds=[task["id"]]))
    done = await second.result(send("more", taskId=task["id"]))
    assert done["task"]["artifacts"][0]["parts"] == [{"text": "echo: more"}]
    await served.running.aclose()
    await served.start()
    assert (await second.result(rpc("GetTask", id=task["id"])))["id"] == task["id"]
    other = await served.caller(agent=rival)
    assert await other.refusal(rpc("GetTask", id=task["id"])) == (200, -32001, "unknown_task")


async def test_at_another_replica_a_task_is_still_its_holders_alone(serve, later, rival):
    first = await serve()
    body = send("hold", contextId="chat", params={"configuration": {"returnImmediately": True}})
    task = (await (await first.caller()).result(body))["task"]["id"]
    second = await first.replica(later)
    mine, other = [await second.caller(*FEATURES, agent=each) for each in (None, rival)]
    for body in calls_about(task):
        assert await other.refusal(body) == (200, -32001, "unknown_task")
    assert (await other.result(rpc("ListTasks")))["tasks"] == []
    (listed,) = (await mine.result(rpc("ListTasks")))["tasks"]
    assert (listed["id"], listed["contextId"]) == (task, "chat")
    async with mine.stream(rpc("SubscribeToTask", id=task)) as events:
        assert (await anext(events))["result"]["task"]["id"] == task
    cancelled = await mine.result(rpc("CancelTask", id=task))
    assert cancelled["status"]["state"] == "TASK_STATE_CANCELED"


@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_two_holders_may_choose_one_context_id_and_share_nothing(served, rival, version):
    name, seen = f"default {version}", {}
    method = "SendStreamingMessage" if version == "1.0" else "message/stream"
    callers = [await served.caller("streaming", agent=a, version=version) for a in (None, rival)]
    for caller in callers * 2:
        async with caller.stream(send(method=method, contextId=name)) as events:
            shown = json.dumps([event async for event in events])
        assert set(re.findall('"contextId": "(.*?)"', shown)) == {name}
        seen.setdefault(caller, set()).add(served.last_params["message"]["contextId"])
    (mine,), (theirs,) = seen.values()
    assert uuid.UUID(mine) != uuid.UUID(theirs)
    lister, other = await served.caller(), await served.caller(agent=rival)
    listed = await lister.result(rpc("ListTasks", contextId=name))
    assert [task["contextId"] for task in listed["tasks"]] == [name, name]
    # To know what the agent calls it is of no use to another.
    await other.result(send(contextId=mine))
    assert served.last_params["message"]["contextId"] not in (mine, theirs)
    assert await other.refusal(send(contextId="x" * 513)) == (200, -32602, "bad_params")


@pytest.mark.environment
async def test_a_streams_events_cost_the_broker_one_claim(served, monkeypatch):
    asked, ask = [], owners.ask_broker

    def counted(agent, kind, *rest, **fields):
        asked.append(kind.__name__)
        return ask(agent, kind, *rest, **fields)

    monkeypatch.setattr(owners, "ask_broker", counted)
    monkeypatch.setattr(owners, "OWN_SECONDS", 0)
    caller = await served.caller("streaming")
    async with caller.stream(send(method="SendStreamingMessage")) as events:
        assert len([event async for event in events]) == 4
    assert asked == ["Claim"]


async def test_while_the_broker_is_away_no_task_is_said_to_be_unknown_or_is_lost(
    served, monkeypatch
):
    caller, failed = await served.caller(), []

    async def away(*_, **fields):
        failed.append(fields)
        raise capneg.Unavailable("no worker answers", code="no_workers")

    with monkeypatch.context() as outage:
        outage.setattr(owners, "ask_broker", away)
        assert await caller.refusal(rpc("GetTask", id="any")) == (503, -32603, "no_workers")
        waiting = asyncio.create_task(caller.result(send()))
        await eventually(lambda: len(failed) > 2)
        assert not waiting.done()
    await caller.result(rpc("GetTask", id=(await waiting)["task"]["id"]))


async def test_an_id_that_two_replicas_give_to_two_holders_is_nobodys(
    serve, later, rival, monkeypatch
):
    first = await serve()
    owner, other = await first.caller(), await (await first.replica(later)).caller(agent=rival)
    reply = (await owner.post(send("a secret"))).json()
    first.upstream.answer = lambda _: JSONResponse(reply)
    assert code_of((await other.post(send())).json()) == "unknown_task"
    monkeypatch.setattr(owners, "OWN_SECONDS", 0)
    asking = rpc("GetTask", id=reply["result"]["task"]["id"])
    assert await owner.refusal(asking) == (200, -32001, "unknown_task")


async def test_a_list_tells_nothing_of_other_holders(serve, rival):
    served = await serve()
    mine, theirs = await served.caller(), await served.caller(agent=rival)
    empty = {"tasks": [], "nextPageToken": "", "pageSize": 50, "totalSize": 0}
    assert await mine.result(rpc("ListTasks")) == empty
    made = [(await caller.result(send()))["task"]["id"] for caller in (mine, theirs) * 3]
    first = await mine.result(rpc("ListTasks", pageSize=2))
    second = await mine.result(rpc("ListTasks", pageSize=2, pageToken=first["nextPageToken"]))
    assert sorted(task["id"] for task in first["tasks"] + second["tasks"]) == sorted(made[::2])
    assert (first["totalSize"], first["nextPageToken"], second["nextPageToken"]) == (3, "2", "")

    pages = {
        "": {"tasks": [{"id": made[1]}], "nextPageToken": "p"},
        "p": {"tasks": [{"id": made[0]}]},
    }
    served.upstream.answer = lambda body: JSONResponse(
        {"jsonrpc": "2.0", "id": 7, "result": pages[body["params"]["pageToken"]]}
    )
    assert (await mine.result(rpc("ListTasks")))["tasks"] == [{"id": made[0]}]


@pytest.mark.environment
async def test_a_list_that_cannot_be_read_to_its_end_does_not_pass_for_whole(serve):
    served = await serve()
    caller = await served.caller()
    made = [{"id": (await caller.result(send()))["task"]["id"]} for _ in range(2)]

    def endless(tasks):
        page = {"tasks": tasks, "nextPageToken": "more"}
        served.upstream.answer = lambda _: JSONResponse({"jsonrpc": "2.0", "id": 7, "result": page})

    endless(made)
    assert (await caller.result(rpc("ListTasks")))["tasks"] == made
    endless(made[:1])
    assert code_of((await caller.post(rpc("ListTasks"))).json()) == "too_many_tasks"


async def test_an_id_that_the_agent_gives_to_two_holders_is_nobodys(served, rival, caplog):
    owner, other = await served.caller(), await served.caller(agent=rival)
    reply = (await owner.post(send("a secret"))).json()
    served.upstream.answer = lambda _: JSONResponse(reply)
    assert (await other.post(send())).json()["error"]["code"] == -32001
    asking = rpc("GetTask", id=reply["result"]["task"]["id"])
    context = reply["result"]["task"]["contextId"]
    assert (await owner.post(send())).json()["error"]["code"] == -32001
    for caller in (owner, other):
        assert await caller.refusal(asking) == (200, -32001, "unknown_task")
        await caller.post(send(contextId=context))
        assert served.last_params["message"]["contextId"] != context
    assert caplog.text.count("is now nobody's") == 2


@pytest.mark.environment
async def test_a_task_keeps_its_owner_if_the_grant_ends_before_the_reply(serve, rival):
    served = await serve()
    first = await served.caller()
    waiting = asyncio.create_task(first.post(send("hold")))
    await eventually(lambda: served.upstream.received)
    await first.agent.revoke(first.grant)
    assert (await waiting).status_code == 401
    served.upstream.echo.release.set()
    second, other = await served.caller(), await served.caller(agent=rival)

    async def listed():
        return (await second.result(rpc("ListTasks")))["tasks"]

    (task,) = await until(listed)
    asking = rpc("GetTask", id=task["id"])
    assert (await second.result(asking))["artifacts"][0]["parts"] == [{"text": "echo: hold"}]
    assert await other.refusal(asking) == (200, -32001, "unknown_task")
