# SHIM
# ruff: noqa
from capneg._client import Guard as Guard

__all__ = ["Guard"]
