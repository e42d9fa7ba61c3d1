# SHIM
# ruff: noqa
from capneg._gateway import CLIENT_FEATURES as CLIENT_FEATURES

__all__ = ["CLIENT_FEATURES"]
