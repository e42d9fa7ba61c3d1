# SHIM
# ruff: noqa
from capneg_ops.cli.hook import run_hook as run

__all__ = ["run"]
