# SHIM
# ruff: noqa
from capneg_workers.store.redis import read_topology as read_group

__all__ = ["read_group"]
