"""Hand a file to the reader of its format. Each reader is imported only when it is needed."""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, Final, NamedTuple

from capneg._readers import events, formats
from capneg._readers.files import read_text
from capneg._readers.foreign import MAX_NAMES, Origin, spelled
from capneg._readers.json_text import MAX_MESSAGES, MAX_VALUES, parse_json_values
from capneg._readers.syntax import MAX_YAML_OR_TOML_SIZE, parse, parse_with_types, syntax_of
from capneg_schemas.convert import convert
from capneg_schemas.documents import Descriptor
from capneg_schemas.fields import agent_name
from capneg_schemas.names import derive_agent_name

KeySource = str | os.PathLike[str] | Mapping[str, Any]
Keys = KeySource | Sequence[KeySource]

# Base64 that starts with an opening brace.
_TOKEN: Final = re.compile(r"\s*+e[wy][\w+/=\s-]{16,}+", re.ASCII)


class Reading(NamedTuple):
    """What the user said about a provider: its name, and who must have signed for it."""

    agent: str | None = None
    keys: Keys | None = None
    secret_key: str | None = None
    default_secret_key: str | None = None

    def check_verifiable(self, what: str, origin: Origin, *, by: object = None) -> None:
        """Whoever gives a key expects a check, so swapping the format must not get round it."""
        if by is not None or (self.keys is None and self.secret_key is None):
            return
        given = "a secret key verifies only a manifest"
        if self.keys is not None:
            given = "public keys verify only an A2A card"
        raise origin.error(f"is {what}, but {given}", code="bad_signature")

    def descriptor(self, fields: dict[str, Any], origin: Origin) -> Descriptor:
        """`fields` has the provider's own name for itself, if any, under `agent`."""
        name = spelled(fields.get("agent")).strip()
        if self.agent is not None:
            name = agent_name(self.agent, "agent")
        elif not name:
            name = derive_agent_name(PurePath(origin.source).stem)
            origin.warn(f"states no name; assuming {name!r} (--agent gives another)")
        return convert(fields | {"agent": derive_agent_name(name)}, Descriptor, origin.source)


def read_any(path: str | os.PathLike[str], reading: Reading) -> tuple[Any, str]:
    """The Descriptor for a foreign file or the unchecked data of one of ours, and its name."""
    text, source = read_text(path)
    origin = Origin(source)
    as_ours = functools.cache(lambda: parse(text, source))
    if foreign := _read_foreign(text, as_ours, origin, reading):
        return foreign, source
    data = as_ours()
    reading.check_verifiable("one of capneg's own documents", origin)
    if reading.agent is not None and isinstance(data, dict):
        data = data | {"agent": agent_name(reading.agent, "agent")}
    return data, source


def _read_foreign(
    text: str, as_ours: Callable[[], Any], origin: Origin, reading: Reading
) -> Descriptor | None:
    if len(text) <= MAX_YAML_OR_TOML_SIZE and _TOKEN.fullmatch(text):
        from capneg.manifest._descriptor import token_payload

        if (payload := token_payload(text)) is not None:
            return _from_manifest(payload, origin, reading)
    if events.is_capture(text):
        return _from_mcp(_captured_messages(text, origin), origin, reading)
    syntax = syntax_of(text, origin.source)
    if syntax == "toml" or (syntax == "yaml" and _is_own_yaml(as_ours())):
        return None
    data, *more = parse_with_types(text, origin.source)
    if more:
        # Only replies come several to a file. For the rest, `parse` says where the second starts.
        return _from_mcp([data, *more], origin, reading) if formats.is_mcp([data, *more]) else None
    if formats.is_plainly_ours(data):
        return None
    if isinstance(data, dict | list) and len(data) > MAX_NAMES:
        raise origin.error(f"has more than {MAX_NAMES:,} entries at its top level")
    if card := formats.find_card(data):
        return from_card(card, origin, reading)
    if formats.is_mcp(data):
        return _from_mcp(data, origin, reading)
    return _read_remaining(data, origin, reading)


def _is_own_yaml(data: object) -> bool:
    return not isinstance(data, dict | list) or formats.is_plainly_ours(data)


def _read_remaining(data: Any, origin: Origin, reading: Reading) -> Descriptor | None:
    from capneg.manifest._descriptor import is_manifest

    keys = data.keys() if isinstance(data, dict) else set()
    if "negotiation_id" in keys:
        raise origin.error("is a negotiation file, not a provider: name the provider's manifest")
    if keys and is_manifest(data):
        return _from_manifest(data, origin, reading)
    if data == []:
        raise origin.error("is an empty list: no A2A agent card, and no catalogue of tools")
    if "mcpServers" in keys:
        raise origin.error(
            "is an MCP client's configuration, which lists no tools: "
            "ask the server itself with `capneg describe --mcp -- COMMAND`"
        )
    if formats.resembles_ours(data):
        return None
    raise origin.error(
        f"is not an A2A agent card ({formats.what_a_card_lacks(data)}), "
        "nor an MCP reply, a manifest or a descriptor (which has an 'agent')",
        code="unknown_format",
    )


def from_card(card: dict[str, Any], origin: Origin, reading: Reading) -> Descriptor:
    from capneg._readers.a2a import describe_card

    reading.check_verifiable("an A2A card", origin, by=reading.keys)
    return reading.descriptor(describe_card(card, origin, reading.keys), origin)


def _from_mcp(data: object, origin: Origin, reading: Reading) -> Descriptor:
    from capneg._readers.mcp.saved import describe_saved

    reading.check_verifiable("an MCP reply", origin)
    return reading.descriptor(describe_saved(data, origin), origin)


def _from_manifest(data: dict[str, Any], origin: Origin, reading: Reading) -> Descriptor:
    from capneg.manifest._descriptor import describe_manifest

    reading.check_verifiable("a manifest", origin, by=reading.secret_key)
    key = reading.default_secret_key if reading.secret_key is None else reading.secret_key
    fields = describe_manifest(data, origin.source, secret_key=key, warn=origin.warn)
    return reading.descriptor(fields, origin)


def _captured_messages(text: str, origin: Origin) -> list[Any]:
    if text.count("data:") > MAX_MESSAGES or text.count("\n") + text.count("\r") > MAX_VALUES:
        raise origin.error(f"has more than {MAX_MESSAGES:,} messages or {MAX_VALUES:,} lines")
    messages: list[Any] = []
    for event in events.read_events(re.split("\r\n|[\r\n]", text)):
        if event.name == "message" and event.data.lstrip().startswith(("{", "[")):
            place = f"{origin.source}: the event at line {event.line}"
            messages += parse_json_values(event.data, place)
    return messages
