"""What a request, or a verified grant or binding, permits, and what verifies one."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from capneg_schemas.decision import AgreedScope


class Authority(NamedTuple):
    tools: Collection[str]
    skills: Collection[str]
    scope: AgreedScope

    def has_tool(self, tool: str) -> bool:
        return tool in self.tools or tool.partition(":")[0] in self.tools


class Verifier(Protocol):
    suffix: str
    """That of a subagent's file."""

    def verify(self, where: str, subagent: str | None) -> Authority:
        """Raises unless the file holds now, for the session or for that type of subagent."""

    def finish(self, used: Mapping[str, str], denial: str | None) -> None:
        """Record the call, if there is an audit, and let go of any connection."""
