"""Tools, skills and features: each is granted only if asked for, offered and allowed."""

from functools import cached_property

from capneg.engine._report import Reason, asked, listing
from capneg.engine._rules import COMPARISONS_PER_STEP, Kind, names_of
from capneg.engine._tier import Tier
from capneg_schemas.names import NameSet


class Shelf:
    """The provider's names of one kind."""

    def __init__(self, tier: Tier, kind: Kind) -> None:
        self._tier = tier
        self._kind = kind
        self.names = dict.fromkeys(names_of(kind, tier.offer))
        tier.budget.spend(len(self.names) // 32)

    @cached_property
    def objections(self) -> dict[str, Reason | None]:
        """For all names at once: a cost that depended on which ones match would spell them out."""
        rules, budget = self._tier.rules, self._tier.budget
        return {name: rules.objection(self._kind, name, budget) for name in self.names}

    def obstacle(self, name: str) -> Reason | None:
        """Policy is asked first, so that its refusal never shows what the provider has."""
        tier = self._tier
        plain = name.partition(":")[0] if self._kind == "tool" else name
        offered = name in self.names or plain in self.names
        lacking = f"{tier.offer.agent} does not offer it"
        if objection := tier.rules.objection(self._kind, name, tier.budget):
            both = f"{objection.message}, and {lacking}"
            return objection if offered else objection._replace(message=both)
        if offered:
            return None
        fix = f"ask for another {self._kind}, or add it to {tier.offer.agent}'s {self._kind}s"
        if "*" in name:
            fix = "name each feature: '*' is no wildcard here"
        return Reason("not_offered", lacking, fix, public=True)


def agree_names(tier: Tier, kind: Kind) -> tuple[str, ...]:
    shelf = Shelf(tier, kind)
    granted: set[str] = set()
    items = asked(names_of(kind, tier.request.require), names_of(kind, tier.request.want))
    for name, required in items.items():
        item = f"{kind}:{name}"
        if "*" in name:
            granted.update(_expand(tier, kind, name, shelf))
        elif obstacle := shelf.obstacle(name):
            tier.report.unmet(item, obstacle, required=required)
        else:
            granted.add(name)
            if name in shelf.names:
                tier.report.met(item)
            else:
                message = (
                    f"granted, but the qualifier is a label that {tier.offer.agent} may ignore"
                )
                tier.report.remark("warn", "qualifier_not_offered", item, message)
    return tuple(sorted(granted))


def _expand(tier: Tier, kind: Kind, pattern: str, shelf: Shelf) -> list[str]:
    wish = NameSet([pattern], qualified=kind == "tool")
    tier.budget.spend(len(shelf.names) * wish.cost // COMPARISONS_PER_STEP)
    objections = {name: why for name, why in shelf.objections.items() if wish.covers(name)}
    granted = sorted(name for name, objection in objections.items() if objection is None)
    item = f"{kind}:{pattern}"
    if granted:
        tier.report.met(item, f"stands for {listing(granted)}")
        return granted
    # Hidden either way: to tell the two apart would show that a withheld name exists.
    if objection := next(iter(objections.values()), None):
        reason = objection._replace(
            message=f"it matches only {listing(objections)}; of the first, {objection.message}"
        )
    else:
        message = f"{tier.offer.agent} offers no {kind} that matches"
        reason = Reason("not_offered", message, "widen the pattern, or leave it out")
    tier.report.unmet(item, reason, required=False)
    return []
