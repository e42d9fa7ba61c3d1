"""Offer load, at a fixed concurrency or a fixed rate, and measure its latency, CPU and memory."""

import asyncio
import base64
import math
import os
import re
import subprocess
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Final, NamedTuple, TypeVar

import nats
import nkeys
from nats.aio.client import Client

from capneg_schemas.credentials import BusAccess
from capneg_schemas.errors import Unavailable

IN_FLIGHT: Final = 64

_TICK_SECONDS: Final = 0.001

T = TypeVar("T")
Operation = Callable[[], Awaitable[object]]

_PROC: Final = Path("/proc") if Path("/proc/self/stat").exists() else None
_LULL_SECONDS: Final = 0.1
_LONGEST_SETTLING: Final = 5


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


async def closed_loop(call: Operation, in_flight: int, seconds: float) -> Round:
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


async def open_loop(call: Operation, rate: float, seconds: float) -> Round:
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
            await sleep_until(due)
            calls.create_task(timed(due))
    return Round(time.perf_counter() - start, latencies, failed)


async def sleep_until(due: float, clock: Callable[[], float] = time.perf_counter) -> None:
    # uvloop's timers count milliseconds, and a shorter sleep would spin.
    while (early := due - clock()) > 0:  # noqa: ASYNC110
        await asyncio.sleep(max(early, _TICK_SECONDS))


def cpu_seconds(pid: int) -> float:
    """In user and kernel mode, of all its threads: from /proc, or else from `ps`."""
    if _PROC is None:
        return clock_seconds(_ps("time", pid))
    fields = (_PROC / f"{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_mb(pid: int, *, peak: bool = False) -> float:
    """In millions of bytes. Without /proc there is no peak, and it is the present size."""
    if _PROC is None:
        kibibytes = _ps("rss", pid)
    else:
        status = (_PROC / f"{pid}/status").read_text()
        kibibytes = re.findall(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", status)[0]
    return int(kibibytes) * 1024 / 1e6


def clock_seconds(text: str) -> float:
    """Reads `[[DAYS-]HOURS:]MINUTES:SECONDS`."""
    units = zip(reversed(re.split("[-:]", text)), (1, 60, 3600, 86400), strict=False)
    return sum(float(number) * seconds for number, seconds in units)


async def settle(*pids: int) -> None:
    """Wait until they are nearly idle, so that work put off is not charged to the next round."""
    end = time.monotonic() + _LONGEST_SETTLING
    while time.monotonic() < end:
        before = sum(map(cpu_seconds, pids))
        await asyncio.sleep(_LULL_SECONDS)
        if sum(map(cpu_seconds, pids)) - before < _LULL_SECONDS / 4:
            return


class CpuMeter:
    """Adds up what named processes use inside each `async with`, and until they settle after it."""

    def __init__(self, pids: Mapping[str, int]) -> None:
        self._pids = pids
        self._seconds: Counter[str] = Counter()

    async def __aenter__(self) -> None:
        self._seconds.subtract(self._read())

    async def __aexit__(self, failure: object, *_: object) -> None:
        if failure is None:
            await settle(*self._pids.values())
            self._seconds.update(self._read())

    def micros_each(self, count: int) -> dict[str, float]:
        return {name: 1e6 * seconds / count for name, seconds in self._seconds.items()}

    def _read(self) -> dict[str, float]:
        return {name: cpu_seconds(pid) for name, pid in self._pids.items()}


def _ps(column: str, pid: int) -> str:
    return subprocess.check_output(["ps", "-o", f"{column}=", "-p", str(pid)], text=True).strip()


class Series:
    """Rounds of one load. Rate and latencies are medians of the rounds, and CPU times totals."""

    def __init__(self, pids: Mapping[str, int], run_round: Callable[[], Awaitable[Round]]) -> None:
        self._meter = CpuMeter(pids)
        self._run_round = run_round
        self._rounds: list[Round] = []

    async def add_round(self) -> None:
        async with self._meter:
            self._rounds.append(await self._run_round())

    @property
    def count(self) -> int:
        return sum(len(each.latencies) for each in self._rounds)

    @property
    def failed(self) -> int:
        return sum(each.failed for each in self._rounds)

    @property
    def rate(self) -> float:
        return median(each.rate for each in self._rounds)

    def latency(self, rank: float) -> float:
        return median(percentile(each.latencies, rank) for each in self._rounds)

    def cpu_micros(self, kind: str = "") -> float:
        """For one call, in all the processes whose names start so."""
        costs = self._meter.micros_each(self.count)
        return sum(cost for name, cost in costs.items() if name.startswith(kind))

    def details(self, prefix: str = "") -> dict[str, float]:
        rates = [each.rate for each in self._rounds]
        figures = {
            "calls_count": self.count,
            "failed_count": self.failed,
            "slowest_round_per_s": min(rates),
            "fastest_round_per_s": max(rates),
            "p50_ms": self.latency(50),
        }
        figures |= {f"{n}_cpu_us": us for n, us in self._meter.micros_each(self.count).items()}
        return {prefix + key: value for key, value in figures.items()}


async def interleave(rounds: int, *series: Series) -> tuple[Series, ...]:
    """Take the rounds in turn, so that a slow spell of the machine falls on all alike."""
    for _ in range(rounds):
        for each in series:
            await each.add_round()
    return series


async def connect_plain(access: BusAccess) -> Client:
    """nats-py as it comes, for the baselines and the load generators."""
    key = nkeys.from_seed(bytearray(access.seed.encode()))
    return await nats.connect(
        access.url,
        user_jwt_cb=access.jwt.encode,
        signature_cb=lambda nonce: base64.b64encode(key.sign(nonce.encode())),
    )
