"""The result of a negotiation, and the test of a call against it."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Protocol

from msgspec import Struct, field
from msgspec.structs import replace

from capneg_schemas.arguments import is_within
from capneg_schemas.documents import (
    Access,
    Arguments,
    CallBudget,
    ConfirmRule,
    Statement,
    applies_to,
    plain_feature,
)
from capneg_schemas.encoding import plain
from capneg_schemas.errors import Denied, Error, InvalidInput
from capneg_schemas.scopes import Budget, is_forbidden, is_matched, normalise

Outcome = Literal["agreed", "partial", "rejected"]
Severity = Literal["ok", "warn", "error"]
Who = Literal["requester", "provider", "policy"]


class _PathLike(Protocol):
    def __fspath__(self) -> str: ...


class _Term(Struct, frozen=True, forbid_unknown_fields=True):
    """Part of an agreement. A field that the reader does not know may be a restriction."""


class AgreedProtocol(_Term, frozen=True):
    """The protocol to speak, with the version in the provider's spelling."""

    name: str
    version: str


class PathSet(_Term, frozen=True):
    """The paths that match a pattern of every list in `within`, less the trees in `except`."""

    within: tuple[tuple[str, ...], ...] = ()
    except_: tuple[str, ...] = field(default=(), name="except")

    def __contains__(self, path: str) -> bool:
        normal = normalise(path)
        if normal is None or not self.within:
            return False
        try:
            for patterns in self.within:
                if not is_matched(patterns, normal):
                    return False
            return not is_forbidden(self.except_, normal)
        except ValueError as error:
            problem = f"the grant holds what this release does not know: {error}"
            raise Denied(problem, code="unsupported_version") from None


class AgreedScope(_Term, frozen=True):
    """The paths that may be read, and those that may be written."""

    read: PathSet
    write: PathSet

    def allows(self, access: Access, path: str) -> bool:
        return path in (self.read if access == "read" else self.write)

    @property
    def is_restricted(self) -> bool:
        """Whether it keeps any path from the holder.

        It does not if it grants every path, or if no document said anything about paths.
        """
        both = self.read, self.write
        if any(paths.except_ for paths in both):
            return True
        grants_some = any(any(paths.within) for paths in both)
        grants_all = all(
            paths.within and all("/**" in patterns for patterns in paths.within) for paths in both
        )
        return grants_some and not grants_all


class AgreedBudget(CallBudget, frozen=True):
    """A budget, and whose calls it counts."""

    pair: tuple[str, str] | None = None
    """With `per`: the requester and the provider whose grants share it."""
    inherited: int = 0
    """Without `per`: how many ancestors up the grant is whose lease it is for."""

    @property
    def meter(self) -> tuple[object, ...]:
        """Budgets with the same meter count the same calls, whatever their most."""
        return self.tool, self.sum, self.per, self.pair, self.inherited

    def for_child(self) -> "AgreedBudget":
        return self if self.per else replace(self, inherited=self.inherited + 1)


class AgreedBaseline(_Term, frozen=True):
    """The tools that a guard honours until `seconds` after it last confirmed the revocations."""

    tools: tuple[str, ...]
    seconds: int


class Agreement(_Term, frozen=True, omit_defaults=True):
    """All that a grant permits."""

    protocol: AgreedProtocol | None
    options: dict[str, str]
    features: tuple[str, ...]
    limits: dict[str, int | float]
    tools: tuple[str, ...]
    skills: tuple[str, ...]
    ttl_seconds: int
    scope: AgreedScope
    endpoints: tuple[str, ...] = ()
    tool_digests: dict[str, str] = {}
    exact_tools: tuple[str, ...] = ()
    """Those of `tools` that cover no qualified form, as `a` does not where `a:b` is a tool too."""
    arguments: Arguments = {}
    """Under a granted tool's name is all that holds for it. Other keys hold for its qualified
    forms, and for the tools that the grant is exchanged for."""
    budgets: tuple[AgreedBudget, ...] = ()
    confirm: tuple[ConfirmRule, ...] = ()
    baseline: AgreedBaseline | None = None


