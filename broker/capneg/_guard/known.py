# SHIM
# ruff: noqa
from capneg._client import VerifiedGrant as Verified

__all__ = ["Verified"]
