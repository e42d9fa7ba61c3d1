# SHIM
# ruff: noqa
from capneg._readers import members as members

__all__ = ["members"]
