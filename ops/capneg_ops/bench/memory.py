"""A worker's resident memory over a long run, in which every third request is new."""

from typing import Final

from capneg_ops.bench.harness import MEMORY_TARGET, Measurement, Target, running_testbed, show_step
from capneg_ops.bench.load import IN_FLIGHT, resident_mb
from capneg_ops.bench.requesters import Requesters, requesting
from capneg_ops.bench.workload import Workload

_NEGOTIATIONS: Final = 120_000
_NEW_EVERY: Final = 3
_STEPS: Final = 20


async def measure(workload: Workload, quick: bool) -> list[Measurement]:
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
