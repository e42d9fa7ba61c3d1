"""Calls while NATS restarts, and a replica that starts among many holders."""

import asyncio

import pytest

from tests.calls.support import ALL, Work, outcome
from tests.deployment.servers import stop
from tests.recovery.deployment import Deployment
from tests.support.stack import running_stack
from tests.support.waiting import until

pytestmark = pytest.mark.environment


async def test_no_call_runs_twice_or_loses_an_item_when_nats_restarts(site):
    deployment = Deployment(site)
    deployment.add_worker()

    def restart():
        stop(site.processes[deployment.nats])
        site.start(deployment.nats, *site.processes[deployment.nats].args)

    async def read(items, seen):
        async for item in items:
            seen.append(item)
            await asyncio.sleep(0.01)

    async with site.pair() as (planner, coder):
        work, seen = Work(), []
        await coder.serve(work.functions, drain=0)
        grant = await planner.negotiate(coder.name, ALL)
        await grant.call("echo")
        await asyncio.to_thread(restart)
        assert await grant.call("echo", {"text": "between"}) == "between"

        call = await work.running(grant)
        stream = asyncio.create_task(read(grant.stream("ticks"), seen))
        await until(lambda: asyncio.sleep(0, seen))
        await asyncio.to_thread(restart)
        assert await grant.call("echo", {"text": "x" * 100_000}) == "x" * 100_000
        work.go.set()
        assert await outcome(call) in (grant.id, "replica_lost")
        assert work.started.empty()

        async def stream_goes_on_or_ends():
            return stream.done() or len(seen) > 500

        await until(stream_goes_on_or_ends)
        assert seen == list(range(1, len(seen) + 1))
        assert stream.cancel() or await outcome(stream) == "replica_lost"


async def test_a_replica_starts_among_a_thousand_holders(tmp_path):
    with running_stack(tmp_path) as stack:
        name, *holders = await stack.enrol("coder", *["planner"] * 1000)
        turns = asyncio.Semaphore(8)

        async def negotiate(holder):
            async with turns, stack.connect(holder, timeout=30) as agent:
                return await agent.negotiate(name, ALL)

        async def call(grant):
            async with turns, stack.connect(grant.holder) as agent:
                return await (await agent.accept(grant)).call("echo", {"text": grant.holder})

        async with stack.connect(name) as first:
            await first.serve(Work().functions)
            grants = await asyncio.gather(*map(negotiate, holders))
        async with stack.connect(name) as second:
            await second.serve(Work().functions)
            assert await asyncio.gather(*map(call, grants[::37])) == holders[::37]
