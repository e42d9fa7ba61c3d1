"""Tools, skills and features: each is granted only if asked for, offered and allowed."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Final

from capneg.engine._findings import Reason, asked, listing
from capneg.engine._parts import remembered
from capneg.engine._rules import (
    COMPARISONS_PER_STEP,
    KINDS,
    NEEDS_APPROVAL,
    Kind,
    name_set,
    names_of,
)
from capneg.engine._tier import Tier, lifted_denials, parties, smallest
from capneg.engine._verification import UNVERIFIED, lack_of_verification
from capneg_schemas.decision import Change, digests_in, pin_of
from capneg_schemas.documents import Descriptor, PinnedTools, plain_feature
from capneg_schemas.memo import per_document

_MOST_NAMED_AS_WAITING: Final = 100
_TEMPLATE_EXPRESSION: Final = re.compile(r"\{[^{}]*\}")


@per_document
def _index(offer: Descriptor) -> tuple[dict[Kind, dict[str, None]], set[str], PinnedTools]:
    """So that a decision takes time for what is asked, and not for all that is offered."""
    names = {kind: dict.fromkeys(names_of(kind, offer)) for kind in KINDS}
    return names, set(offer.exact_tools), PinnedTools(offer.tool_digests)


class Offering:
    """An offer's names of one kind, with the qualified forms that they cover."""

    def __init__(self, offer: Descriptor, kind: Kind) -> None:
        self.kind = kind
        names, self._exact, self.pinned = _index(offer)
        self.names = names[kind]

    def offers(self, name: str) -> bool:
        if name in self.names:
            return True
        if self.kind == "feature":
            # As in `{/path*}`, a URI template may have a `*`. Elsewhere it was meant as a wildcard.
            is_literal = "*" not in _TEMPLATE_EXPRESSION.sub("", name)
            return is_literal and plain_feature(name) in self.names
        stem = self.pinned.definition_of(name)
        return self.kind == "tool" and stem in self.names and stem not in self._exact

    @property
    def has_exact_tools(self) -> bool:
        return bool(self._exact) or self.pinned.has_whole_names

    def is_exact(self, tool: str) -> bool:
        """Whether a grant of the tool must cover no qualified form: one may be another tool."""
        return ":" not in tool and (tool in self._exact or self.pinned.some_start_with(f"{tool}:"))


