"""The metrics that workers publish every second, for the charts and the list of workers."""

import functools
import logging
import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from nats.aio.msg import Msg

from capneg_schemas.encoding import decode_stored
from capneg_schemas.errors import InvalidInput
from capneg_workers import FULL_AT, SNAPSHOT_SUBJECT, MetricsSnapshot, Store, Totals

_SILENT_SECONDS: Final = 5
_REMEMBERED_SECONDS: Final = 300
_MOST_WORKERS: Final = 1024
_FAILING_STEPS: Final = 4
_FAILURES_OF_AGENTS: Final = ("provider_absent", "handshake_timeout", "changed")
_PERCENTILES: Final = {"p50": 0.5, "p95": 0.95, "p99": 0.99}

_log = logging.getLogger("capneg.dashboard")


class ChartRange(NamedTuple):
    step: int
    steps: int

    @property
    def seconds(self) -> int:
        return self.step * self.steps


RANGES: Final = {"5m": ChartRange(5, 60), "1h": ChartRange(60, 60), "24h": ChartRange(900, 96)}


@dataclass
class _Counts:
    outcomes: Counter[str] = field(default_factory=Counter)
    lookups: Counter[str] = field(default_factory=Counter)
    within: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)

    def add(self, other: "_Counts") -> None:
        self.outcomes.update(other.outcomes)
        self.lookups.update(other.lookups)
        self.within.update(other.within)
        self.failures.update(other.failures)

    def summary(self, seconds: float) -> dict[str, Any]:
        total, agreed = self.outcomes.total(), self.outcomes["agreed"] + self.outcomes["partial"]
        return {
            "negotiations": total,
            "outcomes": dict(+self.outcomes),
            "failures": (+self.failures).most_common(),
            "success": _share(agreed, total),
            "per_second": total / max(1, seconds),
            "failed_per_second": (total - agreed) / max(1, seconds),
            "lookups": self.lookups.total(),
            "cache_hits": _share(self.lookups["hit"], self.lookups.total()),
        } | {name: quantile(q, self.within) for name, q in _PERCENTILES.items()}


class _LastReport(NamedTuple):
    figures: MetricsSnapshot
    time: float


class Traffic:
    """The workers' counters over time. It does no I/O, and is given the time."""

    def __init__(self, now: float) -> None:
        self._since = now
        self._workers: dict[str, _LastReport] = {}
        self._steps: dict[ChartRange, dict[int, _Counts]] = {span: {} for span in RANGES.values()}

    def record(self, figures: MetricsSnapshot, now: float) -> None:
        known = self._workers.pop(figures.run, None)
        if known:
            change = _change(known.figures.totals, figures.totals)
        elif figures.uptime < min(now - self._since, _REMEMBERED_SECONDS):
            change = _change(Totals(), figures.totals)
        else:
            # Its totals are from before the charts begin, or were counted before it was forgotten.
            change = _Counts()
        self._workers[figures.run] = _LastReport(figures, now)
        self._forget(now)
        for span, steps in self._steps.items():
            current = int(now // span.step)
            steps.setdefault(current, _Counts()).add(change)
            while (oldest := next(iter(steps))) <= current - span.steps:
                del steps[oldest]

    def over(self, span: ChartRange, now: float) -> dict[str, Any]:
        """A step in which no worker was heard is null: nothing is known of it."""
        current, steps = int(now // span.step), self._steps[span]
        numbers = range(current - span.steps + 1, current + 1)
        total, points = _Counts(), []
        for number in numbers:
            if counts := steps.get(number):
                total.add(counts)
            begin, end = max(number * span.step, self._since), min((number + 1) * span.step, now)
            # Workers report once a second, so whole seconds keep the newest rate from wavering.
            points.append(counts.summary(round(end - begin)) if counts else None)
        start = numbers.start * span.step
        return {
            "start": start,
            "step": span.step,
            "since": self._since,
            "points": points,
            "total": total.summary(now - max(start, self._since)),
        }

    def health(self, now: float) -> dict[str, Any]:
        """`causes` are the broker's own reasons for failing of late, the commonest first."""
        span, recent = RANGES["5m"], Counter[str]()
        for number, counts in self._steps[span].items():
            if number > now // span.step - _FAILING_STEPS:
                recent += counts.failures
        causes = [reason for reason, _ in recent.most_common() if reason not in _FAILURES_OF_AGENTS]
        up = (each for each, time in self._workers.values() if _state(each, now - time) == "up")
        fill = max((each.totals.audit_fill or 0 for each in up), default=0)
        if fill >= FULL_AT and "audit_full" not in causes:
            causes.append("audit_full")
        return {"causes": causes, "audit_fill": fill}

    def workers(self, now: float) -> list[dict[str, Any]]:
        self._forget(now)
        rows = [
            {
                "run": figures.run,
                "host": figures.host,
                "pid": figures.pid,
                "state": _state(figures, now - time),
                "uptime": figures.uptime,
                "heard": time,
                "negotiations": sum(figures.totals.outcomes.values()),
            }
            for figures, time in self._workers.values()
        ]
        return sorted(rows, key=lambda row: (row["state"] != "up", row["host"], row["pid"]))

    def _forget(self, now: float) -> None:
        """The workers are kept in the order in which they were last heard."""
        while self._workers:
            run, heard = next(iter(self._workers.items()))
            if len(self._workers) <= _MOST_WORKERS and now - heard.time <= _REMEMBERED_SECONDS:
                break
            del self._workers[run]


def quantile(share: float, within: Mapping[str, int]) -> float | None:
    """As Prometheus estimates it: spread evenly in its bucket, and at most the last bound."""
    buckets = sorted(_numbered(within.items()))
    if not (buckets and buckets[-1][1]):
        return None
    rank, lower, below = share * buckets[-1][1], 0.0, 0
    for bound, count in buckets:
        if count >= rank and math.isfinite(bound):
            return lower + (bound - lower) * (rank - below) / (count - below)
        if math.isfinite(bound):
            lower, below = bound, count
    return lower


def _numbered(buckets: Iterable[tuple[str, int]]) -> Iterable[tuple[float, int]]:
    for bound, count in buckets:
        try:
            yield float(bound), count
        except ValueError:
            continue


def _change(before: Totals, after: Totals) -> _Counts:
    return _Counts(
        _growth(before.outcomes, after.outcomes),
        _growth(before.lookups, after.lookups),
        _growth(before.within, after.within),
        _growth(before.failures, after.failures),
    )


def _growth(before: Mapping[str, int], after: Mapping[str, int]) -> Counter[str]:
    # Not Counter's subtraction, which would drop the empty buckets and so their bounds.
    return Counter({key: max(0, count - before.get(key, 0)) for key, count in after.items()})


def _state(figures: MetricsSnapshot, silence: float) -> str:
    return "stopped" if figures.is_last else "silent" if silence > _SILENT_SECONDS else "up"


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


async def follow_workers(store: Store) -> Traffic:
    """Subscribe to the workers' metrics, for as long as the store is open."""
    traffic = Traffic(time.time())
    warn_once = functools.lru_cache(8)(_log.warning)

    async def on_report(message: Msg) -> None:
        try:
            report = decode_stored(message.data, MetricsSnapshot, "a worker's figures")
        except InvalidInput as error:
            warn_once("%s", str(error))
        else:
            traffic.record(report, time.time())

    with store.reaching():
        await store.bus.subscribe(SNAPSHOT_SUBJECT, cb=on_report, pending_msgs_limit=4096)
        await store.bus.flush()
    return traffic
