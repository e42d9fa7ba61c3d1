"""The policy as it applies to one pair of agents: allows pool, denies win, the strictest counts."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Final, NamedTuple

from msgspec.structs import replace

from capneg.engine._pins import approval_command
from capneg.engine._pool import COMPARISONS_PER_STEP, Kind, _shared_pool, composed, name_set
from capneg.engine._report import Reason
from capneg_schemas.budget import Budget
from capneg_schemas.documents import Access, Capabilities
from capneg_schemas.names import matches
from capneg_schemas.policy import Match, Policy, Rule, SkillTools

NEEDS_APPROVAL: Final = "needs_approval"


class Party(NamedTuple):
    """An agent as policy sees it."""

    name: str
    labels: Mapping[str, str]

    def fits(self, names: Iterable[str], labels: Mapping[str, str]) -> bool:
        for name in names:
            if name == "*" or matches(name, self.name):
                return not labels or self._has(labels)
        return False

    def _has(self, labels: Mapping[str, str]) -> bool:
        own = self.labels
        return all(key in own and matches(value, own[key]) for key, value in labels.items())


class Errand(NamedTuple):
    """Why an exchange is made: the skill being served, and all who have held the caller's grant."""

    skill: str
    callers: tuple[Party, ...] = ()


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
        matching = tuple(_matching(policy, requester, provider, errand))
        self.pool = _shared_pool(matching, errand.skill if errand else None)
        self.matching = self.pool.rules
        self.admit_pair = policy is None or bool(self.pool.allows)

    @property
    def allowing_rule(self) -> str:
        """Where a missing allow would go."""
        return next(iter(self.pool.allows))

    @property
    def allow_path(self) -> tuple[str, ...]:
        """Where a rule says what it allows."""
        return ("skill_tools", self.errand.skill) if self.errand else ("allow",)

    @property
    def asks_for_approval(self) -> bool:
        return bool(self.pool.approving)

    @property
    def keeps_waiting(self) -> bool:
        """Whether a tool, or a qualified form of one, could be granted but for an approval."""
        budget = Budget(1 << 62)
        forms = (t for allow in self.pool.allows.values() for t in allow.tools if ":" in t)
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
        names = self.pool.names[kind]
        budget.spend(names.steps)
        normal = name if name.isascii() else composed(name)
        for rule, denied in names.denied:
            if denied.touches(normal):
                extent = "it" if denied.covers(normal) else "a qualified form that it would cover"
                return denial(rule, extent)
        if not names.allowed.covers(name):
            return self.no_allow(f"{kind}s", "it")
        return self._lack_of_approval(name, budget) if self.unapproved and kind == "tool" else None

    def allows(self, kind: Kind, name: str) -> bool:
        """Whether an allow covers the name, whatever is denied."""
        return self.policy is None or self.pool.names[kind].allowed.covers(name)

    def no_allow(self, key: str, what: str) -> Reason:
        place = ".".join((*self.allow_path, key))
        return Reason(
            "not_allowed",
            f"no rule allows {what}" + (f" for skill {self.errand.skill}" if self.errand else ""),
            f"add it to {place} in a rule that matches {self.requester} and {self.provider}",
            ("policy",),
        )

    def rule_denying(self, key: str, value: str, budget: Budget) -> str | None:
        denials = self.pool.denied_options.get(key, ())
        budget.spend(1 + sum(values.cost for _, values in denials) // COMPARISONS_PER_STEP)
        return next((rule for rule, values in denials if values.covers(composed(value))), None)

    def allowed_paths(self, access: Access) -> tuple[str, ...]:
        return ("/**",) if self.policy is None else self.pool.allowed_paths[access]

    @property
    def delegation_depth(self) -> int:
        stated = [rule.max_delegation_depth for rule in self.matching]
        return min((depth for depth in stated if depth is not None), default=0)

    @property
    def size(self) -> int:
        """About how much work it is to read the rules anew."""
        return self.pool.json_size // 16

    @cached_property
    def _unapproved_by_stem(self) -> dict[str, list[str]]:
        by_stem: dict[str, list[str]] = {}
        for tool in sorted(self.unapproved):
            by_stem.setdefault(tool.partition(":")[0], []).append(tool)
        return by_stem

    def _lack_of_approval(self, name: str, budget: Budget) -> Reason | None:
        """It is public: the requester is allowed the tool, and so may know of it."""
        stem, _, qualifier = name.partition(":")
        approving = self.pool.approving
        for tool in self._unapproved_by_stem.get(stem, ()) if approving else ():
            budget.spend(1 + sum(s.cost for _, s in approving) // COMPARISONS_PER_STEP)
            if qualifier and tool not in (name, stem):
                continue
            shared = composed(name if qualifier else tool)
            if rule := next((r for r, names in approving if names.touches(shared)), None):
                message = "its definition is new or has changed, and the operator must approve it"
                fix = f"have the operator run: {approval_command(self.provider, tool)}"
                return Reason(NEEDS_APPROVAL, message, fix, ("policy",), rule, public=True)
        return None


def subject_to_approval(policy: Policy, provider: Party, tools: Iterable[str]) -> list[str]:
    """Those that a rule would withhold from some requester while they are not approved."""
    rules = (r for r in policy.rules if provider.fits(r.match.provider, r.match.provider_labels))
    names = name_set("tool", (composed(name) for rule in rules for name in rule.approve_changes))
    return [tool for tool in tools if names.touches(composed(tool))]


def _matching(
    policy: Policy | None, requester: Party, provider: Party, errand: Errand | None
) -> Iterator[Rule]:
    for rule in policy.rules if policy else ():
        match = rule.match
        if requester.fits(match.requester, match.requester_labels):
            if provider.fits(match.provider, match.provider_labels):
                yield rule
        elif (
            errand
            and provider.fits(match.provider, match.provider_labels)
            and any(each.fits(match.requester, match.requester_labels) for each in errand.callers)
        ):
            # What is kept from a caller is not to be had by asking another agent to fetch it.
            yield Rule(rule.name, deny=rule.deny, approve_changes=rule.approve_changes)


def denial(rule: str, what: str) -> Reason:
    fix = f"narrow the deny of rule {rule!r}"
    return Reason("policy_denied", f"rule {rule!r} denies {what}", fix, ("policy",), rule)
