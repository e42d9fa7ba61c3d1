"""What tier 0 required that the agreement of a later tier does not hold."""

from collections.abc import Collection, Iterator

from capneg.engine._options import accepted_values
from capneg.engine._pool import KINDS, name_set, names_of
from capneg.engine._protocols import accepts
from capneg_schemas.budget import TooComplex
from capneg_schemas.decision import Agreement, PathSet
from capneg_schemas.documents import ACCESSES, Request
from capneg_schemas.scopes.algebra import Algebra
from capneg_schemas.terms import NONE


def given_up(
    request: Request, agreed: Agreement, unmet: Collection[str], algebra: Algebra
) -> Iterator[str]:
    """`unmet` has the items that tier 0 failed on."""
    require = request.require
    if not accepts(request.protocols, agreed.protocol):
        yield "protocol"
    for key in sorted({*request.options, *agreed.options}):
        if agreed.options.get(key, NONE) not in accepted_values(request, key):
            yield f"option:{key}"
    # No tier changes the limits or the model, so what tier 0 got of them still stands.
    fixed = [*(f"limit:{key}" for key in require.limits), f"model:{require.model}"]
    yield from (item for item in fixed if item in unmet)
    for kind in KINDS:
        held = name_set(kind, names_of(kind, agreed))
        lost = (name for name in names_of(kind, require) if not held.covers(name))
        yield from (f"{kind}:{name}" for name in dict.fromkeys(lost))
    for access in ACCESSES:
        for pattern in dict.fromkeys(require.scope.of(access)):
            item = f"{access}:{pattern}"
            if item in unmet or not _holds(getattr(agreed.scope, access), pattern, algebra):
                yield item


def _holds(paths: PathSet, pattern: str, algebra: Algebra) -> bool:
    try:
        return bool(paths.within) and not any(
            pattern not in patterns
            and algebra.find_path((pattern,), outside=patterns, forbidden=paths.except_)
            for patterns in paths.within
        )
    except TooComplex:
        return False
