"""Read a function as a tool: its schema, its digest, and which of its arguments are paths."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import PurePath
from typing import Any, Final, NamedTuple

import msgspec

from capneg._client.marks import KEYWORDS
from capneg._client.sessions import json_form, to_json
from capneg._paths import Schema, is_named_as_path
from capneg._readers import MAX_TOOLS, tool_digest
from capneg_schemas.errors import Denied, InvalidInput

Functions = Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]]

_BY_NAME: Final = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_UNREADABLE: Final = (TypeError, ValueError, NameError, AttributeError, SyntaxError)


class PathValue(NamedTuple):
    """`name` is dotted for a field. With no `accesses`, it only looks like a path."""

    name: str
    value: str
    accesses: frozenset[str]


class Function:
    """Raises `InvalidInput` for one that cannot be served."""

    def __init__(self, name: str, run: Callable[..., Any]) -> None:
        self.name = name
        self.run = run
        inner = _innermost(run)
        self.streams = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)
        # A plain wrapper may block, even if what it wraps is asynchronous.
        outer = run if inspect.isroutine(run) or isinstance(run, functools.partial) else inner
        self.is_async = inspect.iscoroutinefunction(outer) or inspect.isasyncgenfunction(outer)
        try:
            self._parameters, defaults = _parameters(run)
            self.schema = _schema_of(self._parameters)
            for key, default in defaults.items():
                to_json(default)
                self.schema["properties"][key]["default"] = msgspec.json.decode(
                    to_json(as_data(default))
                )
            msgspec.json.Decoder(self._parameters)
        except _UNREADABLE as error:
            raise InvalidInput(f"cannot be served: {error}", source=name) from None
        self.description = inspect.cleandoc(inner.__doc__ or "")
        self.definition = {
            "name": name,
            "description": self.description,
            "inputSchema": self.schema,
        }
        self.digest = tool_digest(self.definition | ({"streams": True} if self.streams else {}))
        nodes = list(_nodes(self.schema))
        self.accesses = {a for a in ("read", "write") if any(KEYWORDS[a] in n for n in nodes)}
        self.may_take_paths = bool(self.accesses) or any(map(_suggests_paths, nodes))

    def bind(self, given: object) -> dict[str, Any]:
        """What the function is to receive, defaults included."""
        try:
            return msgspec.structs.asdict(msgspec.convert(given, self._parameters, dec_hook=_build))
        except (msgspec.ValidationError, RecursionError) as error:
            raise InvalidInput(f"the arguments do not fit {self.name}: {error}") from None

    def paths(self, received: Mapping[str, object]) -> Iterator[PathValue]:
        return _paths_in(received, Schema(self.schema), "", frozenset())


def as_data(value: Any) -> Any:
    """A copy of what a function is to receive, in the types that rules are about.

    Fields are read one by one, as a type's own encoding may leave some out or change them.
    """
    if value is None or type(value) in (str, int, float, bool, Decimal):
        return value
    if isinstance(value, Mapping):
        return {str(as_data(key)): as_data(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [as_data(each) for each in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    if (fields := _fields_of(value)) is not None:
        return as_data(fields)
    return msgspec.to_builtins(value, enc_hook=_text_of)


def _fields_of(value: Any) -> object:
    kind = type(value)
    if isinstance(value, msgspec.Struct):
        config = value.__struct_config__
        fields: dict[str, object] = {config.tag_field: config.tag} if config.tag_field else {}
        fields |= {f.encode_name: getattr(value, f.name) for f in msgspec.structs.fields(value)}
        fields = {key: each for key, each in fields.items() if each is not msgspec.UNSET}
        return list(fields.values()) if config.array_like else fields
    if dataclasses.is_dataclass(kind):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(kind)}
    if not hasattr(kind, "model_fields"):
        return None
    if kind.__pydantic_root_model__:
        return value.root
    fields = {
        each.validation_alias if isinstance(each.validation_alias, str) else key: getattr(
            value, key
        )
        for key, each in kind.model_fields.items()
    }
    return (value.model_extra or {}) | fields


def _text_of(value: Any) -> object:
    """For a path, and pydantic's types of URL and of secret."""
    return value.get_secret_value() if hasattr(value, "get_secret_value") else str(value)


