"""A bound on the work of one decision, in steps, so that every machine stops at the same point."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Final

from msgspec import Struct

DECISION_STEPS: Final = 500_000
EXPLANATION_STEPS: Final = 200_000
"""A separate budget, so that the effort of explaining a decision never changes it."""

Charge = tuple[int, bytes, str]
"""Steps that a budget pays only once: for a list, by its `exact_key`, or for a character in it."""
_Tab = tuple[int, set[Charge]]

_STEPS: Final = itemgetter(0)


class TooComplex(Exception):
    """The budget ran out before the answer was known."""


class Bill(Struct, frozen=True):
    """What a piece of work costs any budget."""

    steps: int
    once: frozenset[Charge]
    most: int
    """With all of `once` still to pay."""

    @property
    def size(self) -> int:
        """In bytes."""
        return 300 + 150 * len(self.once) + sum(map(len, {name for _, name, _ in self.once}))


class Budget:
    __slots__ = ("_on_tab", "_paid_once", "is_repeatable", "left", "paid")

    def __init__(self, steps: int = DECISION_STEPS) -> None:
        self.left = steps
        self.paid: set[Charge] = set()
        self.is_repeatable = True
        """False once some work has depended on more than its bill and its inputs can tell."""
        self._paid_once = 0
        self._on_tab: set[Charge] = set()

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise TooComplex

    def spend_once(self, charge: Charge, steps: int = 0) -> None:
        """The `steps` are spent each time."""
        self._on_tab.add(charge)
        if charge not in self.paid:
            self.paid.add(charge)
            self._paid_once += charge[0]
            steps += charge[0]
        self.spend(steps)

    def open_tab(self) -> _Tab:
        """Start a bill. Tabs nest."""
        tab, self._on_tab = (self.left + self._paid_once, self._on_tab), set()
        return tab

    def close_tab(self, tab: _Tab) -> Bill | None:
        """The bill for the work since `open_tab`, unless that was free."""
        before, outer = tab
        steps, once = before - self.left - self._paid_once, self._on_tab
        outer |= once
        self._on_tab = outer
        most = steps + sum(map(_STEPS, once))
        return Bill(steps, frozenset(once), most) if most else None

    def settle(self, once: frozenset[Charge]) -> None:
        """`spend_once` for each."""
        due = sum(map(_STEPS, once - self.paid))
        self._on_tab |= once
        self.paid |= once
        self._paid_once += due
        self.spend(due)


def pay_all(budgets: Sequence[Budget], bills: Sequence[tuple[int, Bill]]) -> bool:
    """Charge each bill to the budget at its place. If one might run out, charge none."""
    for place, bill in bills:
        if bill.most > budgets[place].left or not budgets[place].is_repeatable:
            return False
    for place, bill in bills:
        budgets[place].spend(bill.steps)
        if bill.once:
            budgets[place].settle(bill.once)
    return True