class OfferedNames(Offering):
    """The provider's names of one kind, and what stands in the way of each."""

    def __init__(self, tier: Tier, kind: Kind) -> None:
        super().__init__(tier.offer, kind)
        self._tier = tier
        self._budget = tier.budget
        self._budget.spend(len(self.names) // 32)

    def objections(self) -> dict[str, Reason]:
        """For every offered name, or the steps would reveal which withheld names match."""
        return {name: reason for name in self.names if (reason := self._objection(name))}

    def matching(self, pattern: str) -> list[str]:
        wish = name_set(self.kind, [pattern])
        self._budget.spend(len(self.names) * wish.cost // COMPARISONS_PER_STEP)
        return [name for name in self.names if wish.covers(name, self.pinned)]

    def obstacle(self, name: str) -> Reason | None:
        """Why the name cannot be granted, or None if it can."""
        objection = self._objection(name)
        if self.offers(name) or (objection and objection.public):
            return objection
        provider = self._tier.offer.agent
        lacking = f"{provider} does not offer it"
        if objection:
            both = f"{objection.message}, and {lacking}"
            return objection._replace(message=both, who=("provider", "policy"))
        fix = f"ask for another {self.kind}, or add it to {provider}'s {self.kind}s"
        if "*" in name:
            fix = "name each feature: '*' is no wildcard here"
        return Reason("not_offered", lacking, fix, ("provider",), public=True)

    def with_fix(self, reason: Reason, names: Iterable[str], aside: Tier) -> Reason:
        """The reason, with the changes that clear the way for one of the names."""
        changes = smallest(self._changes(name, aside) for name in names)
        who = parties((*reason.who, *(change.who for change in changes)))
        return reason._replace(changes=changes, who=who)

    def _objection(self, name: str) -> Reason | None:
        """Policy is asked first, so that its refusal never shows what the provider has."""
        tier = self._tier
        objection = tier.rules.objection(self.kind, name, self._budget, self.pinned)
        if not tier.deprecations.is_empty:
            passed = tier.deprecations.passed(self.kind, name, self._budget)
            if passed and not objection:
                return tier.deprecations.refusal(passed[0], "it", self._budget)
        if objection or tier.verification is None or not self.offers(name):
            return objection
        is_verified = tier.verification.covers(self.kind, name)
        return None if is_verified else lack_of_verification(tier.rules)

    def _changes(self, name: str, aside: Tier) -> list[Change]:
        kind, key, rules = self.kind, f"{self.kind}s", aside.rules
        if kind == "skill" and rules.exchange_context:
            return []
        changes = [] if self.offers(name) else [Change("provider", "add", (key,), name)]
        changes += lifted_denials(rules, kind, name, aside.budget, pinned=self.pinned)
        if not rules.allows(kind, name, self.pinned):
            path = (*rules.allow_path, key)
            changes.append(Change("policy", "add", path, name, rules.allowing_rule))
        return changes + [n.withdrawal for n in aside.deprecations.passed(kind, name, aside.budget)]


def agree_names(tier: Tier, kind: Kind) -> tuple[str, ...]:
    items = asked(names_of(kind, tier.request.require), names_of(kind, tier.request.want))
    if not items:
        return ()
    offered = OfferedNames(tier, kind)
    granted: set[str] = set()
    every = None
    for name, required in items.items():
        if "*" in name:
            if every is None:
                every = remembered(tier, kind, OfferedNames.objections, offered)
            granted.update(remembered(tier, (kind, name), _expand, tier, name, offered, every))
        elif remembered(tier, (kind, name, required), _agree_name, tier, offered, name, required):
            granted.add(name)
    return tuple(sorted(granted))


def _agree_name(tier: Tier, offered: OfferedNames, name: str, required: bool) -> bool:
    item = f"{offered.kind}:{name}"
    if obstacle := offered.obstacle(name):
        reason = tier.explained(obstacle, partial(offered.with_fix, obstacle, [name]))
        tier.report.unmet(item, reason, required=required)
    elif name in offered.names:
        tier.report.met(item)
    else:
        message = f"granted, but the qualifier is a label that {tier.offer.agent} may ignore"
        tier.report.warn("qualifier_not_offered", item, message)
    return obstacle is None


def agree_pins(tier: Tier, tools: tuple[str, ...]) -> dict[str, str]:
    """The offered digests of the granted tools, less those that lack an approval or a probe."""
    pinned, rules = Offering(tier.offer, "tool").pinned, tier.rules
    granted = {pinned.definition_of(name) for name in tools}
    pins = {tool: pin for tool in sorted(granted) if (pin := pinned.pins.get(tool)) is not None}
    cautions = {}
    for name in tools if rules.unapproved else ():
        for tool, rule, digests in rules.waiting(name, tier.budget, pinned):
            if digests and not digests.isdisjoint(offered := digests_in(pins.get(tool, ""))):
                pins[tool] = pin_of(offered - digests)
                cautions[name] = rules.lack_of_approval(tool, rule, "another of its definitions")
    for name, caution in islice(cautions.items(), _MOST_NAMED_AS_WAITING):
        tier.report.caution(f"tool:{name}", caution)
    if tier.verification:
        pins = tier.verification.narrowed(pins)
        # An empty pin would admit any definition.
        for tool in (tool for tool, pin in pins.items() if not pin):
            problem = "no probe has verified a definition of it that is approved"
            tier.report.unmet(f"tool:{tool}", lack_of_verification(rules, problem))
    return pins


def exact_tools(offer: Descriptor, tools: Iterable[str]) -> tuple[str, ...]:
    offering = Offering(offer, "tool")
    return tuple(filter(offering.is_exact, tools)) if offering.has_exact_tools else ()


def restate_wildcards(tier: Tier, granted: Sequence[str], lost: Mapping[str, Reason]) -> None:
    """Correct what was said of each wildcard that stood for a tool which is then not granted."""
    offering = Offering(tier.offer, "tool")
    pinned, offered = offering.pinned, offering.names
    for pattern in dict.fromkeys(name for name in tier.request.want.tools if "*" in name):
        wish, item = name_set("tool", [pattern]), f"tool:{pattern}"
        tier.budget.spend((len(granted) + len(lost)) * wish.cost // COMPARISONS_PER_STEP)
        kept, gone = (
            [tool for tool in tools if tool in offered and wish.covers(tool, pinned)]
            for tools in (granted, lost)
        )
        if gone:
            tier.report.withdraw(item)
            if kept:
                tier.report.met(item, f"stands for {listing(kept)}")
            else:
                tier.report.unmet(item, lost[gone[0]], required=False)


def _expand(
    tier: Tier, pattern: str, offered: OfferedNames, every_objection: dict[str, Reason]
) -> list[str]:
    kind = offered.kind
    objections = {name: every_objection.get(name) for name in offered.matching(pattern)}
    granted = sorted(name for name, objection in objections.items() if objection is None)
    item = f"{kind}:{pattern}"
    # Name those that await an approval or a probe, so that none drops out of a wildcard unnoticed.
    awaited = NEEDS_APPROVAL, UNVERIFIED
    waiting = ((name, o) for name, o in objections.items() if o and o.code in awaited)
    for name, lack in islice(waiting, _MOST_NAMED_AS_WAITING):
        tier.report.unmet(f"{kind}:{name}", lack, required=False)
    if granted:
        tier.report.met(item, f"stands for {listing(granted)}")
        return granted
    # Hidden either way: to tell the two apart would show that a withheld name exists.
    if objection := next(iter(objections.values()), None):
        message = f"it matches only {listing(objections)}; of the first, {objection.message}"
        reason = objection._replace(message=message, public=False)
        reason = tier.explained(reason, partial(offered.with_fix, reason, objections))
    else:
        message = f"{tier.offer.agent} offers no {kind} that matches"
        fix = f"widen the pattern, or add a {kind} that it matches to {tier.offer.agent}'s {kind}s"
        reason = Reason("not_offered", message, fix, ("provider",))
    tier.report.unmet(item, reason, required=False)
    return []
