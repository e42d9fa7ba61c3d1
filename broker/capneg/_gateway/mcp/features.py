# SHIM
# ruff: noqa
from capneg._gateway.mcp.protocol import CLIENT_FEATURES as CLIENT_FEATURES

__all__ = ["CLIENT_FEATURES"]
