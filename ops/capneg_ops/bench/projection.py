"""What 100,000 negotiations a second would take, if each cost what it was measured to cost."""

import math
from typing import Final, NamedTuple

from capneg_ops.bench.rows import Row

RATE: Final = 100_000

_LOAD: Final = 0.7
"""The part of a core that each process is planned to use."""


class Costs(NamedTuple):
    """Of one negotiation. CPU times are in microseconds."""

    worker: float
    redis: float
    nats: float
    append: float
    """The part of NATS's time that falls on the leader of the audit stream."""
    record_bytes: float


class AuditCap(NamedTuple):
    size_bytes: int
    age_seconds: float


def project(costs: Costs, cap: AuditCap) -> list[Row]:
    records = cap.size_bytes / costs.record_bytes
    # A cost below the resolution of the CPU clock reads as zero, and bounds nothing.
    serial = {"the audit's one leader": costs.append, "one provider's Redis shard": costs.redis}
    ceilings = {name: 1e6 / cost for name, cost in serial.items() if cost}
    ceilings["the audit's cap at its default retention"] = records / cap.age_seconds
    return [
        _needed("workers", costs.worker),
        _needed("Redis shards", costs.redis),
        _needed("NATS cores", costs.nats),
        Row(
            name=f"projected: the audit is full, at {RATE:,} a second, after",
            unit="s",
            value=records / RATE,
            details={
                "record_bytes": costs.record_bytes,
                "cap_gib": cap.size_bytes / (1 << 30),
                "kept_days": cap.age_seconds / 86400,
                "written_mb_per_s": RATE * costs.record_bytes / 1e6,
            },
        ),
        *(
            Row(name=f"projected: ceiling {place}, {name}", unit="/s", value=ceilings[name])
            for place, name in enumerate(sorted(ceilings, key=ceilings.__getitem__), start=1)
        ),
    ]


def _needed(what: str, micros: float) -> Row:
    cores = RATE * micros / 1e6
    return Row(
        name=f"projected: {what} for {RATE:,} a second",
        unit=what.split()[-1],
        value=max(1, math.ceil(cores / _LOAD)),
        details={"cpu_us": micros, "busy_cores": cores, "planned_load_percent": 100 * _LOAD},
    )
