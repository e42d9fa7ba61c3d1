"""A task is its holder's alone."""

from starlette.responses import JSONResponse

from capneg._gateway.a2a.owners import Owners, named_in
from tests.a2a.callers import HOOK, configured, old_send, rpc, send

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


async def test_another_holders_task_looks_like_an_unknown_one(served, join):
    task = (await (await served.caller()).result(send("ask")))["task"]
    other = await join("planner")
    new = await served.caller(*FEATURES, agent=other)
    old = await served.caller(*FEATURES, agent=other, version="0.3")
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


async def test_a_task_outlasts_its_grant_and_its_version_but_not_the_proxy(served):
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


async def test_a_list_tells_nothing_of_other_holders(served, join):
    mine, theirs = await served.caller(), await served.caller(agent=await join("planner"))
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


async def test_an_answer_with_another_holders_task_is_withheld(served, join):
    owner, other = await served.caller(), await served.caller(agent=await join("planner"))
    reply = (await owner.post(send("a secret"))).json()
    served.upstream.answer = lambda _: JSONResponse(reply)
    assert (await other.post(send())).json()["error"]["code"] == -32001
    asking = rpc("GetTask", id=reply["result"]["task"]["id"])
    assert await other.refusal(asking) == (200, -32001, "unknown_task")
    await owner.result(asking)


def test_every_kind_of_answer_names_its_task_and_context():
    ids = {"taskId": "t", "contextId": "c"}
    for result in [
        {"message": ids},
        {"status_update": {"task_id": "t", "context_id": "c"}},
        {"task": None, "artifactUpdate": ids},
        {"kind": "message", "id": "not a task's", **ids},
        {"kind": "status-update", "status": {}, **ids},
    ]:
        assert named_in(result) == [("task", "t"), ("context", "c")]
    assert named_in({"message": {"taskId": ["t"]}}) == named_in(None) == []


def test_past_the_bound_the_greediest_holder_loses_what_it_used_least():
    owners = Owners(most=4)
    owners.claim("modest", "task", "only")
    for number in range(10):
        owners.claim("greedy", "task", str(number))
        assert owners.owns("greedy", "task", "0")
    assert [n for n in range(10) if owners.owns("greedy", "task", str(n))] == [0, 8, 9]
    assert owners.owns("modest", "task", "only")
    assert not owners.owns("modest", "context", "only")
