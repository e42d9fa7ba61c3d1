# SHIM
# ruff: noqa
from capneg._paths.checker import PathChecker as Reach

__all__ = ["Reach"]
