# SHIM
# ruff: noqa
from capneg_schemas.scopes.patterns import MAX_ALTERNATIVES as MAX_ALTERNATIVES
from capneg_schemas.scopes import expand_braces as expand

__all__ = ["MAX_ALTERNATIVES", "expand"]
