"""Statements that pass the recorded calls, drawn from the shapes of their arguments."""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Final, Literal, NamedTuple

from capneg._client import LIST_KEYS, Shape, join
from capneg.engine import Rules
from capneg_schemas.arguments import conjoin, includes, meet
from capneg_schemas.decision import Agreement, statements_for
from capneg_schemas.documents import OTHERS, Arguments, Statement, applies_to, composed, convert
from capneg_schemas.errors import InvalidInput
from capneg_schemas.scopes import Algebra, Budget, TooComplex

FEWEST_CALLS: Final = 20

_CALLS_FOR_AN_ENTRY: Final = 5
"""A list with more entries than that is still growing, and would refuse the next honest call."""
_SHORTEST_LIMIT: Final = 256
_MOST_NAMES: Final = 64
_ANYTHING: Final[Statement] = {OTHERS: "any"}

Fate = Literal["passes", "denied", "unknown"]


class RecordedShape(NamedTuple):
    data: Shape
    statement: Statement


def shape_in(items: Sequence[str]) -> RecordedShape | None:
    """None if the call's record has none that can be read. Its provider may have sent anything."""
    texts = (item.partition(":")[2] for item in items if item.startswith("arguments:"))
    return _read_shape(next(texts, ""))


@lru_cache(maxsize=1024)
def _read_shape(text: str) -> RecordedShape | None:
    try:
        data = json.loads(text)
        statement: Statement = convert(data, Statement, "a call's shape")
        # `join` goes by the form that a guard writes.
        is_usual = join(data, data) == data and _is_as_written(data)
    except (ValueError, TypeError, RecursionError, InvalidInput):
        return None
    return RecordedShape(data, statement) if is_usual else None


def _is_as_written(shape: Shape) -> bool:
    rules = [rule for rule in shape.values() if isinstance(rule, dict)]
    numbers = (rule[key] for rule in rules for key in ("min", "max", "max_length") if key in rule)
    has_both_bounds = all(("min" in rule) == ("max" in rule) for rule in rules)
    return has_both_bounds and all(isinstance(number, int) for number in numbers)


def fate_of(tool: str, items: Sequence[str], passed: Agreement, agreed: Agreement) -> Fate:
    """What the statements of `agreed` make of a call that those of `passed` allowed."""
    known, stated = list(statements_for(passed, tool)), list(statements_for(agreed, tool))
    if not stated or known == stated:
        return "passes"
    known += [shape.statement] if (shape := shape_in(items)) else [_ANYTHING]
    algebra = Algebra(Budget())
    try:
        if isinstance(meet([*known, *stated], algebra), str):
            return "denied"
        return "passes" if includes(conjoin(stated), conjoin(known), algebra) else "unknown"
    except TooComplex:
        return "unknown"


class _Calls(NamedTuple):
    times: int
    shape: Shape | None
    """None if one of them has none."""


class Observations:
    """The calls that a statement in one pair's rule would be held against."""

    def __init__(self) -> None:
        self._tools: dict[str, _Calls] = {}
        self.has_gap = False
        """Calls may have been made that the audit does not show."""
        self.withheld: set[str] = set()
        """The tools with whose statements a recorded request would fare worse."""

    def stating(self) -> list[str]:
        """The tools that have enough calls for a statement, and are not withheld."""
        enough = (tool for tool, calls in self._tools.items() if calls.times >= FEWEST_CALLS)
        return sorted(set(enough) - self.withheld)

    def add(self, tool: str, shape: Shape | None, times: int) -> None:
        # A statement for `bash` holds for `bash:git` too.
        stem = _stem(tool)
        if so_far := self._tools.get(stem):
            times += so_far.times
            shape = None if shape is None or so_far.shape is None else join(so_far.shape, shape)
        is_open = shape is not None and len(shape) > _MOST_NAMES
        self._tools[stem] = _Calls(times, dict(_ANYTHING) if is_open else shape)

    def statements(self, tools: Iterable[str], in_force: Rules) -> Arguments:
        found = {stem: self._statement(stem, in_force) for stem in sorted(set(map(_stem, tools)))}
        return {stem: each for stem, each in found.items() if not isinstance(each, str)}

    def report(self, tools: Iterable[str], in_force: Rules) -> dict[str, dict[str, Any]]:
        """For each tool with calls: how many, and why it gets no statement, if it gets none."""
        report: dict[str, dict[str, Any]] = {}
        for stem in sorted(self._tools.keys() & set(map(_stem, tools))):
            found = self._statement(stem, in_force)
            why = found if isinstance(found, str) else None
            report[stem] = {"calls": self._tools[stem].times, "no_statement": why}
        return report

    def _statement(self, tool: str, in_force: Rules) -> Statement | str:
        """Or else why there is none."""
        times, shape = self._tools.get(tool, _Calls(0, {}))
        if times < FEWEST_CALLS:
            return "few_calls"
        if shape is None:
            return "not_recorded"
        if self.has_gap or tool in self.withheld:
            return "lost_calls" if self.has_gap else "would_fail"
        loosened = {name: _with_room(rule, times) for name, rule in shape.items()}
        every = (entry for rule in in_force.matching for entry in rule.arguments.items())
        held = conjoin([_ANYTHING, *(each for key, each in every if applies_to(key, tool))])
        try:
            statement: Statement = convert(loosened, Statement, "a suggested statement")
            return "nothing_to_add" if includes(statement, held, Algebra(Budget())) else statement
        except (TooComplex, InvalidInput):
            return "would_fail"


def _stem(tool: str) -> str:
    return composed(tool.partition(":")[0])


def _with_room(rule: Any, times: int) -> Any:
    """The one key that says most, with room for the calls to come."""
    if isinstance(rule, str):
        return rule
    optional = {"optional": True} if "optional" in rule else {}
    for key in LIST_KEYS:
        if key in rule and len(rule[key]) * _CALLS_FOR_AN_ENTRY <= times:
            return {key: rule[key]} | optional
    if "max" in rule:
        least = {"min": rule["min"]} if rule["min"] < 0 else {}
        return least | {"max": max(rule["max"], 0)} | optional
    if "max_length" in rule:
        return {"max_length": max(rule["max_length"], _SHORTEST_LIMIT)} | optional
    return "any"
