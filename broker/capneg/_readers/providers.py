"""A2A cards and MCP replies as descriptors.

Each format's reader is imported on use, since the cryptographic libraries are slow to load.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from capneg._readers.events import read_events
from capneg._readers.foreign import Origin, spelled
from capneg._readers.json_text import MAX_MESSAGES, MAX_VALUES, parse_json_values
from capneg_schemas.documents import Descriptor, agent_name, convert, derive_agent_name

KeySource = str | os.PathLike[str] | Mapping[str, Any]
Keys = KeySource | Sequence[KeySource]


class ReadOptions(NamedTuple):
    """What the user said about a provider: its name, and who must have signed for it."""

    agent: str | None = None
    keys: Keys | None = None
    secret_key: str | None = None
    default_secret_key: str | None = None
    on_tools: Callable[[list[Any]], None] | None = None
    """Is shown the tools of MCP replies, since a descriptor keeps only their digests."""

    def check_verifiable(self, what: str, origin: Origin, *, by: object = None) -> None:
        """Refuse a file that the given key cannot verify. `by` is the key that fits its format."""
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


def from_card(card: dict[str, Any], origin: Origin, options: ReadOptions) -> Descriptor:
    """With keys, the descriptor holds only what one of those keys signed."""
    from capneg._readers.a2a_card import read_card

    options.check_verifiable("an A2A card", origin, by=options.keys)
    if options.keys is not None:
        from capneg._readers.a2a_signatures import read_verified

        return options.descriptor(read_verified(card, origin, options.keys), origin)
    if card.get("signatures") or card.get("signature"):
        origin.warn("is signed, but the signature was not verified; give the key with --keys")
    return options.descriptor(read_card(card, origin), origin)


def from_mcp(data: object, origin: Origin, options: ReadOptions) -> Descriptor:
    from capneg._readers.mcp_replies import describe_saved

    options.check_verifiable("an MCP reply", origin)
    server = describe_saved(data, origin)
    if options.on_tools:
        options.on_tools(server.tools)
    return options.descriptor(server.descriptor_fields(), origin)


def captured_messages(text: str, origin: Origin) -> list[Any]:
    if text.count("data:") > MAX_MESSAGES or text.count("\n") + text.count("\r") > MAX_VALUES:
        raise origin.error(f"has more than {MAX_MESSAGES:,} messages or {MAX_VALUES:,} lines")
    messages: list[Any] = []
    for event in read_events(text):
        if event.name == "message" and event.data.lstrip().startswith(("{", "[")):
            place = f"{origin.source}: the event at line {event.line}"
            messages += parse_json_values(event.data, place)
    return messages
