# SHIM
# ruff: noqa
from capneg_workers import Approvals as Approvals

__all__ = ["Approvals"]
