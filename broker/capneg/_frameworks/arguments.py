"""Read a tool's final arguments as a grant's rules see them, and find the paths among them."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Any, Final, get_args, get_origin, get_type_hints

from pydantic import AliasChoices, BaseModel, Secret, SecretStr
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python
from typing_extensions import is_typeddict

from capneg._client import READ, TEXT, WRITE
from capneg._paths import Schema
from capneg_schemas.documents import ArgumentRule, Statement
from capneg_schemas.errors import Denied

Marks = dict[tuple[str, ...], set[str]]
"""`read`, `write` or `text`, for each marked argument. A field has the names that lead to it."""

_MARKS: Final = {"read": READ, "write": WRITE, "text": TEXT}
_FRAMEWORKS: Final = ("agents", "langgraph", "pydantic_ai")


def plain(value: object) -> Any:
    """As JSON values. A model's own serialisers are left out: they may hide what the tool gets."""
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, Secret | SecretStr):
        return plain(value.get_secret_value())
    if isinstance(value, BaseModel):
        fields, members = type(value).model_fields, dict(value)
        if type(value).__pydantic_root_model__:
            return plain(members["root"])
        return {public_name(key, fields.get(key)): plain(each) for key, each in members.items()}
    if dataclasses.is_dataclass(value):
        return {each.name: plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {plain(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(each) for each in value]
    return value if isinstance(value, Decimal) else to_jsonable_python(value)


def public_name(name: str, field: FieldInfo | None) -> str:
    """The name in the tool's schema, which is the one that rules use."""
    alias: object = field and field.validation_alias
    alias = alias.choices[0] if isinstance(alias, AliasChoices) else alias
    return alias if isinstance(alias, str) else name


def with_defaults(value: Any, schema: Schema) -> Any:
    """For a tool that fills them in only after it has been called, as an MCP server does."""
    if isinstance(value, list):
        return [with_defaults(each, schema.item()) for each in value]
    if not isinstance(value, dict):
        return value
    defaults = {name: schema.member(name).default for name in schema.names or ()}
    given = {name: with_defaults(each, schema.member(name)) for name, each in value.items()}
    return {name: each for name, each in defaults.items() if each is not None} | given


def without_idle_defaults(value: Any, schema: Schema, statements: Sequence[Statement]) -> Any:
    """Less the defaults that no rule judges.

    A statement denies an argument that it does not name. That fixes the argument at its default,
    and must not deny the default itself.
    """
    if isinstance(value, list):
        return [without_idle_defaults(each, schema.item(), statements) for each in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for name, each in value.items():
        member, rules = schema.member(name), [s[name] for s in statements if name in s]
        parts = [part for rule in rules if isinstance(rule, ArgumentRule) for part in rule.parts]
        # A schema shows no default that a factory makes, and that is nearly always empty.
        is_default = each == member.default or (member.default is None and each in ([], {}))
        is_optional = name in (schema.names or ()) and not schema.requires(name)
        if parts or (each and "absent" in rules) or not (is_optional and is_default):
            kept[name] = without_idle_defaults(each, member, [p.fields for p in parts if p.fields])
    return kept


def marks_of(*declarations: object) -> Marks:
    """What these functions or models annotate with `READ`, `WRITE` or `TEXT`."""
    marks: Marks = {}
    for declaration in filter(None, declarations):
        for place, access in _marked_members(declaration, (), ()):
            marks.setdefault(place, set()).add(access)
    return marks


def marks_in(stated: Mapping[str, object]) -> Marks:
    """From names, dotted for a field, and a mark or a list of marks for each."""
    return {
        tuple(name.split(".")): {access for _, access in _marked(each, (), ())}
        for name, each in stated.items()
    }


def values_at(value: object, place: Sequence[str]) -> Iterator[object]:
    if isinstance(value, list):
        for each in value:
            yield from values_at(each, place)
    elif place and isinstance(value, dict):
        yield from values_at(value.get(place[0]), place[1:])
    elif value is not None:
        yield value


def _marked_members(
    owner: Any, place: tuple[str, ...], outer: tuple[object, ...]
) -> Iterator[tuple[tuple[str, ...], str]]:
    hints: dict[str, object]
    if isinstance(owner, type) and issubclass(owner, BaseModel):
        fields = owner.model_fields.items()
        hints = {
            public_name(name, each): [each.annotation, *each.metadata] for name, each in fields
        }
    else:
        while isinstance(owner, partial):
            owner = owner.func
        is_object = not (inspect.isroutine(owner) or inspect.isclass(owner))
        hints = get_type_hints(owner.__call__ if is_object else owner, include_extras=True)
        hints.pop("return", None)
    for name, hint in hints.items():
        yield from _marked(hint, (*place, name), (*outer, owner))


def _marked(
    hint: object, place: tuple[str, ...], outer: tuple[object, ...]
) -> Iterator[tuple[tuple[str, ...], str]]:
    yield from ((place, access) for access, mark in _MARKS.items() if hint is mark)
    kind: Any = get_origin(hint) or hint
    aliased = [hint.__value__] if hasattr(hint, "__value__") and hint not in outer else []
    parts = hint if isinstance(hint, list | tuple) else (*get_args(hint), *aliased)
    found = [mark for each in parts for mark in _marked(each, place, (*outer, hint))]
    is_class = inspect.isclass(kind)
    if is_class and outer.count(kind) < 2 and _has_members(kind):
        found += _marked_members(kind, place, outer)
    # The way to such a value has no fixed names.
    is_unnamed = is_class and (kind in outer or (issubclass(kind, Mapping) and bool(parts)))
    if is_unnamed and any(access != "text" for _, access in found):
        problem = f"the paths in {'.'.join(place)!r} are in a mapping or a recursive model"
        raise Denied(f"{problem}, and cannot be checked", code="unenforceable")
    yield from found


def _has_members(kind: type) -> bool:
    """A framework's own class, such as the context of a run, holds no argument."""
    is_record = issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind) or is_typeddict(kind)
    return is_record and kind.__module__.partition(".")[0] not in _FRAMEWORKS
