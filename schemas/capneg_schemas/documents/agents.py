"""The agents' documents: what a provider offers, and what a requester asks.

Constructors check little. Build these with `convert`.
"""

from typing import Annotated, Any, Final, Literal

from msgspec import UNSET, UnsetType, field

from capneg_schemas.documents.calls import Arguments, Budgets, ConfirmRule, PairBudgets
from capneg_schemas.documents.conversion import Check, Lines, Part
from capneg_schemas.documents.fields import (
    NOT_EMPTY,
    Access,
    AgentName,
    Duration,
    Exact,
    Label,
    Limits,
    Moment,
    OptionKey,
    Options,
    PathPattern,
    Pin,
    ProfileName,
    TermText,
    Tool,
    ToolPattern,
    Version,
)
from capneg_schemas.documents.names import rank
from capneg_schemas.errors import InvalidInput

MAX_FALLBACKS: Final = 16
MAX_PROBES: Final = 16

Strategy = Literal["requester", "provider", "balanced"]


class Protocol(Part, frozen=True):
    """A protocol, with a list of versions or with inclusive bounds."""

    name: Exact
    versions: Annotated[tuple[Version, ...], NOT_EMPTY] | None = None
    min: Version | None = None
    max: Version | None = None

    def __post_init__(self) -> None:
        if self.versions and (self.min or self.max):
            raise ValueError("give either versions or min and max, not both")
        if self.min and self.max and rank(self.min) > rank(self.max):
            raise ValueError(f"min {self.min} is above max {self.max}")

    @property
    def named_versions(self) -> tuple[str, ...]:
        return self.versions or tuple(filter(None, (self.min, self.max)))


def _check_versions_stated(protocol: Protocol) -> None:
    if not protocol.named_versions:
        raise ValueError("a provider must state versions, or min or max")


class Constraint(Part, frozen=True):
    """Where `if` holds or is absent, all of `needs` hold, and not all of `conflict` do."""

    condition: TermText | None = field(default=None, name="if")
    needs: tuple[TermText, ...] = ()
    conflict: tuple[TermText, ...] = ()


class Scope(Part, frozen=True):
    """Path patterns. Write does not imply read."""

    read: tuple[PathPattern, ...] = ()
    write: tuple[PathPattern, ...] = ()

    def of(self, access: Access) -> tuple[str, ...]:
        return self.read if access == "read" else self.write


class GuardedScope(Scope, frozen=True):
    """Paths, less what `forbid` matches and all that lies beneath it."""

    forbid: tuple[PathPattern, ...] = ()


class OfferedScope(GuardedScope, frozen=True):
    """The paths on offer. `forbid_read` and `forbid_write` are forbids for one access.

    A path must also be matched by each scope in `within`.
    """

    forbid_read: tuple[PathPattern, ...] = ()
    forbid_write: tuple[PathPattern, ...] = ()
    within: tuple[Scope, ...] = ()

    def lists(self, access: Access) -> list[tuple[str, ...]]:
        return [scope.of(access) for scope in (self, *self.within)]

    def forbidden(self, access: Access) -> tuple[str, ...]:
        return self.forbid + (self.forbid_read if access == "read" else self.forbid_write)


class Endpoint(Part, frozen=True):
    """An address, which applies when all that it states was agreed."""

    url: str
    protocol: Exact | None = None
    version: Version | None = None
    options: dict[OptionKey, Label] = {}
    tool_digests: dict[Tool, Pin] = {}
    """The definitions that it serves, of the tools for which that is not all on offer."""


class Deprecation(Part, frozen=True):
    """One item that draws a warning, and from `sunset` on is not agreed."""

    tool: ToolPattern | None = None
    skill: str | None = None
    feature: str | None = None
    protocol: Exact | None = None
    version: Version | None = None
    sunset: Moment | None = None
    successor: Label | None = None

    def __post_init__(self) -> None:
        if self.version and not self.protocol:
            raise ValueError("a version needs its protocol, as in {protocol: mcp, version: …}")
        if sum(map(bool, (self.tool, self.skill, self.feature, self.protocol))) != 1:
            raise ValueError("name exactly one of tool, skill, feature and protocol")
        if self.successor == (self.version or self.subject[1]):
            raise ValueError(f"{self.successor!r} cannot be its own successor")

    @property
    def subject(self) -> tuple[str, str]:
        """The item's kind, and its name or pattern."""
        kinds = ("tool", "skill", "feature", "protocol")
        return next((kind, name) for kind in kinds if (name := getattr(self, kind)))


class ProbeCall(Part, frozen=True):
    """A harmless call for `capneg probe` to make: of a tool, or a `message` for a skill.

    It must succeed, and its result must contain the text in `expect`.
    """

    tool: Tool | None = None
    arguments: dict[str, Any] = {}
    skill: Exact | None = None
    message: str | None = None
    expect: Label | None = None

    def __post_init__(self) -> None:
        if (self.tool is None) == (self.skill is None):
            raise ValueError("name exactly one of tool and skill")
        if (self.skill is None) != (self.message is None) or (self.skill and self.arguments):
            raise ValueError("a tool takes arguments, and a skill needs a message")


