"""A lease always has a grant while an agreement exists, and stops when it is told to."""

import asyncio

import pytest

import capneg
from tests.support.documents import needing, offering
from tests.support.guards import denial, verdict
from tests.support.waiting import eventually, take


async def test_it_renews_with_no_gap_and_an_order_ends_all_its_grants(planner, coder):
    guard, events = await coder.guard(), planner.events()
    async with planner.lease(coder.name, needing(planner) | {"ttl": 3}) as lease:
        held = {lease.grant.id: lease.grant}
        async with asyncio.timeout(30):
            while len(held) < 3:
                held[lease.grant.id] = lease.grant
                assert verdict(guard, lease.grant) == "allowed"
                await asyncio.sleep(0.01)
        _, earlier, latest = held.values()
        await coder.revoke(earlier, "enough")
        ending = await asyncio.wait_for(lease.wait(), 30)
        assert (type(ending), ending.code, lease.ended) == (capneg.Denied, "revoked", True)
        with pytest.raises(capneg.Denied, match="enough"):
            await lease.current()
    await denial(guard, latest)
    heard = [event for event in await take(events, 4) if event.type != "expiring"][:3]
    assert [(event.type, event.renews) for event in heard] == [
        ("agreed", None),
        *(("renewed", grant_id) for grant_id in list(held)[:2]),
    ]


async def test_it_follows_the_offer_until_no_agreement_is_left(planner, coder):
    request = needing(planner) | {"want": {"tools": ["a", "b"]}}
    guard = await coder.guard()
    async with planner.lease(coder.name, request) as lease:
        first = lease.grant
        await coder.advertise(offering(coder, "read_file", "a", "b"))
        await eventually(lambda: lease.grant.decision.allows(tool="b"))
        assert verdict(guard, first) == "allowed"
        wide = lease.grant
        await coder.advertise(offering(coder, "read_file", "a"))
        await denial(guard, wide)
        while (await lease.current()).decision.allows(tool="b") or lease.grant is first:
            await asyncio.sleep(0.02)
        assert verdict(guard, lease.grant, tool="a") == "allowed"
        await coder.advertise(offering(coder, "a"))
        assert isinstance(await asyncio.wait_for(lease.wait(), 30), capneg.Rejected)


async def test_the_broker_does_not_renew_a_grant_that_someone_revoked(wire, coder):
    first = await wire.send(wire.negotiation(coder.name, needing(wire)))
    await coder.revoke(first["id"])
    reply = await wire.send(wire.negotiation(coder.name, needing(wire), renews=first["id"]))
    assert (reply["error"], reply["code"]) == ("denied", "revoked")


async def test_it_gives_no_grant_outside_its_block(planner, coder):
    with pytest.raises(capneg.Rejected):
        await planner.lease(coder.name, needing(planner, "fly")).__aenter__()
    lease = planner.lease(coder.name, needing(planner))
    with pytest.raises(capneg.InvalidInput, match="async with"):
        await lease.current()
    async with lease:
        assert lease.grant.provider == coder.name
    with pytest.raises(capneg.Denied, match="is over"):
        await lease.current()
