# SHIM
# ruff: noqa
from capneg_ops.admin.enrolment import enrol as enrol

__all__ = ["enrol"]
