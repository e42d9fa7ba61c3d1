"""A task is its holder's alone."""

import asyncio

import pytest
from starlette.responses import JSONResponse

from tests.a2a.callers import HOOK, configured, old_send, rpc, send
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
    for body in (
        send(contextId=context),
        send(context_id=context),
        rpc("ListTasks", contextId=context),
    ):
        assert await new.refusal(body) == (200, -32602, "unknown_context")
    for real, made_up in [
        (rpc("GetTask", id=task["id"]), rpc("GetTask", id="none")),
        (send(contextId=context), send(contextId="none")),
    ]:
        assert (await new.post(real)).content == (await new.post(made_up)).content
    assert len(served.upstream.received) == 1


async def test_a_task_outlasts_its_grant_and_its_version_but_not_the_proxy(serve):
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
    assert await second.refusal(rpc("GetTask", id=task["id"])) == (200, -32001, "unknown_task")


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
    error = (await caller.post(rpc("ListTasks"))).json()["error"]
    assert error["data"] == {"capneg": "too_many_tasks"}


async def test_an_id_that_the_agent_gives_to_two_holders_is_nobodys(served, rival, caplog):
    owner, other = await served.caller(), await served.caller(agent=rival)
    reply = (await owner.post(send("a secret"))).json()
    served.upstream.answer = lambda _: JSONResponse(reply)
    assert (await other.post(send())).json()["error"]["code"] == -32001
    asking = rpc("GetTask", id=reply["result"]["task"]["id"])
    in_context = send(contextId=reply["result"]["task"]["contextId"])
    assert (await owner.post(send())).json()["error"]["code"] == -32001
    for caller in (owner, other):
        assert await caller.refusal(asking) == (200, -32001, "unknown_task")
        assert await caller.refusal(in_context) == (200, -32602, "unknown_context")
    assert caplog.text.count("is now nobody's") == 2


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