class Verified(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a probe found to be really served. It counts until `expires_at`, in Unix seconds."""

    expires_at: int = 0
    tools: dict[str, str] = {}
    """Each with a pin of the definitions that were seen; empty for a tool that had no digest."""
    skills: tuple[str, ...] = ()
    endpoints: tuple[str, ...] = ()
    """The URLs at which all of that was seen. With none, it was seen over the bus."""


class Change(Struct, frozen=True, omit_defaults=True):
    """One edit to the document of `who`. In a policy, `path` starts at the rule, if one is named.

    `add` and `remove` put `value` into the list at `path` or take it out; `set` replaces what is
    there.
    """

    who: Who
    action: Literal["add", "remove", "set"]
    path: tuple[str | int, ...]
    value: Any
    rule: str | None = None

    def __hash__(self) -> int:
        return hash((self.who, self.action, self.path, self.rule))


class Demand(Struct, frozen=True, omit_defaults=True):
    """One member of a clash: a stated constraint, or a term that was asked for or chosen."""

    who: Who | None
    kind: Literal["constraint", "required", "wanted", "chosen"]
    condition: str | None = field(default=None, name="if")
    needs: tuple[str, ...] = ()
    conflict: tuple[str, ...] = ()
    rule: str | None = None


def _null() -> str | None:
    """As a default's factory, it keeps the field in the JSON where other defaults are left out."""
    return None


class Finding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What became of one item in one tier of the request."""

    severity: Severity
    code: str
    item: str
    tier: int
    rule: str | None = field(default_factory=_null)
    message: str
    fix: str | None = field(default_factory=_null)
    who: tuple[Who, ...] = ()
    example: str | None = None
    clash: tuple[Demand, ...] = ()
    changes: tuple[Change, ...] = ()


class Decision(Struct, frozen=True):
    """The outcome, what was agreed, and why. `tier` and `agreed` are null when rejected."""

    outcome: Outcome
    tier: int | None
    agreed: Agreement | None
    findings: tuple[Finding, ...]

    def to_dict(self) -> dict[str, Any]:
        """The decision as JSON data."""
        return plain(self)

    def allows(
        self,
        *,
        tool: str | None = None,
        skill: str | None = None,
        feature: str | None = None,
        read: str | _PathLike | None = None,
        write: str | _PathLike | None = None,
        arguments: Mapping[str, object] | None = None,
    ) -> bool:
        """Whether everything that is given was agreed. It knows nothing of what is spent or
        confirmed. A tool whose arguments are restricted is allowed only with `arguments`."""
        check_has_tool(tool, arguments)
        items, agreed = items_to_check(tool, skill, feature, read, write), self.agreed
        if agreed is None or not all(holds(agreed, *item) for item in items.items()):
            return False
        statements = () if tool is None else statements_for(agreed, tool)
        steps = Budget()
        return all(is_within(each, arguments, agreed.scope.allows, steps) for each in statements)


class Rejected(Error):
    """No agreement exists, so asking again is futile. `id` finds the record in the audit."""

    def __init__(self, decision: Decision, negotiation_id: str) -> None:
        errors = [finding for finding in decision.findings if finding.severity == "error"]
        more = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
        first = errors[0]
        super().__init__(
            f"{first.item}: {first.message}{more} [id {negotiation_id}]", code=first.code
        )
        self.decision = decision
        self.id = negotiation_id


def items_to_check(
    tool: object,
    skill: object,
    feature: object,
    read: object,
    write: object,
    optional: bool = False,
) -> dict[str, str]:
    """The arguments that are not None, by kind. Unless `optional`, there must be one."""
    given = {"tool": tool, "skill": skill, "feature": feature, "read": read, "write": write}
    items = {kind: _text(kind, item) for kind, item in given.items() if item is not None}
    if not (items or optional):
        raise InvalidInput("nothing to check: give tool, skill, feature, read or write")
    return items


def check_has_tool(tool: object, arguments: object) -> None:
    if tool is None and arguments is not None:
        raise InvalidInput("arguments are those of a tool: give tool too", field="arguments")


def _text(kind: str, item: object) -> str:
    if kind in ("read", "write") and hasattr(item, "__fspath__"):
        item = item.__fspath__()
    if not isinstance(item, str):
        raise InvalidInput(f"expected text, got {type(item).__name__}", field=kind)
    return item


def holds(agreed: Agreement, kind: str, item: str) -> bool:
    match kind:
        case "tool":
            stem = item.partition(":")[0]
            return item in agreed.tools or (stem in agreed.tools and stem not in agreed.exact_tools)
        case "skill":
            return item in agreed.skills
        case "feature":
            return item in agreed.features or plain_feature(item) in agreed.features
        case "read":
            return item in agreed.scope.read
        case _:
            return item in agreed.scope.write


def in_baseline(agreed: Agreement, tool: str, silence: float = 0) -> bool:
    """Whether the tool is honoured that many seconds into an outage."""
    if agreed.baseline is None or silence > agreed.baseline.seconds:
        return False
    tools, stem = agreed.baseline.tools, tool.partition(":")[0]
    return tool in tools or (stem in tools and stem not in agreed.exact_tools)


def statements_for(agreed: Agreement, tool: str) -> Iterable[Statement]:
    """Those that a call of a granted tool must pass."""
    if ":" in tool:
        return [each for key, each in agreed.arguments.items() if applies_to(key, tool)]
    return () if (statement := agreed.arguments.get(tool)) is None else (statement,)


def digests_in(pin: str) -> frozenset[str]:
    """A tool's pin has the digest of each definition that it admits, one to a line.

    A digest is any text of a document, so it may hold a space, but never a line break.
    """
    return frozenset(pin.splitlines())


def pin_of(digests: Iterable[str]) -> str:
    return "\n".join(sorted(set(digests)))
