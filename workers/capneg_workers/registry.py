# SHIM
# ruff: noqa
from capneg_workers import Registry as Registry

__all__ = ["Registry"]
