"""The worker's OpenTelemetry instruments, which Prometheus and OTLP both read."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Final, Literal, TypeVar

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import Histogram, Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader
from opentelemetry.sdk.resources import Resource
from prometheus_client import CollectorRegistry

from capneg._clock import now_millis
from capneg_schemas.records import Revocation
from capneg_schemas.wire import Report
from capneg_workers.telemetry import labels
from capneg_workers.telemetry.labels import OTHER, OutcomeLabels
from capneg_workers.telemetry.snapshot import MOST_NAMES, ArchiverFigures, Increments, bucket_of

MOST_RESULTS: Final = 2000
"""The most series of `capneg_outcomes_total`. Each label is bounded, but their product is large."""

_UNDECIDED: Final = ("invalid", "unavailable")
_OUTCOMES: Final = ("agreed", "partial", "rejected", *_UNDECIDED)
_BOUNDS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

K = TypeVar("K")


class Metrics:
    def __init__(self, resource: Resource, readers: Sequence[MetricReader] = ()) -> None:
        self.registry = CollectorRegistry()
        prometheus = PrometheusMetricReader(registry=self.registry, scope_info_enabled=False)
        self.provider = MeterProvider(
            [prometheus, *readers], resource, AlwaysOffExemplarFilter(), shutdown_on_exit=False
        )
        self._meter = self.provider.get_meter("capneg")
        self._outcome_series: set[OutcomeLabels] = set()
        self.served = 0
        self.increments = Increments()
        """Kept outside the SDK, so that the dashboard still works under `OTEL_SDK_DISABLED`."""

        self._negotiations = self._counter(
            "negotiations", "Authenticated negotiations, each once.", outcome=_OUTCOMES
        )
        self._outcomes = self._counter(
            "outcomes",
            "The same negotiations, in detail.",
            **dict.fromkeys(OutcomeLabels._fields, ()),
        )
        self._lookups = self._counter(
            "cache.lookups", "Look-ups in the decision cache.", result=("hit", "miss")
        )
        self._retries = self._counter(
            "retries", "Repeated attempts to negotiate.", reason=(*labels.RETRY_CAUSES, OTHER)
        )
        self._failures = self._counter(
            "unavailable_replies", "Messages answered as unavailable.", reason=labels.FAILURES
        )
        self._bad_messages = self._counter(
            "bad_messages",
            "Messages refused or dropped before any work.",
            reason=labels.BAD_MESSAGES,
        )
        self._limited = self._counter(
            "rate_limited", "Requests past a rate limit.", limit=("requester", "provider")
        )
        self._over_quota = self._counter(
            "over_quota", "Writes past an agent's storage quota.", purpose=labels.PURPOSES
        )
        self._shed = self._counter(
            "shed",
            "Messages that a busy worker did not serve.",
            lane=labels.LANES,
            reason=("deadline", "queue_full"),
        )
        self._calls = self._counter(
            "guard.calls",
            "The checks that guards have reported.",
            result=("allowed", "denied", "observed", "lost"),
        )
        self._authorizations = self._counter(
            "authorizations", "Answers to `authorize` messages.", result=labels.AUTHORIZATIONS
        )
        # Each series costs time at every collection, so only the one that alerts starts at zero.
        self._denials = self._counter(
            "guard.denials", "The checks that failed.", mode=["enforced"], reason=["unconfirmed"]
        )
        self._time_to_agreement = self._histogram(
            "time_to_agreement", "From the requester's first send to the grant, retries included."
        )
        self._phases = self._histogram("agreement_phase", "Time-to-agreement, in its two parts.")
        self._revocation_lag = self._histogram(
            "revocation_lag", "From storing a revocation to telling a guard."
        )
        self.audit_fill: float | None = None
        self._meter.create_observable_gauge(
            "capneg.audit.fill_ratio",
            [lambda _: [] if (fill := self.audit_fill) is None else [Observation(fill)]],
            description="How full the decision stream is. At 1, nothing can be granted.",
        )
        self.confirmations_waiting: int | None = None
        self._meter.create_observable_gauge(
            "capneg.confirmations.waiting",
            [lambda _: [] if (n := self.confirmations_waiting) is None else [Observation(n)]],
            description="The calls that wait for a person's answer. Every worker counts them all.",
        )
        self.archiver: ArchiverFigures | None = None
        for name, field, description in (
            ("archiver.age_seconds", "age", "Since the archiver last reported."),
            ("archiver.failing", "is_failing", "1 if its last report had an error, or else 0."),
            ("disk.free_bytes", "free", "Of the fullest disk that the archiver watches."),
            ("disk.size_bytes", "total", "Of the same disk."),
            ("disk.reserve_bytes", "reserve", "With no more than this free, nothing is granted."),
        ):
            self._meter.create_observable_gauge(
                f"capneg.{name}", [partial(self._observe_archiver, field)], description=description
            )

    def observe_breakers(self, read_states: Callable[[], Mapping[str, int]]) -> None:
        """`read_states` gives the state of each server's circuit breaker."""
        self._meter.create_observable_gauge(
            "capneg.breaker.state",
            [lambda _: [Observation(int(n), {"server": s}) for s, n in read_states().items()]],
            description="0 is closed, 1 half-open and 2 open.",
        )

    def observe_clock(self, read_skew: Callable[[], float]) -> None:
        self._meter.create_observable_gauge(
            "capneg.clock.skew_seconds",
            [lambda _: [Observation(read_skew())]],
            description="How far the worker's clock is ahead of NATS's.",
        )

    def count_negotiation(self, result: OutcomeLabels) -> None:
        if result.outcome in _UNDECIDED:
            is_limited = result.reason == "rate_limited"
            _add_one(self.increments.undecided, "limited" if is_limited else result.outcome)
        if len(self._outcome_series) >= MOST_RESULTS and result not in self._outcome_series:
            result = OutcomeLabels(result.outcome, OTHER, OTHER, OTHER, OTHER)
        self._outcome_series.add(result)
        self._negotiations.add(result.outcome)
        self._outcomes.add(*result)
        self.served += 1

    def record_agreement(self, *, exchange: float, decision: float) -> None:
        self._time_to_agreement.record(exchange + decision)
        self._phases.record(exchange, {"phase": "exchange"})
        self._phases.record(decision, {"phase": "decision"})
        _add_one(self.increments.latencies, bucket_of(exchange + decision))

    def count_lookup(self, *, hit: bool) -> None:
        self._lookups.add("hit" if hit else "miss")

    def count_retry(self, claimed_cause: str | None) -> None:
        self._retries.add(labels.among(labels.RETRY_CAUSES, claimed_cause))

    def count_failure(self, code: str, agent: str = "") -> None:
        self._failures.add(code)
        _add_one(self.increments.failures, code)
        if code in ("rate_limited", "overloaded", "busy"):
            agents = self.increments.limited if code == "rate_limited" else self.increments.shed
            if agent in agents or len(agents) < MOST_NAMES:
                _add_one(agents, agent)

    def count_bad_message(self, reason: str) -> None:
        self._bad_messages.add(reason)

    def count_limited(self, limit: Literal["requester", "provider"]) -> None:
        self._limited.add(limit)

    def count_over_quota(self, purpose: str) -> None:
        self._over_quota.add(purpose)

    def count_shed(self, lane: str, reason: Literal["deadline", "queue_full"]) -> None:
        self._shed.add(lane, reason)

    def count_authorization(self, result: str) -> None:
        known = result if result in labels.AUTHORIZATIONS else "denied"
        self._authorizations.add(known)

    def count_calls(self, report: Report) -> None:
        self._calls.add("lost", count=report.lost)
        kinds = Counter((call.denied, call.observed) for call in report.calls)
        for (code, observed), count in kinds.items():
            if code is None:
                self._calls.add("allowed", count=count)
            else:
                result, mode = ("observed", "observed") if observed else ("denied", "enforced")
                reason = labels.among(labels.DENIALS, code)
                self._calls.add(result, count=count)
                self._denials.add(mode, reason, count=count)

    def record_revocations(
        self, stage: Literal["pushed", "confirmed"], revocations: Iterable[Revocation]
    ) -> None:
        now = now_millis()
        for revocation in revocations:
            self._revocation_lag.record(max(0, now - revocation.time) / 1000, {"stage": stage})

    def _observe_archiver(self, field: str, _: object) -> list[Observation]:
        value = getattr(self.archiver, field, None)
        return [] if value is None else [Observation(float(value))]

    def _counter(self, name: str, description: str, **values: Iterable[str]) -> "_Counter":
        """It has these labels. Their series start at zero, so that `rate` sees the first event."""
        counter = _Counter(values)
        self._meter.create_observable_counter(
            f"capneg.{name}", [counter.observe], description=description
        )
        return counter

    def _histogram(self, name: str, description: str) -> Histogram:
        return self._meter.create_histogram(
            f"capneg.{name}", "s", description, explicit_bucket_boundaries_advisory=_BOUNDS
        )


class _Counter:
    """The SDK reads it when it collects, as an `add` of the SDK's costs thirty times as much."""

    def __init__(self, values: Mapping[str, Iterable[str]]) -> None:
        self._names = tuple(values)
        self._counts = dict.fromkeys(sorted(product(*values.values())), 0)

    def add(self, *values: str, count: int = 1) -> None:
        """With a value for each label, in their order."""
        self._counts[values] = self._counts.get(values, 0) + count

    def observe(self, _: object) -> list[Observation]:
        # A copy, as it runs on the collector's thread.
        counts = self._counts.copy().items()
        return [Observation(n, dict(zip(self._names, values, strict=True))) for values, n in counts]


def _add_one(counts: dict[K, int], key: K) -> None:
    counts[key] = counts.get(key, 0) + 1
