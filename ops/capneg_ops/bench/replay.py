"""The time and the memory that it takes to go through a long audit.

It records negotiations on a stack of its own. After a tenth of them, half and all, it runs each
command that reads the whole audit, as a process whose peak memory the kernel reports.
"""

import asyncio
import contextlib
import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, Final

import capneg
from capneg_ops.bench.harness import Measurement, run_standalone, running_testbed
from capneg_ops.bench.workload import Workload
from capneg_ops.output import progress, table

_FEWEST_RECORDS: Final = 100
_USUAL_RECORDS: Final = 10_000
_MOST_RECORDS: Final = 100_000
_AT_ONCE: Final = 8
_TOOLS: Final = ["read_file", "write_file", "search", "bash", "bash:git", "bash:rm", "deploy"]
_PATHS: Final = {"read": ["/project/**"]}
_PROTOCOLS: Final = [{"name": "mcp", "versions": ["2025-06-18", "2025-11-25"]}]
_OFFER: Final = {"protocols": _PROTOCOLS, "tools": _TOOLS[:4], "scope": _PATHS}
_RULES: Final = [
    {"name": "all", "allow": {"tools": ["*"], "scope": _PATHS}, "max_delegation_depth": 1},
    {"name": "baseline", "deny": {"tools": ["bash:rm"], "scope": ["/**/.env"]}},
]
_STRICTER: Final = {"name": "stricter", "deny": {"tools": ["search"], "scope": ["/project/1*"]}}

# A child's peak starts at the size of the process that forked it, so a small one stands between.
_METER: Final = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_maxrss, used.ru_utime + used.ru_stime, file=sys.stderr)
sys.exit(status)
"""


async def measure(_: Workload, quick: bool) -> list[Measurement]:
    count = _FEWEST_RECORDS if quick else _USUAL_RECORDS
    runs = await _measure(count)
    return [
        Measurement(
            name=f"capneg {last['command']}, {count:,} records",
            unit="s",
            value=last["seconds"],
            details={"cpu_s": last["cpu_seconds"]}
            | {
                f"peak_at_{each['records']}_mib": each["peak_mib"]
                for each in runs
                if each["command"] == last["command"]
            },
        )
        for last in runs
        if last["records"] == count
    ]


async def _measure(count: int) -> list[dict[str, Any]]:
    rows, agents = [], ["planner", "coder", "live"]
    async with running_testbed({"rules": _RULES}, agents, workers=2) as testbed:
        planner, coder, live = [await testbed.connect(name) for name in agents]
        await coder.advertise({"agent": "coder", **_OFFER})
        await live.advertise({"agent": "live", **_OFFER}, on_query=lambda _: {"tools": _TOOLS[:2]})
        for start, stop in pairwise((0, count // 10, count // 2, count)):
            numbers = iter(range(start, stop))
            with progress("recording") as advance:

                async def record(numbers: Iterator[int] = numbers) -> None:
                    parent = None
                    for number in numbers:
                        parent = await _negotiate(planner, number, parent) or parent
                        advance(number, count)

                await asyncio.gather(*(record() for _ in range(_AT_ONCE)))
            rows += await asyncio.to_thread(_run_commands, testbed.folder.path, stop)
    return rows


async def _negotiate(
    planner: capneg.Agent, number: int, parent: capneg.Grant | None
) -> capneg.Grant | None:
    """Returns a grant that can be delegated. One request in four is one of a few, and so cached."""
    seed = number % 20 if number % 4 == 0 else number
    rng = random.Random(seed)
    paths = {"read": [f"/project/{seed}/**"]}
    request = {
        "agent": "planner",
        "protocols": [{"name": "mcp"}],
        "require": {"tools": rng.sample(_TOOLS, 1)},
        "want": {"tools": rng.sample(_TOOLS, 3), "scope": paths},
        "ttl": "1h",
    }
    with contextlib.suppress(capneg.Rejected):
        if number % 10 == 1 and parent:
            await planner.delegate(parent, "coder", request | {"agent": "coder"})
        elif number % 10 == 3:
            await planner.negotiate("live", request)
        else:
            return await planner.negotiate("coder", request)
    return None


def _run_commands(folder: Path, count: int) -> list[dict[str, Any]]:
    candidate, export = folder / "candidate.json", folder / f"{count}.jsonl"
    candidate.write_text(json.dumps({"rules": [*_RULES, _STRICTER]}))
    commands: list[tuple[str, list[str], dict[str, object]]] = [
        ("replay", ["--json"], {"records": count, "same": count}),
        ("policy test", [str(candidate), "--json"], {"records": count, "untested": 0}),
        ("audit verify", ["--json"], {"records": count, "intact": True}),
        ("audit export", ["--out", str(export)], {}),
    ]
    rows = []
    for name, flags, expected in commands:
        words = [sys.executable, "-m", "capneg_ops", *name.split(), *flags, "--dir", str(folder)]
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", _METER, *words], capture_output=True, text=True, check=False
        )
        seconds = time.perf_counter() - started
        if done.returncode > 1 or (expected and expected.items() - _counts(done.stdout).items()):
            raise RuntimeError(f"capneg {name} went wrong:\n{done.stdout[:2000]}{done.stderr}")
        peak, cpu = map(float, done.stderr.split()[-2:])
        figures = {"seconds": round(seconds, 1), "cpu_seconds": round(cpu, 1)}
        figures["peak_mib"] = round(peak / (1 << (20 if sys.platform == "darwin" else 10)), 1)
        rows.append({"command": name, "records": count, **figures})
    return rows


def _counts(report: str) -> dict[str, int]:
    return {key: value for key, value in json.loads(report).items() if isinstance(value, int)}


def _describe(rows: list[dict[str, Any]]) -> str:
    cells = [list(rows[0]), *([str(value) for value in row.values()] for row in rows)]
    return "\n".join(table(cells, wrap=False))


if __name__ == "__main__":
    _sizes = range(_FEWEST_RECORDS, _MOST_RECORDS + 1)
    sys.exit(run_standalone(_measure, _describe, "records", _sizes, _USUAL_RECORDS))
