"""Read documents from files."""

import os
from difflib import SequenceMatcher
from typing import Any, TypeVar

import msgspec

from capneg._readers.files import read_text
from capneg._readers.syntax import parse
from capneg_schemas.canonical import plain
from capneg_schemas.convert import convert
from capneg_schemas.documents import Descriptor, Request
from capneg_schemas.policy import Policy

_Document = TypeVar("_Document", Descriptor, Request, Policy)


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read and check a descriptor, request or policy in YAML, JSON or TOML. `-` is standard input.

    The result is plain data, ready for `decide`, `advertise` and `negotiate`.
    """
    text, source = read_text(path)
    data = parse(text, source)
    document = convert(data, _likeliest_kind(data), source)
    # Only the keys that were written: the defaults of a request and a descriptor differ.
    written = {key: getattr(document, key) for key in data if not key.startswith("x-")}
    return plain(written)


def load_as(path: str | os.PathLike[str], kind: type[_Document]) -> _Document:
    text, source = read_text(path)
    return convert(parse(text, source), kind, source)


def _likeliest_kind(data: object) -> type[msgspec.Struct]:
    """The kind that knows most of the keys, misspelt ones included, so that errors fit."""
    keys = list(data)[:32] if isinstance(data, dict) else []
    keys = [key[:60] for key in keys if not key.startswith("x-")]

    def fit(kind: type[msgspec.Struct]) -> tuple[int, float]:
        known = kind.__struct_fields__
        unknown = [key for key in keys if key not in known]
        likeness = (max(SequenceMatcher(None, key, k).ratio() for k in known) for key in unknown)
        return -len(unknown), sum(likeness)

    kinds: list[type[msgspec.Struct]] = [Policy, Request, Descriptor]
    return max(kinds, key=fit)
