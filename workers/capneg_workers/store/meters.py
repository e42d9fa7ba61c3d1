"""One budget's count as it is stored, and the arithmetic on it. No I/O and no clock.

Times are Unix milliseconds by NATS's clock. Every approximation here errs towards less left.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from decimal import ROUND_FLOOR, Context, Decimal
from functools import reduce
from itertools import groupby
from typing import Final, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from capneg_schemas.budgets import MAX_DIGITS
from capneg_schemas.decision import AgreedBudget
from capneg_schemas.encoding import Stored
from capneg_workers.store.layout import METER_HISTORY

GAPS: Final = "budget-gaps"
"""The key of `Gaps` in the configuration."""
MOST_SPENDS: Final = 64

_SLOTS: Final = 50
"""Past `MOST_SPENDS`, the spends within each such part of the span count as made with its last."""
_CREDIT_SHARE: Final = 20
_WRITES_UNSYNCED: Final = METER_HISTORY // 2
_EXACT: Final = Context(prec=3 * MAX_DIGITS, rounding=ROUND_FLOOR)
_ZERO: Final = Decimal(0)


class Gaps(Stored, frozen=True):
    """When the store last went back in time, or 0.

    After `power_cut` it had all that was synced. Of what was spent before `lost`, nothing is sure.
    """

    power_cut: int = 0
    lost: int = 0


class Spend(NamedTuple):
    time: int
    amount: Decimal


class Reservation(Struct, frozen=True, array_like=True):
    """One attempt's claim for a call. `time` is 0 in the write that adds it, which NATS stamps."""

    call: str
    attempt: str
    amount: Decimal
    time: int = 0


class Meter(Stored, frozen=True):
    """`budget` is the tightest one that it was last charged for.

    To sync each spend would take longer than all else. So one that is synced also sets `credit`
    aside, which later ones may use unsynced, and which counts as spent after a power cut.
    """

    budget: AgreedBudget
    spent: tuple[Spend, ...] = ()
    """Oldest first."""
    reserved: tuple[Reservation, ...] = ()
    writes: int = 0
    credit: Decimal = _ZERO
    credit_id: str = ""
    """The credit may be used unsynced once a version with this id has been synced."""
    power_cut: int = 0
    """The last one that has been made up for."""

    def as_read(self, stamp: int, gaps: Gaps) -> Self:
        """`stamp` is the time of the message that it was read from."""
        reserved = tuple(each if each.time else replace(each, time=stamp) for each in self.reserved)
        if self.power_cut >= gaps.power_cut:
            return replace(self, reserved=reserved)
        lost = Spend(max(stamp, gaps.power_cut), self.credit)
        spent = (*self.spent, lost) if self.credit else self.spent
        return replace(self, spent=spent, reserved=reserved, credit=_ZERO, power_cut=gaps.power_cut)

    def settled(self, outcomes: Mapping[str, bool], now: int) -> Self:
        """Spend or drop the reservations of those attempts, and drop what has left the span."""
        won = (Spend(r.time, r.amount) for r in self.reserved if outcomes.get(r.attempt))
        spent = self._in_span([*self.spent, *won], now)
        per = self.budget.per
        if per is None or len(spent) > MOST_SPENDS:
            width = per * 1000 // _SLOTS if per else math.inf
            slots = (list(group) for _, group in groupby(spent, lambda each: each.time // width))
            spent = [Spend(slot[-1].time, _total(slot)) for slot in slots]
        reserved = tuple(each for each in self.reserved if each.attempt not in outcomes)
        return replace(self, spent=tuple(spent), reserved=reserved)

    def reserving(self, budget: AgreedBudget, new: Reservation) -> Self:
        credit, credit_id = _EXACT.subtract(self.credit, new.amount), self.credit_id
        if credit < 0 or not credit_id:
            share = _EXACT.divide(most_of(budget), _CREDIT_SHARE)
            credit, credit_id = share if budget.sum else Decimal(int(share)), new.attempt
        reserved = (*self.reserved, new)
        return replace(self, budget=budget, reserved=reserved, credit=credit, credit_id=credit_id)

    def next_version(self) -> Self:
        """NATS 2.9 can lose a write and also the one that it pushed out of the key's history. So
        the version that was synced last must never be pushed out."""
        is_due = (self.writes + 1) % _WRITES_UNSYNCED == 0
        credit_id = f"{self.credit_id[:16]}-{self.writes}" if is_due else self.credit_id
        return replace(self, writes=self.writes + 1, credit_id=credit_id)

    def counted(self, reservations: Iterable[Reservation], now: int) -> list[Spend]:
        """What is spent, with those reservations. Only one attempt of each call can win."""
        by_call = {each.call: Spend(each.time, each.amount) for each in reservations}
        return self._in_span([*self.spent, *by_call.values()], now)

    def _in_span(self, spends: Iterable[Spend], now: int) -> list[Spend]:
        start = now - self.budget.per * 1000 if self.budget.per else -1
        return sorted(each for each in spends if each.time >= start and each.amount)


def most_of(budget: AgreedBudget) -> Decimal:
    """As it was written: the nearest float to 0.3 is below 0.3."""
    return Decimal(repr(budget.most))


def left_of(budget: AgreedBudget, counted: Sequence[Spend]) -> Decimal:
    return max(_ZERO, _EXACT.subtract(most_of(budget), _total(counted)))


def wait_for(
    budget: AgreedBudget, counted: Sequence[Spend], amount: Decimal | None, now: int
) -> float:
    """The seconds until the amount fits, or with None, until more is left. 0 if it fits now, and
    infinite for never."""
    most, total = most_of(budget), _total(counted)
    if amount is not None and _EXACT.add(total, amount) <= most:
        return 0
    for each in counted if budget.per else ():
        total = _EXACT.subtract(total, each.amount)
        if total < most if amount is None else _EXACT.add(total, amount) <= most:
            return (each.time + 1 - now) / 1000 + (budget.per or 0)
    return math.inf


def _total(spends: Iterable[Spend]) -> Decimal:
    return reduce(_EXACT.add, (each.amount for each in spends), _ZERO)
