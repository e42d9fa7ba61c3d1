# SHIM
# ruff: noqa
from capneg._client import Grant as Grant

__all__ = ["Grant"]
