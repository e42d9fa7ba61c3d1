"""What a worker tells the dashboard: its state, and the figures that are not in the audit.

The dashboard imports this module, so it loads no telemetry library.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Final

from msgspec import Meta, Struct

from capneg_schemas.encoding import Stored

SILENT_SECONDS: Final = 10
"""A worker that runs and reaches JetStream stores a snapshot about twice in this time."""
MOST_DOUBTED_SECONDS: Final = 30
MOST_NAMES: Final = 64

_GROWTH: Final = 1.05
"""From one bucket of latency to the next, so that a percentile is within 2.5% at any scale."""
_LEAST_SECONDS: Final = 1e-6
_LAST_BUCKET: Final = 600

_Count = Annotated[int, Meta(ge=0, lt=1 << 53)]
_Bucket = Annotated[int, Meta(ge=0, le=_LAST_BUCKET)]
_Counts = Annotated[dict[str, _Count], Meta(max_length=MOST_NAMES)]
_Conditions = Annotated[tuple[str, ...], Meta(max_length=16)]


class ArchiverFigures(Struct, frozen=True):
    """`age` is the seconds since it last reported. The bytes are null unless that was lately."""

    age: float
    is_failing: bool
    free: int | None
    total: int | None
    reserve: int | None


class Increments(Struct, omit_defaults=True):
    """What has happened since the worker's last snapshot."""

    undecided: _Counts = {}
    """The negotiations that left no record, by outcome, or as `limited` if a limit ended them."""
    failures: _Counts = {}
    """The replies of `unavailable`, by reason."""
    limited: _Counts = {}
    """The replies of `rate_limited`, by agent."""
    shed: _Counts = {}
    """The replies of `overloaded` and `busy`, by agent."""
    latencies: dict[_Bucket, _Count] = {}
    """The agreements, by `bucket_of` their time to agreement."""


class MetricsSnapshot(Stored, frozen=True, kw_only=True):
    """It has no time of its own, as a worker's clock may be wrong. JetStream stamps it."""

    run: str
    """A random id of the process."""
    host: str
    port: int
    pid: int
    uptime: float
    seconds: Annotated[float, Meta(ge=0, le=SILENT_SECONDS + MOST_DOUBTED_SECONDS)]
    """The worker has been running, and in reach of JetStream, for so long before this."""
    doubted: Annotated[float, Meta(ge=0, le=MOST_DOUBTED_SECONDS)] = 0
    """In the last so many of them a server did not answer. The next snapshot covers them again, as
    only later is it known whether an outage had begun."""
    served: _Count = 0
    conditions: _Conditions = ()
    """What is wrong now."""
    conditions_before: _Conditions = ()
    """What was wrong during those seconds, as a change is told at once."""
    increments: Increments
    is_last: bool = False


def bucket_of(seconds: float) -> int:
    return min(_LAST_BUCKET, round(math.log(max(1, seconds / _LEAST_SECONDS), _GROWTH)))


def quantile(share: float, latencies: Mapping[int, int]) -> float | None:
    """The seconds that this share of the counts is at or under."""
    left = share * sum(latencies.values())
    for bucket in sorted(latencies):
        if (left := left - latencies[bucket]) <= 0:
            return _LEAST_SECONDS * _GROWTH**bucket
    return None
