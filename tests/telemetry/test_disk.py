"""What workers do with the archiver's word on the disk."""

import asyncio
import secrets

import pytest

import capneg
from tests.support.disk import MIB, report_disk, without_archiver
from tests.support.documents import needing, offering
from tests.support.stack import OPEN_POLICY, read_metrics, running_stack
from tests.support.waiting import eventually, until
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


async def test_a_burst_shrinks_with_the_room_and_spares_light_users(stack, wire, planner, coder):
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
    await report_disk(stack, 540 * MIB)
    assert 1000 < await stored_of_a_flood("cramped") < 5000
    assert await planner.negotiate(coder.name, needing(planner))


async def test_on_a_nearly_full_disk_only_the_largest_user_is_stopped(stack, planner, coder):
    await report_disk(stack, 61_000 * MIB)
    grant = await planner.negotiate(coder.name, needing(planner))
    async with wire_agent(stack.creds(coder.name)) as twin:

        async def lost(caller, item, count=500):
            call = {"time": now(), "grant_id": grant.id, "caller": caller}
            calls = [call | {"items": [item()]} for _ in range(count)]
            message = twin.message("report", key=secrets.token_hex(8), calls=calls, lost=0)
            return (await twin.send(message))["lost"]

        for number in range(24):
            assert await lost("greedy", lambda: secrets.token_urlsafe(750)) == 0
            # As many bytes, which count for next to nothing once they are compressed.
            assert await lost("repeater", lambda: "x" * 1000) == 0
            if number == 12:
                with stack.redis() as redis:
                    redis.delete(f"capneg:v1:quota:{coder.name}:usage")
        with stack.redis() as redis:
            counted = sum(map(int, redis.hvals(f"capneg:v1:quota:{coder.name}:usage")))
        # Of 9 MB. Forgetting would leave 4, and restoring may lose the chunks of a few reports.
        assert 6 * MIB < counted < 10 * MIB

        await report_disk(stack, 512 * MIB + 700_000)
        assert [await lost("greedy", str, 1) for _ in range(4)] == [1] * 4
        logs = "".join(log.read_text() for log in (stack.folder / "logs").glob("worker-*.log"))
        assert f"{coder.name} is past its storage quota for calls (it has stored" in logs

        async def is_kept():
            return not await lost("planner", str, 1)

        await until(is_kept)
        assert await planner.negotiate(coder.name, needing(planner))
        await report_disk(stack, 62_000 * MIB)
        assert await lost("greedy", str, 1) == 0


def verdict(guard, grant):
    try:
        guard.check(grant.token, caller=grant.holder, tool="read_file")
    except capneg.Denied as denial:
        return denial.code
    return "allowed"


@pytest.mark.parametrize("free", [201, 101], ids=["in the reserve", "past half of it"])
async def test_narrowing_an_offer_ends_its_grants_on_a_full_disk(stack, planner, coder, join, free):
    await report_disk(stack, 63_000 * MIB)
    await coder.advertise(offering(coder, "read_file", "bash"))
    guard = await coder.guard()
    kept = await planner.negotiate(coder.name, needing(planner))
    cut = await planner.negotiate(coder.name, needing(planner, "bash"))
    await report_disk(stack, free * MIB)
    async with wire_agent(stack.creds(coder.name)) as twin:

        async def advertise(*tools):
            descriptor = offering(coder, "read_file", *tools)
            return await twin.send(twin.message("advertise", generation=1, descriptor=descriptor))

        assert (await advertise("bash", "fly"))["message"].endswith("until there is room")
        reply = await advertise("swim")
        await eventually(lambda: verdict(guard, cut) == "revoked")
        if free == 201:
            assert (reply["type"], verdict(guard, kept)) == ("standing", "allowed")
        else:
            assert "all its grants are revoked" in reply["message"]
            await eventually(lambda: verdict(guard, kept) == "revoked")
            assert (await advertise("swim"))["code"] == "store_unavailable"
        await report_disk(stack, 64_000 * MIB)
        outcast = await join("outcast")
        await asyncio.to_thread(stack.command, "revoke", "--agent", outcast.name)
        with pytest.raises(capneg.Error):
            await outcast.negotiate(coder.name, needing(outcast))
        (refusal,) = await stack.records(outcast.name)
        assert bool(refusal.circumstances.offered) == (free == 201)
        assert (await advertise("swim"))["type"] == "standing"
        assert await planner.negotiate(coder.name, needing(planner))
