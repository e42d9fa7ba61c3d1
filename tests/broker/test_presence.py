"""A descriptor stands while its provider is there, and no longer."""

import asyncio
import contextlib
import os
import signal
from functools import partial

import pytest
from msgspec.structs import replace

import capneg
from capneg._nats import Bus
from capneg._readers.credentials import read_credentials
from capneg._tasks import end
from capneg_schemas.credentials import WorkerCredentials
from capneg_schemas.records import Roster
from capneg_workers import ROSTERS
from capneg_workers.server.http import PROBE_INBOX
from capneg_workers.services.absence import Listener
from tests.support.documents import needing, offering
from tests.support.guards import denial, verdict
from tests.support.proxy import proxy_to
from tests.support.stack import running_stack
from tests.support.waiting import eventually, until
from tests.support.wire import now, wire_agent


def entry(agent):
    return f"capneg:v1:presence:{agent.name}"


async def silent_replicas(store, name):
    return (await store.load(ROSTERS, name, Roster))[0].silent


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
    async with stack.store() as store:
        await until(lambda: silent_replicas(store, name))
    async with stack.connect(name) as successor:
        await successor.advertise(offering(successor, "new"))
        assert await tools_for(planner, name) == ("new",)


async def test_a_replica_that_returns_is_no_longer_silent(stack, planner):
    (name,) = await stack.enrol("coder")
    async with wire_agent(stack.creds(name)) as coder, stack.store() as store:
        offer = {"generation": 1, "descriptor": offering(coder, "a", ttl=1)}
        digest = (await coder.send(coder.message("advertise", **offer)))["digest"]
        await until(lambda: silent_replicas(store, name))

        async def is_heard():
            await coder.send(coder.message("heartbeat", generation=1, digest=digest))
            return not await silent_replicas(store, name)

        await until(is_heard)


async def test_a_provider_is_present_after_the_replica_that_spoke_last_has_left(stack, wire, coder):
    async with stack.connect(coder.name) as other:
        await other.advertise(offering(coder, "read_file"))
    assert (await wire.send(wire.negotiation(coder.name, needing(wire))))["token"]


@pytest.mark.environment
async def test_another_worker_notes_silence_when_the_one_that_listened_is_gone(tmp_path):
    with running_stack(tmp_path) as stack:
        name, *_ = await stack.enrol("coder")
        async with wire_agent(stack.creds(name)) as coder, stack.store() as store:
            for generation, worker in enumerate(stack.info["pids"]["workers"], 1):
                offer = {"generation": generation, "descriptor": offering(coder, "a", ttl=1)}
                await coder.send(coder.message("advertise", **offer))
                os.kill(worker, signal.SIGSTOP)
                try:
                    await until(lambda: silent_replicas(store, name))
                finally:
                    os.kill(worker, signal.SIGCONT)


@pytest.mark.environment
async def test_silence_while_a_worker_could_not_listen_does_not_count(stack):
    access = read_credentials(stack.folder / "worker.creds", WorkerCredentials).bus
    (name,) = await stack.enrol("coder")
    async with proxy_to(access.url) as network, contextlib.AsyncExitStack() as parts:
        store, bus = await parts.enter_async_context(stack.store()), Bus()
        await bus.open(replace(access, url=network.url), name="test", inbox=PROBE_INBOX)
        parts.push_async_callback(bus.shut)
        coder = await parts.enter_async_context(stack.connect(name))
        await coder.advertise(offering(coder, "a", ttl=3))
        advertised = await store.load(ROSTERS, name, Roster)
        parts.push_async_callback(end, asyncio.create_task(Listener(store, bus).run()))
        await eventually(lambda: bus.stats["in_msgs"] > 1)
        network.cut()
        lapsed = now() + 4000
        await eventually(lambda: now() > lapsed)
        heard = bus.stats["in_msgs"]
        network.mend()
        await eventually(lambda: bus.stats["in_msgs"] > heard + 1)
        assert await store.load(ROSTERS, name, Roster) == advertised


async def test_replicas_with_nothing_in_common_are_no_provider(stack, planner, coder):
    async with stack.connect(coder.name) as other:
        await other.advertise(offering(coder, "read_file", options={"auth": "mtls"}))
        with pytest.raises(capneg.Unavailable, match="replicas that share no"):
            await planner.negotiate(coder.name, needing(planner), timeout=0.3)


async def advertised(agent, replica, *tools, **more):
    """Returns what makes its heartbeat."""
    offer = offering(agent, *tools, **more)
    held = await agent.send(
        agent.message("advertise", replica=replica, generation=1, descriptor=offer)
    )
    return partial(agent.message, "heartbeat", replica=replica, generation=1, digest=held["digest"])


async def until_noted(stack, name, *replicas):
    async def is_noted():
        return await silent_replicas(store, name) == replicas

    async with stack.store() as store:
        await until(is_noted)


async def granted(planner, provider):
    return (await planner.negotiate(provider.name, {"want": {"tools": "*"}})).decision.agreed.tools


async def test_the_first_replica_back_from_an_outage_does_not_stand_alone(stack, planner):
    async def after_an_outage(name):
        async with wire_agent(stack.creds(name)) as coder:
            await advertised(coder, "narrow", "a", ttl=3)
            heartbeat = await advertised(coder, "wide", "a", "b", ttl=3)
            await until_noted(stack, name, "narrow", "wide")
            await asyncio.gather(*(coder.send(heartbeat()) for _ in range(3)))
            return await granted(planner, coder)

    names = await stack.enrol(*["coder"] * 6)
    assert set(await asyncio.gather(*map(after_an_outage, names))) == {("a",)}


async def test_redis_cannot_have_a_replica_dropped_that_has_just_returned(stack, planner):
    (name,) = await stack.enrol("coder")
    async with wire_agent(stack.creds(name)) as coder:
        heartbeat = await advertised(coder, "narrow", "a", ttl=2)
        await until_noted(stack, name, "narrow")
        await coder.send(heartbeat())
        stack.redis().hset(entry(coder), "heard:narrow", 1)
        await advertised(coder, "wide", "a", "b")
        assert await granted(planner, coder) == ("a",)


async def test_a_return_that_only_the_listener_hears_takes_back_every_note(stack):
    (name,) = await stack.enrol("coder")
    async with wire_agent(stack.creds(name)) as coder:
        await advertised(coder, "narrow", "a", ttl=3)
        heartbeat = await advertised(coder, "wide", "a", "b", ttl=3)
        await until_noted(stack, name, "narrow", "wide")
        await coder.send(heartbeat(digest="no handler takes this for a sign of life"))
        await until_noted(stack, name)


async def test_a_return_by_advertising_to_an_empty_redis_takes_back_every_note(stack, planner):
    (name,) = await stack.enrol("coder")
    async with wire_agent(stack.creds(name)) as coder, stack.store() as store:
        await advertised(coder, "narrow", "a", ttl=3)
        await advertised(coder, "wide", "a", "b", ttl=3)
        await until_noted(stack, name, "narrow", "wide")
        stack.redis().delete(entry(coder))
        offer = offering(coder, "a", "b", ttl=3)
        await coder.send(coder.message("advertise", replica="wide", generation=2, descriptor=offer))
        assert await silent_replicas(store, name) == ()
        assert await granted(planner, coder) == ("a",)
