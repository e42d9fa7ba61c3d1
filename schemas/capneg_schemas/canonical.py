"""One spelling and one digest for each document, however it was written."""

import hashlib
import json
from typing import Any, Final, Generic, NamedTuple, TypeVar

import msgspec

from capneg_schemas.convert import convert
from capneg_schemas.errors import InvalidInput

UNREADABLE: Final = (msgspec.DecodeError, UnicodeError, RecursionError)
"""All that msgspec raises for bytes that it cannot decode."""

_ENCODER: Final = msgspec.json.Encoder(order="sorted")
_DECODER: Final = msgspec.json.Decoder(float_hook=str)

T = TypeVar("T")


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


def read_document(data: bytes, kind: type[T], source: str) -> Canonical[T]:
    return canonical(convert(parse_json(data, source), kind, source))


def parse_json(text: str | bytes, source: str) -> Any:
    """Read JSON with `1.10` kept as typed. A repeated key is an error, never a silent loss."""
    try:
        # What reads back byte for byte, as a client's documents do, has neither.
        if msgspec.json.encode(data := _DECODER.decode(text)) == text:
            return data
    except (*UNREADABLE, ValueError):
        pass
    try:
        return json.loads(text, parse_float=str, object_pairs_hook=_distinct)
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}"
    except ValueError as error:
        problem = str(error)
    except RecursionError:
        problem = "is nested too deeply"
    raise InvalidInput(problem, source=source)


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"duplicate key {key[:60]!r}")
        mapping[key] = value
    return mapping
