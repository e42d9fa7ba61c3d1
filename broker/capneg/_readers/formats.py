"""Tell from its keys what a document is."""

import re
from typing import Any, Final

import msgspec

from capneg._readers.foreign import camel_case
from capneg_schemas.documents import Descriptor, Policy, Request

_KINDS: Final[list[type[msgspec.Struct]]] = [Policy, Request, Descriptor]
_OWN_KEYS: Final = {key for kind in _KINDS for key in kind.__struct_fields__}
_SHARED_KEYS: Final = {*Request.__struct_fields__} & {*Descriptor.__struct_fields__} - {"agent"}
_ONLY_IN_CARDS: Final = {
    "supportedInterfaces",
    "additionalInterfaces",
    "preferredTransport",
    "defaultInputModes",
    "defaultOutputModes",
}
_CARD_WRAPPERS: Final = ("agentCard", "agent_card", "card", "result")
_ONLY_IN_MCP: Final = {
    "jsonrpc",
    "initialize",
    "server/discover",
    "tools/list",
    "serverInfo",
    "supportedVersions",
    "nextCursor",
    "inputSchema",
}


def is_plainly_ours(data: object) -> bool:
    if not isinstance(data, dict):
        return False
    if all(str(key).startswith("x-") for key in data):
        return True  # A policy with no rules.
    if "agent" in data and not isinstance(data["agent"], dict):
        return not ("name" in data and _ONLY_IN_CARDS & data.keys())
    return "rules" in data and "name" not in data


def resembles_ours(data: object) -> bool:
    """Whether most keys are ours, misspelt or not, so that our own errors will help."""
    from difflib import get_close_matches

    keys = _telling_keys(data)
    near = [key for key in keys if get_close_matches(key.lower(), _OWN_KEYS, n=1, cutoff=0.75)]
    return 2 * len(near) > len(keys)


def likeliest_kind(data: object) -> type[msgspec.Struct]:
    """The kind that knows most of the keys, misspelt ones included, so that errors fit."""
    keys = _telling_keys(data)
    for kind in _KINDS:
        if set(keys).issubset(kind.__struct_fields__):
            return kind
    from difflib import SequenceMatcher

    # Keys such as `limits` and `arguments` belong to every kind, in a policy to its rules.
    keys = [key for key in keys if key not in _SHARED_KEYS]

    def fit(kind: type[msgspec.Struct]) -> tuple[int, float]:
        known = kind.__struct_fields__
        unknown = [key for key in keys if key not in known]
        likeness = (max(SequenceMatcher(None, key, k).ratio() for k in known) for key in unknown)
        return -len(unknown), sum(likeness)

    return max(_KINDS, key=fit)


def _telling_keys(data: object) -> list[str]:
    keys = list(data)[:32] if isinstance(data, dict) else []
    return [key[:60] for key in keys if not key.startswith("x-")]


def find_card(data: object) -> dict[str, Any] | None:
    """The A2A card that the data is, or that a registry's entry or a JSON-RPC reply wraps."""
    if not isinstance(data, dict):
        return None
    return next(filter(_is_card, [data, *map(data.get, _CARD_WRAPPERS)]), None)


def _is_card(data: object) -> bool:
    if not isinstance(data, dict):
        return False
    stated = {camel_case(key): value for key, value in data.items() if value is not None}
    keys = stated.keys()
    if _ONLY_IN_CARDS & keys:
        return True
    if "name" not in keys or "serverInfo" in keys:
        return False
    if "skills" in keys:
        companions = {"url", "endpoint", "capabilities", "protocolVersion", "authentication"}
        return bool(companions & keys) or _has_objects(stated["skills"])
    if is_revision(stated.get("protocolVersion")):
        return False
    described = isinstance(stated.get("capabilities"), dict) or "protocolVersion" in keys
    return "url" in keys and described and not _has_objects(stated.get("tools"))


def is_mcp(data: object) -> bool:
    if isinstance(data, list):
        return any(_is_mcp_message(entry) for entry in data) or is_catalogue(data)
    return _is_mcp_message(data)


def is_catalogue(entries: list[Any]) -> bool:
    """Whether a bare list is one of tool definitions. Any list of named things is not."""
    marks = {"inputSchema", "input_schema", "arguments", "parameters", "annotations"}
    objects = [entry for entry in entries if isinstance(entry, dict)]
    if any("name" in entry and marks & entry.keys() for entry in objects):
        return True
    sparse = {"name", "title", "description", "_meta"}
    return bool(objects) and all({"name"} <= entry.keys() <= sparse for entry in objects)


def _is_mcp_message(data: object) -> bool:
    if isinstance(data, dict) and isinstance(data.get("result"), dict) and "jsonrpc" not in data:
        data = data["result"]
    if not isinstance(data, dict):
        return False
    keys = set(map(camel_case, data))
    if _ONLY_IN_MCP & keys or ("name" not in keys and {"protocolVersion", "capabilities"} <= keys):
        return True
    if "capabilities" in keys and is_revision(data.get("protocolVersion")):
        return True
    tools = data.get("tools")
    return _has_objects(tools) or (tools == [] and not keys & {"agentId", "scope", "skills"})


def is_revision(version: object) -> bool:
    """Whether it is a date, as MCP's revisions are and A2A's versions are not."""
    return isinstance(version, str) and bool(re.fullmatch(r"20\d\d-\d\d-\d\d", version, re.ASCII))


def _has_objects(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(entry, dict) for entry in value)


def what_a_card_lacks(data: object) -> str:
    if not isinstance(data, dict):
        return "a card is one JSON object"
    keys = {camel_case(key) for key, value in data.items() if value is not None}
    lacks = [
        *([] if "name" in keys else ["no 'name'"]),
        *([] if "url" in keys else ["no 'url' or 'supportedInterfaces'"]),
        *([] if "skills" in keys else ["no 'skills'"]),
        *([] if isinstance(data.get("capabilities"), dict) else ["no 'capabilities' object"]),
    ]
    return f"it has {', '.join(lacks)}"
