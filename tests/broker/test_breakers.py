"""A server falls silent, and comes back."""

import asyncio

import pytest

import capneg
from capneg._tasks import end
from capneg_workers.store.breaker import BreakerState, CircuitBreaker
from capneg_workers.store.layout import DECISIONS
from tests.support.documents import needing
from tests.support.processes import frozen
from tests.support.stack import OPEN_POLICY, running_stack
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("breakers")
    with running_stack(folder, OPEN_POLICY, "--workers", "1") as running:
        yield running


def state(stack, server):
    return stack.metrics()["capneg_breaker_state", server]


async def ask(wire, provider, times):
    asks = (wire.send(wire.negotiation(provider.name, needing(wire))) for _ in range(times))
    return {reply.get("code") for reply in await asyncio.gather(*asks)}


async def test_without_redis_grants_are_enforced_and_revoked(stack, wire, planner, coder):
    grant, guard = await planner.negotiate(coder.name, needing(planner)), await coder.guard()

    def is_allowed():
        try:
            guard.check(grant.token, caller=planner.name, tool="read_file")
        except capneg.Denied as denial:
            assert denial.code == "revoked"  # noqa: PT017 - it is polled
            return False
        return True

    with frozen(stack.info["pids"]["redis"]):
        assert await ask(wire, coder, 4) == {"redis_unavailable"}
        await eventually(lambda: state(stack, "redis") != BreakerState.CLOSED)
        assert await ask(wire, coder, 1) == {"redis_unavailable"}
        assert is_allowed()
        await planner.revoke(grant.id)
        await eventually(lambda: not is_allowed())
    await eventually(lambda: state(stack, "redis") == BreakerState.CLOSED)
    await planner.negotiate(coder.name, needing(planner))


async def test_a_full_audit_opens_no_breaker(stack, wire, planner, coder):
    grant = await planner.negotiate(coder.name, needing(planner))
    async with stack.store() as store:
        info = await store.jetstream.stream_info(DECISIONS)
        await store.jetstream.update_stream(info.config.evolve(max_msgs=info.state.messages))
        assert await ask(wire, coder, 8) == {"store_unavailable"}
        await planner.revoke(grant.id)
        await store.jetstream.update_stream(info.config)
    assert "JetStream does not answer" not in worker_log(stack)


@pytest.mark.environment
async def test_a_silent_audit_opens_the_breaker_for_negotiations_alone(stack, wire, coder):
    grant = await wire.send(wire.negotiation(coder.name, needing(wire)))
    async with stack.store() as store:
        info = await store.jetstream.stream_info(DECISIONS)
        await store.jetstream.update_stream(info.config.evolve(no_ack=True))
        try:
            assert await ask(wire, coder, 8) == {"store_unavailable"}
            reply = await wire.send(wire.message("revoke", grant_id=grant["id"], reason=""))
        finally:
            await store.jetstream.update_stream(info.config)
    assert reply["type"] == "done"
    await eventually(lambda: "JetStream answers again" in worker_log(stack))
    assert await ask(wire, coder, 1) == {None}


def worker_log(stack):
    return "".join(log.read_text() for log in (stack.folder / "logs").glob("worker-*.log"))


async def test_only_silences_in_a_row_open_it_and_only_its_trial_closes_it():
    breaker = CircuitBreaker("it", "down", lambda error: isinstance(error, OSError))
    answer = asyncio.Event()

    def fail(*errors):
        for error in errors:
            with pytest.raises(error), breaker.observing():
                raise error

    fail(OSError, OSError, ValueError, OSError, OSError)
    breaker.check()
    fail(OSError, ValueError)
    assert breaker.state is BreakerState.OPEN
    running = asyncio.create_task(breaker.run(answer.wait))
    await eventually(lambda: breaker.state is BreakerState.HALF_OPEN)
    with pytest.raises(capneg.Unavailable):
        breaker.check()
    answer.set()
    await eventually(lambda: breaker.state is BreakerState.CLOSED)
    await end(running)