def _check_few_probes(probes: tuple[ProbeCall, ...]) -> None:
    if len(probes) > MAX_PROBES:
        raise ValueError(f"has more than {MAX_PROBES} calls")


OfferedProtocol = Annotated[Protocol, Check(_check_versions_stated)]


class Profile(Part, frozen=True):
    """A named set of capabilities: a descriptor offers it, and a request requires it."""

    protocols: tuple[OfferedProtocol, ...] = ()
    options: Options = {}
    features: tuple[str, ...] = ()
    limits: Limits = {}
    constraints: tuple[Constraint, ...] = ()
    tools: tuple[Tool, ...] = ()
    skills: tuple[Exact, ...] = ()
    scope: GuardedScope = GuardedScope()


class Removals(Part, frozen=True):
    """What a document leaves out of its profile, each as the profile spells it."""

    protocols: tuple[Exact, ...] = ()
    options: Options = {}
    features: tuple[str, ...] = ()
    tools: tuple[Tool, ...] = ()
    skills: tuple[Exact, ...] = ()
    scope: Scope = Scope()


_NO_REMOVALS: Final = Removals()


def _check_removals(document: "Descriptor | Request") -> None:
    if document.profile is None and document.remove != _NO_REMOVALS:
        raise ValueError("remove takes things out of a profile, but no profile is named")


def _check_standing(seconds: int | None) -> None:
    if seconds and not 60 <= seconds <= 30 * 86400:
        raise ValueError("must be from 1m to 30d")


class Descriptor(Part, frozen=True, dict=True):
    """What a provider offers."""

    agent: AgentName
    version: Label | None = None
    ttl: Duration = 3600
    expires_at: Moment | None = None
    model: Annotated[Label, Lines()] | None = None
    """One to a line, if any of several may serve a call."""
    protocols: tuple[OfferedProtocol, ...] = ()
    options: Options = {}
    features: tuple[str, ...] = ()
    limits: Limits = {}
    constraints: tuple[Constraint, ...] = ()
    tools: tuple[Tool, ...] = ()
    skills: tuple[Exact, ...] = ()
    scope: OfferedScope = OfferedScope()
    endpoints: tuple[Endpoint, ...] = ()
    tool_digests: dict[Tool, Pin] = {}
    probes: Annotated[tuple[ProbeCall, ...], Check(_check_few_probes)] = ()
    deprecated: tuple[Deprecation, ...] = ()
    profile: ProfileName | None = None
    remove: Removals = Removals()
    exact_tools: tuple[Tool, ...] = ()
    """Those of `tools` that are offered with no qualified form."""
    session_tools: tuple[Tool, ...] | None = None
    """Those of `tools` that only some sessions have. To state it, even empty, is to accept that
    grants have other replicas' session tools, and to deny those that are not in `tools`."""
    arguments: Arguments = {}
    budgets: PairBudgets = ()
    confirm: tuple[ConfirmRule, ...] = ()
    standing: Annotated[Duration | None, Check(_check_standing)] = None
    """How long the offer stands after the provider's last replica has gone."""

    def __post_init__(self) -> None:
        _check_removals(self)


class Capabilities(Part, frozen=True):
    """Names and paths. Tools and skills may have wildcards; in a policy, features may too."""

    features: tuple[str, ...] = ()
    tools: tuple[ToolPattern, ...] = ()
    skills: tuple[str, ...] = ()
    scope: Scope = Scope()


class Requirements(Part, frozen=True):
    """What a tier cannot do without. Its limits are floors."""

    features: tuple[str, ...] = ()
    tools: tuple[Tool, ...] = ()
    skills: tuple[Exact, ...] = ()
    scope: Scope = Scope()
    limits: Limits = {}
    model: Label | None = None


class Fallback(Part, frozen=True):
    """A later tier: the request, with each key named here replaced whole."""

    require: Requirements | UnsetType = UNSET
    want: Capabilities | UnsetType = UNSET
    options: Options | UnsetType = UNSET
    protocols: tuple[Protocol, ...] | UnsetType = UNSET


class Request(Part, frozen=True):
    """What a requester speaks and asks for."""

    agent: AgentName
    protocols: tuple[Protocol, ...] = ()
    options: Options = {}
    limits: Limits = {}
    constraints: tuple[Constraint, ...] = ()
    require: Requirements = Requirements()
    want: Capabilities = Capabilities()
    fallback: tuple[Fallback, ...] = ()
    forbid: tuple[PathPattern, ...] = ()
    strategy: Strategy = "requester"
    ttl: Duration = 900
    profile: ProfileName | None = None
    remove: Removals = Removals()
    arguments: Arguments = {}
    budgets: Budgets = ()
    confirm: tuple[ConfirmRule, ...] = ()
    require_verified: bool = False
    """Only tools, skills and endpoints that a probe has verified."""

    def __post_init__(self) -> None:
        _check_removals(self)
        if len(self.fallback) > MAX_FALLBACKS:
            raise ValueError(f"fallback has more than {MAX_FALLBACKS} tiers")


def check_author(document: Descriptor | Request, sender: str) -> None:
    if document.agent != sender:
        raise InvalidInput(
            f"is {document.agent!r}, but these credentials are those of {sender!r}",
            source=type(document).__name__.lower(),
            field="agent",
            code="wrong_agent",
        )
