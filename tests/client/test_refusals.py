"""NATS refuses an honest agent for a while, as it does when it has the wrong accounts."""

import asyncio

import pytest

import capneg
from tests.support.documents import needing
from tests.support.relay import copy, relay_to
from tests.support.waiting import take, until

REFUSAL = b"-ERR 'Authorization Violation'\r\n"


@pytest.mark.environment
async def test_a_lease_and_events_outlast_it(stack, coder):
    links, is_refusing = [], False

    async def answer(from_server, to_client):
        to_client.write(await from_server.readline())
        if is_refusing:
            await from_server.readline()
            to_client.write(REFUSAL)
        else:
            links.append(to_client)
            await copy(from_server, to_client)

    async def is_refused():
        with pytest.raises(capneg.Unavailable) as failure:
            await planner.negotiate(coder.name, needing(planner), timeout=0.5)
        return "NATS refuses" in str(failure.value)

    (name,) = await stack.enrol("planner")
    async with (
        relay_to(stack.info["nats_url"], answer) as url,
        stack.connect(name, url=url) as planner,
        planner.lease(coder.name, needing(planner) | {"ttl": "2s"}) as lease,
    ):
        hearing = asyncio.create_task(take(planner.events(), 1))
        is_refusing = True
        for link in links:
            link.write(REFUSAL)
        await until(is_refused)
        first = lease.grant
        while planner._channel.clock.earliest() <= first.expires_at:
            await is_refused()
        is_refusing = False
        assert (await lease.current()).id != first.id
        assert await hearing
