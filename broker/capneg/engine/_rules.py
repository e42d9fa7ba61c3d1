"""The policy as it applies to one pair of agents.

The allows of all matching rules add up, any deny wins, and of several limits the strictest counts.
A rule may also withhold a tool until the operator has approved its definition.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Final, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from capneg.engine._approvals import approval_command, by_tool
from capneg.engine._findings import Reason
from capneg_schemas.decision import AgreedBudget, Agreement, Verified, digests_in
from capneg_schemas.documents import (
    ACCESSES,
    NO_PINS,
    Access,
    Baseline,
    CallBudget,
    Capabilities,
    Denials,
    Descriptor,
    FeatureSet,
    Match,
    NameSet,
    PinnedTools,
    Policy,
    Request,
    Requirements,
    Rule,
    SkillTools,
    ToolSet,
    composed,
    matches,
    rank,
)
from capneg_schemas.encoding import encode
from capneg_schemas.memo import Memo, fingerprint, per_document
from capneg_schemas.scopes import Budget, bits

Kind = Literal["tool", "skill", "feature"]

KINDS: Final[tuple[Kind, ...]] = ("tool", "skill", "feature")
COMPARISONS_PER_STEP: Final = 4

NEEDS_APPROVAL: Final = "needs_approval"


class MinVersion(Struct, frozen=True):
    version: str
    rule: str


class Waiting(NamedTuple):
    tool: str
    rule: str
    digests: frozenset[str] | None
    """None if no digest of the tool is approved."""


class NameRules(Struct, frozen=True):
    allowed: NameSet
    denied: list[tuple[str, NameSet]]
    steps: int
    """What it costs to look one name up."""


def names_of(
    kind: Kind, part: Capabilities | Requirements | Denials | Descriptor | Agreement
) -> tuple[str, ...]:
    return part.tools if kind == "tool" else part.skills if kind == "skill" else part.features


def name_set(kind: str, patterns: Iterable[str]) -> NameSet:
    return {"tool": ToolSet, "feature": FeatureSet}.get(kind, NameSet)(patterns)


class MergedRules:
    """What the rules that match a pair say together, worked out on first use.

    With a `skill`, its entries in `skill_tools` replace the allows. Threads share it, so callers
    must not change what it returns.
    """

    def __init__(self, rules: tuple[Rule, ...], skill: str | None) -> None:
        self.rules = rules
        self._skill = skill

    @cached_property
    def json_size(self) -> int:
        return len(encode(self.rules))

    @cached_property
    def fingerprint(self) -> bytes:
        return fingerprint((self.rules, self._skill))

    @cached_property
    def allows(self) -> dict[str, Capabilities]:
        """By the name of the rule."""
        if self._skill is None:
            return {rule.name: rule.allow for rule in self.rules if rule.allow is not None}
        return {
            rule.name: Capabilities(features=entry.features, tools=entry.tools, scope=entry.scope)
            for rule in self.rules
            if (entry := rule.skill_tools.get(self._skill)) is not None
        }

    @cached_property
    def names(self) -> dict[Kind, NameRules]:
        return {kind: self._names(kind) for kind in KINDS}

    @cached_property
    def allowed_paths(self) -> dict[Access, tuple[str, ...]]:
        scopes = [allow.scope for allow in self.allows.values()]
        return {
            access: tuple(sorted({path for scope in scopes for path in scope.of(access)}))
            for access in ACCESSES
        }

    @cached_property
    def denied_paths(self) -> dict[Access, dict[str, tuple[str, ...]]]:
        """By the name of the rule."""
        return {
            access: {r.name: paths for r in self.rules if (paths := r.deny.scope.of(access))}
            for access in ACCESSES
        }

    @cached_property
    def denied_options(self) -> dict[str, list[tuple[str, NameSet]]]:
        denied: dict[str, list[tuple[str, NameSet]]] = {}
        for rule in self.rules:
            for key, values in rule.deny.options.items():
                denied.setdefault(key, []).append((rule.name, NameSet(map(composed, values))))
        return denied

    @cached_property
    def preferring(self) -> dict[str, Rule]:
        """For each option that policy prefers, the first rule that does."""
        return {key: rule for rule in reversed(self.rules) for key in rule.prefer}

    @cached_property
    def floors(self) -> dict[str, MinVersion]:
        floors: dict[str, MinVersion] = {}
        for rule in self.rules:
            for name, version in rule.min_versions.items():
                if name not in floors or rank(version) > rank(floors[name].version):
                    floors[name] = MinVersion(version, rule.name)
        return floors

    @cached_property
    def ceilings(self) -> dict[str, tuple[int | float, str]]:
        """For each limit, the lowest value and the rule that states it."""
        ceilings: dict[str, tuple[int | float, str]] = {}
        for rule in self.rules:
            for key, value in rule.limits.items():
                if key not in ceilings or value < ceilings[key][0]:
                    ceilings[key] = value, rule.name
        return ceilings

    @cached_property
    def ttl_caps(self) -> list[int]:
        return [rule.max_ttl for rule in self.rules if rule.max_ttl]

    @cached_property
    def constraining(self) -> list[Rule]:
        return [rule for rule in self.rules if rule.constraints]

    @cached_property
    def deprecating(self) -> list[Rule]:
        return [rule for rule in self.rules if rule.deprecated]

    @cached_property
    def sunsets(self) -> list[int]:
        return sorted(e.sunset for rule in self.deprecating for e in rule.deprecated if e.sunset)

    @cached_property
    def restricting(self) -> list[Rule]:
        return [rule for rule in self.rules if rule.arguments or rule.budgets or rule.confirm]

    @cached_property
    def budgets(self) -> list[CallBudget]:
        return [budget for rule in self.rules for budget in rule.budgets]

    @cached_property
    def baselines(self) -> list[Baseline]:
        return [rule.baseline for rule in self.rules if rule.baseline]

    @cached_property
    def delegation_depth(self) -> int:
        stated = [rule.max_delegation_depth for rule in self.rules]
        return min((depth for depth in stated if depth is not None), default=0)

    @cached_property
    def approving(self) -> list[tuple[str, NameSet]]:
        rules = (rule for rule in self.rules if rule.approve_changes)
        return [(r.name, name_set("tool", map(composed, r.approve_changes))) for r in rules]

    @cached_property
    def verifying_rule(self) -> str | None:
        return next((rule.name for rule in self.rules if rule.require_verified), None)

    @cached_property
    def names_prober(self) -> bool:
        return any(rule.may_probe for rule in self.rules)

    def _names(self, kind: Kind) -> NameRules:
        listed = (name for allow in self.allows.values() for name in names_of(kind, allow))
        allowed = name_set(kind, listed)
        denied = [
            (rule.name, name_set(kind, map(composed, names)))
            for rule in self.rules
            if (names := names_of(kind, rule.deny))
        ]
        cost = allowed.cost + sum(names.cost for _, names in denied)
        return NameRules(allowed, denied, 1 + cost // COMPARISONS_PER_STEP)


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


class ExchangeContext(NamedTuple):
    """In a token exchange: the skill being served, and all who have held the caller's grant."""

    skill: str
    callers: tuple[Party, ...] = ()


