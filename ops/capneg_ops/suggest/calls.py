"""What an allowed call needed of its grant. A record shows less than that where it was clipped,
and where a gateway or the hook checks more than it writes down."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Final, NamedTuple
from urllib.parse import unquote

from capneg._guard.calls import LONGEST_ITEM, MOST_ITEMS
from capneg._paths.uris import file_path
from capneg_schemas.decision import Agreement, holds
from capneg_schemas.documents import ACCESSES
from capneg_schemas.errors import Denied

NAMED: Final = ("tool", "skill", "feature")
ALL_KINDS: Final = (*NAMED, *ACCESSES)


class Use(NamedTuple):
    kind: str
    item: str
    is_tree: bool = False
    """The call may have needed all beneath the path too."""


class Doubt(NamedTuple):
    """The call may have needed any granted item of that kind whose name starts so."""

    kind: str
    reason: str
    prefix: str = ""


def is_from_gateway(items: Sequence[str]) -> bool:
    return any(item.startswith(("method:", "server:")) for item in items)


def needs(items: Sequence[str], agreed: Agreement) -> Iterator[Use | Doubt]:
    by_gateway = is_from_gateway(items)
    if len(items) >= MOST_ITEMS and not items[-1].startswith("limit:"):
        yield from (Doubt(kind, "clipped") for kind in ("feature", *ACCESSES))
    if by_gateway and agreed.protocol and agreed.protocol.name == "a2a":
        yield Doubt("skill", "not_recorded")
        yield Doubt("feature", "not_recorded", "output:")
    for text in items:
        kind, _, item = text.partition(":")
        if len(text) >= LONGEST_ITEM and kind in (*ALL_KINDS, "resource"):
            yield Doubt("read" if kind == "resource" else kind, "clipped")
        elif kind in ACCESSES and not item.startswith("/"):
            yield Doubt(kind, "relative_path")
        elif kind == "tool":
            yield from _of_tool(item, items, agreed, by_gateway=by_gateway)
        elif kind in ALL_KINDS:
            yield Use(kind, item, is_tree=by_gateway and kind in ACCESSES)
        elif kind == "resource":
            yield from _of_resource(item)
        elif text == "paths:not-checked":
            yield from (Doubt(access, "not_path_checked") for access in ACCESSES)


def _of_resource(uri: str) -> Iterator[Use]:
    with suppress(Denied):
        if (path := file_path(uri)) is not None:
            yield from (Use("read", spelling) for spelling in (path, unquote(path)))


def _of_tool(
    tool: str, items: Sequence[str], agreed: Agreement, *, by_gateway: bool
) -> Iterator[Use | Doubt]:
    if holds(agreed, "tool", tool):
        yield Use("tool", tool)
        if tool in ("glob", "grep") and not by_gateway:
            # The hook's searches take in a tree, whose root can come from the pattern or the cwd.
            yield Doubt("read", "not_recorded")
        if tool.startswith(("mcp__", "ReadMcpResourceTool")) and not by_gateway:
            yield from (Doubt(access, "not_recorded") for access in ACCESSES)
        return
    # Only the hook allows a call under a name that the grant does not hold.
    if tool == "Skill":
        yield Doubt("skill", "not_recorded")
    elif tool == "bash":
        yield Use("tool", "bash:git")
        yield from (Doubt(access, "not_recorded") for access in ACCESSES)
    elif tool == "agent":
        named = (text.partition(":")[2] for text in items if text.startswith("subagent:"))
        yield Use("tool", f"agent:{next(named, 'general-purpose')}")
