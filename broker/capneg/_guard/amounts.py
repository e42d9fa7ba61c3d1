"""How much a call uses of each limit. A model may have chosen it, so nonsense is a denial."""

import contextlib
import math
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real

from capneg_schemas.errors import Denied, InvalidInput

Amount = int | float | Decimal | str
"""A finite number from 0 up, or text that describes what was given in place of one."""


def read_amounts(limits: object) -> dict[str, Amount]:
    if not (isinstance(limits, Mapping) and all(isinstance(key, str) for key in limits)):
        raise InvalidInput("expected a mapping of names to amounts", field="limits")
    return {key: _read(value) for key, value in limits.items()}


def check_amounts(amounts: Mapping[str, Amount], agreed: Mapping[str, float]) -> None:
    for key, amount in amounts.items():
        if isinstance(amount, str):
            problem = f"{key[:200]} is {amount}, not a finite number from 0 up"
            raise Denied(problem, code="bad_amount")
        if (most := agreed.get(key)) is None:
            continue
        # A limit of 0.3 means what was written: the nearest float is below Decimal("0.3").
        if amount > (Decimal(str(most)) if isinstance(amount, Decimal) else most):
            raise Denied(f"{key} is {amount}, above the agreed {most}", code="over_limit")


def as_items(amounts: Mapping[str, Amount]) -> dict[str, object]:
    return {f"limit:{key}": amount for key, amount in amounts.items()}


def _read(value: object) -> Amount:
    if isinstance(value, str):
        return repr(value[:40])
    if isinstance(value, (int, float, Decimal, Real)) and not isinstance(value, bool):
        # An int can be too large for a float, and a Decimal can be a signalling NaN.
        with contextlib.suppress(OverflowError, ValueError):
            number = value if isinstance(value, (int, Decimal)) else float(value)
            return number if math.isfinite(number) and number >= 0 else str(number)[:40]
    return f"<{type(value).__name__}>"
