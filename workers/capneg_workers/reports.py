# SHIM
# ruff: noqa
from capneg_workers import read_reports as read_reports

__all__ = ["read_reports"]
