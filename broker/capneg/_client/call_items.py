"""Read the names, paths and amounts that a guard is given, and hold them to an agreement."""

import contextlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real

from capneg_schemas.decision import Agreement, holds
from capneg_schemas.errors import Denied, InvalidInput


@dataclass(frozen=True)
class Malformed:
    """Stands for a name, path or amount that is none.

    A model may have chosen it, so it leads to a recorded denial and not to `InvalidInput`.
    """

    description: str

    def __str__(self) -> str:
        return self.description


_Amount = int | float | Decimal | Malformed


def read_request(method: object, url: object) -> tuple[str, str]:
    if isinstance(method, str) and isinstance(url, str):
        return method, url
    problem = "a proof is for one request: give that request's method and url, as text"
    raise InvalidInput(problem, field="url" if isinstance(method, str) else "method")


def read_items(
    tool: object, skill: object, feature: object, read: object, write: object
) -> dict[str, str | Malformed]:
    """Those that are given, by kind."""
    items: dict[str, str | Malformed] = {}
    if tool is not None:
        items["tool"] = tool if isinstance(tool, str) else _read_item("tool", tool)
    if skill is not None:
        items["skill"] = _read_item("skill", skill)
    if feature is not None:
        items["feature"] = _read_item("feature", feature)
    if read is not None:
        items["read"] = read if isinstance(read, str) else _read_item("read", read)
    if write is not None:
        items["write"] = write if isinstance(write, str) else _read_item("write", write)
    return items


def _read_item(kind: str, value: object) -> str | Malformed:
    if kind in ("read", "write") and isinstance(value, os.PathLike):
        value = value.__fspath__()
    return value if isinstance(value, str) else Malformed(f"<{type(value).__name__}>")


def read_amounts(limits: object) -> dict[str, _Amount]:
    if not (isinstance(limits, Mapping) and all(isinstance(key, str) for key in limits)):
        raise InvalidInput("expected a mapping of names to amounts", field="limits")
    return {key: _read_amount(value) for key, value in limits.items()}


def _read_amount(value: object) -> _Amount:
    if isinstance(value, str):
        return Malformed(repr(value[:40]))
    if isinstance(value, (int, float, Decimal, Real)) and not isinstance(value, bool):
        # An int can be too large for a float, and a Decimal can be a signalling NaN.
        with contextlib.suppress(OverflowError, ValueError):
            number = value if isinstance(value, (int, Decimal)) else float(value)
            return number if math.isfinite(number) and number >= 0 else Malformed(str(number)[:40])
    return Malformed(f"<{type(value).__name__}>")


def check_items(agreed: Agreement, items: Mapping[str, str | Malformed]) -> None:
    for kind, item in items.items():
        if not isinstance(item, str):
            raise Denied(f"{kind} is {item}, not text", code="not_granted")
        if not holds(agreed, kind, item):
            raise Denied(f"the grant does not cover {kind} {item[:200]!r}", code="not_granted")


def check_amounts(agreed: Agreement, amounts: Mapping[str, _Amount]) -> None:
    for key, amount in amounts.items():
        if isinstance(amount, Malformed):
            problem = f"{key[:200]} is {amount}, not a finite number from 0 up"
            raise Denied(problem, code="bad_amount")
        if (most := agreed.limits.get(key)) is None:
            continue
        # A limit of 0.3 means what was written: the nearest float is below Decimal("0.3").
        if amount > (Decimal(str(most)) if isinstance(amount, Decimal) else most):
            raise Denied(f"{key} is {amount}, above the agreed {most}", code="over_limit")
