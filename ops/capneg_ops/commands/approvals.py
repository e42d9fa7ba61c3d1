# SHIM
# ruff: noqa
from capneg_ops.cli.admin import run_approvals as approvals
from capneg_ops.cli.admin import run_approve as approve

__all__ = ["approvals", "approve"]
