"""How the time of a decision grows with ten times the tools, the patterns or the policy's rules."""

import asyncio
import time
from dataclasses import replace
from itertools import count
from statistics import median
from typing import Final

from capneg_ops.bench.harness import Measurement, Target
from capneg_ops.bench.workload import Workload

_FACTOR: Final = 10
_SIZES: Final = {"tools": "tool_count", "patterns": "pattern_count", "rules": "rule_count"}
_SERIALS: Final = count()


async def measure(workload: Workload, quick: bool) -> list[Measurement]:
    rounds, requests = (1, 1) if quick else (7, 20)
    rows = []
    for what, field in _SIZES.items():
        usual = getattr(workload, field)
        loads = workload, replace(workload, **{field: usual * _FACTOR})
        turns = [[_micros(load, requests) for load in loads] for _ in range(rounds)]
        small, large = map(median, zip(*turns, strict=True))
        name, most = f"capneg.decide, ten times the {what}", Target("at most", 12)
        rows.append(Measurement(name, "µs", large, f"{usual} {what}", small, most))
        await asyncio.sleep(0)
    return rows


def _micros(workload: Workload, number: int) -> float:
    """The CPU time to decide a request that has not been seen."""
    requests = [workload.request("planner", next(_SERIALS)) for _ in range(number)]
    start = time.process_time()
    for request in requests:
        workload.outcome(request)
    return 1e6 * (time.process_time() - start) / number
