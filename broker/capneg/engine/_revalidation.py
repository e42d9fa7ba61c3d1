"""Whether a grant that was issued under other documents is too broad for those of today."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Final

from capneg.engine._baseline import exceeds_baseline
from capneg.engine._constraints import (
    FeatureTerms,
    clauses_of,
    stated_constraints,
)
from capneg.engine._deprecations import Deprecations
from capneg.engine._limits import runs_model
from capneg.engine._names import Offering
from capneg.engine._protocols import accepted_values, accepts
from capneg.engine._restrictions import (
    Reach,
    in_sight,
    misspellings,
    others_budgets,
    others_confirm,
    others_statements,
)
from capneg.engine._rules import KINDS, NEEDS_APPROVAL, Rules, names_of
from capneg.engine._scope import who_restricts_paths
from capneg_schemas.arguments import (
    conjoin,
    includes,
    meet,
)
from capneg_schemas.decision import (
    Agreement,
    PathSet,
    Who,
    digests_in,
)
from capneg_schemas.documents import (
    ACCESSES,
    NONE,
    OTHERS,
    ConfirmRule,
    Descriptor,
    PinnedTools,
    Requirements,
    Statement,
    Term,
    applies_to,
    rank,
)
from capneg_schemas.encoding import encode
from capneg_schemas.scopes import (
    DECISION_STEPS,
    Algebra,
    Budget,
    Patterns,
    TooComplex,
    forbids_near,
)

_NOTHING: Final = Requirements()
_ANYTHING: Final[Statement] = {OTHERS: "any"}
_REVALIDATION_STEPS: Final = 4 * DECISION_STEPS
"""To compare an intersection with its parts can cost more than it did to find it."""

Excess = tuple[Who, str]
"""Who no longer gives it, and the item."""


def excess(
    agreed: Agreement,
    expires_at: int,
    offer: Descriptor,
    rules: Rules,
    now: int,
    require: Requirements = _NOTHING,
) -> Excess | None:
    """The first thing in the agreement that would not be granted now, until `expires_at`.

    `require` is that of the tier that won, since an agreement records neither model nor floors.
    """
    if not rules.admit_pair:
        return "policy", "the pair"
    if require.model and not runs_model(offer, require.model):
        return "provider", f"model:{require.model}"
    if unstated := require.limits.keys() - offer.limits.keys():
        return "provider", f"limit:{min(unstated)}"
    try:
        return next(_Revalidation(agreed, expires_at, offer, rules, now).excesses(), None)
    except TooComplex:
        return "policy", "more than can be checked within the budget"


def visible_part(offer: Descriptor, rules: Rules) -> object:
    """The names and digests that the requester may know of. Compare two to detect a change."""
    budget, pinned = Budget(1 << 62), PinnedTools(offer.tool_digests)
    names = {
        (kind, name)
        for kind in KINDS
        for name in names_of(kind, offer)
        if not rules.objection(kind, name, budget, pinned)
    }
    pins = {tool: pin for tool, pin in offer.tool_digests.items() if ("tool", tool) in names}
    return names, pins


class _Revalidation:
    def __init__(
        self, agreed: Agreement, expires_at: int, offer: Descriptor, rules: Rules, now: int
    ) -> None:
        self._agreed = agreed
        self._expires_at = expires_at
        self._left = expires_at - now
        self._offer = offer
        self._rules = rules
        self._budget = Budget()
        self._algebra = Algebra(self._budget)
        # As in the grant's last second, so that a sunset which it would outlive counts.
        self._deprecations = Deprecations(offer, rules, expires_at - 1)

    def excesses(self) -> Iterator[Excess]:
        yield from self._bounds()
        yield from self._spoken()
        yield from self._names()
        features = FeatureTerms(dict.fromkeys(self._agreed.features))
        for demand in stated_constraints((), self._offer, self._rules):
            if list(clauses_of(demand, self._holds, features)):
                yield demand.who or "policy", "what a constraint rules out"
        yield from self._paths()
        if exceeds_baseline(self._agreed, self._offer, self._rules, self._budget):
            yield "policy", "the baseline"
        yield from _excess_in_calls(self._agreed, self._offer, self._rules)

    def _paths(self) -> Iterator[Excess]:
        is_open = self._agreed.tools and not self._agreed.scope.is_restricted
        if is_open and (who := who_restricts_paths(self._offer, self._rules)):
            yield who, "tools with no limit on their paths"
        for access in ACCESSES:
            paths: PathSet = getattr(self._agreed.scope, access)
            denied = [path for rule in self._rules.matching for path in rule.deny.scope.of(access)]
            scope = self._offer.scope
            if self._exceeds(paths, [self._rules.allowed_paths(access)], tuple(denied)):
                yield "policy", f"paths to {access}"
            if self._exceeds(paths, scope.lists(access), scope.forbidden(access)):
                yield "provider", f"paths to {access}"

    def _bounds(self) -> Iterator[Excess]:
        offer, limits = self._offer, self._agreed.limits
        if any(rule.max_ttl and rule.max_ttl < self._left for rule in self._rules.matching):
            yield "policy", "the lifetime"
        if offer.ttl < self._left or (offer.expires_at or self._expires_at) < self._expires_at:
            yield "provider", "the lifetime"
        ceilings = {key: value for key, (value, _) in self._rules.pool.ceilings.items()}
        caps: dict[Who, dict[str, int | float]] = {"policy": ceilings, "provider": offer.limits}
        for who, stated in caps.items():
            lower = (key for key, cap in stated.items() if key not in limits or cap < limits[key])
            yield from ((who, f"limit:{key}") for key in lower)

    def _spoken(self) -> Iterator[Excess]:
        protocol, offer, rules = self._agreed.protocol, self._offer, self._rules
        if protocol:
            floor = rules.pool.floors.get(protocol.name)
            if floor and rank(protocol.version) < rank(floor.version):
                yield "policy", "protocol"
            passed = self._deprecations.passed(
                "protocol", protocol.name, self._budget, protocol.version
            )
            yield from ((notice.who, "protocol") for notice in passed)
        if not accepts(offer.protocols, protocol):
            yield "provider", "protocol"
        for key in sorted({*self._agreed.options, *offer.options, *rules.pool.denied_options}):
            value = self._agreed.options.get(key, NONE)
            if rules.rule_denying(key, value, self._budget):
                yield "policy", f"option:{key}"
            if value not in accepted_values(offer, key):
                yield "provider", f"option:{key}"

    def _names(self) -> Iterator[Excess]:
        for kind in KINDS:
            offered = Offering(self._offer, kind)
            for name in names_of(kind, self._agreed):
                item = f"{kind}:{name}"
                if objection := self._rules.objection(kind, name, self._budget, offered.pinned):
                    changed = objection.code == NEEDS_APPROVAL
                    yield ("provider", f"the approval of {item}") if changed else ("policy", item)
                yield from (
                    (n.who, item) for n in self._deprecations.passed(kind, name, self._budget)
                )
                if not offered.offers(name):
                    yield "provider", item
        yield from self._definitions()

    def _definitions(self) -> Iterator[Excess]:
        """A grant stands while one of its digests is offered, and none that is offered waits."""
        offered, pins = Offering(self._offer, "tool"), self._agreed.tool_digests
        exact, pinned = set(self._agreed.exact_tools), offered.pinned
        for name in self._agreed.tools:
            if offered.is_exact(name) and name not in exact:
                yield "provider", f"the qualified forms of tool:{name}"
            if name in pins and name not in offered.names and ":" in name:
                yield "provider", f"tool:{name}"
            if pinned.is_whole(name) and name not in pins:
                yield "provider", f"the definition of tool:{name}"
            for tool, _, digests in self._rules.waiting(name, self._budget, pinned):
                if tool not in pins or not digests_in(pins[tool]).isdisjoint(digests or ()):
                    yield "provider", f"the approval of tool:{name}"
        for tool, pin in pins.items():
            if digests_in(pin).isdisjoint(digests_in(pinned.pins.get(tool, pin))):
                yield "provider", f"the definition of tool:{tool}"

    def _holds(self, term: Term) -> bool:
        agreed = self._agreed
        self._budget.spend(1)
        if term.kind == "feature":
            return term.name in agreed.features
        if term.kind == "option":
            return agreed.options.get(term.name, NONE) == term.value
        protocol = agreed.protocol
        return protocol is not None and term.fits_protocol(protocol.name, protocol.version)

    def _exceeds(self, paths: PathSet, lists: list[Patterns], forbids: Patterns) -> bool:
        """Whether a granted path lies outside one of the lists, or is now forbidden."""
        if not paths.within:
            return False
        find, kept_out = self._algebra.find_path, paths.except_
        if any(find(*paths.within, outside=patterns, forbidden=kept_out) for patterns in lists):
            return True
        new = tuple(pattern for pattern in forbids if pattern not in kept_out)
        for patterns in paths.within:
            new = forbids_near(patterns, new)
        return bool(new) and self._algebra.reaches(*paths.within, trees=new, forbidden=kept_out)


def _excess_in_calls(
    agreed: Agreement, offer: Descriptor, rules: Rules
) -> Iterator[tuple[Who, str]]:
    """What the provider and the policy state now, and the agreement is not held to."""
    algebra = Algebra(steps := Budget(_REVALIDATION_STEPS))
    reach = Reach(agreed.tools, agreed.exact_tools, agreed.skills, steps)
    if agreed.skills:
        offer = in_sight(offer, rules, agreed.tools, agreed.exact_tools, steps)
    granted = set(agreed.tools)
    slips = misspellings(None, offer, rules, agreed.tools, steps)
    yield from ((slip.who, f"tool:{slip.tool}") for slip in slips if slip.is_certain)

    @cache
    def held_to(call: str) -> tuple[bytes, Statement]:
        if call in granted and call in agreed.arguments:
            held = agreed.arguments[call]
        else:
            steps.spend(len(agreed.arguments) // 2)
            held = conjoin([s for key, s in agreed.arguments.items() if applies_to(key, call)])
        return encode(held), held

    for each in others_statements(offer, rules):
        # Tools under the same statement share the work.
        for call in {held_to(call)[0]: call for call in reach.calls(each.pattern)}.values():
            if not includes(each.statement, held_to(call)[1], algebra):
                yield each.who, f"arguments:{call}"
    for who, budget in others_budgets(offer, rules):
        steps.spend(len(agreed.budgets) // 2)
        caps = (each.most for each in agreed.budgets if each.meter == budget.meter)
        if reach.calls(budget.tool) and not any(cap <= budget.most for cap in caps):
            yield who, f"calls beyond the budget for {budget.tool}"
    confirming = set(agreed.confirm)
    for who, rule in others_confirm(offer, rules):
        for call in () if rule in confirming else reach.calls(rule.tool):
            steps.spend(1 + len(agreed.confirm) // 2)
            held = [each.unless for each in agreed.confirm if applies_to(each.tool, call)]
            if None not in held and not _exempts(rule, held_to(call)[1], held, algebra):
                yield who, f"calls of {rule.tool} without confirmation"


def _exempts(
    rule: ConfirmRule, allowed: Statement, unless: Sequence[Statement | None], algebra: Algebra
) -> bool:
    """Whether the rule lets every allowed call go unconfirmed that each of `unless` does."""
    exempt = meet([allowed, *(each | _ANYTHING for each in unless if each)], algebra)
    if isinstance(exempt, str):
        return True
    return rule.unless is not None and includes(rule.unless | _ANYTHING, exempt, algebra)
