# SHIM
# ruff: noqa
from capneg_workers import FULL_AT as FULL_AT
from capneg_workers import RESERVE as RESERVE
from capneg_workers import AuditCapacity as Room

__all__ = ["FULL_AT", "RESERVE", "Room"]
