# SHIM
# ruff: noqa
from capneg_ops.cli.mcp import connect as connect

__all__ = ["connect"]
