# SHIM
# ruff: noqa
from capneg_workers import as_judged as as_judged
from capneg_workers import narrowed as narrowed

__all__ = ["as_judged", "narrowed"]
