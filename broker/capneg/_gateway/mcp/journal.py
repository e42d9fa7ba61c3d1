# SHIM
# ruff: noqa
from capneg._gateway import LocalLog as Journal

__all__ = ["Journal"]
