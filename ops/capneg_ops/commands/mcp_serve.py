# SHIM
# ruff: noqa
from capneg_ops.cli.mcp import served as served

__all__ = ["served"]
