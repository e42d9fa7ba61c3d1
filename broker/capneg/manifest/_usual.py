"""The usual manifest: one that passes every check, and that a reader would not change.

It is recognised in a few steps, and msgspec spells it as `canonical_json` does. Any other takes
the long way, which words the errors.
"""

from collections.abc import Mapping
from typing import Any, Final

import msgspec

from capneg.manifest._grammar import MODES, USUAL_GLOBS, USUAL_TOOLS
from capneg.manifest._values import MAX_ENTRIES, MAX_FREE_TEXT, all_match, are_short

_TYPES: Final = {
    "agent_id": str,
    "version": str,
    "schema_version": str,
    "tools": list,
    "scope": dict,
    "model": str,
    "context_window_tokens": int,
    "skills": list,
    "ttl_seconds": int,
    "issued_at": int,
    "expires_at": int,
    "signature": str,
}
_SHAPE: Final = [*_TYPES, *_TYPES.values()]
_MODES: Final = set(MODES)
_ENCODER: Final = msgspec.json.Encoder(order="sorted")


def is_usual(members: Mapping[str, Any], schema_version: str) -> bool:
    if [*members, *map(type, members.values())] != _SHAPE:
        return False
    agent, version, schema, tools, scope, model, window, skills, ttl, start, end, signature = (
        members.values()
    )
    if scope.keys() != _MODES:
        return False
    read, write, forbid = scope.values()
    return (
        schema == schema_version
        and "" not in (agent, version)
        and ttl > 0
        and 0 <= (window | ttl | start | end) < 2**63
        and len(skills) <= MAX_ENTRIES
        and are_short([agent, version, model, signature, *skills], MAX_FREE_TEXT)
        and bool(tools)
        and all_match(tools, USUAL_TOOLS)
        and type(read) is type(write) is type(forbid) is list
        and all_match(read + write + forbid, USUAL_GLOBS)
    )


def spell(members: Mapping[str, Any]) -> bytes | None:
    """For a usual manifest's members. None for a lone surrogate, or a subclass of `str`."""
    try:
        return _ENCODER.encode(members)
    except (TypeError, UnicodeEncodeError):
        return None
