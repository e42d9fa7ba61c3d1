"""Hold a call's arguments to a statement. Every enforcement point comes through here.

A denial names the argument and says what would pass. It never quotes a value, which may be secret.
The caller may have written both the statement and the call, so the work is charged to a budget.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any, Final

from capneg_schemas.arguments.wording import describe_rule, describe_statement
from capneg_schemas.documents import OTHERS, Access, AnyRule, ArgumentRule, Statement
from capneg_schemas.errors import Denied
from capneg_schemas.scopes import Budget, TooComplex, is_matched
from capneg_schemas.values import parse_address, parse_command, parse_url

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


def check_arguments(
    statement: Statement, arguments: object, allows: PathTest, budget: Budget | None = None
) -> None:
    """Raises `ArgumentDenied`. The checks of one call share a `budget`."""
    if not isinstance(arguments, (dict, Mapping)):
        raise ArgumentDenied(
            "the grant restricts this tool's arguments, so they must be given as a mapping, with "
            + describe_statement(statement)
        )
    try:
        Checker(allows, budget or Budget()).check_members(statement, arguments, "")
    except TooComplex:
        problem = "the arguments are too many or too long to check against the grant's rules"
        raise ArgumentDenied(f"{problem}; split the call") from None


def is_within(
    statement: Statement, arguments: object, allows: PathTest, budget: Budget | None = None
) -> bool:
    try:
        check_arguments(statement, arguments, allows, budget)
    except Denied:
        return False
    return True


def rule_for(statement: Statement, name: str) -> AnyRule | None:
    """None if the statement denies that the argument is there at all."""
    return statement.get(name) or rules_for(statement, [name])[0]


def rules_for(statement: Statement, names: Iterable[str]) -> list[AnyRule | None]:
    if OTHERS not in statement:
        return list(map(statement.get, names))
    taken = set(map(_folded, _restricted(statement)))
    return [statement.get(n) or ("absent" if _folded(n) in taken else "any") for n in names]


def is_required(rule: AnyRule | None) -> bool:
    return isinstance(rule, ArgumentRule) and not rule.optional


def check_unambiguous(names: Iterable[str], given: Iterable[object], within: str = "") -> None:
    """Go's JSON decoder, among others, takes the key `URL` for `url`, and lets the last one win."""
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(_folded(name), []).append(name)
    for key in given:
        for name in spellings.get(_folded(key), ()) if isinstance(key, str) else ():
            if name != key:
                problem = f"the argument {_shown(within, key)} could be taken for {name!r}; drop it"
                raise ArgumentDenied(problem, within + name)


def is_for_text(rule: ArgumentRule) -> bool:
    texts = rule.like or rule.email or rule.url or rule.command or rule.path
    return bool(texts) or rule.max_length is not None


class Checker:
    """Its methods raise `TooComplex` once the budget is spent."""

    __slots__ = ("_allows", "_spend")

    def __init__(self, allows: PathTest, budget: Budget) -> None:
        self._allows = allows
        self._spend = budget.spend

    def check_members(
        self, statement: Statement, members: Mapping[Any, object], within: str
    ) -> None:
        self._spend(len(statement) + len(members))
        others = [key for key in members if key not in statement or key == OTHERS]
        if others and OTHERS not in statement:
            known = ", ".join(statement) or "none"
            problem = f"the argument {_shown(within, others[0])} is not granted; those are: {known}"
            raise ArgumentDenied(problem, f"{within}{others[0]}"[:200])
        for name, rule in statement.items():
            value = members.get(name)
            if value is None or (isinstance(value, _LISTS) and not value):
                fault = "is missing" if is_required(rule) else None
                # A null under another spelling would wipe out the value that was checked.
                if name in members and isinstance(rule, str) and rule == "absent":
                    others.append(name)
            elif isinstance(rule, str):
                fault = None if rule == "any" else _MISMATCH
            else:
                fault = self._problem_with_items(rule, value, within + name, _MAX_LIST_DEPTH)
            if fault:
                must = describe_rule(rule)
                problem = f"the argument {within + name!r} {fault}: it must be {must}"
                raise ArgumentDenied(problem, within + name)
        if others:
            names = _restricted(statement)
            self._spend(sum([len(n) for n in (*names, *others) if isinstance(n, str)]) // 64)
            check_unambiguous(names, others, within)

    def problem_with(self, rule: ArgumentRule, value: object, place: str = "") -> str | None:
        """Why one value that is no list fails the rule's own keys, if it does."""
        self._spend(1)
        if rule.one_of and not _is_one_of(value, rule.choices):
            return _MISMATCH
        if (rule.min is not None or rule.max is not None) and not _is_in_range(value, rule):
            return _MISMATCH if _is_number(value) else "is not a finite number"
        if rule.fields is not None:
            if not isinstance(value, (dict, Mapping)):
                return "is not an object"
            self.check_members(rule.fields, value, f"{place}.")
        if not is_for_text(rule):
            return None
        if not isinstance(value, str):
            return "is not text"
        try:
            return None if self._is_text_allowed(rule, value) else _MISMATCH
        except ValueError as error:
            return str(error)

    def _problem_with_items(
        self, rule: ArgumentRule, value: object, place: str, depth: int
    ) -> str | None:
        if not isinstance(value, _LISTS):
            for part in rule.parts:
                if problem := self.problem_with(part, value, place):
                    return problem
            return None
        if not (value and depth):
            return "has an empty list, or lists nested too deeply"
        self._spend(1)
        for item in value:
            if problem := self._problem_with_items(rule, item, place, depth - 1):
                return problem
        return None

    def _is_text_allowed(self, rule: ArgumentRule, text: str) -> bool:
        size = len(text)
        if rule.max_length is not None and size > rule.max_length:
            return False
        if rule.like:
            self._spend(rule.patterns.cost * (256 + size) // 512)
            if not rule.patterns.covers(text):
                return False
        if rule.email and not rule.addresses.includes(parse_address(text)):
            return False
        if rule.url:
            url = parse_url(text)
            entries = rule.urls.at(url)
            near = [entry for entry in entries if url.path.startswith(entry.head)]
            states = sum([2048 + entry.size for entry in near])
            self._spend(4 + size // 64 + len(entries) // 8 + states * (8 + len(url.path)) // 8192)
            if not any(is_matched((entry.path,), url.path) for entry in near):
                return False
        if rule.command:
            self._spend(rule.commands.cost + size)
            if not rule.commands.includes(parse_command(text)):
                return False
        if rule.path:
            self._spend(4 + size // 8)
            return self._allows(rule.path, text)
        return True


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


def _is_one_of(value: Any, choices: frozenset[tuple[bool, object]]) -> bool:
    if not (isinstance(value, (str, bool)) or _is_number(value)):
        return False
    if isinstance(value, Decimal) and value == _comparable(float(value), value):
        value = float(value)
    return (isinstance(value, bool), value) in choices


def _restricted(statement: Statement) -> list[str]:
    return [name for name, rule in statement.items() if not isinstance(rule, str) or rule != "any"]


def _folded(name: str) -> str:
    return name.upper().casefold()


def _shown(within: str, key: object) -> str:
    return repr(f"{within}{key}"[:80])
