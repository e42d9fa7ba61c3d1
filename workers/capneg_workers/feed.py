# SHIM
# ruff: noqa
from capneg_workers import EventFeed as Feed

__all__ = ["Feed"]
