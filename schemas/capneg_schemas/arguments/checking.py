"""Hold a call's arguments to a statement. Every enforcement point comes through here.

A denial names the argument and says what would pass. It never quotes a value, which may be secret.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any, Final

from capneg_schemas.arguments.wording import describe_rule, describe_statement
from capneg_schemas.documents import OTHERS, Access, AnyRule, ArgumentRule, Statement, matches
from capneg_schemas.errors import Denied
from capneg_schemas.values import (
    address_entry,
    command_entry,
    parse_address,
    parse_command,
    parse_url,
    url_entry,
)

PathTest = Callable[[Access, str], bool]
"""Whether the path may be read, or written. It may raise a `Denied` that says more."""

_MAX_LIST_DEPTH: Final = 8
_MISMATCH: Final = "is not allowed"
_LISTS: Final = (list, tuple)


class ArgumentDenied(Denied):
    """`argument` is dotted for a field of an object, and empty if the whole call is at fault."""

    code = "not_granted"

    def __init__(self, message: str, argument: str = "") -> None:
        super().__init__(message)
        self.argument = argument


def check_arguments(statement: Statement, arguments: object, allows: PathTest) -> None:
    """Raises `ArgumentDenied`."""
    if not isinstance(arguments, (dict, Mapping)):
        raise ArgumentDenied(
            "the grant restricts this tool's arguments, so they must be given as a mapping, with "
            + describe_statement(statement)
        )
    _check_members(statement, arguments, allows, "")


def is_within(statement: Statement, arguments: object, allows: PathTest) -> bool:
    try:
        check_arguments(statement, arguments, allows)
    except Denied:
        return False
    return True


def rule_for(statement: Statement, name: str) -> AnyRule | None:
    """None if the statement denies that the argument is there at all."""
    if name in statement:
        return statement[name]
    if OTHERS not in statement:
        return None
    return "absent" if _lookalike(name, _restricted(statement)) else "any"


def is_required(rule: AnyRule | None) -> bool:
    return isinstance(rule, ArgumentRule) and not rule.optional


def check_unambiguous(names: Iterable[str], given: Iterable[object], within: str = "") -> None:
    """Go's JSON decoder, among others, takes the key `URL` for `url`, and lets the last one win."""
    for key in given:
        if name := _lookalike(key, names):
            problem = f"the argument {_shown(within, key)} could be taken for {name!r}; drop it"
            raise ArgumentDenied(problem, within + name)


def problem_with(
    rule: ArgumentRule, value: object, allows: PathTest, place: str = ""
) -> str | None:
    """Why one value that is no list fails the rule's own keys, if it does."""
    if rule.one_of and not _is_one_of(value, rule.one_of):
        return _MISMATCH
    if (rule.min is not None or rule.max is not None) and not _is_in_range(value, rule):
        return _MISMATCH if _is_number(value) else "is not a finite number"
    if rule.fields is not None:
        if not isinstance(value, (dict, Mapping)):
            return "is not an object"
        _check_members(rule.fields, value, allows, f"{place}.")
    if not is_for_text(rule):
        return None
    if not isinstance(value, str):
        return "is not text"
    try:
        return None if _is_text_allowed(rule, value, allows) else _MISMATCH
    except ValueError as error:
        return str(error)


def is_for_text(rule: ArgumentRule) -> bool:
    texts = rule.like or rule.email or rule.url or rule.command or rule.path
    return bool(texts) or rule.max_length is not None


def _check_members(
    statement: Statement, members: Mapping[Any, object], allows: PathTest, within: str
) -> None:
    others = [key for key in members if key not in statement or key == OTHERS]
    if others and OTHERS not in statement:
        known = ", ".join(statement) or "none"
        problem = f"the argument {_shown(within, others[0])} is not granted; those are: {known}"
        raise ArgumentDenied(problem, f"{within}{others[0]}"[:200])
    if others:
        check_unambiguous(_restricted(statement), others, within)
    for name, rule in statement.items():
        value = members.get(name)
        if value is None or (isinstance(value, _LISTS) and not value):
            fault = "is missing" if is_required(rule) else None
        elif isinstance(rule, str):
            fault = None if rule == "any" else _MISMATCH
        else:
            fault = _problem_with_items(rule, value, allows, within + name, _MAX_LIST_DEPTH)
        if fault:
            problem = f"the argument {within + name!r} {fault}: it must be {describe_rule(rule)}"
            raise ArgumentDenied(problem, within + name)


def _problem_with_items(
    rule: ArgumentRule, value: object, allows: PathTest, place: str, depth: int
) -> str | None:
    if not isinstance(value, _LISTS):
        for part in rule.parts:
            if problem := problem_with(part, value, allows, place):
                return problem
        return None
    if not (value and depth):
        return "has an empty list, or lists nested too deeply"
    for item in value:
        if problem := _problem_with_items(rule, item, allows, place, depth - 1):
            return problem
    return None


def _is_text_allowed(rule: ArgumentRule, text: str, allows: PathTest) -> bool:
    if rule.max_length is not None and len(text) > rule.max_length:
        return False
    if rule.like and not any(matches(pattern, text) for pattern in rule.like):
        return False
    if rule.email:
        address = parse_address(text)
        if not any(address_entry(entry).includes(address) for entry in rule.email):
            return False
    if rule.url:
        url = parse_url(text)
        if not any(url_entry(entry).admits(url) for entry in rule.url):
            return False
    if rule.command:
        command = parse_command(text)
        if not any(command_entry(entry).includes(command) for entry in rule.command):
            return False
    return not rule.path or allows(rule.path, text)


def _is_number(value: object) -> bool:
    if isinstance(value, int):
        return not isinstance(value, bool)
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, Decimal) and value.is_finite()


def _comparable(stated: Any, value: object) -> Any:
    """A bound of 0.3 means what was written: the nearest float is below Decimal("0.3")."""
    return Decimal(str(stated)) if isinstance(value, Decimal) else stated


def _is_in_range(value: Any, rule: ArgumentRule) -> bool:
    if not _is_number(value) or value < _comparable(rule.min or 0, value):
        return False
    return rule.max is None or bool(value <= _comparable(rule.max, value))


def _is_one_of(value: object, choices: tuple[object, ...]) -> bool:
    if isinstance(value, str):
        return value in choices
    if isinstance(value, bool):
        return any(choice is value for choice in choices)
    return _is_number(value) and any(
        _is_number(choice) and value == _comparable(choice, value) for choice in choices
    )


def _restricted(statement: Statement) -> list[str]:
    return [name for name, rule in statement.items() if not isinstance(rule, str) or rule != "any"]


def _lookalike(key: object, names: Iterable[str]) -> str | None:
    folded = _folded(key) if isinstance(key, str) else None
    return next((name for name in names if name != key and _folded(name) == folded), None)


def _folded(name: str) -> str:
    return name.upper().casefold()


def _shown(within: str, key: object) -> str:
    return repr(f"{within}{key}"[:80])
