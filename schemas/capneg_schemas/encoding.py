"""JSON as capneg writes it: one spelling and one digest for a value, and a version on all that is
stored.
"""

import hashlib
from typing import Any, Final, Generic, NamedTuple, TypeVar

import msgspec

from capneg_schemas.errors import InvalidInput

UNREADABLE: Final = (msgspec.DecodeError, UnicodeError, RecursionError)
"""All that msgspec raises for bytes that it cannot decode."""

_ENCODER: Final = msgspec.json.Encoder(order="sorted")

T = TypeVar("T")

FORMAT: Final = 1


class Canonical(NamedTuple, Generic[T]):
    """A document, its JSON with sorted keys and no defaults, and the digest of that."""

    value: T
    json: bytes
    digest: str


def encode(value: object) -> bytes:
    return _ENCODER.encode(value)


def plain(value: object) -> dict[str, Any]:
    """A struct or a mapping as JSON data, with its keys in their own order."""
    return msgspec.json.decode(msgspec.json.encode(value), type=dict[str, Any])


def digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def canonical(value: T) -> Canonical[T]:
    data = encode(value)
    return Canonical(value, data, digest(data))


class Stored(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT


class _FormatOnly(msgspec.Struct):
    format: int


_Stored = TypeVar("_Stored", bound=Stored)


def format_of(data: bytes | str, source: str) -> int:
    return _decode(data, _FormatOnly, source).format


def decode_stored(
    data: bytes | str, kind: type[_Stored], source: str, formats: tuple[int, ...] = (FORMAT,)
) -> _Stored:
    if (found := format_of(data, source)) in formats:
        return _decode(data, kind, source)
    known = " and ".join(map(str, range(1, max(formats) + 1)))
    problem = f"is {found}, but this capneg reads only format {known}; upgrade capneg"
    raise InvalidInput(problem, source=source, field="format")


def _decode(data: bytes | str, kind: type[T], source: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except UNREADABLE as error:
        raise InvalidInput(f"is damaged, or not capneg's: {error}", source=source) from None
