# SHIM
# ruff: noqa
from capneg_schemas.documents import Rank as Rank
from capneg_schemas.documents import rank as rank

__all__ = ["Rank", "rank"]
