"""A descriptor stands while its provider is there, and no longer."""

import asyncio
import contextlib

import pytest
from msgspec.structs import replace

import capneg
from capneg._nats import Bus
from capneg._readers.credentials import read_credentials
from capneg_schemas.credentials import WorkerCredentials
from capneg_schemas.records import Advertisement
from capneg_workers.server.http import PROBE_INBOX
from capneg_workers.store.presence import HeartbeatMonitor
from tests.support.documents import needing, offering
from tests.support.guards import denial, verdict
from tests.support.proxy import proxy_to
from tests.support.waiting import eventually, until
from tests.support.wire import now, wire_agent


def entry(agent):
    return f"capneg:v1:presence:{agent.name}"


async def test_a_descriptor_is_kept_fresh_past_its_ttl(stack, planner, coder):
    await coder.advertise(offering(coder, "read_file", ttl=1))
    redis, beats = stack.redis(), set()
    await eventually(lambda: beats.add(str(redis.hgetall(entry(coder)))) or len(beats) > 7)
    grant = await planner.negotiate(coder.name, needing(planner))
    assert grant.decision.agreed.ttl_seconds == 1


@pytest.mark.environment
async def test_a_provider_advertises_again_after_redis_lost_it(stack, planner, coder):
    await coder.advertise(offering(coder, "read_file", ttl=3))  # For quicker heartbeats.
    stack.redis().flushall()
    assert (await planner.negotiate(coder.name, needing(planner))).decision.outcome == "agreed"


async def test_absence_is_unavailable_and_is_neither_cached_nor_audited(stack, planner, coder):
    await planner.negotiate(coder.name, needing(planner))
    await coder.close()
    with pytest.raises(capneg.Unavailable, match=f"{coder.name} is not advertising") as absent:
        await planner.negotiate(coder.name, needing(planner), timeout=1)
    assert absent.value.code == "provider_absent"
    assert absent.value.retry_after > 0

    async with stack.connect(coder.name) as returned:
        await returned.advertise(offering(coder, "read_file"))
        await planner.negotiate(coder.name, needing(planner))
    assert [record.outcome for record in await stack.records(planner.name)] == ["agreed"] * 2


async def test_a_silent_provider_lapses(stack, wire):
    (name,) = await stack.enrol("coder")
    async with wire_agent(stack.creds(name)) as coder:
        descriptor = offering(coder, "read_file", ttl=1)
        standing = await coder.send(coder.message("advertise", generation=1, descriptor=descriptor))
    assert standing["generation"] == 1

    async def is_absent():
        reply = await wire.send(wire.negotiation(name, needing(wire)))
        return reply.get("code") == "provider_absent"

    await until(is_absent)


async def test_a_late_advertisement_does_not_undo_a_newer_one(stack, planner):
    (name,) = await stack.enrol("coder")
    async with wire_agent(stack.creds(name)) as coder:
        wide = coder.message("advertise", generation=1, descriptor=offering(coder, "a", "b"))
        await coder.send(wide)
        await coder.send(coder.message("advertise", generation=2, descriptor=offering(coder, "a")))
        assert (await coder.send(wide))["generation"] == 2
    with pytest.raises(capneg.Rejected):
        await planner.negotiate(name, needing(planner, "b"))


async def tools_for(planner, provider):
    grant = await planner.negotiate(provider, {"agent": planner.name, "want": {"tools": "*"}})
    return grant.decision.agreed.tools


async def test_a_rolling_deploy_offers_what_every_replica_has(stack, planner, coder):
    lasting = await planner.negotiate(coder.name, needing(planner))
    doomed = await planner.negotiate(coder.name, needing(planner, "bash:ls"))
    async with stack.connect(coder.name) as successor:
        guard = await successor.guard()
        await successor.advertise(offering(coder, "read_file", "bash:git", "new"))
        assert await tools_for(planner, coder.name) == ("bash:git", "read_file")
        await denial(guard, doomed, tool="bash:ls")
        await coder.close()
        assert await tools_for(planner, coder.name) == ("bash:git", "new", "read_file")
        assert verdict(guard, lasting) == "allowed"


async def test_a_wide_replica_does_not_stand_alone_when_redis_is_emptied(stack, planner, coder):
    # With its short ttl, the wide one beats ten times as often and is first to return.
    await coder.advertise(offering(coder, "narrow", "wide", ttl=1))
    async with stack.connect(coder.name) as other:
        await other.advertise(offering(coder, "narrow"))
        stack.redis().flushall()
        assert await tools_for(planner, coder.name) == ("narrow",)


