"""Histograms of seconds, at a twentieth of what OpenTelemetry's cost for each value."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Final

from opentelemetry.metrics import Meter
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

BOUNDS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

_NAMES: Final = (*map(str, BOUNDS), "+Inf")


class Histogram(Collector):
    """Prometheus reads it directly. With a `meter`, each value also goes there, for OTLP."""

    def __init__(self, name: str, description: str, label: str | None, meter: Meter | None) -> None:
        self._name = f"capneg_{name}_seconds"
        self._description = description
        self._label = label
        self._series: dict[str, list[float]] = {}
        """For each value of the label: the count in each bucket, and then the sum."""
        self._exported = meter and meter.create_histogram(
            f"capneg.{name}", "s", description, explicit_bucket_boundaries_advisory=BOUNDS
        )

    def record(self, seconds: float, label: str = "") -> None:
        series = self._series.get(label) or self._series.setdefault(label, _empty())
        series[bisect_left(BOUNDS, seconds)] += 1
        series[-1] += seconds
        if self._exported:
            self._exported.record(seconds, {self._label: label} if self._label else None)

    def within(self) -> dict[str, int]:
        """How many values were at most each bound, in a histogram that has no label."""
        counts = accumulate(map(int, self._series.get("", _empty())[:-1]))
        return dict(zip((*map(str, BOUNDS), "inf"), counts, strict=True))

    def collect(self) -> Iterator[HistogramMetricFamily]:
        labels = [self._label] if self._label else []
        family = HistogramMetricFamily(self._name, self._description, labels=labels)
        # This runs in another thread, and a dictionary or a list is copied in one step.
        for label, series in self._series.copy().items():
            *counts, total = series
            family.add_metric([label], list(zip(_NAMES, accumulate(counts), strict=True)), total)
        if family.samples:
            yield family


def _empty() -> list[float]:
    return [0] * (len(_NAMES) + 1)
