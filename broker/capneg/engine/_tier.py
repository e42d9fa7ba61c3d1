"""One tier of a request, as every part of the decision sees it, and the fixes that it suggests.

A fix is a list of changes to the documents. Until it is reported, a change holds a typed value and
addresses the tier's own request.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Final, TypeVar, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from capneg.engine._deprecations import Deprecations
from capneg.engine._findings import Reason, TierFindings
from capneg.engine._rules import Rules, name_set
from capneg.engine._verification import Verification
from capneg_schemas.decision import Change, Who
from capneg_schemas.documents import NO_PINS, Descriptor, PinnedTools, Request, composed
from capneg_schemas.encoding import encode
from capneg_schemas.scopes import Algebra, Budget, TooComplex

PARTIES: Final[tuple[Who, ...]] = get_args(Who)
"""In the order in which a fix prefers to change their documents."""

_STEPS_PER_CHANGE: Final = 32

T = TypeVar("T")


class Tier(Struct, frozen=True):
    """One attempt at agreement. `request` has this tier's replacements applied."""

    request: Request
    offer: Descriptor
    rules: Rules
    deprecations: Deprecations
    report: TierFindings
    algebra: Algebra
    for_fixes: Algebra
    """For working out fixes. Its own budget keeps that from changing the decision."""
    for_clashes: Algebra
    """For minimal clashes. The requester sees those, so they must not depend on hidden fixes."""
    budgets: tuple[Budget, ...]
    """Those of the three algebras."""
    setting: bytes
    """Stands for all but the request, in the keys of remembered parts."""
    replaced: Collection[str] = ()
    """The keys of the request that come from this tier's fallback."""
    verification: Verification | None = None
    """Set if verified capabilities are required."""

    @property
    def budget(self) -> Budget:
        return self.algebra.budget

    def aside(self, algebra: Algebra) -> "Tier":
        """The tier, for work that reports nothing and leaves the decision's budget alone."""
        algebra.budget.spend(1)
        return replace(self, report=TierFindings(0, algebra.budget), algebra=algebra)

    def explained(self, reason: Reason, explain: Callable[["Tier"], Reason]) -> Reason:
        """The reason, with the fuller one that `explain` works out, unless that takes too long."""
        try:
            fuller = explain(self.aside(self.for_fixes))
            changes = tuple(
                _as_json(self._placed(c), self.for_fixes.budget) for c in fuller.changes
            )
        except TooComplex:
            return reason
        edits = ", and ".join(_describe_change(change, self.offer.agent) for change in changes)
        fix = ", or ".join(filter(None, (fuller.instead, edits)))
        return reason._replace(fuller=fuller._replace(changes=changes, fix=fix or fuller.fix))

    def after(self, changes: Sequence[Change]) -> "Tier":
        """The tier as it would be with the changes made."""
        rules, deprecations = self.rules, self.deprecations
        request = edited(self.request, (c for c in changes if c.who == "requester"))
        offer = edited(self.offer, (c for c in changes if c.who == "provider"))
        self.budget.spend(8 * len(changes))
        if any(change.who != "requester" for change in changes):
            self.budget.spend(len(offer.deprecated) + rules.size // 4)
            if any(change.rule for change in changes):
                rules = rules.with_matching(
                    edited(rule, (c for c in changes if c.rule == rule.name))
                    for rule in rules.matching
                )
            deprecations = Deprecations(offer, rules, deprecations.now)
        return replace(self, request=request, offer=offer, rules=rules, deprecations=deprecations)

    def _placed(self, change: Change) -> Change:
        """Point a change at this tier's fallback, if that is where the key was written."""
        if change.who == "requester" and change.path[0] in self.replaced:
            return replace(change, path=("fallback", self.report.tier - 1, *change.path))
        return change


def parties(named: Iterable[Who | None]) -> tuple[Who, ...]:
    found = set(named)
    return tuple(who for who in PARTIES if who in found)


def smallest(alternatives: Iterable[Sequence[Change]]) -> tuple[Change, ...]:
    """The fewest edits; among those, the ones that spare the policy and then the provider."""

    def size(changes: Sequence[Change]) -> tuple[int, list[int]]:
        return len(changes), sorted((PARTIES.index(c.who) for c in changes), reverse=True)

    return tuple(min(alternatives, key=size, default=()))


def lifted_denials(
    rules: Rules, kind: str, name: str, budget: Budget, key: str = "", pinned: PinnedTools = NO_PINS
) -> Iterator[Change]:
    """The removal of each pattern that denies a name, or a value of the option `key`."""
    for rule in rules.matching:
        patterns = rule.deny.options.get(key, ()) if key else getattr(rule.deny, f"{kind}s")
        path = ("deny", "options", key) if key else ("deny", f"{kind}s")
        budget.spend(1)
        for pattern in dict.fromkeys(patterns):
            budget.spend(1 + pattern.count("*"))
            if name_set(kind, [composed(pattern)]).touches(composed(name), pinned):
                yield Change("policy", "remove", path, pattern, rule.name)


def edited(document: T, changes: Iterable[Change]) -> T:
    for change in changes:
        document = _edited(document, change.path, change)
    return document


def _edited(node: Any, path: Sequence[Any], change: Change) -> Any:
    if not path:
        if change.action == "remove":
            return tuple(value for value in node if value != change.value)
        return (*node, change.value) if change.action == "add" else change.value
    key, *rest = path
    if isinstance(node, dict):
        return node | {key: _edited(node.get(key, ()), rest, change)}
    return replace(node, **{key: _edited(getattr(node, key), rest, change)})


def _as_json(change: Change, budget: Budget) -> Change:
    """With its value as JSON data, as a cached decision has it. The charge bounds its size."""
    value = encode(change.value)
    budget.spend(_STEPS_PER_CHANGE + (len(value) + len(encode([change.path, change.rule]))) // 2)
    return replace(change, value=msgspec.json.decode(value))


def _describe_change(change: Change, provider: str) -> str:
    key = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in change.path)[1:]
    owner = {"requester": "the request", "provider": provider, "policy": "the policy"}[change.who]
    place = f"{key} of rule {change.rule!r}" if change.rule else f"{owner}'s {key}"
    value = change.value
    text = repr(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    match change.action:
        case "add":
            return f"add {text} to {place}"
        case "remove":
            return f"remove {text} from {place}"
        case _:
            return f"set {place} to {text}"
