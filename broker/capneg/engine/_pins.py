"""Which of an offer's tools are not defined as they were when they were approved."""

import shlex
from collections.abc import Mapping
from typing import Final

from capneg_schemas.documents import Descriptor

UNPINNED: Final = ""
"""Stands for the digest of a tool that has none, so that such a tool can be approved too."""


def awaiting(offer: Descriptor, approved: Mapping[str, str]) -> dict[str, str]:
    """Each tool that is new, changed or no longer pinned, with its digest now.

    With nothing approved, that is all the pins of the offer.
    """
    digests, offered = offer.tool_digests, set(offer.tools)
    stems = set(map(_stem, offered))
    # A pin on `bash` stands for `bash:git` too, and one on `bash:git` is a part of `bash`.
    tools = {tool for tool in offered if _stem(tool) not in digests}
    tools.update(
        tool
        for tool in (*digests, *filter(approved.get, approved))
        if tool in offered or tool in stems or _stem(tool) in offered
    )
    pins = ((tool, digests.get(tool, UNPINNED)) for tool in sorted(tools))
    return {tool: pin for tool, pin in pins if approved.get(tool) != pin}


def unapproved(offer: Descriptor, approved: Mapping[str, str]) -> frozenset[str]:
    """What `Rules` withholds where a matching rule has `approve_changes`."""
    return frozenset(awaiting(offer, approved))


def approval_command(provider: str, tool: str, digest: str | None = None) -> str:
    """The provider chose the name and the digest, so neither may pass for a flag."""
    flags = [] if digest is None else [f"--digest={digest}"]
    words = [*flags, "--", provider, tool] if tool.startswith("-") else [provider, tool, *flags]
    return shlex.join(["capneg", "approve", *words])


def _stem(tool: str) -> str:
    return tool.partition(":")[0]
