"""The terms that a gateway checks messages against, from a signed grant or a local decision."""

import asyncio
import contextlib
import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple, Self

import cachetools
from msgspec.structs import replace

from capneg._messages import printable
from capneg._tools import check_size, unmeasured_limits
from capneg_schemas.arguments import conjoin, includes
from capneg_schemas.calls import Dues, budgets_for
from capneg_schemas.decision import Agreement, PathSet, holds, statements_for
from capneg_schemas.documents import OTHERS, Statement, applies_to
from capneg_schemas.encoding import digest, encode
from capneg_schemas.errors import Denied
from capneg_schemas.scopes import Algebra, Budget, TooComplex

Item = tuple[str, object]
"""What a message uses, as the audit shows it: `("tool", "read_file")`."""

OBSERVING: Final = (
    "OBSERVING ONLY: what the grant denies is logged, and then LET THROUGH. "
    "Drop --observe to enforce it."
)

_WATCH_SECONDS: Final = 0.05

_log = logging.getLogger("capneg")


class Reliance(NamedTuple):
    """What work that has begun needs of a later grant, to go on under that."""

    agreed: Agreement
    """The terms that it was checked against."""
    items: frozenset[tuple[str, str]]
    """The tools and features that it uses. With none, it only needs the same protocol."""

    def is_met_by(self, later: Agreement) -> bool:
        first = self.agreed
        if later is first or not self.items:
            return later.protocol == first.protocol
        return (
            (later.protocol, later.options) == (first.protocol, first.options)
            and all(holds(later, *item) for item in self.items)
            and all(_asks_no_more(later, first, n) for kind, n in self.items if kind == "tool")
            and set(first.skills) <= set(later.skills)
            and (first.scope.is_restricted or not later.scope.is_restricted)
            and _includes(later.scope.read, first.scope.read)
            and _includes(later.scope.write, first.scope.write)
        )


class Permit(ABC):
    """For one message and the work that it begins. That work outlives the message's grant, for
    as long as renewals of the grant meet its `reliance`. `agreed` is then the renewal's."""

    def __init__(self, grant_id: str, holder: str, agreed: Agreement, *, observe: bool) -> None:
        self.grant_id = grant_id
        self.holder = holder
        self.agreed = agreed
        self.observe = observe
        self.reliance = Reliance(agreed, frozenset())

    @abstractmethod
    def stands(self) -> bool:
        """Raise `Denied` once it is over. False for the moment in which a renewal is awaited,
        when nothing may pass."""

    async def confirm(self) -> None:
        """Raise `Denied` unless it stands, after waiting for a renewal that is on its way."""
        while not self.stands():  # noqa: ASYNC110 - expiry has no event
            await asyncio.sleep(_WATCH_SECONDS)

    @abstractmethod
    async def settle(self, tool: str, arguments: object, dues: Dues) -> None:
        """Spend the call's budgets and use up its confirmation, or raise `Denied`."""

    def anew(self) -> Self:
        """One for other work under the same grant, which relies on nothing yet."""
        permit = copy.copy(self)
        permit.reliance = Reliance(self.agreed, frozenset())
        return permit

    def rely_on(self, kind: str, name: str) -> None:
        """From now on it ends with a grant whose renewal lacks that."""
        self.reliance = Reliance(self.agreed, self.reliance.items | {(kind, name)})

    @abstractmethod
    def _note(self, items: Sequence[Item], denial: Denied | None, observed: bool) -> None: ...

    def record(self, items: Sequence[Item], denial: Denied | None = None) -> None:
        """Record an allowed message, or a refusal that `--observe` does not waive."""
        if denial:
            _log.warning("denied to %s: %s", self.holder, printable(str(denial)))
        self._note(items, denial, False)

    @contextlib.contextmanager
    def checking(self, *items: Item) -> Iterator[list[Item]]:
        """Record whether the block's checks pass, with the items that it adds to the list.

        Under `--observe`, a denial is recorded and then swallowed.
        """
        used = list(items)
        try:
            yield used
        except Denied as denial:
            if not self.observe:
                self.record(used, denial)
                raise
            _log.warning("OBSERVED, would deny to %s: %s", self.holder, printable(str(denial)))
            self._note(used, denial, True)
        else:
            self.record(used)

    def shows(self, kind: str, name: str) -> bool:
        """Whether a listing keeps the tool, skill or feature."""
        return self.observe or holds(self.agreed, kind, name)

    def require(self, kind: str, name: str) -> None:
        if not holds(self.agreed, kind, name):
            raise Denied(f"the grant does not cover {kind} {name[:200]!r}", code="not_granted")
        self.rely_on(kind, name)

    def require_size(self, size: int) -> None:
        check_size(self.agreed.limits, size)

    def require_limits(self, used: list[Item]) -> None:
        """For a call."""
        used += unmeasured_limits(self.agreed.limits)

    async def lapse(self) -> Denied:
        """Wait until it is over, and return the denial."""
        while True:
            try:
                self.stands()
            except Denied as denial:
                return denial
            await asyncio.sleep(_WATCH_SECONDS)


def same_terms(first: Agreement, second: Agreement) -> bool:
    """Whether one could be the other's renewal."""
    return replace(first, ttl_seconds=second.ttl_seconds) == second


def _asks_no_more(later: Agreement, first: Agreement, tool: str) -> bool:
    """Of the tool's calls: whatever passed, and was paid for, would be so under the later terms."""
    paid = budgets_for(first, tool)
    asked = [rule.unless for rule in first.confirm if applies_to(rule.tool, tool)]
    held = conjoin(list(statements_for(first, tool)))
    return (
        all(_passes_all(each, held) for each in statements_for(later, tool))
        and all(
            any(old.meter == new.meter and old.most <= new.most for old in paid)
            for new in budgets_for(later, tool)
        )
        and all(
            any(_exempts_all(rule.unless, unless) for unless in asked)
            for rule in later.confirm
            if applies_to(rule.tool, tool)
        )
    )


def _exempts_all(later: Statement | None, first: Statement | None) -> bool:
    if later is None or first is None:
        return first is None
    return _passes_all(later | {OTHERS: "any"}, first | {OTHERS: "any"})


@cachetools.cached(cachetools.LRUCache(256), key=lambda *both: digest(encode(both)))
def _passes_all(later: Statement, first: Statement) -> bool:
    """False if in doubt."""
    try:
        return later == first or includes(later, first, Algebra(Budget()))
    except TooComplex:
        return False


def _includes(later: PathSet, first: PathSet) -> bool:
    """By the patterns as they are written, so False if in doubt."""
    if not first.within:
        return True
    return (
        bool(later.within)
        and set(later.except_) <= set(first.except_)
        and all(any(set(old) <= set(new) for old in first.within) for new in later.within)
    )