class _PolicyIndex:
    """Finds the rules of a pair in a time that does not grow with the policy.

    A set of rules is the bits of an integer. Each agent is matched once for each side, and pairs
    that match the same rules share one pool, so memory does not grow with the pairs.
    """

    def __init__(self, policy: Policy) -> None:
        self._rules = policy.rules
        self.names = {rule.name for rule in policy.rules}
        self._fitting: Memo[tuple[object, ...], int] = Memo(4 << 20)
        self._pools: Memo[tuple[int, int, str | None], MergedRules] = Memo(8 << 20)

    def pool(
        self, requester: Party, provider: Party, exchange_context: ExchangeContext | None
    ) -> MergedRules:
        serving = self._fits(provider, is_provider=True)
        own, inherited, skill = self._fits(requester) & serving, 0, None
        if exchange_context:
            skill = exchange_context.skill
            for caller in exchange_context.callers:
                inherited |= self._fits(caller) & serving & ~own
        key = own, inherited, skill
        if (pool := self._pools.get(key)) is None:
            rules = tuple(
                self._rules[place] if own >> place & 1 else _following(self._rules[place])
                for place in sorted(bits(own | inherited))
            )
            pool = MergedRules(rules, skill)
            # One that is too large to keep would be merged again for every request.
            self._pools.keep(key, pool, min(2000 + 4 * pool.json_size, 2 << 20))
        return pool

    def budgets(self, parties: Sequence[Party], provider: Party) -> list[AgreedBudget]:
        """Each rule's, for each of the requesters that it matches."""
        serving, found = self._fits(provider, is_provider=True), []
        for order, party in enumerate(parties):
            found += [(place, order) for place in bits(self._fits(party) & serving)]
        return [
            agreed_budget(budget, parties[order].name, provider.name)
            for place, order in sorted(found)
            for budget in self._rules[place].budgets
        ]

    def _fits(self, party: Party, *, is_provider: bool = False) -> int:
        key = is_provider, party.name, *party.labels.items()
        if (fitting := self._fitting.get(key)) is None:
            fitting = sum(
                1 << place
                for place, match in enumerate(rule.match for rule in self._rules)
                if (
                    party.fits(match.provider, match.provider_labels)
                    if is_provider
                    else party.fits(match.requester, match.requester_labels)
                )
            )
            size = 100 * len(key) + len(repr(key)) + len(self._rules) // 7
            self._fitting.keep(key, fitting, size)
        return fitting


