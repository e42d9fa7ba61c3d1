"""Calls that wait, or run, while their grant is renewed or revoked."""

import asyncio
import math

import pytest

import capneg
from capneg._client import calling, grant_monitor, links
from capneg._client.lease import Lease
from capneg._client.replica import execution
from tests.calls.support import ALL, Work, needing, outcome
from tests.support.stack import EVERYTHING, running_stack
from tests.support.waiting import eventually


@pytest.fixture
def one_place(monkeypatch):
    monkeypatch.setattr(links, "MAX_OPEN_CALLS", 1)
    # Or the answer to an idle session's ping would wake every call, and hide a lost turn.
    monkeypatch.setattr(links._Session, "revived", lambda _: None)


def link_of(agent):
    (link,) = agent._channel.dialer._links.values()
    return link


async def queued(agent, *calls):
    before = len(link_of(agent)._waiting)
    tasks = [asyncio.create_task(outcome(each)) for each in calls]
    await eventually(lambda: len(link_of(agent)._waiting) == before + len(calls))
    return tasks


async def ends(*calls):
    return await asyncio.wait_for(asyncio.gather(*calls), 20)


@pytest.mark.usefixtures("one_place")
@pytest.mark.parametrize("is_full", [True, False], ids=["full", "freed"])
async def test_calls_under_a_revoked_grant_leave_the_queue(join, monkeypatch, is_full):
    if is_full:
        monkeypatch.setattr(grant_monitor, "_REFRESH_SECONDS", 0.1)
    coder, planner, work = await join("coder"), await join("planner"), Work()
    await coder.serve(work.functions, drain=0)
    kept, revoked = [await planner.negotiate(coder.name, ALL) for _ in range(2)]
    running = await work.running(kept)
    # Far more than the link's ticks would wake in the time allowed.
    waiting = await queued(planner, *(revoked.call("echo") for _ in range(300)))
    last = await queued(planner, kept.call("echo", {"text": "on"}))
    if is_full:
        await planner.revoke(revoked)
        assert set(await ends(*waiting)) == {"revoked"}
    else:
        ending = capneg.Denied("the grant is revoked", code="revoked")
        link_of(planner).monitor._status(revoked._ticket).ending = ending
    work.go.set()
    assert await ends(running, *last) == [kept.id, "on"]
    assert set(await ends(*waiting)) == {"revoked"}


@pytest.mark.usefixtures("one_place")
async def test_a_free_place_goes_to_a_call_that_can_use_it(stack, join):
    coder, planner, old, new = await join("coder"), await join("planner"), Work(), Work()
    await coder.serve([old.wait], drain=0)
    first = await old.running(await planner.negotiate(coder.name, needing("wait")))
    async with stack.connect(coder.name) as successor:
        await successor.serve(new.functions, drain=0)
        grant = await planner.negotiate(coder.name, needing("wait"))
        second = await new.running(grant)
        link = link_of(planner)
        picky = await queued(planner, *(grant.call("wait") for _ in range(300)))
        for search in link._waiting.values():
            search.passed_over.add(coder._replica.id)
        last = await queued(planner, grant.call("wait"))
        old.go.set()
        assert (await ends(first, *last))[1] == grant.id
        for each in (second, *picky):
            each.cancel()


@pytest.mark.usefixtures("one_place")
async def test_an_order_ends_a_leases_waiting_calls_whichever_grant_it_names(join, monkeypatch):
    monkeypatch.setattr(Lease, "_revoke_all", lambda *_: asyncio.sleep(0))
    coder, planner, work = await join("coder"), await join("planner"), Work()
    await coder.serve(work.functions, drain=0)
    running = await work.running(await planner.negotiate(coder.name, ALL))
    async with planner.lease(coder.name, ALL) as lease:
        first, waiting = lease.grant, await queued(planner, lease.call("wait"))
        lease._renew_soon()
        await eventually(lambda: lease.grant is not first)
        await coder.revoke(first)
        await lease.wait()
        work.go.set()
        assert (await ends(running, *waiting))[1] == "revoked"
        assert work.started.empty()


@pytest.mark.environment
@pytest.mark.usefixtures("one_place")
async def test_a_waiting_call_outlives_its_leases_grants(join, monkeypatch):
    # It is sent under the latest, with no refusal first.
    monkeypatch.setattr(calling, "_FOR_THIS_GRANT", ())
    coder, planner, work = await join("coder"), await join("planner"), Work()
    await coder.serve(work.functions, drain=0)
    async with planner.lease(coder.name, ALL | {"ttl": 4}) as lease:
        running = await work.running(lease)
        waiting = await queued(planner, *(lease.call("echo", {"text": "on"}) for _ in range(5)))
        for _ in range(2):
            await expiry(lease.grant, planner)
        work.go.set()
        assert (await ends(running, *waiting))[1:] == ["on"] * 5


