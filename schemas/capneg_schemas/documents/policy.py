"""The operator's document. Every rule that matches a pair of agents applies."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, field

from capneg_schemas.documents.agents import (
    Capabilities,
    Constraint,
    Deprecation,
    Profile,
    Scope,
)
from capneg_schemas.documents.calls import Arguments, ConfirmRule, PairBudgets
from capneg_schemas.documents.conversion import Check, Part, Prepare
from capneg_schemas.documents.fields import (
    ALSO,
    NOT_EMPTY,
    Duration,
    Exact,
    Label,
    Labels,
    Limits,
    OptionKey,
    Options,
    ProfileName,
    Size,
    ToolPattern,
    Version,
)


def _check_agent_pattern(pattern: str) -> None:
    # A rule that can match nobody would drop its denials without a word.
    if not re.fullmatch(r"[a-z0-9_*-]+", pattern):
        raise ValueError(f"{pattern!r} can match no agent: use a-z, 0-9, '_', '-' and '*'")


def _not_null(labels: object) -> object:
    if labels is None:
        raise ValueError("names no label, and so would match everyone; leave the key out for that")
    return labels


def _read_and_write(scope: object) -> object:
    if scope is None or isinstance(scope, Mapping):
        return scope
    return {"read": scope, "write": scope}


_Agents = Annotated[
    tuple[Annotated[str, Check(_check_agent_pattern)], ...],
    Meta(extra_json_schema={ALSO: "string"}),
    NOT_EMPTY,
]


class Match(Part, frozen=True):
    """The pairs that a rule applies to. All that is stated must hold."""

    requester: _Agents = ("*",)
    provider: _Agents = ("*",)
    requester_labels: Annotated[Labels, Prepare(_not_null)] = {}
    provider_labels: Annotated[Labels, Prepare(_not_null)] = {}


class Denials(Part, frozen=True):
    """What is never granted, whatever any rule allows. A list as `scope` denies both accesses."""

    features: tuple[str, ...] = ()
    tools: tuple[ToolPattern, ...] = ()
    skills: tuple[str, ...] = ()
    options: dict[OptionKey, tuple[Label, ...]] = {}
    scope: Annotated[Scope, Prepare(_read_and_write)] = Scope()


class SkillTools(Part, frozen=True):
    """What an agent may use of a tool server while it serves one skill."""

    features: tuple[str, ...] = ()
    tools: tuple[ToolPattern, ...] = ()
    scope: Scope = Scope()


class RateLimit(Part, frozen=True):
    """How often one requester may negotiate, or one provider be negotiated with."""

    per_second: int | float | None = None
    burst: int | None = None

    def __post_init__(self) -> None:
        if 0 in (self.per_second, self.burst):
            raise ValueError("per_second and burst must be above 0")


def _check_within_a_day(seconds: int | None) -> None:
    if seconds and seconds > 86400:
        raise ValueError("is more than 1d, which is the longest that a call can wait")


class Baseline(Part, frozen=True):
    """The granted tools that guards honour `for` so long after they last heard from the broker."""

    tools: tuple[ToolPattern, ...]
    seconds: Duration = field(name="for")

    def __post_init__(self) -> None:
        if self.seconds > 86400:
            raise ValueError("for is more than 1d, the longest that a revocation may go unheard")


class Rule(Part, frozen=True):
    """What the operator allows, denies and prefers for the pairs that match."""

    name: str
    match: Match = Match()
    allow: Capabilities | None = None
    deny: Denials = Denials()
    min_versions: dict[Exact, Version] = {}
    prefer: Options = {}
    limits: Limits = {}
    constraints: tuple[Constraint, ...] = ()
    max_ttl: Duration | None = None
    max_delegation_depth: int | None = None
    rate_limit: RateLimit | None = None
    deprecated: tuple[Deprecation, ...] = ()
    approve_changes: tuple[ToolPattern, ...] = ()
    skill_tools: dict[Exact, SkillTools] = {}
    require_verified: bool = False
    """Only tools, skills and endpoints that a probe has verified are granted."""
    may_probe: bool = False
    """The requester may read the provider's descriptor, and record what a probe of it found."""
    provider_rate_limit: RateLimit | None = None
    storage_quota: Size | None = None
    arguments: Arguments = {}
    budgets: PairBudgets = ()
    confirm: tuple[ConfirmRule, ...] = ()
    confirm_within: Annotated[Duration | None, Check(_check_within_a_day)] = None
    baseline: Baseline | None = None

    def __post_init__(self) -> None:
        match = self.match
        names_requesters = "*" not in match.requester or match.requester_labels
        names_providers = "*" not in match.provider or match.provider_labels
        if self.storage_quota and names_requesters and names_providers:
            raise ValueError(
                "a storage_quota is an agent's, not a pair's: put it in a rule that matches only "
                "requesters or only providers"
            )


def _check_probers_named(rule: Rule) -> None:
    is_anyone = any(not pattern.strip("*") for pattern in rule.match.requester)
    if rule.may_probe and is_anyone and not rule.match.requester_labels:
        raise ValueError(
            "may_probe would let any agent vouch for any other: name the probers in "
            "match.requester or match.requester_labels"
        )


_CheckedRule = Annotated[Rule, Check(_check_probers_named)]


def _check_distinct(rules: tuple[Rule, ...]) -> None:
    for name, count in Counter(rule.name for rule in rules).items():
        if count > 1:
            raise ValueError(f"two rules are named {name!r}, so a finding could not tell which")


class Policy(Part, frozen=True, dict=True):
    """The operator's word on who may be granted what."""

    rules: Annotated[tuple[_CheckedRule, ...], Check(_check_distinct)] = ()
    profiles: dict[ProfileName, Profile] = {}
