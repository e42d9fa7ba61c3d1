"""One bare e-mail address."""

import re
from collections.abc import Iterable
from typing import Final, NamedTuple

_MAX_LENGTH: Final = 254
# RFC 5322 allows more. But `%` and `!` name another route, `=?` starts an encoded word, `|` and `/`
# name a program or a file, and a first `-` makes the address an option of sendmail's.
_LOCAL: Final = r"(?!-)[\w+'=&#-]++(?:\.[\w+'=&#-]++)*+"
_DOMAIN: Final = r"[A-Za-z0-9-]++(?:\.[A-Za-z0-9-]++)*+"
_ADDRESS: Final = re.compile(rf"({_LOCAL})@({_DOMAIN})", re.ASCII)
_ENTRY: Final = re.compile(rf"(\*|{_LOCAL})@({_DOMAIN})", re.ASCII)


class Address(NamedTuple):
    """In an entry, `local` may be `*`."""

    local: str
    domain: str


class AddressSet:
    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = frozenset(map(address_entry, entries))

    def includes(self, address: Address) -> bool:
        return address in self._entries or ("*", address.domain) in self._entries


def parse_address(text: str) -> Address:
    if len(text) > _MAX_LENGTH or not (found := _ADDRESS.fullmatch(text)):
        raise ValueError("is not exactly one bare address")
    return Address(found[1], found[2].lower())


def address_entry(text: str) -> Address:
    if len(text) > _MAX_LENGTH or not (found := _ENTRY.fullmatch(text)):
        raise ValueError(
            f"{text!r} is neither one bare address in ASCII nor *@DOMAIN; name each subdomain"
        )
    return Address(found[1], found[2].lower())
