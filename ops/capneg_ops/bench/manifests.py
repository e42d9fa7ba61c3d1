"""`capneg.manifest` against `agent-capability-negotiation`, in turn and on the same inputs.

No input is used twice, but for the manifest of a diff report: the peer compiles each new pattern
of a manifest, which would flatter us.
"""

import contextlib
import importlib
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from types import ModuleType
from typing import Any, Final

from capneg import manifest
from capneg_ops.bench.harness import Measurement, Target
from capneg_ops.bench.workload import Workload

_PEER: Final = "agent-capability-negotiation"
_KEY: Final = "the benchmark's key"
_ISSUED: Final = 1_800_000_000


async def measure(workload: Workload, quick: bool) -> list[Measurement]:
    (rounds, size), sides, rows = (1, 2) if quick else (15, 40), [manifest], []
    with contextlib.suppress(ImportError):
        sides.append(importlib.import_module(_PEER.replace("-", "_")))
    times: dict[str, dict[ModuleType, list[float]]] = {}
    for first in range(0, rounds * size, size):
        for side in sides:
            batch = [_calls(side, workload, serial) for serial in range(first, first + size)]
            for name in batch[0]:
                started = time.process_time()
                for calls in batch:
                    calls[name]()
                micros = 1e6 * (time.process_time() - started) / size
                times.setdefault(name, {}).setdefault(side, []).append(micros)
    for name, by_side in times.items():
        ours, *theirs = map(median, by_side.values())
        peer = theirs[0] if theirs else None
        rows.append(Measurement(f"manifest {name}", "µs", ours, _PEER, peer, Target("at most", 1)))
    return rows


def _calls(side: ModuleType, workload: Workload, serial: int) -> dict[str, Callable[[], Any]]:
    trees = [f"{root}/**" for root in workload.roots]
    own = [f"{root}/job-{serial}/**" for root in workload.roots]
    signed = {"scope": {"read": own}, "issued_at": _ISSUED, "secret_key": _KEY}
    create = partial(side.create_manifest, f"coder-{serial}", workload.tools, **signed)
    scope = {"read": trees, "forbid": ["/**/.env"]}
    offer = side.create_manifest("coder", workload.tools, scope=scope)
    needs = [*workload.tools, {"kind": "scope", "mode": "read", "patterns": own}]
    return {
        "create": create,
        "verify": partial(side.verify_manifest, create(), _KEY, now=_ISSUED),
        "tokenize": partial(side.tokenize_manifest, create(), _KEY),
        "diff report": partial(side.diff_report, offer, needs),
    }
