"""Everything that is stored carries `format`, which is read before anything else is."""

from typing import Final, TypeVar

import msgspec

from capneg_schemas.canonical import UNREADABLE
from capneg_schemas.errors import InvalidInput

FORMAT: Final = 1


class Stored(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT


class _Probe(msgspec.Struct):
    format: int


T = TypeVar("T", bound=Stored)


def decode_stored(data: bytes | str, kind: type[T], source: str) -> T:
    try:
        found = msgspec.json.decode(data, type=_Probe).format
        if found == FORMAT:
            return msgspec.json.decode(data, type=kind)
    except UNREADABLE as error:
        raise InvalidInput(f"is damaged, or not capneg's: {error}", source=source) from None
    problem = f"is {found}, but this capneg reads only format {FORMAT}; upgrade capneg"
    raise InvalidInput(problem, source=source, field="format")
