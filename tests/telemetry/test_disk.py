"""What workers do with the archiver's word on the disk."""

import secrets

import pytest

from tests.support.disk import MIB, report_disk, without_archiver
from tests.support.documents import needing, offering
from tests.support.stack import OPEN_POLICY, read_metrics, running_stack
from tests.support.waiting import eventually
from tests.support.wire import now, wire_agent

pytestmark = pytest.mark.environment


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with (
        running_stack(tmp_path_factory.mktemp("disk"), OPEN_POLICY) as stack,
        without_archiver(stack),
    ):
        yield stack


def logged(stack, text):
    return all(text in log.read_text() for log in (stack.folder / "logs").glob("worker-*.log"))


async def test_a_low_disk_and_a_failing_archiver_are_shown(stack, planner, coder):
    await report_disk(stack, 10_000 * MIB, error="no such bucket")
    metrics = read_metrics(stack.info["metrics_urls"][0])
    assert metrics["capneg_disk_size_bytes",] == 100_000 * MIB
    assert metrics["capneg_archiver_failing",] == 1
    await eventually(lambda: logged(stack, "the disk of /the/disk has 10,000 of 100,000 MiB free"))
    await eventually(lambda: logged(stack, "the archiver fails: no such bucket"))
    assert await planner.negotiate(coder.name, needing(planner))


async def test_a_full_disk_stops_all_but_revoking_until_there_is_room(stack, wire, coder):
    await report_disk(stack, 50_000 * MIB)
    granted = await wire.send(wire.negotiation(coder.name, needing(wire)))
    call = {"time": now(), "grant_id": granted["id"], "caller": "a", "items": []}

    async def write_each_kind():
        messages = [
            wire.negotiation(coder.name, needing(wire)),
            wire.negotiation(coder.name, needing(wire, "fly")),
            wire.message("advertise", generation=1, descriptor=offering(wire, secrets.token_hex())),
            wire.message("report", key=secrets.token_hex(8), calls=[call], lost=0),
        ]
        return [await wire.send(each) for each in messages]

    await report_disk(stack, 200 * MIB)
    for reply in await write_each_kind():
        assert reply["code"] == "store_unavailable"
        assert "the disk of /the/disk has 200 of 100,000 MiB free" in reply["message"]
    revoked = await wire.send(wire.message("revoke", grant_id=granted["id"], reason=""))
    assert revoked["type"] == "done"

    served = ["decided", "decided", "standing", "done"]
    await report_disk(stack, 300 * MIB)
    assert [reply["type"] for reply in await write_each_kind()] == served

    await report_disk(stack, 0, age=3600)
    assert [reply["type"] for reply in await write_each_kind()] == served
    assert ("capneg_disk_free_bytes",) not in read_metrics(stack.info["metrics_urls"][0])
    await eventually(lambda: logged(stack, "no archiver has reported"))


async def test_the_default_quota_shrinks_with_the_room_and_spares_light_users(
    stack, wire, planner, coder
):
    async def stored_of_a_flood(prefix):
        (name,) = await stack.enrol(prefix)
        async with wire_agent(stack.creds(name)) as greedy:
            granted = await greedy.send(greedy.negotiation(coder.name, needing(greedy)))
            call = {"time": now(), "grant_id": granted["id"], "caller": "a", "items": ["x" * 1000]}
            for _ in range(20):
                key = secrets.token_hex(8)
                await greedy.send(greedy.message("report", key=key, calls=[call] * 500, lost=0))
        return len(await stack.calls(name))

    await report_disk(stack, 60_000 * MIB)
    assert await stored_of_a_flood("roomy") == 10_000
    await report_disk(stack, 600 * MIB)
    assert 3000 < await stored_of_a_flood("cramped") < 5000
    assert await planner.negotiate(coder.name, needing(planner))
