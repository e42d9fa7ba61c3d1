"""How long a revocation takes to reach 20 guards on loopback.

The time runs from just before `revoke` is called until `check` has denied at every guard. It is an
upper bound: the guards share one event loop, and are asked only about once a millisecond.
"""

import asyncio
import sys
import time
from collections.abc import Sequence
from typing import Any, Final, NamedTuple, Self

import capneg
from capneg_ops.bench.harness import (
    PATIENCE_SECONDS,
    Measurement,
    Testbed,
    run_standalone,
    running_testbed,
)
from capneg_ops.bench.load import Round, percentile
from capneg_ops.bench.storms import under_a_flood
from capneg_ops.bench.workload import Document, Workload

_GUARDS: Final = 20
_WORKERS: Final = 2
"""When it runs by itself."""
_USUAL_REVOCATIONS: Final = 500
_MOST_REVOCATIONS: Final = 10_000
_MOST_SECONDS: Final = 60
_POLL_SECONDS: Final = 0.001


class Sample(NamedTuple):
    """Milliseconds from the call of `revoke`."""

    acknowledged: float
    denied: float


class _Probe(NamedTuple):
    """A requester, and the guards of the provider that it asks."""

    holder: capneg.Agent
    guards: list[capneg.Guard]
    request: Document
    tool: str

    @classmethod
    async def start(cls, testbed: Testbed, workload: Workload) -> Self:
        await testbed.provide(workload.descriptor("coder"))
        await testbed.enrol(["planner"])
        guards = [await (await testbed.connect("coder")).guard() for _ in range(_GUARDS)]
        request = workload.whole_request("planner")
        return cls(await testbed.connect("planner"), guards, request, workload.plain_tools[0])

    async def revoke_many(self, count: int, seconds: float) -> list[Sample]:
        samples: list[Sample] = []
        deadline = time.monotonic() + seconds
        while not samples or (len(samples) < count and time.monotonic() < deadline):
            async with asyncio.timeout(PATIENCE_SECONDS):
                samples.append(await self._revoke_one())
        return samples

    async def _revoke_one(self) -> Sample:
        grant = await self.holder.negotiate("coder", self.request)
        # A guard that is serving the grant has already verified its signature.
        if any(self._is_revoked(guard, grant) for guard in self.guards):
            raise RuntimeError("a guard denies a grant that was not revoked")

        async def revoke() -> float:
            await self.holder.revoke(grant.id)
            return time.perf_counter()

        async def until_denied() -> float:
            # One guard at a time: polling all would starve their loop and flood the audit.
            for guard in self.guards:
                while not self._is_revoked(guard, grant):  # noqa: ASYNC110 (`check` is measured)
                    await asyncio.sleep(_POLL_SECONDS)
            return time.perf_counter()

        started = time.perf_counter()
        return Sample(
            *(1000 * (end - started) for end in await asyncio.gather(revoke(), until_denied()))
        )

    def _is_revoked(self, guard: capneg.Guard, grant: capneg.Grant) -> bool:
        try:
            guard.check(grant.token, caller=grant.holder, tool=self.tool)
        except capneg.Denied as denial:
            if denial.code != "revoked":
                raise
            return True
        return False


async def measure(workload: Workload, quick: bool) -> list[Measurement]:
    async with running_testbed(workload.policy) as testbed:
        probe = await _Probe.start(testbed, workload)

        async def revoke(seconds: float) -> Round:
            samples = await probe.revoke_many(_MOST_REVOCATIONS, seconds)
            return Round(seconds, [sample.denied for sample in samples])

        name = f"a revocation reaching {_GUARDS} guards"
        return [await under_a_flood(name, revoke, testbed, workload, quick)]


def percentiles(values: Sequence[float]) -> dict[str, float]:
    ranks = {"p50": 50, "p99": 99, "max": 100}
    return {name: round(percentile(values, rank), 2) for name, rank in ranks.items()}


async def _figures(count: int) -> dict[str, Any]:
    """With no flood."""
    workload = Workload(1)
    async with running_testbed(workload.policy, workers=_WORKERS) as testbed:
        samples = await (await _Probe.start(testbed, workload)).revoke_many(count, _MOST_SECONDS)
    return {
        "guards": _GUARDS,
        "workers": _WORKERS,
        "revocations": len(samples),
        "acknowledged_ms": percentiles([sample.acknowledged for sample in samples]),
        "denied_ms": percentiles([sample.denied for sample in samples]),
    }


def _describe(figures: dict[str, Any]) -> str:
    lines = ["{revocations} revocations, {guards} guards, {workers} workers".format(**figures)]
    for title, key in (("revoke returns", "acknowledged_ms"), ("all guards deny", "denied_ms")):
        cells = (f"{name} {value:6.1f} ms" for name, value in figures[key].items())
        lines.append(f"{title:<18}{'   '.join(cells)}")
    return "\n".join(lines)


if __name__ == "__main__":
    _counts = range(1, _MOST_REVOCATIONS + 1)
    sys.exit(run_standalone(_figures, _describe, "revocations", _counts, _USUAL_REVOCATIONS))
