"""Servers and workers fail; callers get one grant or a clear error."""

import asyncio
import os
import signal

import pytest

import capneg
from tests.support.documents import needing
from tests.support.processes import frozen
from tests.support.stack import running_stack
from tests.support.waiting import eventually
from tests.support.wire import wire_agent


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("faults")) as running:
        yield running


async def kill_and_await_restart(stack, pid):
    os.kill(pid, signal.SIGKILL)
    await eventually(lambda: pid not in stack.pids)


@pytest.mark.parametrize("victim", [0, 1, 2], ids=["nats", "redis", "worker"])
async def test_a_child_that_dies_is_restarted_and_no_caller_notices(stack, planner, coder, victim):
    before, grants = stack.info, []

    async def negotiate_until_done():
        while not restart.done():
            grants.append(await planner.negotiate(coder.name, needing(planner)))
        grants.append(await planner.negotiate(coder.name, needing(planner)))

    async def kill_under_load():
        await eventually(lambda: len(grants) > 20)
        await kill_and_await_restart(stack, stack.pids[victim])

    restart = asyncio.create_task(kill_under_load())
    await asyncio.gather(restart, *(negotiate_until_done() for _ in range(4)))
    assert stack.info | {"pids": None} == before | {"pids": None}
    recorded = [record.grant_id for record in await stack.records(planner.name)]
    assert sorted(recorded) == sorted(grant.id for grant in grants)


async def test_a_retry_gets_the_first_grant_after_nats_was_killed(stack, wire, planner, coder):
    message = wire.negotiation(coder.name, needing(wire))
    first = await wire.send(message)
    for pid in stack.pids:
        await kill_and_await_restart(stack, pid)
    await planner.negotiate(coder.name, needing(planner))
    async with wire_agent(stack.creds(wire.name)) as reconnected:
        assert (await reconnected.send_until_decided(message))["token"] == first["token"]


async def test_attempts_that_a_frozen_worker_answers_late_add_no_grant(stack, planner, coder):
    before = stack.metrics()
    with frozen(stack.info["pids"]["workers"][0]):
        calls = [
            asyncio.create_task(planner.negotiate(coder.name, needing(planner))) for _ in range(40)
        ]
        # More than the other worker's share, so some of these are retries.
        await eventually(lambda: sum(call.done() for call in calls) >= 32)
    grants = await asyncio.gather(*calls)

    def attempts():
        change = stack.metrics() - before
        return sum(n for key, n in change.items() if key[0] == "capneg_cache_lookups_total")

    await eventually(lambda: attempts() > len(grants))
    recorded = [record.grant_id for record in await stack.records(planner.name)]
    assert sorted(recorded) == sorted(grant.id for grant in grants)


async def test_without_redis_the_answer_is_unavailable_and_never_a_guess(stack, wire, coder):
    assert (await wire.send(wire.negotiation(coder.name, needing(wire))))["token"]
    with frozen(stack.info["pids"]["redis"]):
        reply = await wire.send(wire.negotiation(coder.name, needing(wire)))
    assert (reply["error"], reply["code"]) == ("unavailable", "redis_unavailable")


async def test_no_grant_is_issued_while_the_audit_refuses_its_record(stack, planner, coder):
    await planner.negotiate(coder.name, needing(planner))
    async with stack.store() as store:
        info = await store.jetstream.stream_info("capneg-decisions")
        await store.jetstream.update_stream(info.config.evolve(max_msgs=info.state.messages))
        try:
            with pytest.raises(capneg.Unavailable, match="maximum messages exceeded"):
                await planner.negotiate(coder.name, needing(planner), timeout=2)
        finally:
            await store.jetstream.update_stream(info.config)
    assert len(await stack.records(planner.name)) == 1


async def test_a_retry_succeeds_once_the_audit_has_room_again(stack, wire, coder):
    await wire.send(wire.negotiation(coder.name, needing(wire)))
    message = wire.negotiation(coder.name, needing(wire))
    async with stack.store() as store:
        info = await store.jetstream.stream_info("capneg-decisions")
        await store.jetstream.update_stream(info.config.evolve(max_msgs=info.state.messages))
        refused = await wire.send(message)
        await store.jetstream.update_stream(info.config)
    assert refused["code"] == "store_unavailable"
    assert (await wire.send(wire.again(message)))["token"]


async def test_closing_at_the_moment_that_nats_dies_raises_nothing(stack):
    (name,) = await stack.enrol("solo")
    agents = [await stack.connect(name) for _ in range(8)]
    pid = stack.info["pids"]["nats"]
    os.kill(pid, signal.SIGKILL)

    async def close_after(turns, agent):
        while agent._channel._bus.is_connected:
            await asyncio.sleep(0)
        for _ in range(turns):
            await asyncio.sleep(0)
        await agent.close()

    closing = (close_after(turns, agent) for turns, agent in enumerate(agents))
    assert await asyncio.gather(*closing, return_exceptions=True) == [None] * 8
    await eventually(lambda: pid not in stack.pids)
