"""A running task is cancelled when its grant is taken away, and only then."""

import asyncio
import time

import pytest
from starlette.responses import Response

from capneg._client import ask_broker
from capneg._gateway.a2a import shared_work, work
from capneg_schemas import wire
from tests.a2a.callers import TEXT, Caller, rpc, send
from tests.a2a.conftest import joined
from tests.a2a.test_renewals import leasing, renewed
from tests.conftest import POLICY
from tests.support.waiting import eventually, take, until

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.environment]

AT_ONCE = {"configuration": {"returnImmediately": True}}


async def running(caller):
    return (await caller.result(send("hold", params=AT_ONCE)))["task"]["id"]


async def check_cancelled(served, agent, *tasks):
    """Those and no other. Cancelling goes in order, so after a later one none is still to come."""
    cancelled = served.upstream.echo.cancelled
    await eventually(lambda: set(tasks) <= set(cancelled))
    marker = await running(caller := await served.caller(agent=agent))
    await served.provider.revoke(caller.grant.id)
    await eventually(lambda: marker in cancelled)
    assert set(cancelled) == {*tasks, marker}


async def saved_tasks(served):
    page = await ask_broker(served.provider, wire.ListWork, wire.WorkPage, after=0, epoch=0)
    return [each.task for each in page.entries.values() if isinstance(each, wire.Work)]


@pytest.mark.parametrize("order", ["revoke", "suspend"])
async def test_a_delegates_task_ends_with_its_parent(stack, later, serve, http, rival, order):
    served, lead = await serve(), await joined(stack, later, "planner-lead")
    parent = (await served.caller(agent=lead)).grant
    child = await lead.delegate(parent, rival.name, {"want": {"skills": "*", "features": TEXT}})
    headers = {"Authorization": f"DPoP {child.token}", "a2a-version": "1.0"}
    headers["DPoP"] = rival.proof(child.token, "POST", served.url)
    reply = await http.post(served.url, json=send("hold", params=AT_ONCE), headers=headers)
    named = [parent.id] if order == "revoke" else ["--agent", lead.name]
    await asyncio.to_thread(stack.command, "revoke", *named)
    await check_cancelled(served, rival, reply.json()["result"]["task"]["id"])


@pytest.mark.parametrize(
    ("rule", "is_covered"),
    [
        ({"max_ttl": 120}, True),
        ({"deny": {"features": ["streaming"]}}, True),
        ({"deny": {"skills": ["refund"]}}, False),
        ({"deny": {"features": ["input:text/plain"]}}, False),
    ],
)
async def test_a_change_of_policy_cancels_what_no_later_grant_covers(
    stack, later, serve, http, planner, rival, monkeypatch, rule, is_covered
):
    monkeypatch.setattr(work, "RENEWAL_SECONDS", 3)
    served, third = await serve(), await joined(stack, later, "planner")
    later.push_async_callback(asyncio.to_thread, stack.set_policy, POLICY)
    async with leasing(planner, served) as lease:
        leased = await running(Caller(http, served, planner, lease.grant))
        unleased = await running(await served.caller("streaming", agent=rival))
        match = {"requester": [planner.name, rival.name], "provider": served.provider.name}
        rules = [*POLICY["rules"], {"name": "less", "match": match} | rule]
        await asyncio.to_thread(stack.set_policy, {"rules": rules})
        await check_cancelled(served, third, unleased, *([] if is_covered else [leased]))
        if is_covered:
            await served.provider.revoke((await lease.current()).id)
            await eventually(lambda: leased in served.upstream.echo.cancelled)


async def test_a_renewal_that_the_policy_has_narrowed_ends_the_wait_for_an_heir(
    stack, later, serve, http, planner, rival, monkeypatch
):
    monkeypatch.setattr(work, "RENEWAL_SECONDS", 600)
    served = await serve()
    later.push_async_callback(asyncio.to_thread, stack.set_policy, POLICY)
    async with leasing(planner, served) as lease:
        task = await running(Caller(http, served, planner, lease.grant))
        match = {"requester": planner.name, "provider": served.provider.name}
        rule = {"name": "less", "match": match, "deny": {"skills": ["refund"]}}
        await asyncio.to_thread(stack.set_policy, {"rules": [*POLICY["rules"], rule]})
        await check_cancelled(served, rival, task)


