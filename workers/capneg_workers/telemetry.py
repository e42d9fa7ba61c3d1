"""The worker's figures. Each is recorded once, and read by Prometheus and by OTLP alike.

A count is one addition to a dictionary, a small part of what an OpenTelemetry counter costs. The
instruments read the dictionaries when a reader collects, some of them summed over a label.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Final, Literal, get_args

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import NoOpMeter, Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics import Histogram as OtelHistogram
from opentelemetry.sdk.metrics.export import MetricReader
from opentelemetry.sdk.metrics.view import DropAggregation
from opentelemetry.sdk.resources import Resource
from prometheus_client import CollectorRegistry

from capneg._clock import now_millis
from capneg_schemas.messages import Report
from capneg_schemas.records import Revocation
from capneg_workers import labels
from capneg_workers.breaker import Breaker
from capneg_workers.figures import Totals
from capneg_workers.histograms import Histogram
from capneg_workers.labels import OTHER, Result, among

Ending = Literal["agreed", "partial", "rejected", "invalid", "unavailable"]
_Tally = Counter[tuple[str, ...]]

MOST_RESULTS: Final = 2000
"""Every label is bounded, but their product could still be large."""


class Telemetry:
    def __init__(self, resource: Resource, readers: Sequence[MetricReader] = ()) -> None:
        self.registry = CollectorRegistry()
        reader = PrometheusMetricReader(
            registry=self.registry,
            scope_info_enabled=False,
            preferred_aggregation={OtelHistogram: DropAggregation()},
        )
        self.provider = MeterProvider(
            [reader, *readers], resource, AlwaysOffExemplarFilter(), shutdown_on_exit=False
        )
        self._meter = self.provider.get_meter("capneg")
        self._is_exported = bool(readers)

        self._results: _Tally = Counter()
        self._observe("negotiations", "Authenticated negotiations, each once.", self._by_outcome)
        self._observe(
            "outcomes",
            "The same negotiations, in detail.",
            lambda: _series(self._results, Result._fields),
        )
        self._lookups = self._tally(
            "cache.lookups", "Look-ups in the decision cache.", result=("hit", "miss")
        )
        self._retries = self._tally(
            "retries", "Repeated attempts to negotiate.", reason=(*labels.RETRY_CAUSES, OTHER)
        )
        self._failures = self._tally(
            "unavailable_replies", "Messages answered as unavailable.", reason=labels.FAILURES
        )
        self._bad_messages = self._tally(
            "bad_messages",
            "Messages refused or dropped before any work.",
            reason=labels.BAD_MESSAGES,
        )
        self._limited = self._tally(
            "rate_limited", "Requests past a rate limit.", limit=("requester", "provider")
        )
        self._shed = self._tally(
            "shed",
            "Messages that a busy worker did not serve.",
            lane=labels.LANES,
            reason=("deadline", "queue_full"),
        )
        self._calls = self._tally(
            "guard.calls",
            "The checks that guards have reported.",
            result=("allowed", "denied", "observed", "lost"),
        )
        # Each series costs time at every collection, so only the one that alerts starts at zero.
        self._denials = self._tally(
            "guard.denials", "The checks that failed.", mode=["enforced"], reason=["unconfirmed"]
        )
        self._time_to_agreement = self._histogram(
            "time_to_agreement", "From the requester's first send to the grant, retries included."
        )
        self._phases = self._histogram(
            "agreement_phase", "Time-to-agreement, in its two parts.", "phase"
        )
        self._revocation_lag = self._histogram(
            "revocation_lag", "From storing a revocation to telling a guard.", "stage"
        )
        self.breakers: dict[str, Breaker] = {}
        self._meter.create_observable_gauge(
            "capneg.breaker.state",
            [
                lambda _: [
                    Observation(int(b.state), {"server": s}) for s, b in self.breakers.items()
                ]
            ],
            description="0 is closed, 1 half-open and 2 open.",
        )
        self.audit_fill: float | None = None
        self._meter.create_observable_gauge(
            "capneg.audit.fill_ratio",
            [lambda _: [] if (fill := self.audit_fill) is None else [Observation(fill)]],
            description="How full the decision stream is. At 1, nothing can be granted.",
        )

    def count_negotiation(self, result: Result) -> None:
        if len(self._results) >= MOST_RESULTS and result not in self._results:
            result = Result(result.outcome, OTHER, OTHER, OTHER, OTHER)
        self._results[result] += 1

    def record_agreement(self, *, exchange: float, decision: float) -> None:
        self._time_to_agreement.record(exchange + decision)
        self._phases.record(exchange, "exchange")
        self._phases.record(decision, "decision")

    def count_lookup(self, *, hit: bool) -> None:
        self._lookups["hit" if hit else "miss",] += 1

    def count_retry(self, claimed_cause: str | None) -> None:
        self._retries[among(labels.RETRY_CAUSES, claimed_cause),] += 1

    def count_failure(self, code: str) -> None:
        self._failures[code,] += 1

    def count_bad_message(self, reason: str) -> None:
        self._bad_messages[reason,] += 1

    def count_limited(self, limit: Literal["requester", "provider"]) -> None:
        self._limited[limit,] += 1

    def count_shed(self, lane: str, reason: Literal["deadline", "queue_full"]) -> None:
        self._shed[lane, reason] += 1

    def count_calls(self, report: Report) -> None:
        self._calls["lost",] += report.lost
        for call in report.calls:
            if call.denied is None:
                self._calls["allowed",] += 1
            else:
                mode = "observed" if call.observed else "enforced"
                self._calls["observed" if call.observed else "denied",] += 1
                self._denials[mode, among(labels.DENIALS, call.denied)] += 1

    def record_revocations(
        self, stage: Literal["pushed", "confirmed"], revocations: Iterable[Revocation]
    ) -> None:
        now = now_millis()
        for revocation in revocations:
            self._revocation_lag.record(max(0, now - revocation.time) / 1000, stage)

    def totals(self) -> Totals:
        """For the dashboard, each second. Collecting every series would cost far more."""
        outcomes: Counter[str] = Counter()
        for (outcome, *_), count in self._results.items():
            outcomes[outcome] += count
        lookups = {result: count for (result,), count in self._lookups.items()}
        within = self._time_to_agreement.within()
        failures = {reason: count for (reason,), count in self._failures.items() if count}
        return Totals(outcomes, lookups, within, failures, self.audit_fill)

    def _by_outcome(self) -> list[Observation]:
        totals = _zeros(get_args(Ending))
        for result, count in dict.copy(self._results).items():
            totals[result[:1]] += count
        return _series(totals, ["outcome"])

    def _tally(self, name: str, description: str, **values: Iterable[str]) -> _Tally:
        tally = _zeros(*values.values())
        self._observe(name, description, lambda: _series(tally, list(values)))
        return tally

    def _observe(self, name: str, description: str, read: Callable[[], list[Observation]]) -> None:
        self._meter.create_observable_counter(
            f"capneg.{name}", [lambda _: read()], description=description
        )

    def _histogram(self, name: str, description: str, label: str | None = None) -> Histogram:
        histogram = Histogram(name, description, label, self._meter if self._is_exported else None)
        if not isinstance(self._meter, NoOpMeter):
            self.registry.register(histogram)
        return histogram


def _zeros(*values: Iterable[str]) -> _Tally:
    """A series that starts at zero has a rate from its first event on."""
    return Counter(dict.fromkeys(sorted(product(*values)), 0))


def _series(tally: _Tally, names: Sequence[str]) -> list[Observation]:
    # Readers run in other threads, and a dictionary is copied in one step.
    counts = dict.copy(tally).items()
    return [Observation(count, dict(zip(names, key, strict=True))) for key, count in counts]
