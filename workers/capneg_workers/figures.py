# SHIM
# ruff: noqa
from capneg_workers import MetricsSnapshot as Figures
from capneg_workers import SNAPSHOT_SUBJECT as SUBJECT
from capneg_workers import Totals as Totals

__all__ = ["Figures", "SUBJECT", "Totals"]