@pytest.mark.parametrize("when", ["after", "meanwhile", "at another replica"])
async def test_a_revocation_outlives_the_replica_that_carried_the_message(
    stack, later, serve, rival, when
):
    served = await serve()
    revoked, kept = await served.caller(), await served.caller()
    replica = await served.replica(later) if when == "at another replica" else served
    task, _ = await running(revoked), await running(kept)
    await served.running.aclose()
    if when == "after":
        await served.start()
    await asyncio.to_thread(stack.command, "revoke", revoked.grant.id)
    if when == "meanwhile":
        await served.start()
    await check_cancelled(replica, rival, task)


async def test_a_revocation_is_found_though_the_guard_is_not_told_of_it(serve, rival, monkeypatch):
    """As when the grant has expired too by the time that a replica starts."""
    served = await serve()
    task = await running(caller := await served.caller())
    await served.running.aclose()
    await served.provider.revoke(caller.grant.id)
    monkeypatch.setattr(work.Gate, "revocation_of", lambda *_: None)
    await served.start()
    await check_cancelled(served, rival, task)


async def test_after_renewals_and_a_restart_a_task_is_still_its_own_leases(
    serve, later, http, planner, rival
):
    served = await serve()
    async with leasing(planner, served, ttl=4) as lease:
        task = await running(Caller(http, served, planner, lease.grant))
        await running(await served.caller())
        await renewed(planner, served.provider, 3)
        replica = await served.replica(later)
        await served.running.aclose()
        await served.provider.revoke((await lease.current()).id)
        await check_cancelled(replica, rival, task)


@pytest.mark.parametrize("ending", ["expiry", "given back"])
async def test_a_task_that_is_left_passes_to_the_grant_that_asks_for_it(serve, rival, ending):
    served = await serve()
    task = await running(first := await served.caller(ttl=5 if ending == "expiry" else 900))
    await until(lambda: saved_tasks(served))
    if ending == "expiry":
        await eventually(lambda: time.time() > first.grant.expires_at)
    else:
        await first.agent.revoke(first.grant)

    async def is_left():
        return not await saved_tasks(served)

    await until(is_left)
    await check_cancelled(served, rival)
    second = await served.caller()
    assert "WORKING" in (await second.result(rpc("GetTask", id=task)))["status"]["state"]
    await served.provider.revoke(second.grant.id)
    await eventually(lambda: task in served.upstream.echo.cancelled)


async def test_a_task_that_a_blocking_message_continues_is_cancelled(serve, rival):
    served = await serve()
    caller = await served.caller()
    task = (await caller.result(send("ask")))["task"]["id"]
    waiting = asyncio.create_task(caller.post(send("hold", taskId=task)))
    await eventually(lambda: len(served.upstream.received) == 2)
    await served.provider.revoke(caller.grant.id)
    await waiting
    await check_cancelled(served, rival, task)


async def test_cancelling_outlasts_a_failure_of_the_agent(serve, rival):
    served, asked = await serve(), []
    task = await running(caller := await served.caller())
    served.upstream.own_answer = lambda body: asked.append(body) or Response(status_code=503)
    await served.provider.revoke(caller.grant.id)
    await eventually(lambda: asked)
    served.upstream.own_answer = None
    await check_cancelled(served, rival, task)


async def test_a_task_that_ends_at_once_is_never_saved(serve, monkeypatch):
    monkeypatch.setattr(shared_work, "SAVE_AFTER_SECONDS", 600)
    served = await serve()
    caller = await served.caller("streaming")
    async with caller.stream(send(method="SendStreamingMessage")) as events:
        assert len([event async for event in events]) > 2
    task = await running(caller)
    await served.running.aclose()
    page = await ask_broker(served.provider, wire.ListWork, wire.WorkPage, after=0, epoch=0)
    assert (len(page.entries), await saved_tasks(served)) == (2, [task])


async def test_revoking_either_grant_of_connect_cancels_its_tasks(serve, connect, http, planner):
    served, events = await serve(), planner.events()
    url = await connect(served)
    grants = [event.grant_id for event in await take(events, 2)]
    reply = await http.post(url, json=send("hold", params=AT_ONCE), headers={"a2a-version": "1.0"})
    # The second grant is for 0.3, and carries nothing.
    await served.provider.revoke(grants[1])
    await eventually(lambda: reply.json()["result"]["task"]["id"] in served.upstream.echo.cancelled)


async def test_a_cancel_that_hangs_holds_up_no_other_holders(serve, rival, monkeypatch):
    async def cancel(watcher, task):
        await (asyncio.Event().wait() if task == stuck else real(watcher, task))

    real, served = work.WorkWatcher._cancel, await serve()
    monkeypatch.setattr(work.WorkWatcher, "_cancel", cancel)
    stuck = await running(caller := await served.caller())
    await served.provider.revoke(caller.grant.id)
    await check_cancelled(served, rival)
