# SHIM
# ruff: noqa
from capneg._gateway.mcp.local import LocalLog as Journal

__all__ = ["Journal"]
