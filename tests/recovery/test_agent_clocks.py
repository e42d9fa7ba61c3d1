"""What an agent keeps going outlasts a clock that is wrong for a while, and a sleep."""

import asyncio
import contextlib
import itertools

import pytest

import capneg
from tests.client.test_lease import refusal_of
from tests.deployment.servers import agree
from tests.faults.clocks import MINUTE, Clock
from tests.recovery.deployment import next_grant
from tests.support.documents import needing, offering
from tests.support.guards import denial, verdict
from tests.support.relay import copy, relay_to
from tests.support.waiting import PATIENCE, eventually, take, until

pytestmark = pytest.mark.environment
DAY = 86400
WAYS = pytest.mark.parametrize("seconds", [DAY, -DAY])


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
async def join(deployment):
    async with contextlib.AsyncExitStack() as agents:

        async def connected(prefix, **options):
            (name,) = await deployment.stack.enrol(prefix)
            connecting = deployment.stack.connect(name, timeout=PATIENCE, **options)
            agent = await agents.enter_async_context(connecting)
            if prefix == "coder":
                await agent.advertise(offering(agent, "read_file"))
            return agent

        yield connected


def held_up(caplog, times):
    return lambda: caplog.text.count("events are held up") >= times


@WAYS
async def test_a_lease_and_events_wait_it_out_and_miss_nothing(join, clock, seconds, caplog):
    coder = await join("coder")
    with clock.applied():
        planner = await join("planner")
        other = await agree(planner, coder)
        heard = asyncio.create_task(take(planner.events(), 2))
        async with planner.lease(coder.name, needing(planner) | {"ttl": 600}) as lease:
            first = lease.grant
            with clock.wrong_by(seconds):
                await eventually(held_up(caplog, 1))
                with pytest.raises(capneg.InvalidInput, match="check the clocks"):
                    await agree(planner, coder)
                with Clock().applied():
                    await coder.revoke(other)
            assert [(each.type, each.grant_id) for each in await heard] == [
                ("agreed", first.id),
                ("revoked", other.id),
            ]
            assert (await lease.current()).provider == coder.name
            await coder.advertise(offering(coder, "search"))
            await until(lambda: refusal_of(lease))


@WAYS
async def test_events_that_begin_under_a_wrong_clock_lose_none(join, clock, seconds, caplog):
    coder, planner = await join("coder"), await join("planner")
    with clock.wrong_by(seconds):
        with clock.applied():
            heard = asyncio.create_task(take(coder.events(), 1))
        await eventually(held_up(caplog, 1))
        grant = await agree(planner, coder)
    assert [each.grant_id for each in await heard] == [grant.id]


@WAYS
async def test_an_order_that_was_given_meanwhile_ends_the_lease(join, clock, seconds, caplog):
    coder = await join("coder")
    guard = await coder.guard()
    with clock.applied():
        planner = await join("planner")
        async with planner.lease(coder.name, needing(planner) | {"ttl": 20}) as lease:
            first = lease.grant
            second = await next_grant(lease, first)
            with clock.wrong_by(seconds):
                await eventually(held_up(caplog, 1))
                with Clock().applied():
                    await coder.revoke(first, "enough")
            assert "enough" in str(await asyncio.wait_for(lease.wait(), PATIENCE))
    await denial(guard, second)


async def test_a_clock_that_is_set_back_revives_no_expired_grant(join, clock):
    coder = await join("coder")
    with clock.applied():
        planner = await join("planner")
        async with planner.lease(coder.name, needing(planner) | {"ttl": 2}) as lease:

            async def gap():
                try:
                    return not lease.grant
                except capneg.Unavailable as error:
                    return "check the clocks" in str(error)

            with clock.wrong_by(-DAY):
                await until(gap)
            await lease.current()


@WAYS
async def test_a_provider_and_its_guard_go_on_and_lose_no_record(deployment, join, clock, seconds):
    planner = await join("planner")
    with clock.applied():
        coder = await join("coder")
        await coder.advertise(offering(coder, "read_file", ttl=2))
        guard = await coder.guard(max_silence=2)
    grant = await agree(planner, coder)

    async def is_absent():
        try:
            await planner.negotiate(coder.name, needing(planner), timeout=1)
        except capneg.Unavailable as error:
            return error.code == "provider_absent"

    with clock.wrong_by(seconds):
        verdict(guard, grant, tool="meanwhile")
        await until(is_absent)
    await denial(guard, await agree(planner, coder), "allowed")
    await guard.close()
    assert guard.lost_calls == 0
    assert (await deployment.stack.calls(coder.name))[0].items == ("tool:meanwhile",)


async def test_an_approval_that_meets_a_wrong_clock_is_no_refusal(deployment, join, clock):
    planner, asked, may_answer = await join("planner"), asyncio.Event(), asyncio.Event()

    async def approve(_):
        asked.set()
        return await may_answer.wait()

    with clock.applied():
        coder = await join("coder")
        await coder.advertise(offering(coder, "read_file"), approve=approve)
    negotiation = asyncio.create_task(agree(planner, coder))
    await asked.wait()
    with clock.wrong_by(DAY):
        may_answer.set()
        # The answer is sent before this message is.
        await asyncio.sleep(0)
        with clock.applied(), pytest.raises(capneg.InvalidInput, match="check the clocks"):
            await coder.find(needing(coder))
    await negotiation


async def test_after_a_sleep_everything_goes_on_at_once_on_a_new_connection(
    deployment, join, clock
):
    """Every calendar but NATS's jumps, no timer does, and the old connections fall silent.

    A trap of nats-py: a connection that died while the machine slept is given up only after three
    pings. capneg probes it on waking."""
    connections, has_slept = itertools.count(), asyncio.Event()

    async def answer(from_server, to_client):
        copying = asyncio.create_task(copy(from_server, to_client))
        if next(connections) < 2:
            await has_slept.wait()
            copying.cancel()
            await asyncio.Future()
        await copying

    async def first_of(kind, events):
        return await anext(each.grant_id async for each in events if each.type == kind)

    async with relay_to(deployment.nats_url, answer) as url:
        with clock.applied():
            coder, planner = await join("coder", url=url), await join("planner", url=url)
            guard, request = await coder.guard(), needing(planner) | {"ttl": 55}
            expiring = asyncio.create_task(first_of("expiring", planner.events()))
            lone = await planner.negotiate(coder.name, request | {"ttl": 54})
            async with planner.lease(coder.name, request) as lease:
                first = lease.grant
                with (
                    deployment.clocks_wrong_by(MINUTE, *deployment.workers),
                    clock.wrong_by(MINUTE),
                ):
                    has_slept.set()
                    # Pings would take 10 s or more to give up, and the lease's timer 27 s.
                    async with asyncio.timeout(8):
                        grant = await next_grant(lease, first)
                        await denial(guard, grant, "allowed")
                        assert await expiring == lone.id
            await asyncio.gather(planner.close(), coder.close())
