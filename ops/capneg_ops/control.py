# SHIM
# ruff: noqa
from capneg_ops.admin.control import controlling as controlling

__all__ = ["controlling"]
