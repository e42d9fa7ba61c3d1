"""What a negotiation costs as workers are added, and a worker's memory over a long run."""

import contextlib
from functools import partial
from typing import Final

from capneg_ops.bench.harness import Measurement, Target, running_testbed, show_step
from capneg_ops.bench.load import IN_FLIGHT, Series, interleave, resident_mb
from capneg_ops.bench.negotiation import MEMORY_TARGET
from capneg_ops.bench.requesters import Requesters, requesting
from capneg_ops.bench.workload import Workload

_POOLS: Final = (1, 2, 4)
_NEGOTIATIONS: Final = 120_000
_NEW_EVERY: Final = 3
_STEPS: Final = 20


async def measure_pools(workload: Workload, quick: bool) -> list[Measurement]:
    """Each pool has its own stack, and as many agents for each worker, as a growing one would."""
    rounds, seconds, agents = (1, 0.2, 2) if quick else (5, 1.5, IN_FLIGHT)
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
            await client.call(Requesters.keep_busy, seconds)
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


async def measure_memory(workload: Workload, quick: bool) -> list[Measurement]:
    (count, agents), sizes = (200, 4) if quick else (_NEGOTIATIONS, IN_FLIGHT), {}
    async with running_testbed(workload.policy) as testbed:
        await testbed.provide(workload.descriptor("coder"))
        worker, step = testbed.pids["worker-1"], count // _STEPS
        async with requesting(testbed, workload, agents) as client:
            for done in range(step, count + 1, step):
                await client.call(Requesters.negotiate_mixed, step, _NEW_EVERY)
                sizes[done] = resident_mb(worker)
                show_step(f"{done:,} negotiations: {sizes[done]:.1f} MB")
        peak = max(resident_mb(worker, peak=True), *sizes.values())
    name = f"a worker's peak memory over {count:,} negotiations"
    return [Measurement(name=name, unit="MB", value=peak, target=MEMORY_TARGET), growth_row(sizes)]


def growth_row(sizes: dict[int, float]) -> Measurement:
    """`sizes` has the memory after each number of negotiations.

    It is flat if the second half of the run, when the caches have filled, adds at most 5%.
    """
    count = max(sizes)
    return Measurement(
        name="its most in the second half of them",
        unit="MB",
        value=max(size for done, size in sizes.items() if done > count / 2),
        baseline="in the first",
        baseline_value=max(size for done, size in sizes.items() if done <= count / 2),
        target=Target("at most", 1.05),
        details={f"at_{done}_mb": size for done, size in list(sizes.items())[1::2]},
    )
