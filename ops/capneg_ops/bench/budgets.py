"""`guard.authorize` with budgets, in turn with a lone negotiation. One process makes both."""

import time
from functools import partial
from typing import Final

from capneg_ops.bench import workload
from capneg_ops.bench.harness import Measurement, Target, run_on_uvloop, running_testbed
from capneg_ops.bench.load import Round, Series, closed_loop, interleave

_DAILY: Final = {"tool": "tool_0", "calls": 1_000_000, "per": "1d"}
_TOTAL: Final = {"tool": "tool_0", "sum": "amount", "max": 100_000_000, "per": "30d"}
_CASES: Final[dict[str, tuple[list[workload.Document], int]]] = {
    "one budget": ([_DAILY], 1000),
    "three budgets": ([_DAILY, _TOTAL, {"calls": 1000}], 1000),
    "a budget so small that each call is synced": ([{"calls": 10}], 10),
}
"""The budgets, and after how many calls a new grant is taken, outside the timing."""


def measure(quick: bool) -> list[Measurement]:
    return run_on_uvloop(_measure(*((1, 0.05) if quick else (5, 0.75))))


async def _measure(rounds: int, seconds: float) -> list[Measurement]:
    async with running_testbed(workload.policy(), ["planner", "coder"]) as testbed:
        planner, coder = await testbed.connect("planner"), await testbed.connect("coder")
        await coder.advertise(workload.descriptor("coder"))
        guard, request = await coder.guard(), workload.request("planner")
        authorize = partial(
            guard.authorize, caller="planner", tool="tool_0", arguments={"amount": 19.99}
        )

        async def spend(budgets: list[workload.Document], calls: int) -> Round:
            latencies: list[float] = []
            start = time.perf_counter()
            while not latencies or time.perf_counter() < start + seconds:
                if len(latencies) % calls == 0:
                    grant = await planner.negotiate("coder", request | {"budgets": budgets})
                began = time.perf_counter()
                await authorize(grant.token)
                latencies.append(1000 * (time.perf_counter() - began))
            return Round(time.perf_counter() - start, latencies)

        series = partial(Series, {"worker": testbed.pids["worker-1"], "nats": testbed.pids["nats"]})
        negotiate = partial(closed_loop, lambda: planner.negotiate("coder", request), 1, seconds)
        await negotiate()
        cases = (series(partial(spend, *case)) for case in _CASES.values())
        alone, *spends = await interleave(rounds, series(negotiate), *cases)
        return [
            Measurement(
                name=f"p50 of authorize, {name}",
                unit="ms",
                value=ours.latency(50),
                baseline="a lone negotiation",
                baseline_value=alone.latency(50),
                target=Target("at most", 1.5),
                details={"p99_ms": ours.latency(99)} | ours.details() | alone.details("lone_"),
            )
            for name, ours in zip(_CASES, spends, strict=True)
        ]
