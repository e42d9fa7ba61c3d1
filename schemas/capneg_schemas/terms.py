# SHIM
# ruff: noqa
from capneg_schemas.documents import NONE as NONE
from capneg_schemas.documents import Term as Term
from capneg_schemas.documents import parse_term as parse_term

__all__ = ["NONE", "Term", "parse_term"]
