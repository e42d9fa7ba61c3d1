"""The figures over time. It does no I/O, is given the time, and takes what it counts in any order.

Decisions are counted from the audit alone. The workers' snapshots add what leaves no record.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Final, NamedTuple

from capneg_ops.dashboard.health import FAILING_SECONDS, SERVING, stoppage_of
from capneg_schemas.records import Epoch
from capneg_workers import MOST_NAMES, SILENT_SECONDS, MetricsSnapshot, quantile

_PERCENTILES: Final = {"p50": 0.5, "p95": 0.95, "p99": 0.99}
_TOP: Final = 8
_NO_REPORT: Final = "no_report"
_DECIDING: Final = "deciding"
"""A decision was stored in that second, and no snapshot says that a worker could serve."""
_LOST: Final = "lost"
"""The store may have lost what was reported of that second."""


class ChartRange(NamedTuple):
    step: int
    steps: int

    def numbers(self, now: float) -> range:
        """So many whole steps, and the one that is under way."""
        current = int(now // self.step)
        return range(current - self.steps, current + 1)

    def start(self, now: float) -> int:
        return self.numbers(now).start * self.step


RANGES: Final = {"5m": ChartRange(5, 60), "1h": ChartRange(60, 60), "24h": ChartRange(900, 96)}


class Decided(NamedTuple):
    """Of a refusal, `reason` is the code and the item of its first error."""

    outcome: str
    is_cached: bool
    reason: tuple[str, str] | None = None


@dataclass
class _Counts:
    outcomes: Counter[str] = field(default_factory=Counter)
    cached: Counter[bool] = field(default_factory=Counter)
    reasons: Counter[tuple[str, str | None]] = field(default_factory=Counter)
    """Agents choose the items, so past a bound a refusal is counted under its code alone."""
    latencies: Counter[int] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    limited: Counter[str] = field(default_factory=Counter)
    shed: Counter[str] = field(default_factory=Counter)

    def add(self, other: "_Counts") -> None:
        for name, counts in vars(other).items():
            vars(self)[name].update(counts)

    def summary(self, seconds: float) -> dict[str, Any]:
        # An agent that meets its own limit says nothing of how well the broker does.
        total = self.outcomes.total() - self.outcomes["limited"]
        granted = self.outcomes["agreed"] + self.outcomes["partial"]
        return {
            "negotiations": total,
            "outcomes": dict(self.outcomes),
            "success": _share(granted, total),
            "partial": _share(self.outcomes["partial"], total),
            "per_second": total / max(1, seconds),
            "failed_per_second": (total - granted) / max(1, seconds),
            "decisions": self.cached.total(),
            "cache_hits": _share(self.cached[True], self.cached.total()),
        } | {name: quantile(share, self.latencies) for name, share in _PERCENTILES.items()}

    def refusals(self) -> list[dict[str, Any]]:
        by_code = defaultdict[str, Counter[str | None]](Counter)
        for (code, item), count in self.reasons.items():
            by_code[code][item] = count
        rows: list[dict[str, Any]] = [
            {
                "code": code,
                "count": items.total(),
                "item": next((item for item, _ in items.most_common(2) if item), ""),
                "has_others": len(items) > 1,
            }
            for code, items in by_code.items()
        ]
        return sorted(rows, key=lambda row: (-row["count"], row["code"]))


class Traffic:
    def __init__(self, now: float) -> None:
        self._steps: dict[ChartRange, dict[int, _Counts]] = {span: {} for span in RANGES.values()}
        self._states: dict[int, str] = {}
        """For each second that is known: `SERVING`, `_DECIDING`, or why none could serve."""
        self._starts = {span: span.start(now) for span in RANGES.values()}
        self._first_decision = math.inf

    @property
    def horizon(self) -> int:
        """Nothing that is older is shown."""
        return min(self._starts.values())

    def advance(self, now: float) -> None:
        before = self.horizon
        self._starts = {span: span.start(now) for span in RANGES.values()}
        for span, steps in self._steps.items():
            self._steps[span] = {n: c for n, c in steps.items() if n >= span.numbers(now).start}
        if (horizon := self.horizon) != before:
            self._states = {s: state for s, state in self._states.items() if s >= horizon}

    def count_decision(self, decided: Decided, time: float) -> None:
        self._first_decision = min(self._first_decision, time)
        self._note(int(time), _DECIDING)
        for counts in self._counts_at(time):
            counts.outcomes[decided.outcome] += 1
            counts.cached[decided.is_cached] += 1
            if reason := decided.reason:
                has_room = reason in counts.reasons or len(counts.reasons) < MOST_NAMES
                counts.reasons[reason if has_room else (reason[0], None)] += 1

    def count_snapshot(self, snapshot: MetricsSnapshot, time: float) -> None:
        state, new = stoppage_of(snapshot.conditions_before) or SERVING, snapshot.increments
        # With a second to spare, as snapshots take unequal times to arrive.
        for second in range(int(time - snapshot.seconds) - 1, int(time - snapshot.doubted) + 1):
            self._note(second, state)
        for counts in self._counts_at(time):
            counts.outcomes.update(new.undecided)
            counts.latencies.update(new.latencies)
            counts.failures.update(new.failures)
            for agents, more in (counts.limited, new.limited), (counts.shed, new.shed):
                agents.update(more)
                if len(agents) > 2 * MOST_NAMES:
                    for agent, _ in agents.most_common()[MOST_NAMES:]:
                        del agents[agent]

    def over(self, span: ChartRange, now: float, since: float) -> dict[str, Any]:
        """A step in which nothing was up or tried is null. Rates leave out the time before
        `since`, when the broker had not yet run."""
        total, points = _Counts(), []
        since = min(since, self._first_decision)
        for number in span.numbers(now):
            counts = self._steps[span].get(number) or _Counts()
            total.add(counts)
            begin, end = max(number * span.step, since), min((number + 1) * span.step, now)
            seconds = range(number * span.step, (number + 1) * span.step)
            is_known = counts.outcomes or SERVING in map(self._states.get, seconds)
            points.append(counts.summary(end - begin) if is_known else None)
        start = span.start(now)
        return {
            "start": start,
            "step": span.step,
            "points": points,
            "total": total.summary(now - max(start, since)),
            "refusals": total.refusals()[:_TOP],
            "failures": total.failures.most_common(),
            "limited": total.limited.most_common(_TOP),
            "shed": total.shed.most_common(_TOP),
        }

    def outages(
        self, since: float, now: float, epochs: Sequence[Epoch] = (), *, state_now: str | None
    ) -> list[dict[str, Any]]:
        """The times in which no worker could grant, or none reported. The seconds for which
        snapshots are still to come are in `state_now`."""
        begin = math.ceil(since)
        states = [self._states.get(second) for second in range(begin, int(now) + 1)]
        told = next((n for n in range(len(states), 0, -1) if states[n - 1]), 0)
        states[told:] = [state_now] * (len(states) - told)
        for epoch in epochs:
            # The first snapshots that were lost told of the seconds before.
            first, last = epoch.lost_since // 1000 - SILENT_SECONDS, epoch.began // 1000
            lost = slice(max(0, first - begin), max(0, last + 1 - begin))
            states[lost] = [state or _LOST for state in states[lost]]
        found = []
        for state, seconds in groupby(states):
            end = begin + len(list(seconds))
            # The worker that then decided has yet to report these seconds, or was killed first.
            is_pending = self._states.get(end) == _DECIDING and end - begin <= SILENT_SECONDS
            if state not in (SERVING, _DECIDING, _LOST) and (state or not is_pending):
                found.append({"from": begin, "until": min(end, now), "cause": state or _NO_REPORT})
            begin = end
        return found

    def lately(self, now: float) -> list[list[str]]:
        """The reasons for failures, the agents limited and those shed, the commonest first."""
        span, recent = RANGES["5m"], _Counts()
        for number, counts in self._steps[span].items():
            if number * span.step > now - FAILING_SECONDS:
                recent.add(counts)
        tallies = recent.failures, recent.limited, recent.shed
        return [[name for name, _ in each.most_common()] for each in tallies]

    def _note(self, second: int, state: str) -> None:
        if state == SERVING or self._states.get(second) not in (SERVING, _DECIDING):
            self._states[second] = state

    def _counts_at(self, time: float) -> list[_Counts]:
        return [
            steps.get(number := int(time // span.step)) or steps.setdefault(number, _Counts())
            for span, steps in self._steps.items()
            if time >= self._starts[span]
        ]


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
