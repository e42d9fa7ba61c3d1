"""What a negotiation costs as workers are added."""

import contextlib
from functools import partial
from typing import Final

from capneg_ops.bench.harness import Measurement, Target, running_testbed, show_step
from capneg_ops.bench.load import IN_FLIGHT, Series, interleave
from capneg_ops.bench.requesters import Requesters, requesting
from capneg_ops.bench.workload import Workload

_POOLS: Final = (1, 2, 4)
_WARMING: Final = 4
"""For each worker after the first. Then each has seen about 98% of the requests."""


async def measure(workload: Workload, quick: bool) -> list[Measurement]:
    """Each pool has its own stack, and as many agents for each worker, as a growing one would."""
    rounds, seconds, agents = (1, 0.2, 2) if quick else (4, 1.5, IN_FLIGHT)
    pools = {}
    async with contextlib.AsyncExitStack() as exits:
        for count in _POOLS:
            show_step(f"a pool of {count}, with {count * agents} agents")
            testbed = await exits.enter_async_context(
                running_testbed(workload.policy, workers=count)
            )
            await testbed.provide(workload.descriptor("coder"))
            client = await exits.enter_async_context(requesting(testbed, workload, count * agents))
            pools[count] = Series(testbed.pids, partial(client.call, Requesters.keep_busy, seconds))
            # Any worker may get a request, and its first sight of one is not the cached work.
            for _ in range(_WARMING * (count - 1)):
                await client.call(Requesters.turn_to, ["coder"])
        show_step("the pools in turn")
        await interleave(rounds, *pools.values())
    one = pools.pop(1)
    return [
        Measurement(
            name=f"the broker's CPU for a cached negotiation, {count} workers",
            unit="µs",
            value=pool.cpu_micros(),
            baseline="one worker",
            baseline_value=one.cpu_micros(),
            target=Target("at most", 1.1),
            details=pool.details() | one.details("baseline_"),
        )
        for count, pool in pools.items()
    ]
