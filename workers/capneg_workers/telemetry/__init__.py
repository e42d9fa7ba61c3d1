"""Metrics, traces and logs. No decision depends on them."""

# SHIM: all that follows. `Telemetry` is `capneg_workers.telemetry.metrics.Metrics`.
from capneg._lazy import exports

__getattr__, __dir__ = exports(__name__, {"capneg_workers.telemetry.metrics": ["Telemetry"]})
