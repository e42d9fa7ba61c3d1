"""A program may block its event loop for as long as a model takes, but not change loops."""

import asyncio
import contextlib
import gc
import threading
import time
from socket import SHUT_RDWR

import pytest

import capneg
from capneg._client import provider, verifier_of
from capneg._client.upkeep import upkeep_loop, upkeep_of
from capneg._threads import block_on, blocking_loop
from tests.support.documents import needing, offering
from tests.support.guards import verdict
from tests.support.waiting import eventually, wait_for


def is_present(requester, name):
    try:
        return bool(requester.negotiate(name, {"want": {"tools": "*"}}, timeout=0.3))
    except capneg.Unavailable as error:
        if error.code == "provider_absent":
            return False
        return None


async def test_a_guard_hears_records_and_spends_while_its_loop_is_blocked(stack, planner, coder):
    grant = await planner.negotiate(coder.name, needing(planner) | {"budgets": [{"calls": 1}]})
    guard, changes = await coder.guard(max_silence=1), []
    verifier = verifier_of(guard)
    verifier.on_change(lambda: changes.append(asyncio.get_running_loop()))
    verifier.on_change(lambda: changes.append("removed"))()
    blocked_at = time.monotonic()

    # Nothing is awaited from here on.
    wait_for(lambda: time.monotonic() - verifier.revocations.silence > blocked_at + 1)
    call = {"caller": planner.name, "tool": "read_file"}
    assert block_on(blocking_loop(), guard.authorize(grant.token, **call)).grant_id == grant.id
    with pytest.raises(capneg.Denied) as refusal:
        block_on(blocking_loop(), guard.authorize(grant.token, **call))
    assert refusal.value.code == "over_budget"
    wait_for(lambda: not verifier.calls.waiting)
    with capneg.connect_sync(stack.creds(planner.name)) as holder:
        holder.revoke(grant)
    wait_for(lambda: verdict(guard, grant) == "revoked")

    assert set(await eventually(lambda: changes)) == {asyncio.get_running_loop()}
    assert [call.denied for call in await stack.calls(coder.name)][:2] == [None, "over_budget"]


async def test_the_second_connection_lasts_only_as_long_as_its_work(planner):
    second = upkeep_of(planner._channel).channel
    guard = await planner.guard(max_silence=0.5)
    await eventually(lambda: second.is_open)
    await guard.close()
    assert not second.is_open


@pytest.mark.environment
async def test_all_comes_through_a_block_in_which_nats_drops_the_connection(stack, planner, coder):
    await coder.serve({"read_file": lambda: "text"})
    guard = await coder.guard()
    grant = await planner.negotiate(coder.name, needing(planner))
    async with planner.lease(coder.name, needing(planner) | {"ttl": 5}) as lease:
        assert await lease.call("read_file") == "text"
        under_way = asyncio.create_task(planner.negotiate(coder.name, needing(planner), timeout=5))
        for _ in range(2):
            await asyncio.sleep(0)
        for agent in (planner, coder):  # As NATS does, after more unanswered pings than this.
            agent._channel._bus._transport._io_writer.get_extra_info("socket").shutdown(SHUT_RDWR)
        time.sleep(16)
        assert verdict(guard, grant) == "allowed"
        with capneg.connect_sync(stack.creds(planner.name)) as other:
            assert is_present(other, coder.name)
        calls = grant.call("read_file"), lease.call("read_file"), grant.budgets(timeout=2)
        assert await asyncio.gather(*calls) == ["text", "text", []]
        assert verdict(guard, await lease.current()) == "allowed"
        assert verdict(guard, await under_way) == "allowed"
    assert planner._channel._bus.stats["reconnects"] == 1


@pytest.mark.environment
async def test_a_hung_provider_lapses_and_returns_when_it_runs(stack, planner, coder, monkeypatch):
    monkeypatch.setattr(provider, "_LONGEST_BLOCK_SECONDS", 1)
    with capneg.connect_sync(stack.creds(planner.name)) as other:
        wait_for(lambda: is_present(other, coder.name) is False)
        await eventually(lambda: is_present(other, coder.name))


async def refusals(agent, grant, lease, proposal):
    request, found = needing(agent), []
    for work in [
        agent,
        agent.negotiate(grant.provider, request),
        agent.advertise(offering(agent)),
        agent.find(request),
        agent.revoke(grant),
        agent.jwks(),
        agent.guard(),
        anext(agent.events()),
        agent.lease(grant.provider, request).__aenter__(),
        grant.budgets(),
        grant.call("read_file"),
        lease.call("read_file"),
        proposal.bind(),
        lease.current(),
        lease.wait(),
        lease.__aexit__(),
        agent.close(),
    ]:
        with pytest.raises(capneg.InvalidInput, match="connect_sync") as refusal:
            await work
        found.append(refusal.value.code)
    return set(found)


async def belongings(agent, name):
    await agent
    lease = await agent.lease(name, needing(agent)).__aenter__()
    return agent, lease.grant, lease, await agent.query(name, needing(agent))


async def test_another_loop_is_told_so_and_disturbs_nothing(planner, coder):
    held = await belongings(planner, coder.name)
    assert await asyncio.to_thread(asyncio.run, refusals(*held)) == {"wrong_loop"}
    async with contextlib.AsyncExitStack() as leases:
        leases.push_async_exit(held[2])
        assert await held[2].budgets() == []


@pytest.mark.environment
@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
async def test_a_closed_loop_is_named_and_its_upkeep_ends(stack, planner, coder):
    agent = stack.connect(planner.name)

    async def start():
        return await belongings(agent, coder.name), await agent.guard(max_silence=0.5)

    # The loop closes before the upkeep has begun.
    is_closed = threading.Event()
    upkeep_loop().call_soon_threadsafe(is_closed.wait, 30)
    held, guard = await asyncio.to_thread(asyncio.run, start())
    is_closed.set()
    assert await refusals(*held) == {"wrong_loop"}
    revocations = verifier_of(guard).revocations
    await eventually(lambda: "connect_sync" in str(revocations.last_error))
    await eventually(lambda: not upkeep_of(agent._channel).channel.is_open)
    agent = held = guard = revocations = None  # Its unclosed socket warns here.
    gc.collect()
