# SHIM
# ruff: noqa
from capneg._upstream import HttpUpstream as HttpUpstream

__all__ = ["HttpUpstream"]
