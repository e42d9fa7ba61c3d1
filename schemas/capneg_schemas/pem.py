# SHIM
# ruff: noqa
from capneg_schemas.signing import read_pem_key as read_key

__all__ = ["read_key"]
