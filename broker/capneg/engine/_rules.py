"""The policy as it applies to one pair of agents: allows pool, denies win, the strictest counts."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Final, Literal, NamedTuple

from msgspec.structs import replace

from capneg.engine._pins import approval_command
from capneg.engine._report import Reason
from capneg_schemas.budget import Budget
from capneg_schemas.canonical import encode
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import Access, Capabilities, Descriptor, Requirements
from capneg_schemas.names import NameSet, matches
from capneg_schemas.policy import Denials, Match, Policy, Rule, SkillTools
from capneg_schemas.versions import rank

Kind = Literal["tool", "skill", "feature"]

KINDS: Final[tuple[Kind, ...]] = ("tool", "skill", "feature")
COMPARISONS_PER_STEP: Final = 4
NEEDS_APPROVAL: Final = "needs_approval"


class Party(NamedTuple):
    """An agent as policy sees it."""

    name: str
    labels: Mapping[str, str]

    def fits(self, names: Iterable[str], labels: Mapping[str, str]) -> bool:
        return any(matches(name, self.name) for name in names) and all(
            key in self.labels and matches(value, self.labels[key]) for key, value in labels.items()
        )


class Errand(NamedTuple):
    """Why an exchange is made: the skill being served, and all who have held the caller's grant."""

    skill: str
    callers: tuple[Party, ...] = ()


class Floor(NamedTuple):
    version: str
    rule: str


class _Names(NamedTuple):
    allowed: NameSet
    denied: list[tuple[str, NameSet]]


def names_of(
    kind: Kind, part: Capabilities | Requirements | Denials | Descriptor | Agreement
) -> tuple[str, ...]:
    return {"tool": part.tools, "skill": part.skills, "feature": part.features}[kind]


