"""A worker's resident memory over 200,000 negotiations, of which half are distinct.

It is flat if the second half of the run, when the caches have filled, adds at most 5%.
"""

import time
from typing import Final

from capneg_ops.bench import workload
from capneg_ops.bench.actor import acting
from capneg_ops.bench.crowd import Crowd, names, setting_of
from capneg_ops.bench.negotiation import MEMORY_TARGET
from capneg_ops.bench.rows import Effort, Row, Target
from capneg_ops.bench.stage import run, say, staged
from capneg_ops.bench.usage import resident_mb

_NEGOTIATIONS: Final = 200_000
_REQUESTERS: Final = 20
_STEPS: Final = 20
_MOST_SECONDS: Final = 600


def measure(effort: Effort) -> list[Row]:
    return run(_measure(200 if effort.quick else _NEGOTIATIONS), _MOST_SECONDS)


async def _measure(count: int) -> list[Row]:
    planners, sizes = names("planner", _REQUESTERS), {}
    async with staged(workload.policy(), ["coder", *planners]) as stage:
        await (await stage.connect("coder")).advertise(workload.descriptor("coder"))
        worker, step = stage.pids["worker-1"], count // _STEPS
        async with acting(Crowd.start, *setting_of(stage)) as crowd:
            start = time.monotonic()
            for done in range(step, count + 1, step):
                await crowd.call(Crowd.negotiate_mixed, planners, "coder", step)
                sizes[done] = resident_mb(worker)
                say(f"{done:,} negotiations: {sizes[done]:.1f} MB")
            rate = count / (time.monotonic() - start)
        peak = max(resident_mb(worker, peak=True), *sizes.values())
    return [
        growth_row(sizes),
        Row(
            name=f"worker's peak resident memory over {count:,} negotiations",
            unit="MB",
            value=peak,
            target=MEMORY_TARGET,
            details={"negotiations_per_s": rate},
        ),
    ]


def growth_row(sizes: dict[int, float]) -> Row:
    """`sizes` has the memory after each number of negotiations."""
    count = max(sizes)
    return Row(
        name=f"worker's memory, most in the second half of {count:,}",
        unit="MB",
        value=max(size for done, size in sizes.items() if done > count / 2),
        baseline="in the first",
        baseline_value=max(size for done, size in sizes.items() if done <= count / 2),
        target=Target("at most", 1.05),
        details={f"at_{done}_mb": size for done, size in list(sizes.items())[1::2]},
    )
