"""How long a revocation takes to reach 20 guards on loopback.

The time runs from just before `revoke` is called until `check` has denied at every guard. It is an
upper bound: the guards share one event loop, and are asked only about once a millisecond.
"""

import asyncio
import sys
import time
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import capneg
from capneg_ops.bench.harness import (
    Measurement,
    Target,
    Testbed,
    run_on_uvloop,
    run_standalone,
    running_testbed,
)
from capneg_ops.bench.load import percentile

_GUARDS: Final = 20
_WORKERS: Final = 2
_USUAL_REVOCATIONS: Final = 500
_MOST_REVOCATIONS: Final = 10_000
_MOST_SECONDS: Final = 60
_POLL_SECONDS: Final = 0.001
_PATIENCE_SECONDS: Final = 30

_TOOLS: Final = {"tools": ["read_file"]}

RULE: Final = {"name": "reading", "match": {"provider": "guarded"}, "allow": _TOOLS}


class Sample(NamedTuple):
    """Milliseconds from the call of `revoke`."""

    acknowledged: float
    denied: float


class RevocationProbe(NamedTuple):
    """A requester, and the guards of the provider that it asks. Policy must have `RULE`."""

    holder: capneg.Agent
    guards: list[capneg.Guard]

    async def revoke_many(self, count: int, seconds: float) -> list[Sample]:
        samples: list[Sample] = []
        deadline = time.monotonic() + seconds
        while not samples or (len(samples) < count and time.monotonic() < deadline):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                samples.append(await _revoke_one(self.holder, self.guards))
        return samples


def measure(quick: bool) -> list[Measurement]:
    return [row_of(run_on_uvloop(_measure(3 if quick else _USUAL_REVOCATIONS)), "idle")]


async def start_probe(testbed: Testbed) -> RevocationProbe:
    await testbed.enrol(["holder", "guarded"])
    replicas = [await testbed.connect("guarded") for _ in range(_GUARDS)]
    await replicas[0].advertise({"agent": "guarded", **_TOOLS})
    return RevocationProbe(
        await testbed.connect("holder"), [await replica.guard() for replica in replicas]
    )


def row_of(samples: Sequence[Sample], circumstance: str) -> Measurement:
    denied = percentiles([sample.denied for sample in samples])
    return Measurement(
        name=f"p99 until {_GUARDS} guards deny a revoked grant, {circumstance}",
        unit="ms",
        value=denied["p99"],
        target=Target("at most", 50),
        details={
            "p50_ms": denied["p50"],
            "max_ms": denied["max"],
            "acknowledged_p99_ms": percentile([sample.acknowledged for sample in samples], 99),
            "revocations_count": len(samples),
        },
    )


def percentiles(values: Sequence[float]) -> dict[str, float]:
    ranks = {"p50": 50, "p99": 99, "max": 100}
    return {name: round(percentile(values, rank), 2) for name, rank in ranks.items()}


async def _measure(count: int) -> list[Sample]:
    async with running_testbed({"rules": [RULE]}, workers=_WORKERS) as testbed:
        return await (await start_probe(testbed)).revoke_many(count, _MOST_SECONDS)


async def _figures(count: int) -> dict[str, Any]:
    samples = await _measure(count)
    return {
        "guards": _GUARDS,
        "workers": _WORKERS,
        "revocations": len(samples),
        "acknowledged_ms": percentiles([sample.acknowledged for sample in samples]),
        "denied_ms": percentiles([sample.denied for sample in samples]),
    }


async def _revoke_one(holder: capneg.Agent, guards: Sequence[capneg.Guard]) -> Sample:
    grant = await holder.negotiate("guarded", {"agent": "holder", "require": _TOOLS})
    # A guard that is serving the grant has already verified its signature.
    for guard in guards:
        _check(guard, grant)

    async def revoke() -> float:
        await holder.revoke(grant.id)
        return time.perf_counter()

    started = time.perf_counter()
    ends = await asyncio.gather(revoke(), _until_denied(guards, grant))
    return Sample(*(1000 * (end - started) for end in ends))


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
    guard.check(grant.token, caller="holder", tool="read_file")


def _describe(figures: dict[str, Any]) -> str:
    lines = ["{revocations} revocations, {guards} guards, {workers} workers".format(**figures)]
    for title, key in (("revoke returns", "acknowledged_ms"), ("all guards deny", "denied_ms")):
        cells = (f"{name} {value:6.1f} ms" for name, value in figures[key].items())
        lines.append(f"{title:<18}{'   '.join(cells)}")
    return "\n".join(lines)


if __name__ == "__main__":
    _counts = range(1, _MOST_REVOCATIONS + 1)
    sys.exit(run_standalone(_figures, _describe, "revocations", _counts, _USUAL_REVOCATIONS))
