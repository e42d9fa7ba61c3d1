"""Which definitions of an offer's tools nobody has approved. `Rules` withholds them.

`approved` has a pin for each tool: the digests that it is trusted with.
"""

import shlex
from collections.abc import Iterable, Mapping
from typing import Final

from capneg_schemas.decision import digests_in, pin_of
from capneg_schemas.documents import Descriptor

UNPINNED: Final = ""
"""Stands for the digest of a tool that has none, so that such a tool can be approved too."""


def definitions_in(pin: str | None) -> frozenset[str]:
    """As `digests_in`, where the empty pin has `UNPINNED`."""
    return frozenset() if pin is None else digests_in(pin) or frozenset({UNPINNED})


def awaiting(offer: Descriptor, approved: Mapping[str, str]) -> dict[str, str]:
    """Each tool that is new, changed or no longer pinned, with a pin of the digests that wait.

    With nothing approved, that is all the pins of the offer.
    """
    digests, offered = offer.tool_digests, set(offer.tools)
    # The pin of `bash` stands for `bash:git` too, unless that has its own.
    tools = {
        tool if tool in digests or _stem(tool) not in digests else _stem(tool) for tool in offered
    }
    stems = {_stem(tool) for tool in offered if tool not in digests}
    open_stems = stems & offered
    # A pin that is dropped waits, wherever a call could still reach its tool with no pin.
    tools.update(
        tool
        for tool in filter(approved.get, approved)
        if tool not in digests and (tool in offered or tool in stems or _stem(tool) in open_stems)
    )
    waiting = {
        tool: definitions_in(digests.get(tool, UNPINNED)) - definitions_in(approved.get(tool))
        for tool in sorted(tools)
    }
    return {tool: pin_of(each) for tool, each in waiting.items() if each}


def unapproved(offer: Descriptor, approved: Mapping[str, str]) -> frozenset[str]:
    """What `Rules` withholds where a matching rule has `approve_changes`.

    An entry is a tool's name if none of its digests is approved. Otherwise there is one for each
    digest that waits: the name, a line break and the digest.
    """
    entries: set[str] = set()
    for tool, pin in awaiting(offer, approved).items():
        waiting = digests_in(pin)
        if waiting == digests_in(offer.tool_digests.get(tool, UNPINNED)):
            entries.add(tool)
        else:
            entries.update(f"{tool}\n{digest}" for digest in waiting)
    return frozenset(entries)


def by_tool(entries: Iterable[str]) -> dict[str, frozenset[str] | None]:
    """Read what `unapproved` gives. None stands for every digest of the tool."""
    tools: dict[str, frozenset[str] | None] = {}
    for entry in sorted(entries):
        tool, _, digest = entry.partition("\n")
        tools[tool] = (tools.get(tool) or frozenset()) | {digest} if digest else None
    return tools


def approval_command(provider: str, tool: str, digest: str | None = None) -> str:
    """The command to run. The provider chose the tool's name, so it must not pass for a flag."""
    flags = [] if digest is None else [f"--digest={digest}"]
    words = [*flags, "--", provider, tool] if tool.startswith("-") else [provider, tool, *flags]
    return shlex.join(["capneg", "approve", *words])


def _stem(tool: str) -> str:
    return tool.partition(":")[0]
