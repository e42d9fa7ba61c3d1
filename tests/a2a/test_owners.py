import asyncio

from capneg._gateway.a2a import tasks
from capneg._gateway.a2a.tasks import TaskOwners, named_in
from capneg._tasks import end
from tests.support.waiting import eventually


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
    owners = TaskOwners(most=4)
    owners.claim("modest", "task", "only")
    for number in range(10):
        owners.claim("greedy", "task", str(number))
        assert owners.owns("greedy", "task", "0")
    assert [n for n in range(10) if owners.owns("greedy", "task", str(n))] == [0, 8, 9]
    assert owners.owns("modest", "task", "only")
    assert not owners.owns("modest", "context", "only")


async def test_the_wait_for_late_replies_is_bounded(monkeypatch):
    monkeypatch.setattr(tasks, "MOST_LATE_REPLIES", 2)
    monkeypatch.setattr(tasks, "MOST_LATE_REPLIES_OF_ONE_HOLDER", 1)
    late, dropped = tasks.LateReplies(), []

    async def abandon(holder):
        async def silent():
            try:
                begun.set()
                yield await asyncio.Future()
            finally:
                dropped.append(holder)

        begun = asyncio.Event()
        call = asyncio.ensure_future(anext(late.outlasting(holder, silent())))
        await begun.wait()
        await end(call)

    for holder in "aabc":
        await abandon(holder)
    await eventually(lambda: dropped == ["a", "c"])
    await late.aclose()
    assert sorted(dropped[2:]) == ["a", "b"]
    monkeypatch.setattr(tasks, "LATE_REPLY_SECONDS", 0.01)
    await abandon("d")
    await eventually(lambda: "d" in dropped)
