"""Read what a function declares, and the values that it receives, under the same names.

A record's fields are read one by one: its own encoding may leave some out or change them, and a
generated schema loses marks.
"""

import dataclasses
import functools
import inspect
import sys
import typing
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any, Final, NamedTuple

import msgspec

from capneg._client.marks import KEYWORDS

Step = Enum("Step", "SAME KEYS VALUES ITEMS")
"""From a type to a part of it. The other steps are a field's name and a position in a tuple."""
Marks = dict[tuple[str, ...], set["str | Hint"]]
"""By the names of an argument and its fields: `read`, `write` or `text`, which hold for all beneath
that place, or an annotation that has marks in it."""
Default = Callable[[], object]

_FRAMEWORKS: Final = ("agents", "langgraph", "pydantic_ai")
"""Their classes, such as the context of a run, hold no argument."""
_PLAIN: Final = (type(None), str, int, float, bool, Decimal)


class Field(NamedTuple):
    attribute: str
    name: str | int
    """As a call and a rule have it."""
    default: Default | None


class Branch(NamedTuple):
    """One of the types that an annotation allows."""

    uses: frozenset[str]
    hint: Any
    members: "dict[Hashable, Hint]"

    def fits(self, value: object) -> bool:
        kind = typing.get_origin(self.hint) or self.hint
        if kind is typing.Literal:
            return value in typing.get_args(self.hint)
        if not inspect.isclass(kind) or kind is Any or getattr(kind, "_is_protocol", False):
            return True
        return isinstance(value, dict if hasattr(kind, "__required_keys__") else kind)


class Hint:
    """An annotation, compared by identity, as not all can be hashed."""

    def __init__(self, hint: object) -> None:
        self.hint = hint

    def __hash__(self) -> int:
        return id(self.hint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hint) and self.hint is other.hint

    @functools.cached_property
    def uses(self) -> frozenset[str]:
        """Its marks at any depth. Raises `NameError` if any part of it is unresolved."""
        return frozenset(use for each in reachable(self.hint) for use in _uses(each))


ANY: Final = Hint(Any)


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
    stated = inspect.unwrap(run, stop=_has_own_signature)
    if _is_partial(stated):
        whole = inspect.Signature(parameters_of(stated.func))
        filled = whole.bind_partial(*stated.args).arguments
        parameters = [each for each in whole.parameters.values() if each.name not in filled]
    else:
        parameters = list(inspect.signature(stated).parameters.values())
    bound = innermost(run)[1]
    return [each for each in parameters if each.name not in bound]


def annotation_of(run: Any, parameter: inspect.Parameter) -> Any:
    """One at a time, so that a return type which is imported only for type checkers is no error."""
    namespace = getattr(inspect.unwrap(innermost(run)[0]), "__globals__", {})
    hint = _resolved(
        Any if parameter.annotation is parameter.empty else parameter.annotation, namespace
    )
    return typing.Annotated[hint, parameter.default] if _is_field(parameter.default) else hint


def stating_default(run: Any, parameter: inspect.Parameter) -> Any:
    """The parameter or the pydantic field that states its default, for `default_of`. Else None."""
    if parameter.default is not parameter.empty and not _is_field(parameter.default):
        return parameter
    notes = getattr(annotation_of(run, parameter), "__metadata__", ())
    return next((each for each in reversed(notes) if _is_field(each) and default_of(each)), None)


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
    if not getattr(kind, "__pydantic_complete__", True) and kind.__module__ != "pydantic.main":
        import pydantic.dataclasses

        # Until then, a field whose type is defined further down holds only that type's name.
        is_model = issubclass(kind, pydantic.BaseModel)
        kind.model_rebuild() if is_model else pydantic.dataclasses.rebuild_dataclass(kind)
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


