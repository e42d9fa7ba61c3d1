# SHIM
# ruff: noqa
from capneg_ops.admin.replicas import set_replicas as set_replicas

__all__ = ["set_replicas"]
