# SHIM
# ruff: noqa
from capneg_workers import MAX_STALE_SECONDS as LEASE_SECONDS

__all__ = ["LEASE_SECONDS"]