def opened(value: Any, *, is_public: bool = False) -> Any:
    """A collection or a record as a dict or a list of its members, which are left as they are."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Enum):
        return opened(value.value)
    if hasattr(value, "get_secret_value"):
        if is_public:
            raise TypeError("callers would see the secret in a default: bind it with a partial")
        return opened(value.get_secret_value())
    if getattr(value, "__pydantic_root_model__", False):
        return opened(value.root, is_public=is_public)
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


def as_data(value: object, *, is_public: bool = False) -> Any:
    """A copy in the types that rules are about. If it `is_public`, a secret raises `TypeError`."""
    inner, copy = (
        opened(value, is_public=is_public),
        functools.partial(as_data, is_public=is_public),
    )
    if isinstance(inner, dict):
        return {str(copy(key)): copy(each) for key, each in inner.items()}
    if isinstance(inner, list):
        return list(map(copy, inner))
    return inner if type(inner) in _PLAIN else msgspec.to_builtins(inner, enc_hook=str)


def parts_of(hint: Any) -> Iterator[tuple[Hashable, Any]]:
    """The types that an annotation is made of, one level down, each with the step to its values."""
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    named = (getattr(kind, key, None) for key in ("__value__", "__supertype__", "__bound__"))
    if isinstance(hint, str | typing.ForwardRef):
        raise NameError(f"the annotation {getattr(hint, '__forward_arg__', hint)!r} is unresolved")
    if kind is typing.Literal:
        return
    if kind is typing.Annotated:
        yield Step.SAME, arguments[0]
    elif not inspect.isclass(kind):
        if meant := next(filter(None, named), None):
            module = getattr(sys.modules.get(kind.__module__), "__dict__", {})
            meant = _resolved(meant, module | {kind.__name__: kind})
            arguments = (_applied(meant, getattr(kind, "__type_params__", ()), arguments),)
        yield from ((Step.SAME, each) for each in arguments)
    elif kind.__module__.partition(".")[0] in _FRAMEWORKS:
        return
    elif (fields := fields_in(kind)) is not None:
        hints, is_root = _hints_in(hint), getattr(kind, "__pydantic_root_model__", False)
        yield from ((Step.SAME if is_root else f.name, hints.get(f.attribute, Any)) for f in fields)
    elif issubclass(kind, Mapping):
        yield from zip([Step.KEYS, Step.VALUES], arguments, strict=False)
    elif kind is tuple and ... not in arguments:
        yield from enumerate(arguments)
    elif issubclass(kind, Iterable):
        yield from ((Step.ITEMS, each) for each in arguments[:1])
    else:
        yield from ((Step.SAME, each) for each in arguments)


def reachable(hint: object, stop: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """The annotation, its parts and their notes at any depth, but none within one that `stop` is
    true of."""
    waiting, seen = [hint], dict[int, object]()
    while waiting:
        each = waiting.pop()
        if id(each) not in seen:
            # A generic that refers to itself is made anew each time.
            is_known = typing.get_origin(each) and each in seen.values()
            seen[id(each)] = each
            yield each
            if not (is_known or stop(each)):
                yield from _notes(each)
                waiting += (part for _, part in parts_of(each))


@functools.lru_cache(4096)
def branches_of(whole: Hint) -> tuple[Branch, ...]:
    """With unions and aliases spelt out. None is left out, as it holds nothing to check."""
    hint = whole.hint
    uses = frozenset(use for note in _notes(hint) for use in _uses(note))
    parts = [(step, Hint(part)) for step, part in parts_of(hint)]
    if same := [part for step, part in parts if step is Step.SAME]:
        return tuple(b._replace(uses=b.uses | uses) for part in same for b in branches_of(part))
    return () if hint is type(None) else (Branch(uses, hint, dict(parts)),)


def branches_for(value: Any, hints: Iterable[tuple[frozenset[str], Hint]]) -> list[Branch]:
    """Those that the value may be of. Each of `hints` comes with the marks from further out."""
    every = [b._replace(uses=b.uses | uses) for uses, hint in hints for b in branches_of(hint)]
    while getattr(value, "__pydantic_root_model__", False):
        value = value.root
    kind, found = type(value), [each for each in every if each.fits(value)]
    if not (found or isinstance(opened(value), dict | list)):
        # A lone text where a list of paths is declared is a path.
        return [each._replace(uses=each.uses | (Hint(each.hint).uses - {"text"})) for each in every]
    if fields_in(kind) is None:
        return found or every
    # A record has the marks of its own class, which may not be the declared one.
    own = branches_of(Hint(kind))[0]
    return [
        each
        if kind is (typing.get_origin(each.hint) or each.hint)
        else own._replace(uses=each.uses)
        for each in found
    ] or [*every, own]


def marks_of_record(kind: object) -> Marks:
    return {(str(step),): {Hint(part)} for step, part in parts_of(kind) if Hint(part).uses}


def marks_of_function(run: Any) -> Marks:
    """Raises `TypeError` or `NameError` for annotations that cannot be read."""
    marks: Marks = {}
    for parameter in parameters_of(run):
        if _uses(parameter.default):
            raise TypeError(f"the mark of {parameter.name!r} must be within `Annotated[…]`")
        if (hint := Hint(annotation_of(run, parameter))).uses:
            marks[parameter.name,] = {hint}
    return marks


def uses_in(marks: Marks) -> set[str]:
    stated = (each for group in marks.values() for each in group)
    return {use for each in stated for use in (each.uses if isinstance(each, Hint) else [each])}


def _hints_in(hint: Any) -> dict[str, Any]:
    """Of a record's attributes, with the type arguments that it or a subclass's header gives."""
    kind = typing.get_origin(hint) or hint
    if hasattr(kind, "model_fields"):
        return {key: each.rebuild_annotation() for key, each in kind.model_fields.items()}
    hints = typing.get_type_hints(kind, include_extras=True)
    # A TypedDict lists the keys of its bases as its own.
    own = () if hasattr(kind, "__required_keys__") else inspect.get_annotations(kind)
    for base in vars(kind).get("__orig_bases__", kind.__bases__):
        if inspect.isclass(origin := typing.get_origin(base) or base):
            stated, applied = typing.get_type_hints(origin, include_extras=True), _hints_in(base)
            hints |= {k: applied[k] for k in stated if k not in own and stated[k] == hints[k]}
    variables, arguments = getattr(kind, "__parameters__", ()), typing.get_args(hint)
    return {key: _applied(each, variables, arguments) for key, each in hints.items()}


def _applied(hint: Any, variables: Iterable[object], arguments: Iterable[object]) -> Any:
    given = dict(zip(variables, arguments, strict=False))
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, hint)
    is_generic = typing.get_origin(hint) or hasattr(hint, "model_fields")
    free = getattr(hint, "__parameters__", ()) if given and is_generic else ()
    return hint[tuple(given.get(each, each) for each in free)] if free else hint


def _resolved(hint: object, namespace: dict[str, Any]) -> Any:
    holder = type("Holder", (), {"__annotations__": {"it": hint}})
    return typing.get_type_hints(holder, namespace, {}, include_extras=True)["it"]


def _notes(hint: Any) -> tuple[object, ...]:
    return hint.__metadata__ if typing.get_origin(hint) is typing.Annotated else ()


def _uses(hint: object) -> set[str]:
    stated = isinstance(hint, msgspec.Meta) and hint.extra_json_schema
    return {use for use, keyword in KEYWORDS.items() if stated and keyword in stated}


def _is_field(note: object) -> bool:
    return hasattr(note, "is_required")


def _is_partial(run: object) -> bool:
    """`update_wrapper` gives one a `__wrapped__` that leads past what it has bound."""
    return isinstance(run, functools.partial)


def _has_own_signature(run: object) -> bool:
    return _is_partial(run) or inspect.ismethod(run) or hasattr(run, "__signature__")
