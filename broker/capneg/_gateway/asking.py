# SHIM
# ruff: noqa
from capneg._gateway.requests import read_request as read_request

__all__ = ["read_request"]
