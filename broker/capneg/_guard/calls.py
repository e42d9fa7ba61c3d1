# SHIM
# ruff: noqa
from capneg._client import LONGEST_ITEM as LONGEST_ITEM
from capneg._client import MOST_ITEMS as MOST_ITEMS

__all__ = ["LONGEST_ITEM", "MOST_ITEMS"]
