"""What one agent's flood does to another agent, through one worker with its default limits."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Final

from capneg_ops.bench.crowds import Crowd, running_crowd
from capneg_ops.bench.harness import Measurement, Testbed, compared, running_testbed, show_step
from capneg_ops.bench.load import IN_FLIGHT, Round, Series, interleave
from capneg_ops.bench.requesters import Requesters, requesting
from capneg_ops.bench.workload import Workload

_TIMES_THE_PEAK: Final = 3
_BYSTANDER_RATE: Final = 200
_FLOODER: Final = "planner-flooding"


async def measure(workload: Workload, quick: bool) -> list[Measurement]:
    async with running_testbed(workload.policy) as testbed:
        await testbed.provide(workload.descriptor("coder"))
        async with requesting(testbed, workload, 1, prefix="planner-bystander") as bystander:

            async def ask(seconds: float) -> Round:
                return await bystander.call(Requesters.keep_pace, _BYSTANDER_RATE, seconds)

            name = f"a bystander at {_BYSTANDER_RATE} a second"
            return [await under_a_flood(name, ask, testbed, workload, quick)]


async def under_a_flood(
    name: str,
    work: Callable[[float], Awaitable[Round]],
    testbed: Testbed,
    workload: Workload,
    quick: bool,
) -> Measurement:
    """The p99 of the work, which takes its seconds, from a flood's start and in turn with none.

    `coder` must have advertised.
    """
    rounds, seconds, agents = (1, 0.2, 4) if quick else (5, 3, IN_FLIGHT)
    async with requesting(testbed, workload, agents) as many:
        rate = _TIMES_THE_PEAK * (await many.call(Requesters.keep_busy, seconds)).rate
    await testbed.enrol([_FLOODER])
    show_step(f"one agent floods with {rate:,.0f} a second")
    flood: dict[str, float] = {}
    async with running_crowd(testbed, workload) as crowd:

        async def during_a_flood() -> Round:
            await crowd.call(Crowd.flood, _FLOODER, "coder", rate)
            done = await work(seconds)
            flood.update(await crowd.call(Crowd.tally))
            await crowd.call(Crowd.pause)
            if not quick and flood["sent_per_s"] < 0.9 * rate:
                raise RuntimeError(f"the flood fell short of {rate:,.0f} a second: {flood}")
            return done

        series = partial(Series, testbed.pids)
        idle, flooded = await interleave(
            rounds, series(partial(work, seconds)), series(during_a_flood)
        )
    if "decided_per_s" not in flood:
        raise RuntimeError(f"the worker decided none of the flood's requests: {flood}")
    row = compared(f"{name} under a flood", flooded, "idle", idle, 3, rank=99)
    row.details.update({f"flood_{key}": value for key, value in flood.items()})
    return row
