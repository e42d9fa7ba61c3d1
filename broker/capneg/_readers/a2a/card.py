# SHIM
# ruff: noqa
from capneg._readers import read_card as read_card
from capneg._readers import card_skills as _skills
from capneg._readers import extension_entries as _extension_entries

__all__ = ["read_card", "_skills", "_extension_entries"]
