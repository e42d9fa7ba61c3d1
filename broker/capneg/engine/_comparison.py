"""Comparisons for people: a decision's inputs side by side, and what differs between agreements."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from capneg.engine._deprecations import Deprecations
from capneg.engine._findings import TierFindings, asked, listing
from capneg.engine._judge import tiers
from capneg.engine._names import OfferedNames
from capneg.engine._parts import setting_of
from capneg.engine._protocols import accepted_values, option_keys, spell_protocols
from capneg.engine._rules import KINDS, Kind, Rules, names_of
from capneg.engine._tier import Tier
from capneg_schemas.arguments import (
    conjoin,
    describe_budget,
    describe_rule,
    describe_statement,
    includes,
    narrowed,
    rule_for,
)
from capneg_schemas.decision import (
    AgreedBudget,
    Agreement,
    Decision,
    PathSet,
    digests_in,
    holds,
    in_baseline,
)
from capneg_schemas.documents import (
    ACCESSES,
    NONE,
    OTHERS,
    Access,
    Descriptor,
    Request,
    Statement,
    applies_to,
    rank,
)
from capneg_schemas.scopes import DECISION_STEPS, Algebra, Budget, Patterns, TooComplex

_NOTHING = "-"
_ANYTHING: Statement = {OTHERS: "any"}


class Row(NamedTuple):
    item: str
    asked: str
    offered: str
    allowed: str
    agreed: str


def survey(
    request: Request, offer: Descriptor, rules: Rules, now: int, decision: Decision
) -> list[Row]:
    """The rows of the tier that won, or of tier 0. There are none if they take too many steps."""
    asking, _ = list(tiers(request))[decision.tier or 0]
    algebra = Algebra(Budget(2 * DECISION_STEPS))
    deprecations = Deprecations(offer, rules, now)
    tier = Tier(
        asking,
        offer,
        rules,
        deprecations,
        TierFindings(0, algebra.budget),
        algebra,
        algebra,
        algebra,
        (algebra.budget,),
        setting_of(offer, rules, now, verifies=False),
    )
    try:
        rows = list(_Survey(tier, decision).rows())
    except TooComplex:
        return []
    rows = rows if rules.admit_pair else [row._replace(allowed="no") for row in rows]
    return rows if decision.agreed else [row._replace(agreed=_NOTHING) for row in rows]


class _Survey:
    def __init__(self, tier: Tier, decision: Decision) -> None:
        self._tier = tier
        self._agreed = decision.agreed

    def rows(self) -> Iterator[Row]:
        yield from self._protocol()
        yield from self._options()
        for kind in KINDS:
            yield from self._names(kind)
        for access in ACCESSES:
            yield from self._paths(access)
        yield from self._limits()
        request, offer = self._tier.request, self._tier.offer
        if pattern := request.require.model:
            models = ", ".join((offer.model or _NOTHING).splitlines())
            yield Row("model", pattern, models, "any", models)

    def _protocol(self) -> Iterator[Row]:
        ours, theirs = self._tier.request.protocols, self._tier.offer.protocols
        if ours or theirs:
            floors = [
                f"{name} from {f.version}" for name, f in self._tier.rules.pool.floors.items()
            ]
            chosen = self._agreed and self._agreed.protocol
            agreed = f"{chosen.name} {chosen.version}" if chosen else _NOTHING
            allowed = listing(floors) if floors else "any"
            yield Row("protocol", spell_protocols(ours), spell_protocols(theirs), allowed, agreed)

    def _options(self) -> Iterator[Row]:
        tier = self._tier
        for key in option_keys(tier):
            ours, theirs = accepted_values(tier.request, key), accepted_values(tier.offer, key)
            values = dict.fromkeys((*ours, *theirs))
            denied = [value for value in values if tier.rules.rule_denying(key, value, tier.budget)]
            allowed = f"not {listing(denied)}" if denied else "any"
            agreed = self._agreed.options.get(key, NONE) if self._agreed else _NOTHING
            yield Row(f"option:{key}", listing(ours), listing(theirs), allowed, agreed)

    def _names(self, kind: Kind) -> Iterator[Row]:
        request, offered = self._tier.request, OfferedNames(self._tier, kind)
        granted = set(names_of(kind, self._agreed) if self._agreed else ())
        items = asked(names_of(kind, request.require), names_of(kind, request.want))
        for name, required in items.items():
            is_pattern = "*" in name and kind != "feature"
            names = offered.matching(name) if is_pattern else [name]
            answers = [self._standing(offered, kind, each) for each in names]
            counts = [
                sum(is_offered for is_offered, _ in answers),
                sum(allowed for _, allowed in answers),
            ]
            counts.append(len(granted.intersection(names)))
            cells = (str(n) if is_pattern else ("yes" if n else "no") for n in counts)
            yield Row(f"{kind}:{name}", _how(required), *cells)

    def _standing(self, offered: OfferedNames, kind: Kind, name: str) -> tuple[bool, bool]:
        """Whether it is offered, and whether it is allowed."""
        tier = self._tier
        retiring = {notice.who for notice in tier.deprecations.passed(kind, name, tier.budget)}
        objection = tier.rules.objection(kind, name, tier.budget, offered.pinned)
        allowed = "policy" not in retiring and not objection
        return "provider" not in retiring and offered.offers(name), allowed

    def _paths(self, access: Access) -> Iterator[Row]:
        request, scope, rules = self._tier.request, self._tier.offer.scope, self._tier.rules
        denied = tuple(path for rule in rules.matching for path in rule.deny.scope.of(access))
        offered, allowed = scope.lists(access), rules.allowed_paths(access)
        forbidden = (*request.forbid, *scope.forbidden(access), *denied)
        items = asked(request.require.scope.of(access), request.want.scope.of(access))
        for pattern, required in items.items():
            yield Row(
                f"{access}:{pattern}",
                _how(required),
                self._extent(pattern, offered, scope.forbidden(access), forbidden),
                self._extent(pattern, [allowed], denied, forbidden),
                self._extent(pattern, [*offered, allowed], forbidden, forbidden),
            )

    def _extent(self, pattern: str, lists: list[Patterns], own: Patterns, every: Patterns) -> str:
        """`yes`, `part` or `no`. As in a decision, a forbid alone never makes it `part`."""
        find, one = self._tier.algebra.find_path, (pattern,)
        if not find(one, *lists, forbidden=own):
            return "no"
        beyond = (find(one, outside=patterns, forbidden=every) for patterns in lists)
        return "part" if any(beyond) else "yes"

    def _limits(self) -> Iterator[Row]:
        request, offer, ceilings = (
            self._tier.request,
            self._tier.offer,
            self._tier.rules.pool.ceilings,
        )
        floors = request.require.limits
        for key in sorted({*floors, *request.limits}):
            bounds = [("at least", floors), ("at most", request.limits)]
            yield Row(
                f"limit:{key}",
                ", ".join(f"{words} {limits[key]}" for words, limits in bounds if key in limits),
                str(offer.limits.get(key, _NOTHING)),
                str(ceilings[key][0]) if key in ceilings else "any",
                str(self._agreed.limits[key]) if self._agreed else _NOTHING,
            )


def _how(required: bool) -> str:
    return "required" if required else "wanted"


class Difference(NamedTuple):
    lost: tuple[str, ...] = ()
    gained: tuple[str, ...] = ()
    other: tuple[str, ...] = ()
    """What is neither more nor less, such as another protocol."""


def difference(before: Agreement, after: Agreement) -> Difference:
    if before == after:
        return Difference()
    lost, gained = list(_names_beyond(before, after)), list(_names_beyond(after, before))
    other = list(_spoken(before, after))
    for access in ACCESSES:
        old, new = getattr(before.scope, access), getattr(after.scope, access)
        for items, one, another in ((lost, old, new), (gained, new, old)):
            try:
                if path := _path_beyond(one, another):
                    items.append(f"paths to {access}, such as {path}")
            except TooComplex:
                other.append(f"paths to {access}, which are too intricate to compare")
    if before.tools and after.tools and before.scope.is_restricted != after.scope.is_restricted:
        (lost if after.scope.is_restricted else gained).append("calls whose paths are not checked")
    for item, old, new in _bounds(before, after):
        if old != new:
            is_tighter = new is not None and (old is None or new < old)
            spelled = " -> ".join("unlimited" if n is None else str(n) for n in (old, new))
            (lost if is_tighter else gained).append(f"{item} {spelled}")
    try:
        calls = _Calls(before, after)
        lost += calls.beyond(before, after)
        gained += calls.beyond(after, before)
    except TooComplex:
        other.append("restrictions on calls, which are too intricate to compare")
    return Difference(tuple(lost), tuple(gained), tuple(dict.fromkeys(other)))


class _Calls:
    """Compares what two agreements ask of the calls of the tools that both have."""

    def __init__(self, before: Agreement, after: Agreement) -> None:
        self._both = before, after
        tools = dict.fromkeys((*before.tools, *after.tools))
        self._tools = [t for t in tools if holds(before, "tool", t) and holds(after, "tool", t)]
        self._algebra = Algebra(Budget())

    def beyond(self, one: Agreement, other: Agreement) -> Iterator[str]:
        """The calls that `one` lets go ahead, and `other` does not."""
        is_same = one.arguments == other.arguments
        for tool in () if is_same else other.arguments:
            if self._reaches(tool):
                yield from self._arguments(tool, one, other)
        for budget in other.budgets:
            if self._reached_by(budget.tool) and not any(_caps(b, budget) for b in one.budgets):
                yield f"calls beyond the budget of {describe_budget(budget)}"
        for rule in (rule for rule in other.confirm if rule not in one.confirm):
            tools = self._reached_by(rule.tool)
            if not all(self._asks_too(one, other, tool, rule.unless) for tool in tools):
                unless = (
                    f", beyond {describe_statement(rule.unless | _ANYTHING)}" if rule.unless else ""
                )
                yield f"unconfirmed calls of {rule.tool}{unless}"

    def _reaches(self, pattern: str) -> bool:
        return pattern in self._tools or pattern in self._reached_by(pattern)

    def _reached_by(self, pattern: str) -> list[str]:
        """The tools, or the pattern itself if it reaches qualified forms or an exchange."""
        self._algebra.budget.spend(1 + len(self._tools) // 16)
        stem, colon, _ = pattern.partition(":")
        tools = [tool for tool in self._tools if applies_to(stem, tool)]
        if all(each.skills for each in self._both) or (colon and any(":" not in t for t in tools)):
            return [pattern]
        return [tool for tool in tools if applies_to(pattern, tool)]

    def _statement(self, agreed: Agreement, tool: str) -> Statement:
        if ":" not in tool and tool in agreed.tools:
            return agreed.arguments.get(tool, _ANYTHING)
        self._algebra.budget.spend(1 + len(agreed.arguments) // 4)
        return conjoin(
            [_ANYTHING, *(s for k, s in agreed.arguments.items() if applies_to(k, tool))]
        )

    def _arguments(self, tool: str, one: Agreement, other: Agreement) -> Iterator[str]:
        wide, narrow = self._statement(one, tool), self._statement(other, tool)
        for name in () if wide == narrow else narrowed(narrow, wide, self._algebra):
            theirs = rule_for(narrow, name)
            if theirs in (None, "absent"):
                yield f"calls of {tool} with {'further arguments' if name == OTHERS else name}"
            else:
                yield f"calls of {tool} whose {name} is not {describe_rule(theirs or 'absent')}"

    def _asks_too(
        self, one: Agreement, other: Agreement, tool: str, unless: Statement | None
    ) -> bool:
        """Whether `one` has a person confirm each call that both allow and `unless` does not."""
        exempt = [rule.unless for rule in one.confirm if applies_to(rule.tool, tool)]
        if None in exempt or unless is None:
            return None in exempt
        free = [self._statement(one, tool), self._statement(other, tool)]
        free += (each | _ANYTHING for each in exempt if each)
        return includes(unless | _ANYTHING, conjoin(free), self._algebra)


def _caps(held: AgreedBudget, budget: AgreedBudget) -> bool:
    """Whether calls that keep to `held` keep to `budget`, as 10 an hour do to 240 a day."""
    if (held.sum, held.pair) != (budget.sum, budget.pair) or held.inherited < budget.inherited:
        return False
    spans = math.ceil(budget.per / held.per) if budget.per and held.per else 1
    return applies_to(held.tool, budget.tool) and held.most * spans <= budget.most


def contents(agreed: Agreement) -> Iterator[str]:
    """What it permits beyond nothing at all."""
    yield from (f"{kind}:{name}" for kind in KINDS for name in names_of(kind, agreed))
    for access in ACCESSES:
        if lists := getattr(agreed.scope, access).within:
            yield f"paths to {access}, in " + " within ".join(map(", ".join, lists))


def _names_beyond(one: Agreement, other: Agreement) -> Iterator[str]:
    for kind in KINDS:
        yield from (f"{kind}:{n}" for n in names_of(kind, one) if not holds(other, kind, n))
    if baseline := one.baseline:
        tools = (tool for tool in baseline.tools if not in_baseline(other, tool, baseline.seconds))
        yield from (f"tool:{tool} for {baseline.seconds} s of an outage" for tool in tools)
    open_tools = set(one.tools).difference(one.exact_tools)
    yield from (f"the qualified forms of tool:{n}" for n in other.exact_tools if n in open_tools)
    for tool in sorted(one.tool_digests.keys() & other.tool_digests.keys()):
        beyond = digests_in(one.tool_digests[tool]) - digests_in(other.tool_digests[tool])
        yield from (f"the definition {digest} of tool:{tool}" for digest in sorted(beyond))


def _path_beyond(one: PathSet, other: PathSet) -> str | None:
    if not one.within or one == other:
        return None
    find = Algebra(Budget()).find_granted
    # The other lacks a path that one of its lists does not match, or that lies in its forbids.
    lists = [patterns for patterns in other.within or ((),) if patterns not in one.within]
    trees = tuple(pattern for pattern in other.except_ if pattern not in one.except_)
    searches = [(patterns, ()) for patterns in lists] + [((), trees)] * bool(trees)
    is_in_doubt = False
    for outside, among in searches:
        if path := find(*one.within, outside=outside, trees=among, forbidden=one.except_):
            if path in one and path not in other:
                return path
            is_in_doubt = True
    if is_in_doubt:
        raise TooComplex
    return None


def _bounds(
    before: Agreement, after: Agreement
) -> Iterator[tuple[str, float | None, float | None]]:
    for key in sorted({*before.limits, *after.limits}):
        yield f"limit:{key}", before.limits.get(key), after.limits.get(key)
    yield "ttl_seconds", before.ttl_seconds, after.ttl_seconds


def _spoken(before: Agreement, after: Agreement) -> Iterator[str]:
    protocols = before.protocol, after.protocol
    if len({each and (each.name, rank(each.version)) for each in protocols}) > 1:
        yield "protocol " + " -> ".join(f"{p.name} {p.version}" if p else NONE for p in protocols)
    for key in sorted({*before.options, *after.options}):
        old, new = before.options.get(key, NONE), after.options.get(key, NONE)
        if old != new:
            yield f"option:{key} {old} -> {new}"
