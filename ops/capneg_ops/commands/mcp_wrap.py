# SHIM
# ruff: noqa
from capneg_ops.cli.mcp import wrap as wrap

__all__ = ["wrap"]
