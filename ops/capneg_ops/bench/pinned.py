"""The same requests, each for all ten tools, go to a small and a large provider in turn."""

from dataclasses import replace
from functools import partial
from typing import Final

from capneg_ops.bench.harness import Measurement, compared, running_testbed, show_step
from capneg_ops.bench.load import IN_FLIGHT, Series
from capneg_ops.bench.requesters import Requesters, requesting
from capneg_ops.bench.workload import Workload

_MANY_TOOLS: Final = 1000


async def measure(workload: Workload, quick: bool) -> list[Measurement]:
    rounds, seconds, agents = (1, 0.05, 4) if quick else (5, 1.5, IN_FLIGHT)
    workload = replace(workload, most_unasked=0)
    async with running_testbed(workload.policy) as testbed:
        await testbed.provide(workload.descriptor("coder"))
        await testbed.provide(workload.descriptor("coder-large", _MANY_TOOLS))
        async with requesting(testbed, workload, agents) as client:
            busy = partial(client.call, Requesters.keep_busy, seconds)
            small, large = (Series({"client": client.pid} | testbed.pids, busy) for _ in range(2))
            for number in range(1, rounds + 1):
                show_step(f"round {number} of {rounds}")
                for provider, series in (("coder", small), ("coder-large", large)):
                    await client.call(Requesters.turn_to, [provider])
                    await series.add_round()
    name = f"cached, {_MANY_TOOLS:,} pinned tools offered and {workload.tool_count} granted"
    return [compared(name, large, f"{workload.tool_count} offered", small, 0.8)]
