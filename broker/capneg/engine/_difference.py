"""What one agreement permits and another does not, by meaning and not by spelling."""

from collections.abc import Iterator
from typing import NamedTuple

from capneg.engine._pool import KINDS, names_of
from capneg_schemas.budget import Budget, TooComplex
from capneg_schemas.decision import Agreement, PathSet, holds
from capneg_schemas.documents import ACCESSES
from capneg_schemas.scopes.algebra import Algebra
from capneg_schemas.terms import NONE
from capneg_schemas.versions import rank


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
    return Difference(tuple(lost), tuple(gained), tuple(dict.fromkeys(other)))


def contents(agreed: Agreement) -> Iterator[str]:
    """What it permits beyond nothing at all."""
    yield from (f"{kind}:{name}" for kind in KINDS for name in names_of(kind, agreed))
    for access in ACCESSES:
        if lists := getattr(agreed.scope, access).within:
            yield f"paths to {access}, in " + " within ".join(map(", ".join, lists))


def _names_beyond(one: Agreement, other: Agreement) -> Iterator[str]:
    for kind in KINDS:
        yield from (f"{kind}:{n}" for n in names_of(kind, one) if not holds(other, kind, n))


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
