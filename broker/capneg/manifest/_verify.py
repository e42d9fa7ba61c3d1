# SHIM
# ruff: noqa
from capneg.manifest import check_signature as check_signature
from capneg.manifest import check_dates as check_dates

__all__ = ["check_signature", "check_dates"]
