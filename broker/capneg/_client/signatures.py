"""Read what a function declares, and the values that it receives, under the same names.

A record's fields are read one by one: its own encoding may leave some out or change them, and a
generated schema loses marks.
"""

import dataclasses
import functools
import inspect
import re
import typing
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any, Final, NamedTuple

import msgspec

from capneg._client.marks import KEYWORDS

Step = Enum("Step", "KEYS VALUES ITEMS")
Place = tuple[Hashable, ...]
"""The way to a value: names of fields, positions in tuples, and a `Step` into any collection."""
Marks = dict[Place, set[str | int]]
"""`read`, `write` or `text`, which hold for all beneath the place. In a recursive type, a number
says that the marks go on as they do that many steps further up."""
Default = Callable[[], object]

_FRAMEWORKS: Final = ("agents", "langgraph", "pydantic_ai")
"""Their classes, such as the context of a run, hold no argument."""
_PLAIN: Final = (type(None), str, int, float, bool, Decimal)
_MOST_PLACES: Final = 10_000


class Field(NamedTuple):
    attribute: str
    name: str | int
    """As a call and a rule have it."""
    default: Default | None


def innermost(run: Any) -> tuple[Any, set[str]]:
    """The function behind decorators and partials, and the keywords that those have bound."""
    bound: set[str] = set()
    while isinstance(run := inspect.unwrap(run, stop=_is_partial), functools.partial):
        bound |= run.keywords.keys()
        run = run.func
    is_object = callable(run) and not (inspect.isroutine(run) or inspect.isclass(run))
    return (run.__call__ if is_object else run), bound


def parameters_of(run: Any) -> list[inspect.Parameter]:
    """What a partial has bound is the provider's choice, and not for a caller to see or replace."""
    bound = innermost(run)[1]
    signature = inspect.signature(inspect.unwrap(run, stop=_is_partial))
    return [each for each in signature.parameters.values() if each.name not in bound]


def annotation_of(run: Any, parameter: inspect.Parameter) -> Any:
    """One at a time, so that a return type which is imported only for type checkers is no error."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"it": parameter.annotation}})
    namespace = getattr(inspect.unwrap(innermost(run)[0]), "__globals__", {})
    return typing.get_type_hints(holder, namespace, {}, include_extras=True)["it"]


def public_name(name: str, field: Any) -> str:
    """Of a pydantic field: the name in the tool's schema, which is the one that rules use."""
    alias = field and field.validation_alias
    alias = getattr(alias, "choices", [alias])[0]
    return alias if isinstance(alias, str) else name


def default_of(stated: Any) -> Default | None:
    """Of a field of any library's record, or of a parameter's default that is such a field."""
    if callable(factory := getattr(stated, "default_factory", None)):
        return None if getattr(stated, "default_factory_takes_validated_data", False) else factory
    is_missing = stated.default is dataclasses.MISSING or stated.default is msgspec.NODEFAULT
    is_required = hasattr(stated, "is_required") and stated.is_required()
    return None if is_missing or is_required else lambda: stated.default


def _fields_in(kind: Any) -> list[Field] | None:
    """None unless it is a class of records."""
    if (infos := getattr(kind, "__pydantic_fields__", None)) is not None:
        return [Field(key, public_name(key, each), default_of(each)) for key, each in infos.items()]
    if issubclass(kind, msgspec.Struct):
        config = kind.__struct_config__
        return [
            Field(each.name, place if config.array_like else each.encode_name, default_of(each))
            for place, each in enumerate(msgspec.structs.fields(kind), bool(config.tag_field))
        ]
    if dataclasses.is_dataclass(kind):
        return [Field(each.name, each.name, default_of(each)) for each in dataclasses.fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):
        return [Field(each.name, each.name, None) for each in kind.__attrs_attrs__]
    if hasattr(kind, "__required_keys__"):
        return [Field(key, key, None) for key in kind.__annotations__]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return [Field(key, place, None) for place, key in enumerate(kind._fields)]
    return None


fields_in: Final[Callable[[Any], list[Field] | None]] = functools.lru_cache(4096)(_fields_in)


