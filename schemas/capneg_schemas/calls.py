"""What an agreement asks of one call of a tool, beyond the tool's name."""

import math
import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Final, NamedTuple

from capneg_schemas.arguments import PathTest, check_arguments, check_unambiguous, is_within
from capneg_schemas.decision import AgreedBudget, Agreement, statements_for
from capneg_schemas.documents import OTHERS, ConfirmRule, applies_to
from capneg_schemas.errors import Denied
from capneg_schemas.scopes import Budget

PAYLOAD_LIMIT: Final = "max_payload_bytes"
"""The only limit that a gateway or the hook can measure."""

_COUNT_OF_CALLS: Final = r"(?i)(max_)?(tool_)?(calls|requests|invocations)(_per_.+)?"


class Dues(NamedTuple):
    """What has to happen before a call that is otherwise allowed may go ahead."""

    budgets: tuple[AgreedBudget, ...]
    amounts: dict[str, Decimal]
    """The value of each argument that one of them sums."""
    needs_confirmation: bool


def check_call(
    agreed: Agreement, tool: str, arguments: object, allows: PathTest | None = None
) -> Dues | None:
    """Raise `Denied` unless the arguments pass. None if nothing is due.

    `allows` replaces the test of a `path` against the scope, for a caller that knows the disk.
    """
    if not (agreed.arguments or agreed.budgets or agreed.confirm):
        return None
    allows, steps = allows or agreed.scope.allows, Budget()
    for statement in statements_for(agreed, tool):
        check_arguments(statement, arguments, allows, steps)
    if not (agreed.budgets or agreed.confirm):
        return None
    budgets = budgets_for(agreed, tool)
    summed = dict.fromkeys(each.sum for each in budgets if each.sum)
    amounts = _amounts(summed, arguments) if summed else {}
    rules = (rule for rule in agreed.confirm if applies_to(rule.tool, tool))
    needs_confirmation = not all(_is_exempt(rule, arguments, allows, steps) for rule in rules)
    return Dues(budgets, amounts, needs_confirmation) if budgets or needs_confirmation else None


def counts_calls(limit: str) -> bool:
    """Whether the name of a limit says that a budget was meant, as `max_calls` does."""
    return re.fullmatch(_COUNT_OF_CALLS, limit) is not None


def budgets_for(agreed: Agreement, tool: str) -> tuple[AgreedBudget, ...]:
    return tuple(each for each in agreed.budgets if applies_to(each.tool, tool))


def _is_exempt(rule: ConfirmRule, arguments: object, allows: PathTest, steps: Budget) -> bool:
    unless = rule.unless
    return unless is not None and is_within(unless | {OTHERS: "any"}, arguments, allows, steps)


def _amounts(names: Collection[str], arguments: object) -> dict[str, Decimal]:
    given = arguments if isinstance(arguments, Mapping) else {}
    check_unambiguous(names, given)
    return {name: _amount(name, given.get(name)) for name in names}


def _amount(name: str, value: object) -> Decimal:
    """As it was written, so that three times 0.1 is exactly 0.3."""
    if isinstance(value, float) and math.isfinite(value):
        value = Decimal(float.__repr__(value))
    elif isinstance(value, int) and not isinstance(value, bool):
        value = Decimal(value)
    if not (isinstance(value, Decimal) and value.is_finite() and value >= 0):
        problem = f"a budget sums the argument {name!r}, so it must be a finite number from 0 up"
        raise Denied(problem, code="bad_amount")
    return value.copy_abs()
