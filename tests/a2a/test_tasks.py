import asyncio

from capneg._gateway.a2a import tasks
from capneg._gateway.a2a.results import Event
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
        event = Event.of({"result": result})
        assert (event.task, event.context) == ("t", "c")
    for result in ({"message": {"taskId": ["t"]}}, None):
        assert Event.of({"result": result}).task is None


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
