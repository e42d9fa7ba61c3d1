"""The two ways to offer load: a fixed number in flight, and a fixed arrival rate."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Final, NamedTuple, TypeVar

from capneg_schemas.errors import Unavailable

IN_FLIGHT: Final = 64

_TICK_SECONDS: Final = 0.001

T = TypeVar("T")
Call = Callable[[], Awaitable[object]]


class Round(NamedTuple):
    seconds: float
    latencies: list[float]
    """Milliseconds, of each call. That of a failed one runs until it failed."""
    failed: int = 0

    @property
    def rate(self) -> float:
        return (len(self.latencies) - self.failed) / self.seconds


def percentile(values: Sequence[float], rank: float) -> float:
    """By nearest rank, so that it is a figure that was measured."""
    return sorted(values)[math.ceil(len(values) * rank / 100) - 1]


async def closed_loop(call: Call, in_flight: int, seconds: float) -> Round:
    """Each caller starts its next call when its last one ends. A failure is raised."""
    latencies: list[float] = []
    start = time.perf_counter()

    async def keep_calling() -> None:
        now = time.perf_counter()
        while True:
            await call()
            began, now = now, time.perf_counter()
            latencies.append(1000 * (now - began))
            if now >= start + seconds:
                return

    await asyncio.gather(*(keep_calling() for _ in range(in_flight)))
    return Round(time.perf_counter() - start, latencies)


async def for_each(items: Iterable[T], call: Callable[[T], Awaitable[object]]) -> None:
    left = iter(items)

    async def keep_calling() -> None:
        for item in left:
            await call(item)

    await asyncio.gather(*(keep_calling() for _ in range(IN_FLIGHT)))


async def open_loop(call: Call, rate: float, seconds: float) -> Round:
    """Latency runs from when a call was due, so a stall counts against all that it held up."""
    latencies: list[float] = []
    failed = 0
    start = time.perf_counter()

    async def timed(due: float) -> None:
        nonlocal failed
        try:
            await call()
        except Unavailable:
            failed += 1
        latencies.append(1000 * (time.perf_counter() - due))

    async with asyncio.TaskGroup() as calls:
        for number in range(max(1, round(rate * seconds))):
            due = start + number / rate
            await until(due)
            calls.create_task(timed(due))
    return Round(time.perf_counter() - start, latencies, failed)


async def until(due: float, clock: Callable[[], float] = time.perf_counter) -> None:
    # uvloop's timers count milliseconds, and a shorter sleep would spin.
    while (early := due - clock()) > 0:  # noqa: ASYNC110
        await asyncio.sleep(max(early, _TICK_SECONDS))