class Rules:
    """With no policy, nothing is restricted.

    `unapproved` has the provider's tools whose definitions nobody has approved. With an `errand`,
    its skill's entries in `skill_tools` stand where the allows would.
    """

    def __init__(
        self,
        policy: Policy | None,
        requester: Party,
        provider: Party,
        *,
        unapproved: frozenset[str] = frozenset(),
        errand: Errand | None = None,
    ) -> None:
        self.requester = requester.name
        self.provider = provider.name
        self.policy = policy
        self._pair = requester, provider
        self.unapproved = unapproved
        self.errand = errand
        self.matching = list(_matching(policy, requester, provider, errand))
        allows = ((rule.name, _allow_of(rule, errand)) for rule in self.matching)
        self._allows = {name: allow for name, allow in allows if allow is not None}
        self._names: dict[Kind, _Names] = {}
        self.admit_pair = policy is None or bool(self._allows)

    @property
    def allowing_rule(self) -> str:
        """Where a missing allow would go."""
        return next(iter(self._allows))

    @property
    def allow_path(self) -> tuple[str, ...]:
        """Where a rule says what it allows."""
        return ("skill_tools", self.errand.skill) if self.errand else ("allow",)

    @property
    def asks_for_approval(self) -> bool:
        return any(rule.approve_changes for rule in self.matching)

    @property
    def keeps_waiting(self) -> bool:
        """Whether a tool, or a qualified form of one, could be granted but for an approval."""
        budget = Budget(1 << 62)
        forms = (t for allow in self._allows.values() for t in allow.tools if ":" in t)
        objections = (self.objection("tool", tool, budget) for tool in (*self.unapproved, *forms))
        return any(each and each.code == NEEDS_APPROVAL for each in objections)

    def admitting_rule(self) -> Rule:
        """A new rule that would admit the pair, and allow it nothing yet."""
        taken = {rule.name for rule in (self.policy.rules if self.policy else ())}
        name = f"{self.requester}-uses-{self.provider}"
        while name in taken:
            name += "-too"
        pair = Match((self.requester,), (self.provider,))
        if self.errand:
            return Rule(name, pair, skill_tools={self.errand.skill: SkillTools()})
        return Rule(name, pair, Capabilities())

    def withholding(self, unapproved: frozenset[str]) -> "Rules":
        return Rules(self.policy, *self._pair, unapproved=unapproved, errand=self.errand)

    def with_matching(self, matching: Iterable[Rule]) -> "Rules":
        """The same pair under edited rules."""
        anyone = (replace(rule, match=Match()) for rule in matching)
        pair = Party(self.requester, {}), Party(self.provider, {})
        return Rules(Policy(tuple(anyone)), *pair, unapproved=self.unapproved, errand=self.errand)

    def objection(self, kind: Kind, name: str, budget: Budget) -> Reason | None:
        """Why policy withholds a tool, skill or feature, if it does."""
        if self.policy is None:
            return None
        allowed, denied = self._names_of(kind)
        cost = allowed.cost + sum(names.cost for _, names in denied)
        budget.spend(1 + cost // COMPARISONS_PER_STEP)
        normal = composed(name)
        for rule, names in denied:
            if names.touches(normal):
                extent = "it" if names.covers(normal) else "a qualified form that it would cover"
                return denial(rule, extent)
        if not allowed.covers(name):
            return self.no_allow(f"{kind}s", "it")
        return self._lack_of_approval(name, budget) if kind == "tool" else None

    def allows(self, kind: Kind, name: str) -> bool:
        """Whether an allow covers the name, whatever is denied."""
        return self.policy is None or self._names_of(kind).allowed.covers(name)

    def no_allow(self, key: str, what: str) -> Reason:
        place = ".".join((*self.allow_path, key))
        return Reason(
            "not_allowed",
            f"no rule allows {what}" + (f" for skill {self.errand.skill}" if self.errand else ""),
            f"add it to {place} in a rule that matches {self.requester} and {self.provider}",
            ("policy",),
        )

    def rule_denying(self, key: str, value: str, budget: Budget) -> str | None:
        denials = self.denied_options.get(key, ())
        budget.spend(1 + sum(values.cost for _, values in denials) // COMPARISONS_PER_STEP)
        return next((rule for rule, values in denials if values.covers(composed(value))), None)

    def allowed_paths(self, access: Access) -> tuple[str, ...]:
        if self.policy is None:
            return ("/**",)
        scopes = (allow.scope.of(access) for allow in self._allows.values())
        return tuple(sorted({path for paths in scopes for path in paths}))

    @property
    def delegation_depth(self) -> int:
        stated = [rule.max_delegation_depth for rule in self.matching]
        return min((depth for depth in stated if depth is not None), default=0)

    @cached_property
    def size(self) -> int:
        """About how much work it is to read the rules anew."""
        return len(encode(self.matching)) // 16

    @cached_property
    def denied_options(self) -> dict[str, list[tuple[str, NameSet]]]:
        denied: dict[str, list[tuple[str, NameSet]]] = {}
        for rule in self.matching:
            for key, values in rule.deny.options.items():
                denied.setdefault(key, []).append((rule.name, NameSet(map(composed, values))))
        return denied

    @cached_property
    def preferring(self) -> dict[str, Rule]:
        """For each option that policy prefers, the first rule that does."""
        return {key: rule for rule in reversed(self.matching) for key in rule.prefer}

    @cached_property
    def floors(self) -> dict[str, Floor]:
        floors: dict[str, Floor] = {}
        for rule in self.matching:
            for name, version in rule.min_versions.items():
                if name not in floors or rank(version) > rank(floors[name].version):
                    floors[name] = Floor(version, rule.name)
        return floors

    @cached_property
    def ceilings(self) -> dict[str, tuple[int | float, str]]:
        """For each limit, the lowest value and the rule that states it."""
        ceilings: dict[str, tuple[int | float, str]] = {}
        for rule in self.matching:
            for key, value in rule.limits.items():
                if key not in ceilings or value < ceilings[key][0]:
                    ceilings[key] = value, rule.name
        return ceilings

    @cached_property
    def _approving(self) -> list[tuple[str, NameSet]]:
        rules = (rule for rule in self.matching if rule.approve_changes)
        return [(r.name, name_set("tool", map(composed, r.approve_changes))) for r in rules]

    @cached_property
    def _unapproved_by_stem(self) -> dict[str, list[str]]:
        by_stem: dict[str, list[str]] = {}
        for tool in sorted(self.unapproved):
            by_stem.setdefault(tool.partition(":")[0], []).append(tool)
        return by_stem

    def _lack_of_approval(self, name: str, budget: Budget) -> Reason | None:
        """It is public: the requester is allowed the tool, and so may know of it."""
        stem, _, qualifier = name.partition(":")
        for tool in self._unapproved_by_stem.get(stem, ()) if self._approving else ():
            budget.spend(1 + sum(s.cost for _, s in self._approving) // COMPARISONS_PER_STEP)
            if qualifier and tool not in (name, stem):
                continue
            shared = composed(name if qualifier else tool)
            if rule := next((r for r, names in self._approving if names.touches(shared)), None):
                message = "its definition is new or has changed, and the operator must approve it"
                fix = f"have the operator run: {approval_command(self.provider, tool)}"
                return Reason(NEEDS_APPROVAL, message, fix, ("policy",), rule, public=True)
        return None

    def _names_of(self, kind: Kind) -> _Names:
        if kind not in self._names:
            allowed = (name for allow in self._allows.values() for name in names_of(kind, allow))
            denied = [
                (rule.name, name_set(kind, map(composed, names)))
                for rule in self.matching
                if (names := names_of(kind, rule.deny))
            ]
            self._names[kind] = _Names(name_set(kind, allowed), denied)
        return self._names[kind]


def subject_to_approval(policy: Policy, provider: Party, tools: Iterable[str]) -> list[str]:
    """Those that a rule would withhold from some requester while they are not approved."""
    rules = (r for r in policy.rules if provider.fits(r.match.provider, r.match.provider_labels))
    names = name_set("tool", (composed(name) for rule in rules for name in rule.approve_changes))
    return [tool for tool in tools if names.touches(composed(tool))]


def _matching(
    policy: Policy | None, requester: Party, provider: Party, errand: Errand | None
) -> Iterator[Rule]:
    for rule in policy.rules if policy else ():
        if not provider.fits(rule.match.provider, rule.match.provider_labels):
            continue
        wanted = rule.match.requester, rule.match.requester_labels
        if requester.fits(*wanted):
            yield rule
        elif errand and any(caller.fits(*wanted) for caller in errand.callers):
            # What is kept from a caller is not to be had by asking another agent to fetch it.
            yield Rule(rule.name, deny=rule.deny, approve_changes=rule.approve_changes)


def _allow_of(rule: Rule, errand: Errand | None) -> Capabilities | None:
    if errand is None:
        return rule.allow
    if (entry := rule.skill_tools.get(errand.skill)) is None:
        return None
    return Capabilities(features=entry.features, tools=entry.tools, scope=entry.scope)


def name_set(kind: str, patterns: Iterable[str]) -> NameSet:
    return NameSet(patterns, qualified=kind == "tool")


def composed(name: str) -> str:
    """A deny holds however an editor or an agent encoded the name's accents."""
    return unicodedata.normalize("NFC", name)


def denial(rule: str, what: str) -> Reason:
    fix = f"narrow the deny of rule {rule!r}"
    return Reason("policy_denied", f"rule {rule!r} denies {what}", fix, ("policy",), rule)
