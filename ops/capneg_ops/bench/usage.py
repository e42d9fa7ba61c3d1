"""The CPU time and the memory of other processes: from /proc, or else from `ps`."""

import asyncio
import os
import re
import subprocess
import time
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Final

_PROC: Final = Path("/proc") if Path("/proc/self/stat").exists() else None
_LULL_SECONDS: Final = 0.1
_LONGEST_SETTLING: Final = 5


def cpu_seconds(pid: int) -> float:
    """In user and kernel mode, of all its threads."""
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


class Meter:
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

    def details(self, count: int, prefix: str = "") -> dict[str, float]:
        return {f"{prefix}{name}_cpu_us": cost for name, cost in self.micros_each(count).items()}

    def _read(self) -> dict[str, float]:
        return {name: cpu_seconds(pid) for name, pid in self._pids.items()}


def _ps(column: str, pid: int) -> str:
    return subprocess.check_output(["ps", "-o", f"{column}=", "-p", str(pid)], text=True).strip()
