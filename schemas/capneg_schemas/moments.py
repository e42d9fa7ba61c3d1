# SHIM
# ruff: noqa
from capneg_schemas.documents import LAST_MOMENT as LAST
from capneg_schemas.documents import format_moment as spell

__all__ = ["LAST", "spell"]
