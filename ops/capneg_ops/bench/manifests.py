"""`capneg.manifest` against `agent-capability-negotiation`, in turn and on the same inputs.

No input is used twice, but for the manifest of a diff report: the peer compiles each new pattern
of a manifest, which would flatter us.
"""

import importlib
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, Final, NamedTuple

from capneg import manifest
from capneg_ops.bench.harness import Measurement, Target
from capneg_ops.bench.workload import Workload

_PEER: Final = "agent-capability-negotiation"
_TARGET: Final = Target("at most", 1)
_SECONDS: Final = 2
_BATCH: Final = 50
_KEY: Final = "the benchmark's key"
_ISSUED: Final = 1_800_000_000
_TOOLS: Final = [f"tool_{number}" for number in range(10)]
_TREES: Final = [f"/work/area-{number}/**" for number in range(3)]

_TimedCall = Callable[[], Any]


class _Comparison(NamedTuple):
    prepare: Callable[[ModuleType, int], _TimedCall]
    """The call to time, for an implementation and the number of an input."""
    comparable: Callable[[Any], object]
    """What of the answer is the same for both."""
    expected: object = None


async def measure(_: Workload, quick: bool) -> list[Measurement]:
    try:
        sides = [manifest, importlib.import_module(_PEER.replace("-", "_"))]
    except ImportError:
        sides = [manifest]
    all_met = (len(_TOOLS) + 1, 0, 0)
    works = {
        "create": _Comparison(_create, lambda made: made.to_dict()),
        "verify": _Comparison(_verify, tuple, (True, "valid")),
        "tokenize": _Comparison(_tokenize, str),
        "diff report": _Comparison(partial(_report, "/**/.env"), _counts, all_met),
    }
    return [_row(name, work, sides, quick) for name, work in works.items()]


def _row(name: str, work: _Comparison, sides: list[ModuleType], quick: bool) -> Measurement:
    first, *others = [work.comparable(work.prepare(side, 0)()) for side in sides]
    if any(answer != first for answer in others) or work.expected not in (None, first):
        raise RuntimeError(f"manifest {name} gave a wrong answer: {[first, *others]}")
    size = 2 if quick else _BATCH
    deadline = time.monotonic() + (0 if quick else _SECONDS)
    batches = []
    for start in itertools.count(1, size):
        serials = range(start, start + size)
        batches.append([_micros([work.prepare(side, n) for n in serials]) for side in sides])
        if time.monotonic() >= deadline:
            break
    ours, *theirs = map(statistics.median, zip(*batches, strict=True))
    return Measurement(
        name=f"manifest {name}",
        unit="µs",
        value=ours,
        baseline=_PEER,
        baseline_value=theirs[0] if theirs else None,
        target=_TARGET,
    )


def _micros(calls: list[_TimedCall]) -> float:
    """Of CPU, for one call."""
    started = time.process_time()
    for call in calls:
        call()
    return 1e6 * (time.process_time() - started) / len(calls)


def _create(side: ModuleType, serial: int) -> _TimedCall:
    tools = [*_TOOLS[1:], f"own_{serial}"]
    scope = {"read": [f"/work/job-{serial}/**", *_TREES[1:]]}
    options = {"scope": scope, "issued_at": _ISSUED, "secret_key": _KEY}
    return partial(side.create_manifest, f"coder-{serial}", tools, **options)


def _verify(side: ModuleType, serial: int) -> _TimedCall:
    return partial(side.verify_manifest, _create(side, serial)(), _KEY, now=_ISSUED)


def _tokenize(side: ModuleType, serial: int) -> _TimedCall:
    return partial(side.tokenize_manifest, _create(side, serial)(), _KEY)


def _report(forbid: str, side: ModuleType, serial: int) -> _TimedCall:
    made = side.create_manifest("coder", _TOOLS, scope={"read": _TREES, "forbid": [forbid]})
    patterns = [f"/work/area-{n}/job-{serial}/{end}" for n, end in enumerate(("**", "*.py", "a"))]
    needs = [*_TOOLS, {"kind": "scope", "mode": "read", "patterns": patterns}]
    return partial(side.diff_report, made, needs)


def _counts(report: Any) -> tuple[int, int, int]:
    return report.ok_count, report.warn_count, report.error_count
