"""What it would take to meet a path pattern."""

from collections.abc import Iterator

from capneg.engine._changes import parties
from capneg.engine._report import Reason
from capneg.engine._tier import Tier
from capneg_schemas.decision import Change
from capneg_schemas.documents import Access


def opened(reason: Reason, access: Access, pattern: str, tier: Tier) -> Reason:
    """The reason, with a path that was refused and the changes that meet the pattern."""
    has, one = tier.algebra.has_path, (pattern,)
    example = reason.example or tier.algebra.find_path(one)
    if example is None:
        return reason
    removals = list(dict.fromkeys(_forbids(tier, access)))
    tier.budget.spend(len(removals))
    kept = tuple(removal.value for removal in removals)
    changes = []
    if not has(one, forbidden=kept):
        # Keep each forbid that still leaves some of the pattern.
        kept = ()
        for removal in removals:
            if has(one, forbidden=(*kept, removal.value)):
                kept += (removal.value,)
            else:
                changes.append(removal)
    for index, offered in enumerate(tier.offer.scope.lists(access), start=-1):
        if has(one, outside=offered, forbidden=kept):
            place = ("scope", access) if index < 0 else ("scope", "within", index, access)
            changes.append(Change("provider", "add", place, pattern))
    if has(one, outside=tier.rules.allowed_paths(access), forbidden=kept):
        path = (*tier.rules.allow_path, "scope", access)
        changes.append(Change("policy", "add", path, pattern, tier.rules.allowing_rule))
    return reason._replace(
        message=reason.message + ("" if reason.example else f", as with {example!r}"),
        who=parties((*reason.who, *(change.who for change in changes))),
        example=example,
        changes=tuple(changes),
        instead="ask for less" if reason.example else None,
    )


def _forbids(tier: Tier, access: Access) -> Iterator[Change]:
    """The removal of each forbid, those that should stay most coming first."""
    for rule in tier.rules.matching:
        for pattern in rule.deny.scope.of(access):
            yield Change("policy", "remove", ("deny", "scope", access), pattern, rule.name)
    for key in ("forbid", f"forbid_{access}"):
        for pattern in getattr(tier.offer.scope, key):
            yield Change("provider", "remove", ("scope", key), pattern)
    for pattern in tier.request.forbid:
        yield Change("requester", "remove", ("forbid",), pattern)