_index: Final = per_document(_PolicyIndex)
_NO_POLICY: Final = Policy()


class Rules:
    """The rules that match a requester and a provider. With no policy, nothing is restricted.

    `unapproved` is what the function of that name gives. `exchange_context` is set in a token
    exchange, where its skill's entries in `skill_tools` replace the allows. `parent` is the
    agreement that is being delegated or exchanged, whose restrictions on calls are inherited.
    `verified` is the result of the provider's last probe; it matters only if one is required.
    """

    def __init__(
        self,
        policy: Policy | None,
        requester: Party,
        provider: Party,
        *,
        unapproved: frozenset[str] = frozenset(),
        exchange_context: ExchangeContext | None = None,
        parent: Agreement | None = None,
        verified: Verified | None = None,
    ) -> None:
        self.verified = verified
        self.parent = parent
        self.requester = requester.name
        self.provider = provider.name
        self.policy = policy
        self._pair = requester, provider
        self.unapproved = unapproved
        self.exchange_context = exchange_context
        self._index = _index(policy or _NO_POLICY)
        self.pool = self._index.pool(requester, provider, exchange_context)
        self.matching = self.pool.rules
        self.admit_pair = policy is None or bool(self.pool.allows)

    @property
    def allowing_rule(self) -> str:
        """Where a missing allow would go."""
        return next(iter(self.pool.allows))

    @property
    def allow_path(self) -> tuple[str, ...]:
        """Where a rule says what it allows."""
        return ("skill_tools", self.exchange_context.skill) if self.exchange_context else ("allow",)

    @property
    def asks_for_approval(self) -> bool:
        return bool(self.pool.approving)

    @property
    def may_probe(self) -> bool:
        """No rule lets an agent vouch for itself."""
        return self.pool.names_prober and self.requester != self.provider

    @property
    def verifying_rule(self) -> str | None:
        """The first rule that requires verified capabilities. A prober has to call the others."""
        is_exempt = self.may_probe and not (self.exchange_context or self.parent)
        return None if is_exempt else self.pool.verifying_rule

    def requires_verified(self, request: Request) -> bool:
        return request.require_verified or self.verifying_rule is not None

    @property
    def keeps_waiting(self) -> bool:
        """Whether a tool, or a qualified form of one, could be granted but for an approval."""
        budget = Budget(1 << 62)
        forms = (t for allow in self.pool.allows.values() for t in allow.tools if ":" in t)
        readings = NO_PINS, PinnedTools(dict.fromkeys(self.unapproved, ""))
        objections = (
            self.objection("tool", tool, budget, pinned)
            for tool in (*self.unapproved, *forms)
            for pinned in readings
        )
        return any(each and each.code == NEEDS_APPROVAL for each in objections)

    def admitting_rule(self) -> Rule:
        """A new rule that would admit the pair, and allow it nothing yet."""
        name = f"{self.requester}-uses-{self.provider}"
        while name in self._index.names:
            name += "-too"
        pair = Match((self.requester,), (self.provider,))
        if self.exchange_context:
            return Rule(name, pair, skill_tools={self.exchange_context.skill: SkillTools()})
        return Rule(name, pair, Capabilities())

    def withholding(self, unapproved: frozenset[str]) -> "Rules":
        return Rules(
            self.policy,
            *self._pair,
            unapproved=unapproved,
            exchange_context=self.exchange_context,
            parent=self.parent,
            verified=self.verified,
        )

    def with_verified(self, verified: Verified) -> "Rules":
        rules = copy(self)
        rules.verified = verified
        return rules

    def with_matching(self, matching: Iterable[Rule]) -> "Rules":
        """The same pair under edited rules."""
        anyone = (replace(rule, match=Match()) for rule in matching)
        pair = Party(self.requester, {}), Party(self.provider, {})
        edited = Rules(
            Policy(tuple(anyone)),
            *pair,
            unapproved=self.unapproved,
            exchange_context=self.exchange_context,
            parent=self.parent,
            verified=self.verified,
        )
        # The edited rules match everyone, so they no longer tell whose budgets these are.
        edited.budgets = self.budgets
        return edited

    @cached_property
    def budgets(self) -> list[AgreedBudget]:
        """In an exchange also those of each caller, so that it gains nothing by the detour."""
        requester, provider = self._pair
        callers = self.exchange_context.callers if self.exchange_context else ()
        if callers:
            return self._index.budgets((requester, *callers), provider)
        return [agreed_budget(each, requester.name, provider.name) for each in self.pool.budgets]

    def objection(
        self, kind: Kind, name: str, budget: Budget, pinned: PinnedTools = NO_PINS
    ) -> Reason | None:
        """Why policy withholds a tool, skill or feature, if it does."""
        if self.policy is None:
            return None
        names = self.pool.names[kind]
        budget.spend(names.steps)
        normal = name if name.isascii() else composed(name)
        for rule, denied in names.denied:
            if denied.touches(normal, pinned):
                if kind == "feature" and ":" not in name and not denied.covers(normal):
                    return denial(rule, f"some of the {name}, so ask for each as {name}:NAME")
                is_all = kind != "tool" or ":" in name or denied.covers(normal, pinned)
                return denial(rule, "it" if is_all else "a qualified form that it would cover")
        if not names.allowed.covers(name, pinned):
            return self.no_allow(f"{kind}s", "it")
        if self.unapproved and kind == "tool":
            for tool, rule, digests in self.waiting(name, budget, pinned):
                if digests is None or digests >= digests_in(pinned.pins.get(tool, "")):
                    return self.lack_of_approval(tool, rule, "its definition")
        return None

    def allows(self, kind: Kind, name: str, pinned: PinnedTools = NO_PINS) -> bool:
        """Whether an allow covers the name, whatever is denied."""
        return self.policy is None or self.pool.names[kind].allowed.covers(name, pinned)

    def no_allow(self, key: str, what: str) -> Reason:
        place = ".".join((*self.allow_path, key))
        return Reason(
            "not_allowed",
            f"no rule allows {what}"
            + (f" for skill {self.exchange_context.skill}" if self.exchange_context else ""),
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
        return self.pool.delegation_depth

    @property
    def size(self) -> int:
        """The steps that it takes to merge the rules again after an edit."""
        return self.pool.json_size // 16

    def waiting(self, name: str, budget: Budget, pinned: PinnedTools) -> Iterator[Waiting]:
        """The unapproved definitions that a grant of the name would reach, where a rule asks."""
        stem, _, qualifier = name.partition(":")
        approving = self.pool.approving
        for tool, digests in self._unapproved_by_stem.get(stem, {}).items() if approving else ():
            budget.spend(1 + sum(s.cost for _, s in approving) // COMPARISONS_PER_STEP)
            is_apart = pinned.is_whole(name) or pinned.is_whole(tool)
            if tool != name and (is_apart or (qualifier and tool != stem)):
                continue
            shared = composed(name if qualifier else tool)
            if rule := next((r for r, names in approving if names.touches(shared, pinned)), None):
                yield Waiting(tool, rule, digests)

    def lack_of_approval(self, tool: str, rule: str, what: str) -> Reason:
        """The reason is public: the requester is allowed the tool, and so may know of it."""
        message = f"{what} is new or has changed, and the operator must approve it"
        fix = f"have the operator run: {approval_command(self.provider, tool)}"
        return Reason(NEEDS_APPROVAL, message, fix, ("policy",), rule, public=True)

    @cached_property
    def _unapproved_by_stem(self) -> dict[str, dict[str, frozenset[str] | None]]:
        by_stem: dict[str, dict[str, frozenset[str] | None]] = {}
        for tool, digests in by_tool(self.unapproved).items():
            by_stem.setdefault(tool.partition(":")[0], {})[tool] = digests
        return by_stem


def subject_to_approval(
    policy: Policy, provider: Party, offer: Descriptor, tools: Iterable[str]
) -> list[str]:
    """The tools that a rule would withhold from some requester while they are not approved."""
    rules = (r for r in policy.rules if provider.fits(r.match.provider, r.match.provider_labels))
    names = ToolSet(composed(name) for rule in rules for name in rule.approve_changes)
    pinned = PinnedTools(offer.tool_digests)
    return [tool for tool in tools if names.touches(composed(tool), pinned)]


def _following(rule: Rule) -> Rule:
    """A caller's denies follow it, or it could have another agent fetch what it may not."""
    return Rule(
        rule.name,
        deny=rule.deny,
        approve_changes=rule.approve_changes,
        require_verified=rule.require_verified,
        arguments=rule.arguments,
        confirm=rule.confirm,
    )


def agreed_budget(budget: CallBudget, requester: str, provider: str) -> AgreedBudget:
    pair = (requester, provider) if budget.per else None
    return AgreedBudget(budget.tool, budget.calls, budget.sum, budget.max, budget.per, pair)


def denial(rule: str, what: str) -> Reason:
    fix = f"narrow the deny of rule {rule!r}"
    return Reason("policy_denied", f"rule {rule!r} denies {what}", fix, ("policy",), rule)
