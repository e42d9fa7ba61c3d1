"""What a request, or a verified grant or binding, permits, and what verifies one."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Final, NamedTuple, Protocol

from capneg_schemas.decision import AgreedScope, Agreement
from capneg_schemas.documents import Request, Rule

if TYPE_CHECKING:
    from capneg_schemas.calls import Dues

PROVIDER: Final = "claude-code"
"""The hook's name in a policy."""

Document = Request | Rule | Agreement


class Authority(NamedTuple):
    tools: Collection[str]
    skills: Collection[str]
    scope: AgreedScope
    agreed: Agreement | None = None
    """A binding has none."""
    documents: tuple[tuple[str, Document], ...] = ()
    """Those that state terms for calls, each after its source."""
    is_delegated: bool = False
    """Whether the holder of another grant may have written its statements."""
    patterns: tuple[str, ...] = ()
    """Those of a request's tools, which stand for more than `tools` lists."""

    @classmethod
    def of(cls, agreed: Agreement, *documents: tuple[str, Document]) -> "Authority":
        stating = tuple(
            (source, each)
            for source, each in documents or [("the grant", agreed)]
            if each.arguments or each.budgets or each.confirm or each.limits
        )
        return cls(agreed.tools, agreed.skills, agreed.scope, agreed, stating)

    def has_tool(self, tool: str) -> bool:
        return tool in self.tools or tool.partition(":")[0] in self.tools


class Verifier(Protocol):
    suffix: str
    """That of a subagent's file."""

    def verify(self, where: str, subagent: str | None) -> Authority:
        """Raises unless the file holds now, for the session or for that type of subagent."""

    def settle(self, tool: str, arguments: object, owed: Mapping[str, "Dues"]) -> bool:
        """Spend what the call owes under each file. Returns whether the user must confirm it."""

    def finish(self, used: list[tuple[str, str]], denial: str | None) -> None:
        """Record the call, if there is an audit, and let go of any connection."""
