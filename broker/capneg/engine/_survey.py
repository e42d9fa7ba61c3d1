"""A decision side by side: what was asked, offered, allowed and agreed of each item."""

from collections.abc import Iterator
from typing import NamedTuple

from capneg.engine._calendar import Calendar
from capneg.engine._judge import tiers
from capneg.engine._names import Shelf
from capneg.engine._options import accepted_values, option_keys
from capneg.engine._pool import KINDS, Kind, names_of
from capneg.engine._protocols import spell_protocols
from capneg.engine._report import Report, asked, listing
from capneg.engine._rules import Rules
from capneg.engine._tier import Tier
from capneg_schemas.budget import DECISION_STEPS, Budget, TooComplex
from capneg_schemas.decision import Decision
from capneg_schemas.documents import ACCESSES, Access, Descriptor, Request
from capneg_schemas.scopes.algebra import Algebra, Patterns
from capneg_schemas.terms import NONE

_NOTHING = "-"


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
    calendar = Calendar(offer, rules, now)
    tier = Tier(
        asking, offer, rules, calendar, Report(0, algebra.budget), algebra, algebra, algebra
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
            yield Row("model", pattern, offer.model or _NOTHING, "any", offer.model or _NOTHING)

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
        request, shelf = self._tier.request, Shelf(self._tier, kind)
        granted = set(names_of(kind, self._agreed) if self._agreed else ())
        items = asked(names_of(kind, request.require), names_of(kind, request.want))
        for name, required in items.items():
            is_pattern = "*" in name and kind != "feature"
            names = shelf.matching(name) if is_pattern else [name]
            answers = [self._standing(shelf, kind, each) for each in names]
            counts = [
                sum(offered for offered, _ in answers),
                sum(allowed for _, allowed in answers),
            ]
            counts.append(len(granted.intersection(names)))
            cells = (str(n) if is_pattern else ("yes" if n else "no") for n in counts)
            yield Row(f"{kind}:{name}", _how(required), *cells)

    def _standing(self, shelf: Shelf, kind: Kind, name: str) -> tuple[bool, bool]:
        """Whether it is offered, and whether it is allowed."""
        tier = self._tier
        retiring = {notice.who for notice in tier.calendar.passed(kind, name, tier.budget)}
        allowed = "policy" not in retiring and not tier.rules.objection(kind, name, tier.budget)
        return "provider" not in retiring and shelf.offers(name), allowed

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
        """As in the decision, a forbid that leaves something does not make a pattern a part."""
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
