"""A descriptor stands while its provider is there, and no longer."""

from unittest import mock

import pytest

import capneg
from tests.support.documents import needing, offering
from tests.support.waiting import eventually
from tests.support.wire import wire_agent


def entry(agent):
    return f"capneg:v1:provider:{agent.name}"


async def test_a_descriptor_is_kept_fresh_past_its_ttl(stack, planner, coder):
    await coder.advertise(offering(coder, "read_file", ttl=1))
    redis, beats = stack.redis(), set()
    await eventually(lambda: beats.add(redis.hget(entry(coder), "heartbeat")) or len(beats) > 7)
    grant = await planner.negotiate(coder.name, needing(planner))
    assert grant.decision.agreed.ttl_seconds == 1


async def test_a_provider_advertises_again_after_redis_lost_it(stack, planner, coder):
    stack.redis().flushall()
    assert (await planner.negotiate(coder.name, needing(planner))).decision.outcome == "agreed"


async def test_absence_is_unavailable_and_is_neither_cached_nor_audited(stack, planner, coder):
    await planner.negotiate(coder.name, needing(planner))
    await coder.close()
    with pytest.raises(capneg.Unavailable, match=f"{coder.name} is not advertising") as absent:
        await planner.negotiate(coder.name, needing(planner), timeout=2)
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
    await eventually(lambda: not stack.redis().exists(entry(coder)))
    assert (await wire.send(wire.negotiation(name, needing(wire))))["code"] == "provider_absent"


async def test_a_late_advertisement_does_not_undo_a_newer_one(stack, planner):
    (name,) = await stack.enrol("coder")
    async with wire_agent(stack.creds(name)) as coder:
        wide = coder.message("advertise", generation=1, descriptor=offering(coder, "a", "b"))
        await coder.send(wide)
        await coder.send(coder.message("advertise", generation=2, descriptor=offering(coder, "a")))
        assert (await coder.send(wide))["generation"] == 2
    with pytest.raises(capneg.Rejected):
        await planner.negotiate(name, needing(planner, "b"))


async def test_of_two_processes_with_one_name_the_later_advertisement_stands(stack, planner, coder):
    async with stack.connect(coder.name) as successor:
        await successor.advertise(offering(coder, "new"))
        await coder.close()
        grant = await planner.negotiate(coder.name, {"agent": planner.name, "want": {"tools": "*"}})
    assert grant.decision.agreed.tools == ("new",)


async def test_a_replaced_descriptor_does_not_return_when_redis_is_emptied(stack, planner, coder):
    # With its short ttl, the wide one beats ten times as often and would be first to return.
    await coder.advertise(offering(coder, "narrow", "wide", ttl=1))
    async with stack.connect(coder.name) as successor:
        await successor.advertise(offering(coder, "narrow"))
        with mock.patch.object(coder._channel, "ask", wraps=coder._channel.ask) as heartbeats:
            await eventually(lambda: heartbeats.call_count > 3)
        stack.redis().flushall()
        grant = await planner.negotiate(coder.name, {"agent": planner.name, "want": {"tools": "*"}})
    assert grant.decision.agreed.tools == ("narrow",)


async def test_a_predecessor_whose_clock_ran_ahead_is_still_replaced(stack, planner):
    (name,) = await stack.enrol("coder")
    async with wire_agent(stack.creds(name)) as old, stack.connect(name) as new:
        await old.send(old.message("advertise", generation=2**52, descriptor=offering(old, "old")))
        await new.advertise(offering(new, "new"))
        assert (await planner.negotiate(name, needing(planner, "new"))).decision.outcome == "agreed"
