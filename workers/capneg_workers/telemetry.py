"""The worker's figures, kept with OpenTelemetry and read by Prometheus."""

from typing import Final, Literal, get_args

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.resources import Resource
from prometheus_client import CollectorRegistry

Ending = Literal["agreed", "partial", "rejected", "invalid", "unavailable"]

_BUCKETS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Telemetry:
    """Every label's value comes from this code, so no agent can make a new series."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        reader = PrometheusMetricReader(registry=self.registry, scope_info_enabled=False)
        resource = Resource.create({"service.name": "capneg-worker"})
        self._provider = MeterProvider([reader], resource, shutdown_on_exit=False)
        meter = self._provider.get_meter("capneg")
        self._negotiations = meter.create_counter(
            "capneg.negotiations", description="Authenticated negotiations, each counted once."
        )
        self._time_to_agreement = meter.create_histogram(
            "capneg.time_to_agreement",
            unit="s",
            description="From the requester's first send to the grant, retries included.",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )
        self._lookups = meter.create_counter(
            "capneg.cache.lookups", description="Look-ups in the decision cache."
        )
        self._bad_messages = meter.create_counter(
            "capneg.bad_messages", description="Messages refused or dropped before any work."
        )
        self._calls = meter.create_counter(
            "capneg.guard.calls", description="The checks that guards have reported."
        )
        # A series that starts at zero has a rate from its first event on.
        for outcome in get_args(Ending):
            self._negotiations.add(0, {"outcome": outcome})

    def count_negotiation(self, outcome: Ending) -> None:
        self._negotiations.add(1, {"outcome": outcome})

    def record_agreement(self, seconds: float) -> None:
        self._time_to_agreement.record(seconds)

    def count_lookup(self, *, hit: bool) -> None:
        self._lookups.add(1, {"result": "hit" if hit else "miss"})

    def count_bad_message(self, reason: str) -> None:
        self._bad_messages.add(1, {"reason": reason})

    def count_calls(self, allowed: int, denied: int, lost: int) -> None:
        for result, count in {"allowed": allowed, "denied": denied, "lost": lost}.items():
            self._calls.add(count, {"result": result})
