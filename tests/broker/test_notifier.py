from types import SimpleNamespace

from capneg_workers.services.notifier import Notifier
from tests.support.waiting import eventually


async def test_a_bell_goes_at_once_and_its_repeats_go_as_one():
    sent = []

    async def publish(subject, payload):
        sent.append((subject.removeprefix("capneg.v1.to."), payload))

    notifier = Notifier([SimpleNamespace(is_connected=True, publish=publish)], None, None)
    for _ in range(3):
        await notifier.notify_soon("bell.decision", "a", "a")
    await notifier.notify_soon("bell.holder", "b", about="a")
    await notifier.notify_soon("bell.holder", "b", about="c")
    first = [("a.bell.decision", b""), ("b.bell.holder", b"a"), ("b.bell.holder", b"c")]
    assert sent == first
    await eventually(lambda: notifier._repeating is None)
    await notifier.notify_soon("bell.holder", "b", about="c")
    assert sent == [*first, first[0], first[2]]
