"""What every part of the decision works from."""

from collections.abc import Callable, Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from capneg.engine._calendar import Calendar
from capneg.engine._changes import as_data, edited, spell
from capneg.engine._report import Reason, Report
from capneg.engine._rules import Rules
from capneg_schemas.budget import Budget, TooComplex
from capneg_schemas.decision import Change
from capneg_schemas.documents import Descriptor, Request
from capneg_schemas.scopes.algebra import Algebra


class Tier(Struct, frozen=True):
    """One attempt at agreement. `request` has this tier's replacements applied."""

    request: Request
    offer: Descriptor
    rules: Rules
    calendar: Calendar
    report: Report
    algebra: Algebra
    spare: Algebra
    """For explanations, which have a budget of their own."""
    for_clashes: Algebra
    """Another, for the one explanation that the requester sees."""
    replaced: Collection[str] = ()
    """The keys of the request that come from this tier's fallback."""

    @property
    def budget(self) -> Budget:
        return self.algebra.budget

    def aside(self, algebra: Algebra) -> "Tier":
        """The tier, for work that reports nothing and leaves the decision's budget alone."""
        algebra.budget.spend(1)
        return replace(self, report=Report(0, algebra.budget), algebra=algebra)

    def explained(self, reason: Reason, explain: Callable[["Tier"], Reason]) -> Reason:
        """The reason, with the fuller one that `explain` works out, unless that takes too long."""
        try:
            fuller = explain(self.aside(self.spare))
            changes = tuple(as_data(self._placed(c), self.spare.budget) for c in fuller.changes)
        except TooComplex:
            return reason
        edits = ", and ".join(spell(change, self.offer.agent) for change in changes)
        fix = ", or ".join(filter(None, (fuller.instead, edits)))
        return reason._replace(fuller=fuller._replace(changes=changes, fix=fix or fuller.fix))

    def after(self, changes: Sequence[Change]) -> "Tier":
        """The tier as it would be with the changes made."""
        rules, calendar = self.rules, self.calendar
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
            calendar = Calendar(offer, rules, calendar.now)
        return replace(self, request=request, offer=offer, rules=rules, calendar=calendar)

    def _placed(self, change: Change) -> Change:
        if change.who == "requester" and change.path[0] in self.replaced:
            return replace(change, path=("fallback", self.report.tier - 1, *change.path))
        return change
