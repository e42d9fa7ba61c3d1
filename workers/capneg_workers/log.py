# SHIM
# ruff: noqa
from capneg_workers import StreamEntry as Entry
from capneg_workers import StreamReader as Log
from capneg_workers import latest_values as latest_values

__all__ = ["Entry", "Log", "latest_values"]
