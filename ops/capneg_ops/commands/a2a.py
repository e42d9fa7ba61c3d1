# SHIM
# ruff: noqa
from capneg_ops.cli.a2a import run_connect as connect
from capneg_ops.cli.a2a import run_serve as serve
from capneg_ops.process import start_logging as start_logging

__all__ = ["connect", "serve", "start_logging"]
