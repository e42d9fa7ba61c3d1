# SHIM
# ruff: noqa
from capneg.engine import Kind as Kind
from capneg.engine import KINDS as KINDS
from capneg.engine import names_of as names_of
from capneg.engine import name_set as name_set
from capneg.engine import composed as composed
from capneg.engine import MergedRules as MergedRules

__all__ = ["Kind", "KINDS", "names_of", "name_set", "composed", "MergedRules"]
