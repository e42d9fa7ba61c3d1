"""The amounts that the broker sums, and what it says is left of a budget."""

import contextlib
from decimal import Decimal, InvalidOperation
from typing import Final

from msgspec import Struct

from capneg_schemas.decision import AgreedBudget
from capneg_schemas.errors import Denied

MAX_DIGITS: Final = 40
"""Of an amount, on each side of the decimal point."""


class Balance(Struct, frozen=True):
    """What is left of one budget. It counts the calls of `requester` at `provider`.

    Without `per`, `lease` is the id of the first grant of the lease that it is for. `more_in` is
    the seconds until `left` next grows, and null if it never will. It is `suspended`, and has
    nothing left, while the broker's store may have lost what was spent.
    """

    budget: AgreedBudget
    requester: str
    provider: str
    lease: str | None
    left: Decimal
    more_in: float | None
    suspended: bool = False


def exact_amount(name: str, text: str | None) -> Decimal:
    """The value of a summed argument. Raises `Denied` unless it can be summed exactly."""
    with contextlib.suppress(InvalidOperation):
        value = Decimal(text or "NaN")
        is_amount = value.is_finite() and value >= 0 and value.adjusted() < MAX_DIGITS
        if is_amount and int(value.as_tuple().exponent) >= -MAX_DIGITS:
            return value.copy_abs()
    problem = (
        f"a budget sums the argument {name!r}, so it must be a number from 0 up, "
        f"with at most {MAX_DIGITS} digits on each side of the point"
    )
    raise Denied(problem, code="bad_amount")
