"""A file as a checked descriptor, request or policy."""

import os
from typing import Any, TypeVar

from capneg._readers.files import read_text
from capneg._readers.formats import likeliest_kind
from capneg._readers.providers import Keys, Reading, read_any
from capneg._readers.syntax import parse
from capneg_schemas.canonical import plain
from capneg_schemas.convert import convert
from capneg_schemas.documents import Descriptor, Request
from capneg_schemas.errors import InvalidInput
from capneg_schemas.policy import Policy

_Document = TypeVar("_Document", Descriptor, Request, Policy)


def load(
    path: str | os.PathLike[str],
    *,
    agent: str | None = None,
    keys: Keys | None = None,
    secret_key: str | None = None,
) -> dict[str, Any]:
    """Read and check a descriptor, request or policy in YAML, JSON or TOML. `-` is standard input.

    An A2A card, MCP replies or a manifest gives its descriptor, under the name `agent` if that is
    given. With `keys` (a JWKS, a JWK or a PEM file, or a list of them) the file must be a card that
    one of them signed, and with `secret_key` a manifest that it signed.

    The result is plain data, ready for `decide`, `advertise` and `negotiate`.
    """
    data, source = read_any(path, Reading(agent, keys, secret_key))
    if isinstance(data, Descriptor):
        return plain(data)
    document = convert(data, likeliest_kind(data), source)
    # Only the keys that were written: the defaults of a request and a descriptor differ.
    written = {key: getattr(document, key) for key in data if not key.startswith("x-")}
    return plain(written)


def load_provider(
    path: str | os.PathLike[str],
    *,
    agent: str | None = None,
    keys: Keys | None = None,
    secret_key: str | None = None,
    default_secret_key: str | None = None,
) -> Descriptor:
    """Like `load`, for a file that must describe a provider.

    `default_secret_key` checks a manifest as `secret_key` does, but lets other formats pass.
    """
    data, source = read_any(path, Reading(agent, keys, secret_key, default_secret_key))
    if isinstance(data, Descriptor):
        return data
    if data == {}:
        problem = "is not an A2A agent card, nor any other provider: it is an empty object"
        raise InvalidInput(problem, source=source, code="unknown_format")
    kind = likeliest_kind(data)
    foreign_keys = set(kind.__struct_fields__) - set(Descriptor.__struct_fields__)
    if isinstance(data, dict) and (telling := sorted(foreign_keys & data.keys())):
        what = kind.__name__.lower()
        problem = f"is a {what}, not a provider's descriptor: it has the key {telling[0]!r}"
        raise InvalidInput(problem, source=source)
    return convert(data, Descriptor, source)


def load_as(path: str | os.PathLike[str], kind: type[_Document]) -> _Document:
    text, source = read_text(path)
    return convert(parse(text, source), kind, source)
