# SHIM
# ruff: noqa
from capneg_ops.cli.check import run_check as run

__all__ = ["run"]
