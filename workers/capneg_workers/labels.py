# SHIM
# ruff: noqa
from capneg_workers.telemetry.labels import OutcomeLabels as Result

__all__ = ["Result"]