@pytest.mark.environment
async def test_a_lease_waits_for_a_provider_past_its_grant(stack, join):
    (name,), planner, work = await stack.enrol("coder"), await join("planner"), Work()
    async with stack.connect(name) as coder:
        await coder.serve(work.functions, descriptor={"standing": "1d"})
    async with planner.lease(name, ALL | {"ttl": 4}) as lease, stack.connect(name) as coder:
        call = asyncio.create_task(lease.call("echo", {"text": "on"}, timeout=40))
        tools = asyncio.create_task(lease.tools(timeout=40))
        await expiry(lease.grant, planner)
        await expiry(lease.grant, planner)
        await coder.serve(work.functions, descriptor={"standing": "1d"})
        assert await call == "on"
        assert len(await tools) == 3


@pytest.mark.environment
async def test_a_renewal_that_came_in_time_counts_while_it_is_checked(join, monkeypatch):
    checked, check = asyncio.Event(), execution.Execution._is_allowed_by

    async def slowly(*given):
        await checked.wait()
        return await check(*given)

    monkeypatch.setattr(execution.Execution, "_is_allowed_by", slowly)
    coder, planner, work = await join("coder"), await join("planner"), Work()
    await coder.serve(work.functions, drain=0)
    async with planner.lease(coder.name, ALL | {"ttl": 6}) as lease:
        call = await work.running(lease)
        (running,) = coder._replica.service.running
        await eventually(lambda: running._held_since)
        checked.set()
        await eventually(lambda: call.done() or not running._held_since)
        work.go.set()
        assert await call == lease.grant.id


async def expiry(grant, agent):
    await eventually(lambda: agent._channel.clock.earliest() > grant.expires_at)


@pytest.mark.environment
async def test_a_leased_call_outlives_a_new_offer_but_no_revoking_policy(tmp_path, monkeypatch):
    # So that only a renewal's verdict can end a call that is held.
    monkeypatch.setattr(execution, "_RENEWAL_SECONDS", math.inf)
    monkeypatch.setattr(links, "RENEWAL_SECONDS", math.inf)
    renewing, renew = asyncio.Event(), Lease._renew_once

    async def held_up(lease):
        await renewing.wait()
        await renew(lease)

    monkeypatch.setattr(Lease, "_renew_once", held_up)
    kept, dropped, failing, queued_up = [Work() for _ in range(4)]

    async def fail():
        await failing.wait()
        raise capneg.CallFailed("a secret")

    async def give():
        await failing.wait()
        return "a secret"

    functions = {"wait": kept.wait, "drop": dropped.wait}
    functions |= {"fail": fail, "give": give, "late": queued_up.wait}
    rules = [{"name": "all", "allow": EVERYTHING}]
    with running_stack(tmp_path, {"rules": rules}) as stack:
        names = await stack.enrol("coder", "planner")
        async with stack.connect(names[0]) as coder, stack.connect(names[1]) as planner:
            await coder.serve(functions, concurrency=5, drain=0)
            async with planner.lease(coder.name, {"want": {"tools": ["*"]}}) as lease:
                first, running = lease.grant, coder._replica.service.running
                allowed = await kept.running(lease)
                calls = map(lease.call, ("drop", "fail", "give"))
                forbidden = [asyncio.create_task(outcome(each)) for each in calls]
                await eventually(lambda: sum(each.has_started for each in running) == 4)
                # It waits at the replica for a slot.
                forbidden.append(asyncio.create_task(outcome(lease.call("late"))))
                await eventually(lambda: len(running) == 5)

                await coder.serve({"wait": kept.wait, "other": kept.wait}, concurrency=5, drain=0)
                await eventually(lambda: all(each._held_since for each in running))
                failing.go.set()
                await eventually(lambda: failing.ended.qsize() == 2)
                renewing.set()
                assert await ends(*forbidden) == ["revoked"] * 4
                assert await dropped.was_cancelled()
                assert queued_up.started.empty()
                await eventually(lambda: not any(each._held_since for each in running))
                kept.go.set()
                assert await allowed == lease.grant.id != first.id

                renewing.clear()
                last = Work()
                await coder.serve({"wait": last.wait, "other": last.wait}, concurrency=5, drain=0)
                still_allowed = await last.running(lease)
                rules.append({"name": "no", "deny": {"tools": ["other"]}})
                await asyncio.to_thread(stack.set_policy, {"rules": rules})
                assert await last.was_cancelled()
                assert await outcome(still_allowed) == "revoked"
