"""A lease always has a grant while an agreement exists, and stops when it is told to."""

import asyncio
import contextlib
from functools import partial

import pytest

import capneg
from tests.support.documents import needing, offering
from tests.support.guards import denial, verdict
from tests.support.stack import running_stack
from tests.support.waiting import eventually, take, until


async def refusal_of(lease):
    try:
        await lease.current()
    except capneg.Rejected as refusal:
        return refusal
    return None


async def grant_of(lease):
    with contextlib.suppress(capneg.Rejected):
        return await lease.current()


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


async def test_it_follows_the_offer_and_outlasts_a_time_with_no_agreement(stack, planner, coder):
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
        last = lease.grant
        await coder.advertise(offering(coder, "a"))
        assert (await until(partial(refusal_of, lease))).code == "not_offered"
        with pytest.raises(capneg.Rejected, match="read_file"):
            _ = lease.grant
        await coder.advertise(offering(coder, "read_file"))
        renewed = await until(partial(grant_of, lease))
        assert verdict(guard, renewed) == "allowed"
    assert (await stack.records(planner.name))[-1].renews == last.id


@pytest.mark.environment
async def test_it_backs_off_and_a_new_policy_wakes_it(tmp_path, monkeypatch):
    for name in ("_FIRST_BACKOFF", "_LONGEST_BACKOFF", "_LONGEST_BACKOFF_IN_USE"):
        monkeypatch.setattr(f"capneg._client.lease.{name}", 600)
    with running_stack(tmp_path) as stack:
        names = await stack.enrol("planner", "coder")
        async with stack.connect(names[0]) as planner, stack.connect(names[1]) as coder:
            await coder.advertise(offering(coder, "read_file"))
            async with planner.lease(coder.name, needing(planner)) as lease:
                for tools, state in (("other", refusal_of), ("*", grant_of)):
                    policy = {"rules": [{"name": "r", "allow": {"tools": tools}}]}
                    await asyncio.to_thread(stack.set_policy, policy)
                    await until(partial(state, lease))
        outcomes = [record.outcome for record in await stack.records(planner.name)]
    # Until `policy set` returns, a worker may renew by the policy that it has cached.
    *earlier, refused, last = outcomes
    assert (set(earlier), refused, last) == ({"agreed"}, "rejected", "agreed")


@pytest.mark.environment
async def test_it_tries_again_with_no_word_of_a_change(planner, coder):
    answers = [True]
    await coder.advertise(offering(coder, "read_file"), approve=lambda _: answers[-1])
    async with planner.lease(coder.name, needing(planner) | {"ttl": 2}) as lease:
        answers.append(False)
        assert (await until(partial(refusal_of, lease))).code == "refused"
        answers.append(True)
        await until(partial(grant_of, lease))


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
