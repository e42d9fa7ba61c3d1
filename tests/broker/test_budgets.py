"""Budgets, through real guards and two workers."""

import asyncio
import json
import pickle
import secrets
from collections import Counter
from decimal import Decimal

import pytest

import capneg
from capneg._client import next_grant, renew_soon
from tests.support.budgets import asking, left, outcome, provide
from tests.support.waiting import until
from tests.support.wire import now, wire_agent


@pytest.fixture
async def guard(coder):
    return await provide(coder)


async def test_a_call_spends_all_of_its_budgets_or_none(planner, coder, guard):
    total = {"tool": "refund", "sum": "amount", "max": 0.3}
    grant = await planner.negotiate(coder.name, asking(planner, {"calls": 5}, total))
    amounts = 0.1, 0.25, 0.1, Decimal("0.1"), 1e-30
    outcomes = [await outcome(guard, grant, amount=each) for each in amounts]
    assert outcomes == ["allowed", "over_budget", "allowed", "allowed", "over_budget"]
    assert await left(grant) == [2, 0]
    for amount in (-1, float("nan"), "1", 1e-41, 10**200):
        assert await outcome(guard, grant, amount=amount) == "bad_amount"
    with pytest.raises(capneg.Denied, match=r"0.3 in total.* has 0 left; there") as denial:
        await guard.authorize(
            grant.token, caller=planner.name, tool="refund", arguments={"amount": 0.1}
        )
    assert denial.value.retry_after is None
    assert await left(grant) == [2, 0]


async def test_a_pair_shares_a_meter_whatever_its_most(stack, planner, coder, guard):
    def daily(calls):
        return {"calls": calls, "per": "1d"}

    first = await planner.negotiate(coder.name, asking(planner, daily(2), daily(9)))
    second = await planner.negotiate(coder.name, asking(planner, daily(3)))
    outcomes = [await outcome(guard, each) for each in (first, first, first, second, second)]
    assert outcomes == ["allowed", "allowed", "over_budget", "allowed", "over_budget"]
    assert await left(first) == [0, 6]
    with pytest.raises(capneg.Denied, match="in any 1d has 0 left; this call fits in") as denial:
        await guard.authorize(second.token, caller=planner.name, tool="mail")
    assert 86_300 < denial.value.retry_after < 86_401

    shown = await asyncio.to_thread(stack.command, "budgets", "--agent", planner.name, "--json")
    rows = json.loads(shown.stdout)
    assert [(row["budget"]["calls"], row["left"]) for row in rows] == [(2, "0"), (3, "0"), (9, "6")]
    shown = await asyncio.to_thread(stack.command, "budgets", "--grant", second.id)
    _, row = shown.stdout.splitlines()
    assert row.split()[:4] == [planner.name, coder.name, "3", "calls"]


async def test_a_delegate_spends_its_parents_and_only_parties_see_it(coder, guard, join):
    planner, helper, stranger = [await join(name) for name in ("tester", "tester", "planner")]
    parent = await planner.negotiate(coder.name, asking(planner, {"calls": 2}))
    child = await planner.delegate(parent, helper.name, asking(helper, {"calls": 5}))
    outcomes = [await outcome(guard, each) for each in (child, parent, child)]
    assert outcomes == ["allowed", "allowed", "over_budget"]
    for party in (helper, coder, planner):
        assert [each.left for each in await party.budgets(child.token)] == [4, 0]
    assert pickle.loads(pickle.dumps(child)) == child
    for agent, grant in (stranger, child), (helper, parent):
        with pytest.raises(capneg.Denied, match="party to no live grant"):
            await agent.budgets(grant.token)


async def test_renewals_refill_nothing(planner, coder, guard):
    async with planner.lease(coder.name, asking(planner, {"calls": 2})) as lease:
        first, outcomes = lease.grant, []
        for _ in range(2):
            outcomes.append(await outcome(guard, grant := lease.grant))
            renew_soon(lease)
            await next_grant(lease, grant)
        assert [*outcomes, await outcome(guard, lease.grant)] == ["allowed"] * 2 + ["over_budget"]
        (balance,) = await lease.budgets()
        assert (balance.lease, balance.left, balance.more_in) == (first.id, 0, None)


