"""Load a file of any format: tell what it is, and hand it to that format's reader.

The manifest package is imported only for a file that may be a manifest, to keep start-up short.
"""

import functools
import os
import re
from collections.abc import Callable
from typing import Any, Final

from capneg._readers import (
    MAX_NAMES,
    MAX_YAML_OR_TOML_SIZE,
    Keys,
    Origin,
    ReadOptions,
    captured_messages,
    convert_file,
    find_card,
    from_card,
    from_mcp,
    is_capture,
    is_mcp,
    is_plainly_ours,
    likeliest_kind,
    parse,
    parse_with_types,
    read_text,
    resembles_ours,
    syntax_of,
    what_a_card_lacks,
)
from capneg_schemas.documents import Descriptor, agent_name, convert
from capneg_schemas.encoding import plain
from capneg_schemas.errors import InvalidInput

# Base64 that starts with an opening brace.
_TOKEN: Final = re.compile(r"\s*+e[wy][\w+/=\s-]{16,}+", re.ASCII)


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

    A request's `~` and relative patterns are made absolute.

    The result is plain data, ready for `decide`, `advertise` and `negotiate`.
    """
    data, source = _read_any(path, ReadOptions(agent, keys, secret_key))
    if isinstance(data, Descriptor):
        return plain(data)
    document = convert_file(data, likeliest_kind(data), path, source)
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
    on_tools: Callable[[list[Any]], None] | None = None,
) -> Descriptor:
    """Like `load`, for a file that must describe a provider.

    `default_secret_key` checks a manifest as `secret_key` does, but lets other formats pass.
    """
    options = ReadOptions(agent, keys, secret_key, default_secret_key, on_tools)
    data, source = _read_any(path, options)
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


def _read_any(path: str | os.PathLike[str], options: ReadOptions) -> tuple[Any, str]:
    """The Descriptor for a foreign file or the unchecked data of one of ours, and its name."""
    text, source = read_text(path)
    origin = Origin(source)
    as_ours = functools.cache(lambda: parse(text, source))
    if foreign := _read_foreign(text, as_ours, origin, options):
        return foreign, source
    data = as_ours()
    options.check_verifiable("one of capneg's own documents", origin)
    if options.agent is not None and isinstance(data, dict):
        data = data | {"agent": agent_name(options.agent, "agent")}
    return data, source


def _read_foreign(
    text: str, as_ours: Callable[[], Any], origin: Origin, options: ReadOptions
) -> Descriptor | None:
    if len(text) <= MAX_YAML_OR_TOML_SIZE and _TOKEN.fullmatch(text):
        from capneg.manifest import token_payload

        if (payload := token_payload(text)) is not None:
            return _from_manifest(payload, origin, options)
    if is_capture(text):
        return from_mcp(captured_messages(text, origin), origin, options)
    syntax = syntax_of(text, origin.source)
    if syntax == "toml" or (syntax == "yaml" and _is_own_yaml(as_ours())):
        return None
    data, *more = parse_with_types(text, origin.source)
    if more:
        # Only replies come several to a file. For the rest, `parse` says where the second starts.
        return from_mcp([data, *more], origin, options) if is_mcp([data, *more]) else None
    if is_plainly_ours(data):
        return None
    if isinstance(data, dict | list) and len(data) > MAX_NAMES:
        raise origin.error(f"has more than {MAX_NAMES:,} entries at its top level")
    if card := find_card(data):
        return from_card(card, origin, options)
    if is_mcp(data):
        return from_mcp(data, origin, options)
    return _read_remaining(data, origin, options)


def _is_own_yaml(data: object) -> bool:
    return not isinstance(data, dict | list) or is_plainly_ours(data)


def _read_remaining(data: Any, origin: Origin, options: ReadOptions) -> Descriptor | None:
    from capneg.manifest import is_manifest

    keys = data.keys() if isinstance(data, dict) else set()
    if "negotiation_id" in keys:
        raise origin.error("is a negotiation file, not a provider: name the provider's manifest")
    if keys and is_manifest(data):
        return _from_manifest(data, origin, options)
    if data == []:
        raise origin.error("is an empty list: no A2A agent card, and no catalogue of tools")
    if "mcpServers" in keys:
        raise origin.error(
            "is an MCP client's configuration, which lists no tools: "
            "ask the server itself with `capneg describe --mcp -- COMMAND`"
        )
    if resembles_ours(data):
        return None
    raise origin.error(
        f"is not an A2A agent card ({what_a_card_lacks(data)}), "
        "nor an MCP reply, a manifest or a descriptor (which has an 'agent')",
        code="unknown_format",
    )


def _from_manifest(data: dict[str, Any], origin: Origin, options: ReadOptions) -> Descriptor:
    from capneg.manifest import describe_manifest

    options.check_verifiable("a manifest", origin, by=options.secret_key)
    key = options.default_secret_key if options.secret_key is None else options.secret_key
    fields = describe_manifest(data, origin.source, secret_key=key, warn=origin.warn)
    return options.descriptor(fields, origin)
