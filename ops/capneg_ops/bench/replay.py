"""The time and the memory that it takes to go through a long audit.

It negotiates the workload, and after a tenth of the records and after all, runs each command that
reads the whole audit, as a process whose peak memory the kernel reports.
"""

import asyncio
import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, Final

from capneg._environment import child_environment
from capneg_ops.bench.harness import CAPNEG, Measurement, run_standalone, running_testbed, show_step
from capneg_ops.bench.requesters import Requesters, requesting
from capneg_ops.bench.workload import REQUESTS_EACH, Workload
from capneg_ops.output import table

_SIZES: Final = range(100, 100_001)
_USUAL_RECORDS: Final = 10_000
_AGENTS: Final = 2

# A child's peak starts at the size of the process that forked it, so a small one stands between.
_METER: Final = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_maxrss, used.ru_utime + used.ru_stime, file=sys.stderr)
sys.exit(status)
"""


async def measure(workload: Workload, quick: bool) -> list[Measurement]:
    return [
        Measurement(
            name="capneg {command}, {records:,} records".format(**run),
            unit="s",
            value=run["seconds"],
            details={"cpu_s": run["cpu_seconds"], "peak_mib": run["peak_mib"]},
        )
        for run in await _measure(workload, _SIZES[0] if quick else _USUAL_RECORDS)
    ]


async def _measure(workload: Workload, count: int) -> list[dict[str, Any]]:
    rows, made = [], _AGENTS * REQUESTS_EACH
    async with running_testbed(workload.policy) as testbed:
        await testbed.provide(workload.descriptor("coder"))
        async with requesting(testbed, workload, _AGENTS) as client:
            for records in (count // 10, count):
                show_step(f"{records:,} records")
                await client.call(Requesters.negotiate_mixed, records - made, 2)
                rows += await asyncio.to_thread(_run_commands, testbed.folder.path, made := records)
    return rows


def _run_commands(folder: Path, count: int) -> list[dict[str, Any]]:
    candidate, export = folder / "policy.json", folder / f"{count}.jsonl"
    commands: list[tuple[str, list[str], dict[str, object]]] = [
        ("replay", ["--json"], {"records": count, "same": count}),
        ("policy test", [str(candidate), "--json"], {"records": count, "untested": 0}),
        ("audit verify", ["--json"], {"records": count, "intact": True}),
        ("audit export", ["--out", str(export)], {}),
    ]
    rows = []
    for name, flags, expected in commands:
        words = [sys.executable, "-c", _METER, *CAPNEG, *name.split(), *flags, "--dir", str(folder)]
        started, environment = time.perf_counter(), child_environment()
        done = subprocess.run(words, env=environment, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - started
        if done.returncode or any(json.loads(done.stdout)[k] != v for k, v in expected.items()):
            raise RuntimeError(f"capneg {name} went wrong:\n{done.stdout[:2000]}{done.stderr}")
        peak, cpu = map(float, done.stderr.split()[-2:])
        figures = {"seconds": round(seconds, 1), "cpu_seconds": round(cpu, 1)}
        figures["peak_mib"] = round(peak / (1 << (20 if sys.platform == "darwin" else 10)), 1)
        rows.append({"command": name, "records": count, **figures})
    return rows


def _describe(rows: list[dict[str, Any]]) -> str:
    cells = [list(rows[0]), *([str(value) for value in row.values()] for row in rows)]
    return "\n".join(table(cells, wrap=False))


if __name__ == "__main__":
    _measuring = partial(_measure, Workload(1))
    sys.exit(run_standalone(_measuring, _describe, "records", _SIZES, _USUAL_RECORDS))
