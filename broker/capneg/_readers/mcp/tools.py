"""Tools' names, and the digests that pin their definitions."""

import json
from collections.abc import Mapping
from typing import Any, Final

import rfc8785

from capneg._readers.foreign import Origin, quoted
from capneg_schemas.canonical import digest

MAX_TOOLS: Final = 10_000


def tool_digest(definition: Mapping[str, Any]) -> str:
    """The digest of a whole definition in its RFC 8785 form, so that layout and order do not count.

    That form has no integer past 2^53 and no lone surrogate. A definition with one is written with
    sorted keys and no spaces instead, and nothing is rounded: every change still shows.
    """
    try:
        return digest(rfc8785.dumps(definition))
    except (rfc8785.CanonicalizationError, UnicodeError):
        text = json.dumps(definition, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        return digest(text.encode(errors="backslashreplace"))


def tool_digests(definitions: list[Any], origin: Origin) -> dict[str, str]:
    """By name, in the server's order, for the tools that a grant can name safely."""
    digests: dict[str, str] = {}
    for definition in origin.entries(definitions, "tools", MAX_TOOLS):
        name = definition.get("name") if isinstance(definition, dict) else None
        if not isinstance(name, str):
            origin.warn("an entry of tools is left out: it is no definition with a name")
            continue
        pin = tool_digest(definition)
        if digests.setdefault(name, pin) != pin:
            raise origin.error(f"has two different definitions of {quoted(name)}", "tools")
    for name in [name for name in digests if ":" in name]:
        # A grant of `a` covers `a:b`, and a deny of `*b` misses it.
        del digests[name]
        origin.warn(f"the tool {quoted(name)} is left out: its ':' would be read as a qualifier")
        stem = name.partition(":")[0]
        if digests.pop(stem, None):
            origin.warn(
                f"the tool {quoted(stem)} is left out: its grant would cover {quoted(name)}"
            )
    return {name: digests[name] for name in origin.names(digests, "tool")}
