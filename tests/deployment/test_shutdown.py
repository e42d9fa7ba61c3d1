"""When a machine shuts down, NATS may stop before its clients do."""

import asyncio

from capneg._nats import Bus
from capneg._tasks import end
from capneg_workers import INBOX
from tests.deployment.servers import HOST, stop
from tests.support.waiting import eventually


async def test_a_connection_that_is_shut_while_it_reconnects_leaves_no_task(site):
    (port,) = site.ports(1)
    site.set_up(f"nats://{HOST}:{port}", "redis://unused")
    nats, buses, before = site.nats(port), [Bus() for _ in range(12)], asyncio.all_tasks()
    for bus in buses:
        await bus.open(site.stack.operator.store, name="test", inbox=INBOX)
        bus.options["reconnect_time_wait"] = 0
    stop(nats)
    await eventually(lambda: all(bus.is_reconnecting for bus in buses))
    for bus in buses:
        await bus.shut()
    left = asyncio.all_tasks() - before
    await end(*left)
    assert not left


async def test_closing_at_the_moment_that_nats_dies_raises_nothing(site):
    (port,) = site.ports(1)
    site.set_up(f"nats://{HOST}:{port}", "redis://unused")
    nats = site.nats(port)
    (name,) = await site.stack.enrol("solo")
    agents = [await site.stack.connect(name) for _ in range(8)]
    nats.kill()

    async def close_after(turns, agent):
        while agent._channel._bus.is_connected:
            await asyncio.sleep(0)
        for _ in range(turns):
            await asyncio.sleep(0)
        await agent.close()

    closing = (close_after(turns, agent) for turns, agent in enumerate(agents))
    assert await asyncio.gather(*closing, return_exceptions=True) == [None] * 8
