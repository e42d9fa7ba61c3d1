"""What a document says about single calls: their arguments, budgets and confirmation.

All three only restrict, so everything that any party states holds.
"""

from functools import cached_property
from typing import Annotated, Any, Final, Literal

from msgspec import Meta

from capneg_schemas.documents.conversion import Check, Part, Prepare, Scalar, Signed, Weigh
from capneg_schemas.documents.fields import NOT_EMPTY, Access, Duration, ToolPattern
from capneg_schemas.documents.name_sets import NameSet
from capneg_schemas.encoding import encode
from capneg_schemas.values import (
    AddressSet,
    CommandSet,
    UrlSet,
    address_entry,
    command_entry,
    url_entry,
)

OTHERS: Final = "*"
"""In a statement: the arguments that it does not name."""
MAX_NESTING: Final = 8
MAX_BUDGETS: Final = 32


def _stated(value: object) -> object:
    if value is None:
        raise ValueError("has no value, and so would restrict nothing; give one, or drop the key")
    return value


_STATED: Final = Prepare(_stated)


def _check_names(statement: dict[str, Any]) -> None:
    for name, rule in statement.items():
        if "*" in name and (name, rule) != (OTHERS, "any"):
            raise ValueError(f'{name!r} is no argument\'s name; the only wildcard is "*": any')
    if _nesting(statement) > MAX_NESTING:
        raise ValueError(f"has `fields` more than {MAX_NESTING} levels deep")


def _nesting(statement: dict[str, Any]) -> int:
    parts = (p for rule in statement.values() if not isinstance(rule, str) for p in rule.parts)
    return max((1 + _nesting(part.fields) for part in parts if part.fields is not None), default=0)


_Address = Annotated[str, Check(address_entry)]
_Url = Annotated[str, Weigh(lambda text: url_entry(text).size), Check(url_entry)]
_Command = Annotated[str, Check(command_entry)]
_Count = Annotated[int, Meta(ge=0)]
_Bound = Annotated[int | float | None, _STATED, Signed()]


class ArgumentRule(Part, frozen=True, eq=False, dict=True):
    """A value must pass every key, and each item of a list must. With only `max`, `min` is 0."""

    one_of: Annotated[tuple[Scalar, ...] | None, _STATED, NOT_EMPTY] = None
    min: _Bound = None
    max: _Bound = None
    like: Annotated[tuple[str, ...] | None, _STATED, NOT_EMPTY] = None
    max_length: Annotated[_Count | None, _STATED] = None
    email: Annotated[tuple[_Address, ...] | None, _STATED, NOT_EMPTY] = None
    url: Annotated[tuple[_Url, ...] | None, _STATED, NOT_EMPTY] = None
    command: Annotated[tuple[_Command, ...] | None, _STATED, NOT_EMPTY] = None
    path: Annotated[Access | None, _STATED] = None
    fields: "Annotated[Statement | None, _STATED]" = None
    all_of: "Annotated[tuple[ArgumentRule, ...] | None, _STATED, NOT_EMPTY]" = None
    optional: bool = False

    def __post_init__(self) -> None:
        if all(getattr(self, key) is None for key in self.__struct_fields__[:-1]):
            raise ValueError("states no rule; write `any` for an argument that is free")
        if self.max is not None and (self.min or 0) > self.max:
            implied = "" if self.min is not None else ", which it is unless stated,"
            raise ValueError(f"min {self.min or 0}{implied} is above max {self.max}")
        if any(each.all_of or each.optional for each in self.all_of or ()):
            raise ValueError("the rules in all_of take neither all_of nor optional")

    def __eq__(self, other: object) -> bool:
        """By the JSON, as in Python `True == 1`."""
        return isinstance(other, ArgumentRule) and self._json == other._json

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._json)

    @cached_property
    def _json(self) -> bytes:
        return encode(self)

    @cached_property
    def choices(self) -> frozenset[tuple[bool, object]]:
        """Each of `one_of`, after whether it is a truth value."""
        return frozenset((isinstance(each, bool), each) for each in self.one_of or ())

    @cached_property
    def patterns(self) -> NameSet:
        return NameSet(self.like or ())

    @cached_property
    def addresses(self) -> AddressSet:
        return AddressSet(self.email or ())

    @cached_property
    def urls(self) -> UrlSet:
        return UrlSet(self.url or ())

    @cached_property
    def commands(self) -> CommandSet:
        return CommandSet(self.command or ())

    @property
    def parts(self) -> "tuple[ArgumentRule, ...]":
        """Itself and its `all_of`."""
        return (self, *self.all_of) if self.all_of else (self,)


AnyRule = Literal["any", "absent"] | ArgumentRule
Statement = Annotated[
    dict[str, AnyRule],
    Meta(
        description='A rule for each argument. Others are denied, unless it has "*": any.',
        extra_json_schema={
            "properties": {OTHERS: {"const": "any"}},
            "propertyNames": {"pattern": r"^(\*|[^*]+)$"},
        },
    ),
    Check(_check_names),
]
Arguments = dict[ToolPattern, Statement]


class CallBudget(Part, frozen=True):
    """A most of `calls`, or a `max` for the `sum` of an argument, over all tools that match.

    With `per`, it holds within any span of that length. Without, it is for one grant's lease.
    """

    tool: ToolPattern = "*"
    calls: _Count | None = None
    sum: str | None = None
    max: int | float | None = None
    per: Annotated[Duration | None, _STATED] = None

    def __post_init__(self) -> None:
        stated = self.calls is not None, self.sum is not None, self.max is not None
        if stated not in ((True, False, False), (False, True, True)):
            raise ValueError("give either calls, or sum (an argument's name) with max")
        if "*" in (self.sum or ""):
            raise ValueError("sum names one argument, and takes no '*'")

    @property
    def most(self) -> int | float:
        return self.calls or self.max or 0


class ConfirmRule(Part, frozen=True):
    """A person confirms each call, unless the arguments that `unless` names pass their rules."""

    tool: ToolPattern
    unless: Annotated[Statement | None, _STATED] = None

    def __post_init__(self) -> None:
        if self.unless is not None and all(rule == "any" for rule in self.unless.values()):
            raise ValueError("unless restricts no argument, so nothing would ever be confirmed")

    def __hash__(self) -> int:
        return hash(encode(self))


def _check_count(budgets: tuple[CallBudget, ...]) -> None:
    if len(budgets) > MAX_BUDGETS:
        raise ValueError(f"has more than {MAX_BUDGETS} budgets")


def _check_span(budget: CallBudget) -> None:
    if budget.per is None:
        raise ValueError(
            "needs `per`, such as 1d: without it, the requester could refill it with a new grant"
        )


Budgets = Annotated[tuple[CallBudget, ...], Check(_check_count)]
PairBudgets = Annotated[tuple[Annotated[CallBudget, Check(_check_span)], ...], Check(_check_count)]
