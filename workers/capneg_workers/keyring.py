# SHIM
# ruff: noqa
from capneg_workers import KEYS as KEYS

__all__ = ["KEYS"]
