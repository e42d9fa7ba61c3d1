"""What a framework's tool declares of its arguments, for the check that `serve` makes too."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from capneg._client import (
    Default,
    Hint,
    Marks,
    default_of,
    fields_in,
    marks_of_function,
    marks_of_record,
    parameters_of,
    public_name,
    stating_default,
)
from capneg._client import as_data as plain
from capneg._paths import Schema
from capneg_schemas.errors import Denied

__all__ = ["Declared", "Marks", "marks_in", "marks_of", "plain", "public_name", "with_defaults"]


class Declared(Marks):
    """Marks, with the defaults of the same declarations, which a tool's schema may lack."""

    def __init__(self) -> None:
        self.defaults: list[dict[str, Default]] = []
        """For each declaration."""


def marks_of(*declarations: object) -> Declared:
    """What a function, and then any model that parses its arguments, declare."""
    declared = Declared()
    for each in filter(None, declarations):
        is_model = inspect.isclass(each) and (fields := fields_in(each)) is not None
        try:
            marks = marks_of_record(each) if is_model else marks_of_function(each)
        except (TypeError, NameError) as error:
            problem = f"the tool's annotations cannot be read: {error}"
            raise Denied(problem, code="unenforceable") from None
        for place, uses in marks.items():
            declared.setdefault(place, set()).update(uses)
        found = ((str(f.name), f.default) for f in fields or ()) if is_model else _defaults(each)
        declared.defaults.append({name: default for name, default in found if default})
    return declared


def marks_in(stated: Mapping[str, object]) -> Marks:
    """From names, dotted for a field, and a mark or a list of marks for each."""
    return {
        tuple(name.split(".")): set(Hint(Annotated[str, *_listed(each)]).uses)
        for name, each in stated.items()
    }


def with_defaults(value: Any, schema: Schema) -> Any:
    """For a tool that fills them in only after it has been called, as an MCP server does."""
    if isinstance(value, list):
        return [with_defaults(each, schema.item()) for each in value]
    if not isinstance(value, dict):
        return value
    defaults = {name: schema.member(name).default for name in schema.names or ()}
    given = {name: each for name, each in defaults.items() if each is not None} | value
    return {name: with_defaults(each, schema.member(name)) for name, each in given.items()}


def _listed(marks: object) -> tuple[object, ...]:
    return (*marks, None) if isinstance(marks, list | tuple) else (marks,)


def _defaults(function: object) -> Iterator[tuple[str, Default | None]]:
    for parameter in parameters_of(function):
        stated = stating_default(function, parameter)
        yield parameter.name, stated and default_of(stated)
