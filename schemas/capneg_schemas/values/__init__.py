"""Strict parsers for the values that an argument rule can restrict, and for the rule's entries.

Each takes only what every common parser reads alike, so that a tool cannot read a value otherwise
than its check did. A value that does not parse raises ValueError, which never quotes the value.
"""

from capneg_schemas.values.addresses import Address, AddressSet, address_entry, parse_address
from capneg_schemas.values.commands import (
    WORD_PIECE,
    Command,
    CommandSet,
    command_entry,
    parse_command,
    text_of_piece,
)
from capneg_schemas.values.urls import Url, UrlEntry, UrlSet, parse_url, url_entry

__all__ = [
    "WORD_PIECE",
    "Address",
    "AddressSet",
    "Command",
    "CommandSet",
    "Url",
    "UrlEntry",
    "UrlSet",
    "address_entry",
    "command_entry",
    "parse_address",
    "parse_command",
    "parse_url",
    "text_of_piece",
    "url_entry",
]
