"""What a framework's tool declares of its arguments, for the check that `serve` makes too."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from capneg._client import (
    Default,
    Marks,
    annotation_of,
    default_of,
    fields_in,
    marks_of_function,
    parameters_of,
    public_name,
    read_marks,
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
            marks = read_marks(each) if is_model else marks_of_function(each)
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
        tuple(name.split(".")): read_marks(each).get((), set()) for name, each in stated.items()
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


def _defaults(function: object) -> Iterator[tuple[str, Default | None]]:
    """A pydantic field may be a parameter's default, or in its annotation."""
    for parameter in parameters_of(function):
        try:
            notes = getattr(annotation_of(function, parameter), "__metadata__", ())
        except NameError:
            notes = ()
        infos = [each for each in (parameter.default, *notes) if hasattr(each, "is_required")]
        if parameter.default is not parameter.empty and not hasattr(
            parameter.default, "is_required"
        ):
            infos.insert(0, parameter)
        yield parameter.name, next(filter(None, map(default_of, infos)), None)
