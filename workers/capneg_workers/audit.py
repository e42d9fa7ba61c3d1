# SHIM
# ruff: noqa
from capneg_workers import read_records as read_records

__all__ = ["read_records"]
