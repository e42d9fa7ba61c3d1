"""Run the parts of the benchmark, and report them as a table or as JSON."""

import contextlib
import importlib
import os
import platform
import re
import subprocess
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, Final

import msgspec
from msgspec import Struct

from capneg_ops.bench.harness import Measurement, run_on_uvloop
from capneg_ops.bench.workload import Workload
from capneg_ops.output import table
from capneg_ops.stack.servers import find_programs
from capneg_schemas.errors import Unavailable

_LIBRARIES: Final = ("capneg", "nats-py", "redis", "hiredis", "uvloop", "pynacl", "msgspec")
_PEERS: Final = ("agent-capability-negotiation", "biscuit-python", "fastmcp", "tenuo")

FORMAT: Final = 1
PEERS_HINT: Final = "install the extra `bench`: pip install -e '.[bench]' in the checkout"

_HEADING: Final = ("VALUE", "BASELINE", "RATIO", "TARGET", "")
_VERDICTS: Final = {True: "met", False: "MISSED", None: ""}
_WIDTH: Final = 100
_MOST_SECONDS: Final = 1800
"""For one part."""


class PartResult(Struct, frozen=True):
    part: str
    seconds: float
    rows: list[Measurement]
    error: str | None = None


def run_part(part: str, seed: int, quick: bool) -> PartResult:
    started = time.monotonic()
    try:
        # A peer may print, and standard output is for the report alone.
        with contextlib.redirect_stdout(sys.stderr):
            module = importlib.import_module(f"{__package__}.{part}")
            rows = run_on_uvloop(module.measure(Workload(seed), quick), _MOST_SECONDS)
    except Exception as error:  # noqa: BLE001 (the other parts still have their rows)
        return PartResult(part, time.monotonic() - started, [], _cause(error))
    return PartResult(part, time.monotonic() - started, rows)


def _cause(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return _cause(error.exceptions[0])
    if isinstance(error, ModuleNotFoundError):
        return f"{error}; {PEERS_HINT}"
    return str(error) or type(error).__name__


class Machine(Struct, frozen=True):
    """The hardware and the installed versions that a run's figures belong to."""

    processor: str
    cores: int
    memory_gib: float
    system: str
    versions: dict[str, str]


def this_machine() -> Machine:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    system = f"{platform.system()} {platform.release()}"
    return Machine(_processor(), cores, round(memory, 1), system, _versions())


def _processor() -> str:
    names = []
    with contextlib.suppress(OSError):
        names = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return str(names[0]) if names else platform.machine()


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    with contextlib.suppress(Unavailable):
        for program in find_programs():
            said = subprocess.run([program, "--version"], capture_output=True, check=False).stdout
            if found := re.search(rb"\d+(\.\d+)+", said):
                versions[Path(program).name] = found[0].decode()
    for name in (*_LIBRARIES, *_PEERS):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


class BenchReport(Struct, frozen=True):
    seed: int
    quick: bool
    machine: Machine
    results: list[PartResult]

    @property
    def rows(self) -> list[Measurement]:
        return [row for result in self.results for row in result.rows]

    def as_json(self) -> dict[str, Any]:
        parts = [
            {
                "name": result.part,
                "seconds": round(result.seconds, 1),
                "error": result.error,
                "rows": [
                    msgspec.to_builtins(row)
                    | {"ratio": row.ratio, "met": _verdict(row, self.quick)}
                    for row in result.rows
                ],
            }
            for result in self.results
        ]
        machine = msgspec.to_builtins(self.machine)
        run = {"seed": self.seed, "quick": self.quick}
        return {"format": FORMAT, **run, "machine": machine, "parts": parts}

    def lines(self) -> Iterator[str]:
        for result in self.results:
            yield from _describe(result, self.quick)
            yield ""
        verdicts = [_verdict(row, self.quick) for row in self.rows if row.target]
        unjudged = verdicts.count(None)
        counts = [] if self.quick else [f"{verdicts.count(True)} of {len(verdicts)} targets met"]
        counts += [f"{unjudged} of {len(verdicts)} targets not judged"] if unjudged else []
        if counts:
            yield f"{', '.join(counts)}."
        if self.quick:
            yield "With --quick the figures only show that each part runs."
        if any(row.baseline and row.baseline_value is None for row in self.rows):
            yield f"To compare with the peers that are missing, {PEERS_HINT}."
        machine = self.machine
        yield (
            f"{machine.processor}, {machine.cores} cores, {machine.memory_gib} GiB, "
            f"{machine.system}; seed {self.seed}"
        )
        yield from _listed(map("=".join, machine.versions.items()), "")


def figure(value: float) -> str:
    """Three significant digits, or all that come before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _verdict(row: Measurement, quick: bool) -> bool | None:
    return None if quick else row.is_met


def _describe(result: PartResult, quick: bool) -> Iterator[str]:
    if result.error:
        yield f"{result.part} FAILED: {result.error}"
        return
    heading = (result.part, *_HEADING)
    yield from table([heading, *(_cells(row, quick) for row in result.rows)], wrap=False)
    for row in result.rows:
        if row.details:
            yield f"    {row.name}:"
            details = (f"{key}={figure(value)}" for key, value in row.details.items())
            yield from _listed(details, " " * 6)


def _cells(row: Measurement, quick: bool) -> tuple[str, ...]:
    baseline = target = ""
    if row.baseline:
        theirs = row.baseline_value
        shown = "not measured" if theirs is None else _amount(theirs, row.unit)
        baseline = f"{shown} ({row.baseline})"
    if row.target:
        target = f"{row.target.kind} {_amount(row.target.bound, 'x' if row.baseline else row.unit)}"
    ratio = "" if row.ratio is None else _amount(row.ratio, "x")
    value = _amount(row.value, row.unit)
    return f"  {row.name}", value, baseline, ratio, target, _VERDICTS[_verdict(row, quick)]


def _amount(value: float, unit: str) -> str:
    return figure(value) + (unit if unit in ("/s", "%", "x") else f" {unit}")


def _listed(items: Iterable[str], indent: str) -> list[str]:
    options: dict[str, Any] = {"initial_indent": indent, "subsequent_indent": indent}
    return textwrap.wrap(", ".join(items), _WIDTH, break_on_hyphens=False, **options)