async def test_a_replica_that_falls_silent_stops_limiting_the_others(stack, planner, coder):
    async with wire_agent(stack.creds(coder.name)) as crashed:
        descriptor = offering(coder, "bash:git", ttl=2)
        await crashed.send(crashed.message("advertise", generation=1, descriptor=descriptor))
    assert await tools_for(planner, coder.name) == ("bash:git",)

    async def is_whole_again():
        return await tools_for(planner, coder.name) == ("read_file",)

    await until(is_whole_again)


async def test_a_writer_to_redis_cannot_have_a_live_replica_dropped(stack, planner):
    """The four cases run together, as each waits out a replica's lifetime."""
    async with asyncio.TaskGroup() as cases:
        for planted in ("an invented time", "what Redis once held"):
            for by in ("advertise", "heartbeat"):
                cases.create_task(try_to_drop_a_live_replica(stack, planner, planted, by))


async def try_to_drop_a_live_replica(stack, planner, planted, by):
    (name,) = await stack.enrol("coder")
    redis = stack.redis()
    async with wire_agent(stack.creds(name)) as coder:

        async def advertise(replica, *tools, **more):
            fields = {"replica": replica, "generation": 1}
            descriptor = offering(coder, *tools, **more)
            reply = await coder.send(coder.message("advertise", descriptor=descriptor, **fields))
            return fields | {"digest": reply["digest"]}

        async def narrow_beats_past_its_lifetime():
            await coder.send(coder.message("heartbeat", **narrow))
            return now() > int(old[b"heard:narrow"]) + 2500

        narrow = await advertise("narrow", "a", ttl=2)
        old = {k: v for k, v in redis.hgetall(entry(coder)).items() if k.endswith(b":narrow")}
        wide = await advertise("wide", "a", "b")
        await until(narrow_beats_past_its_lifetime)
        # Often enough for each worker to be asked.
        for _ in range(8):
            await coder.send(coder.message("heartbeat", **narrow))
            invented = {"heard:narrow": 1}
            redis.hset(entry(coder), mapping=invented if planted == "an invented time" else old)
            if by == "advertise":
                await advertise(f"wide-{now()}", "a", "b")
            else:
                await coder.send(coder.message("heartbeat", **wide))
        assert await tools_for(planner, name) == ("a",), (planted, by)


async def test_a_replica_that_crashed_long_ago_does_not_limit_its_successor(stack, planner):
    (name,) = await stack.enrol("coder")
    async with wire_agent(stack.creds(name)) as crashed:
        descriptor = offering(crashed, "old", ttl=1)
        await crashed.send(crashed.message("advertise", generation=1, descriptor=descriptor))
    lapsed = now() + 1500
    await eventually(lambda: now() > lapsed)
    async with stack.connect(name) as successor:
        await successor.advertise(offering(successor, "new"))
        assert await tools_for(planner, name) == ("new",)


@pytest.mark.environment
async def test_silence_while_a_worker_could_not_listen_does_not_count(stack):
    access = read_credentials(stack.folder / "worker.creds", WorkerCredentials).bus
    suspects, monitor = {"a": Advertisement(1, "", 1, False, False)}, HeartbeatMonitor()
    async with proxy_to(access.url) as network, contextlib.AsyncExitStack() as parts:
        bus = Bus(on_return=monitor.start_over)
        await bus.open(replace(access, url=network.url), name="test", inbox=PROBE_INBOX)
        parts.push_async_callback(bus.shut)
        await monitor.listen(bus)
        assert not await monitor.silent("nobody", suspects)
        await until(lambda: monitor.silent("nobody", suspects))
        network.cut()
        assert not await monitor.silent("nobody", suspects)
        network.mend()
        await eventually(lambda: bus.stats["reconnects"] and bus.is_connected)
        assert not await monitor.silent("nobody", suspects)
        await until(lambda: monitor.silent("nobody", suspects))


async def test_replicas_with_nothing_in_common_are_no_provider(stack, planner, coder):
    async with stack.connect(coder.name) as other:
        await other.advertise(offering(coder, "read_file", options={"auth": "mtls"}))
        with pytest.raises(capneg.Unavailable, match="replicas that share no"):
            await planner.negotiate(coder.name, needing(planner), timeout=0.3)
