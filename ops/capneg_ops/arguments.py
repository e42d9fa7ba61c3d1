# SHIM
# ruff: noqa
from capneg_ops.cli import build_parser as build_parser

__all__ = ["build_parser"]