async def test_renewing_anothers_grant_does_not_drain_it(stack, coder, guard, join):
    planner, (name,) = await join("tester"), await stack.enrol("tester")
    victim = await planner.negotiate(coder.name, asking(planner, {"calls": 1}))
    async with wire_agent(stack.creds(name)) as wire:

        async def negotiate(request, **fields):
            return await wire.send_until_decided(wire.negotiation(coder.name, request, **fields))

        own = await negotiate(asking(wire, {"calls": 1}), renews=victim.id, lease=victim.id)
        parent = await negotiate(asking(wire))
        fields = {"renews": victim.id, "parent": parent["id"], "delegate": planner.name}
        gift = await negotiate(asking(planner, {"calls": 1}), **fields)
    await guard.authorize(own["token"], caller=name, tool="mail")
    await guard.authorize(gift["token"], caller=planner.name, tool="mail")
    assert await left(victim) == [1]


async def test_a_retry_counts_once_and_nothing_else_rides_with_it(stack, planner, coder, guard):
    total = {"sum": "amount", "max": 10}
    grant = await planner.negotiate(coder.name, asking(planner, total, {"calls": 9, "per": "1h"}))
    call = {"grant_id": grant.id, "key": secrets.token_hex(16), "started": now(), "tool": "refund"}
    async with wire_agent(stack.creds(coder.name)) as provider:

        async def send(amount, **fields):
            amounts = {} if amount is None else {"amount": amount}
            message = provider.message("authorize", **(call | fields), amounts=amounts)
            return (await provider.send(message)).get("code", "allowed")

        assert set(await asyncio.gather(*(send("6") for _ in range(8)))) == {"allowed"}
        assert await send("6", started=call["started"] + 1) == "over_budget"
        assert [await send("3"), await send("6")] == ["allowed", "allowed"]
        assert await send("1", started=now() - 80_000) == "clock_skew"
        assert await send("1", tool="other") == "not_granted"
        for amount in (None, "", "-1", "NaN", "sNaN", "Infinity", "1e999999999", "1e-999", "x"):
            assert await send(amount) == "bad_amount"
    assert await left(grant) == [1, 7]


async def test_concurrent_calls_spend_exactly_the_budgets(stack, planner, coder, guard):
    shared = {"calls": 12, "per": "1h"}
    small = await planner.negotiate(coder.name, asking(planner, shared, {"calls": 2}))
    large = await planner.negotiate(coder.name, asking(planner, shared, {"calls": 10}))
    before = stack.metrics()["capneg_authorizations_total", "over_budget"]
    calls = [small, large] * 12
    outcomes = await asyncio.gather(*(outcome(guard, each) for each in calls))
    allowed = Counter(g.id for g, each in zip(calls, outcomes, strict=True) if each == "allowed")
    assert allowed == {small.id: 2, large.id: 10}
    assert stack.metrics()["capneg_authorizations_total", "over_budget"] >= before + 12


async def test_authorize_checks_its_wait_and_serves_another_loop(planner, coder, guard):
    grant = await planner.negotiate(coder.name, asking(planner, {"calls": 1}))
    for wait in (-1, float("nan"), "5", None, True):
        with pytest.raises(capneg.InvalidInput, match="wait"):
            await guard.authorize(grant.token, caller=planner.name, tool="mail", wait=wait)
    assert await asyncio.to_thread(asyncio.run, outcome(guard, grant)) == "allowed"


@pytest.mark.environment
async def test_the_audit_has_each_verdict(stack, planner, coder, guard):
    grant = await planner.negotiate(coder.name, asking(planner, {"calls": 1}))
    await outcome(guard, grant)
    await outcome(guard, grant)
    cancelled = asyncio.create_task(outcome(guard, grant))
    await asyncio.sleep(0)
    cancelled.cancel()
    await asyncio.wait([cancelled])
    await guard.close()
    calls = await stack.calls(coder.name)
    assert [each.denied for each in calls] == [None, "over_budget", "cancelled"]


@pytest.mark.environment
async def test_a_span_slides_and_an_expired_grant_is_still_renewed(coder, guard, wire):
    request = asking(wire, {"calls": 2}, {"calls": 1, "per": "4s"})
    first = await wire.send_until_decided(wire.negotiation(coder.name, request | {"ttl": 3}))

    async def call(reply):
        try:
            return await guard.authorize(reply["token"], caller=wire.name, tool="mail")
        except capneg.Denied as denial:
            return denial

    async def is_expired():
        return (await call(first)).code == "expired"

    async def is_allowed():
        return isinstance(await call(renewed), capneg.Clearance)

    began = now()
    assert isinstance(await call(first), capneg.Clearance)
    await until(is_expired)
    message = wire.negotiation(coder.name, request, renews=first["id"])
    renewed = await wire.send_until_decided(message)
    await until(is_allowed)
    assert now() - began >= 4000
    assert "no more for this grant or its renewals" in str(await call(renewed))
