import asyncio
from types import SimpleNamespace

from capneg_workers.services.notifier import Notifier


async def test_equal_bells_go_once_in_a_pass_of_the_loop_and_again_in_the_next():
    sent = []

    async def publish(subject, payload):
        sent.append((subject.removeprefix("capneg.v1.to."), payload))

    notifier = Notifier([SimpleNamespace(is_connected=True, publish=publish)], None, None)
    for _ in range(2):
        await notifier.notify("bell.decision", "a", "b", "a")
        await notifier.notify("bell.decision", "b")
        await notifier.notify("bell.holder", "b", about="a")
        await notifier.notify("bell.holder", "b", about="c")
        await asyncio.sleep(0)
    decisions = [("a.bell.decision", b""), ("b.bell.decision", b"")]
    assert sent == 2 * [*decisions, ("b.bell.holder", b"a"), ("b.bell.holder", b"c")]