def opened(value: Any) -> Any:
    """A collection or a record as a dict or a list of its members, which are left as they are."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Enum):
        return opened(value.value)
    if hasattr(value, "get_secret_value"):
        return opened(value.get_secret_value())
    if getattr(value, "__pydantic_root_model__", False):
        return opened(value.root)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, list | tuple | deque):
        return list(value)
    if (fields := fields_in(type(value))) is None:
        if isinstance(value, Iterator):
            raise TypeError("an iterator cannot be checked without using it up")
        return value
    config = getattr(value, "__struct_config__", None)
    members = {config.tag_field: config.tag} if config and config.tag_field else {}
    members |= getattr(value, "__pydantic_extra__", None) or {}
    members |= {each.name: getattr(value, each.attribute, None) for each in fields}
    if config and config.array_like:
        return list(members.values())
    return {key: each for key, each in members.items() if each is not msgspec.UNSET}


def as_data(value: object) -> Any:
    """A copy in the types that rules are about."""
    if isinstance(inner := opened(value), dict):
        return {str(as_data(key)): as_data(each) for key, each in inner.items()}
    if isinstance(inner, list):
        return [as_data(each) for each in inner]
    return inner if type(inner) in _PLAIN else msgspec.to_builtins(inner, enc_hook=str)


def parts_of(hint: Any) -> Iterator[tuple[Place, Any]]:
    """All that an annotation is made of, one level down, each with the way to its values."""
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if type(hint) in (list, tuple):
        yield from (((), each) for each in hint)
    elif kind is typing.Annotated or not inspect.isclass(kind):
        named = (getattr(kind, key, None) for key in ("__value__", "__supertype__", "__bound__"))
        yield from (((), each) for each in (*arguments, *named) if each is not None)
    elif kind.__module__.partition(".")[0] in _FRAMEWORKS:
        return
    elif (fields := fields_in(kind)) is not None:
        hints: dict[str, Any] = (
            {key: (each.annotation, *each.metadata) for key, each in infos.items()}
            if (infos := getattr(kind, "__pydantic_fields__", None))
            else typing.get_type_hints(kind, include_extras=True)
        )
        is_root = getattr(kind, "__pydantic_root_model__", False)
        yield from ((() if is_root else (f.name,), hints.get(f.attribute)) for f in fields)
        if hasattr(hint, "__args__"):
            # Which fields a type parameter stands for is not worked out: it is for them all.
            yield from (((), mark) for mark in reachable(arguments) if _uses(mark) - {"text"})
    elif issubclass(kind, Mapping):
        yield from zip([(Step.KEYS,), (Step.VALUES,)], arguments, strict=False)
    elif kind is tuple and ... not in arguments:
        yield from (((place,), each) for place, each in enumerate(arguments))
    else:
        yield from (((Step.ITEMS,) * issubclass(kind, Iterable), each) for each in arguments)


def reachable(hint: object, stop: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """The annotation and its parts at any depth, but not those of a part that `stop` is true of."""
    waiting, seen = [hint], dict[int, object]()
    while waiting:
        each = waiting.pop()
        if id(each) not in seen:
            # A generic that refers to itself is made anew each time.
            is_known = typing.get_origin(each) and each in seen.values()
            seen[id(each)] = each
            yield each
            waiting += () if is_known or stop(each) else (part for _, part in parts_of(each))


def read_marks(hint: object, place: Place = ()) -> Marks:
    """Raises `TypeError` or `NameError` for annotations that cannot be read."""
    marks: Marks = {}
    for count, (where, use) in enumerate(_marked(hint, place, ())):
        if count > _MOST_PLACES:
            raise TypeError(f"its annotations mark over {_MOST_PLACES:,} places")
        end = len(where)
        while end and where[end - 1] is Step.ITEMS and isinstance(use, str):
            end -= 1
        marks.setdefault(where[:end], set()).add(use)
    return marks


def marks_of_function(run: Any) -> Marks:
    marks: Marks = {}
    for parameter in parameters_of(run):
        try:
            hint = annotation_of(run, parameter)
        except NameError:
            # Beside a stated schema, an annotation may be for a type checker only.
            if re.search(r"\b(READ|WRITE)\b", str(parameter.annotation)):
                raise
            continue
        if _uses(parameter.default):
            raise TypeError(f"the mark of {parameter.name!r} must be within `Annotated[…]`")
        marks |= read_marks(hint, (parameter.name,))
    return marks


def _marked(
    hint: object, place: Place, outer: tuple[tuple[object, int], ...]
) -> Iterator[tuple[Place, str | int]]:
    yield from ((place, use) for use in _uses(hint))
    if not any(map(_uses, reachable(hint))):
        return
    if depths := [depth for each, depth in outer if each == hint]:
        yield place, len(place) - depths[0]
        return
    for steps, part in parts_of(hint):
        yield from _marked(part, place + steps, (*outer, (hint, len(place))))


def _uses(hint: object) -> set[str]:
    stated = isinstance(hint, msgspec.Meta) and hint.extra_json_schema
    return {use for use, keyword in KEYWORDS.items() if stated and keyword in stated}


def _is_partial(run: object) -> bool:
    """`update_wrapper` gives one a `__wrapped__` that leads past what it has bound."""
    return isinstance(run, functools.partial)
