"""How long a revocation takes to reach 20 guards on loopback.

The time runs from just before `revoke` is called until `check` has denied at every guard. It is an
upper bound: the guards share one event loop, and are asked only about once a millisecond.
"""

import argparse
import asyncio
import contextlib
import json
import math
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

import capneg
from capneg_ops.commands._service import until_stopped
from capneg_ops.enrolment import enrol
from capneg_ops.output import Exit
from capneg_ops.stack.folder import Folder
from capneg_ops.stack.network import Exposure
from capneg_ops.stack.supervisor import running_stack
from capneg_schemas.convert import convert
from capneg_schemas.policy import Policy

_GUARDS: Final = 20
_WORKERS: Final = 2
_MOST_REVOCATIONS: Final = 10_000
_MOST_SECONDS: Final = 60
_POLL_SECONDS: Final = 0.001
_PATIENCE_SECONDS: Final = 30

_TOOLS: Final = {"tools": ["read_file"]}
_POLICY: Final = {"rules": [{"name": "reading", "allow": _TOOLS}]}


class _Sample(NamedTuple):
    """Milliseconds from the call of `revoke`."""

    acknowledged: float
    denied: float


def main() -> Exit:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--count", type=int, default=500, help="revocations (default: 500)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    arguments = parser.parse_args()
    if not 1 <= arguments.count <= _MOST_REVOCATIONS:
        parser.error(f"--count must be from 1 to {_MOST_REVOCATIONS}")

    samples: list[_Sample] = []
    with tempfile.TemporaryDirectory(prefix="capneg-bench-") as folder:
        measuring = _measure(Folder(Path(folder)), arguments.count, samples)
        if not asyncio.run(until_stopped(measuring)):
            return Exit.INTERRUPTED
    figures = {
        "guards": _GUARDS,
        "workers": _WORKERS,
        "revocations": len(samples),
        "acknowledged_ms": percentiles([sample.acknowledged for sample in samples]),
        "denied_ms": percentiles([sample.denied for sample in samples]),
    }
    print(json.dumps(figures) if arguments.json else _describe(figures))
    return Exit.SUCCESS


def percentiles(values: Sequence[float]) -> dict[str, float]:
    """By nearest rank, so that each figure is one that was measured."""
    ordered = sorted(values)
    ranks = {"p50": 50, "p99": 99, "max": 100}
    return {
        name: round(ordered[math.ceil(len(ordered) * rank / 100) - 1], 2)
        for name, rank in ranks.items()
    }


async def _measure(folder: Folder, count: int, samples: list[_Sample]) -> None:
    policy = convert(_POLICY, Policy, "the benchmark's policy")
    async with (
        running_stack(folder, policy, _WORKERS, Exposure()) as stack,
        contextlib.AsyncExitStack() as agents,
    ):
        enrolling = enrol(stack.operator, ["coder", "planner"], folder.agents, labels={})
        paths = {name: path async for name, path in enrolling}
        planner, *replicas = [
            await agents.enter_async_context(capneg.connect(paths[name]))
            for name in ["planner", *["coder"] * _GUARDS]
        ]
        await replicas[0].advertise({"agent": "coder", **_TOOLS})
        guards = [await replica.guard() for replica in replicas]

        deadline = time.monotonic() + _MOST_SECONDS
        while len(samples) < count and time.monotonic() < deadline:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                samples.append(await _revoke_one(planner, guards))


async def _revoke_one(planner: capneg.Agent, guards: Sequence[capneg.Guard]) -> _Sample:
    grant = await planner.negotiate("coder", {"agent": "planner", "require": _TOOLS})
    # A guard that is serving the grant has already verified its signature.
    for guard in guards:
        _check(guard, grant)

    async def revoke() -> float:
        await planner.revoke(grant.id)
        return time.perf_counter()

    started = time.perf_counter()
    ends = await asyncio.gather(revoke(), _until_denied(guards, grant))
    return _Sample(*(1000 * (end - started) for end in ends))


async def _until_denied(guards: Sequence[capneg.Guard], grant: capneg.Grant) -> float:
    # One guard at a time: polling all would starve their loop and flood the record of calls.
    for guard in guards:
        while not _is_revoked(guard, grant):  # noqa: ASYNC110 (`check` is what is measured)
            await asyncio.sleep(_POLL_SECONDS)
    return time.perf_counter()


def _is_revoked(guard: capneg.Guard, grant: capneg.Grant) -> bool:
    try:
        _check(guard, grant)
    except capneg.Denied as denial:
        if denial.code != "revoked":
            raise
        return True
    return False


def _check(guard: capneg.Guard, grant: capneg.Grant) -> None:
    guard.check(grant.token, caller="planner", tool="read_file")


def _describe(figures: dict[str, Any]) -> str:
    lines = ["{revocations} revocations, {guards} guards, {workers} workers".format(**figures)]
    for title, key in (("revoke returns", "acknowledged_ms"), ("all guards deny", "denied_ms")):
        cells = (f"{name} {value:6.1f} ms" for name, value in figures[key].items())
        lines.append(f"{title:<18}{'   '.join(cells)}")
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main())