def read_functions(functions: Functions) -> dict[str, Function]:
    if isinstance(functions, str) or not isinstance(functions, Iterable):
        problem = "expected a list of functions, or a mapping of names to functions"
        raise InvalidInput(problem, field="functions")
    named: Iterable[tuple[object, object]] = (
        functions.items()
        if isinstance(functions, Mapping)
        else ((getattr(_innermost(each), "__name__", None), each) for each in functions)
    )
    found: dict[str, Function] = {}
    for name, run in named:
        if not callable(run) or inspect.isclass(run):
            raise InvalidInput(f"{run!r:.80} is not a function", field="functions")
        if not isinstance(name, str) or name in ("<lambda>", "__call__"):
            problem = f"{run!r:.80} has no name: give a mapping of names to functions"
            raise InvalidInput(problem, field="functions")
        if name in found:
            raise InvalidInput(f"two are named {name!r}", field="functions")
        found[name] = Function(name, run)
    if not 0 < len(found) <= MAX_TOOLS:
        raise InvalidInput(f"give from 1 to {MAX_TOOLS:,} of them", field="functions")
    return found


def describe(
    functions: Mapping[str, Function], name: str, stated: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The descriptor. Unless a scope is `stated`, any path that a function takes is on offer."""
    stated = {} if stated is None else stated
    if not isinstance(stated, Mapping):
        raise InvalidInput("expected a mapping", source="descriptor")
    tools, digests = stated.get("tools", ()), stated.get("tool_digests", {})
    if not (isinstance(tools, list | tuple) and isinstance(digests, Mapping)):
        problem = "`tools` must be a list, and `tool_digests` a mapping"
        raise InvalidInput(problem, source="descriptor")
    own = {tool: function.digest for tool, function in functions.items()}
    for tool in own:
        if digests.get(tool, own[tool]) != own[tool]:
            problem = "is not the digest of the function that is served; leave it out"
            raise InvalidInput(problem, source="descriptor", field=f"tool_digests.{tool}")
    scope = {access: ["/**"] for each in functions.values() for access in each.accesses}
    return {
        "agent": name,
        **({"scope": scope} if scope and "profile" not in stated else {}),
        **stated,
        "tools": [*own, *(each for each in tools if not (isinstance(each, str) and each in own))],
        "tool_digests": {**digests, **own},
    }


def _innermost(run: Any) -> Any:
    while isinstance(run := inspect.unwrap(run), functools.partial):
        run = run.func
    is_object = callable(run) and not (inspect.isroutine(run) or inspect.isclass(run))
    return run.__call__ if is_object else run


def _parameters(run: Callable[..., Any]) -> tuple[type[msgspec.Struct], dict[str, object]]:
    """A type that has them as its fields, and their defaults."""
    # What a partial has fixed is the provider's choice, and not for a caller to replace.
    fixed = run.keywords if isinstance(run, functools.partial) else {}
    namespace = getattr(_innermost(run), "__globals__", {})
    fields: list[Any] = []
    defaults: dict[str, object] = {}
    for key, parameter in inspect.signature(run).parameters.items():
        if key in fixed:
            continue
        if parameter.kind not in _BY_NAME:
            raise TypeError(
                f"a call names its arguments, and {key!r} is {parameter.kind.description}"
            )
        kind = _resolved(parameter.annotation, namespace)
        if parameter.default is parameter.empty:
            fields.append((key, kind))
        else:
            # By a factory, since msgspec takes only some values as plain defaults.
            defaults[key] = parameter.default
            same = functools.partial(defaults.get, key)
            fields.append((key, kind, msgspec.field(default_factory=same)))
    options: dict[str, Any] = {"kw_only": True, "forbid_unknown_fields": True}
    return msgspec.defstruct("capneg.arguments", fields, **options), defaults


def _resolved(annotation: object, namespace: dict[str, Any]) -> object:
    """One at a time, so that a return type which is imported only for type checkers is no error."""
    if annotation is inspect.Parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"it": annotation}})
    return typing.get_type_hints(holder, namespace, {}, include_extras=True)["it"]


def _schema_of(parameters: type[msgspec.Struct]) -> dict[str, Any]:
    models: dict[str, Any] = {}

    def of_other(kind: Any) -> dict[str, Any]:
        if issubclass(kind, PurePath):
            return {"type": "string", "format": "path"}
        if kind is object:
            return {}
        if not hasattr(kind, "model_json_schema"):
            raise TypeError(f"a {kind.__name__} has no JSON form")
        _refuse_marks(kind, set())
        schema: dict[str, Any] = kind.model_json_schema()
        models.update(schema.pop("$defs", {}))
        return schema

    (root,), named = msgspec.json.schema_components([parameters], schema_hook=of_other)
    schema: dict[str, Any] = named.pop(root["$ref"].rpartition("/")[2])
    del schema["title"]
    if named or models:
        schema["$defs"] = models | named
    schema = dict(msgspec.to_builtins(schema, enc_hook=json_form))
    for node in _nodes(schema):
        if node.get("format") == "decimal":
            node["type"] = ["number", "string"]
    return schema


def _refuse_marks(model: Any, seen: set[object]) -> None:
    """pydantic leaves them out of its schema, so nothing would check those paths."""
    if isinstance(model, msgspec.Meta) and set(model.extra_json_schema or ()) & {
        *KEYWORDS.values()
    }:
        raise TypeError("a path cannot be marked within a pydantic model: use a dataclass")
    parts = list(typing.get_args(model))
    if isinstance(model, type) and model not in seen:
        seen.add(model)
        for each in getattr(model, "model_fields", {}).values():
            parts += each.annotation, *each.metadata
    for part in parts:
        _refuse_marks(part, seen)


def _build(kind: Any, value: object) -> object:
    if kind is object:
        return value
    if not issubclass(kind, PurePath):
        return kind.model_validate(value)
    if not (isinstance(value, str) and value):
        raise TypeError("Expected a path, as `str`")
    return kind(value)


def _nodes(schema: object) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
    if isinstance(schema, dict | list | tuple):
        for each in schema.values() if isinstance(schema, dict) else schema:
            yield from _nodes(each)


def _suggests_paths(node: Mapping[str, Any]) -> bool:
    names = node.get("properties")
    is_named = isinstance(names, dict) and any(map(is_named_as_path, names))
    return is_named or node.get("format") == "path"


def _paths_in(
    value: object, schema: Schema, name: str, inherited: frozenset[str]
) -> Iterator[PathValue]:
    """A mark holds for all the text beneath it, the keys of a mapping too."""
    marks = inherited | {mark for mark, keyword in KEYWORDS.items() if schema.states(keyword)}
    if isinstance(value, str):
        is_likely = is_named_as_path(name) or "path" in schema.states("format")
        if (accesses := marks - {"text"}) or (is_likely and not (marks or value in schema.choices)):
            yield PathValue(name, value, accesses)
    elif isinstance(value, Mapping):
        for key, each in value.items():
            if key in (schema.names or ()):
                inner = f"{name}.{key}" if name else key
                yield from _paths_in(each, schema.member(key), inner, marks)
            else:
                yield from _paths_in(key, schema.beneath("propertyNames"), name, marks)
                yield from _paths_in(each, schema.beneath("additionalProperties"), name, marks)
    elif isinstance(value, list | tuple):
        for place, each in enumerate(value):
            yield from _paths_in(each, schema.item_at(place), name, marks)
    elif value is not None and marks - {"text"}:
        raise Denied(f"the argument {name!r} must be a path, as text", code="bad_path")
