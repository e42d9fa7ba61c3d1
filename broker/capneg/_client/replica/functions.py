"""Read a function as a tool: its schema, its digest, and which of its arguments are paths."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Any, Final, Union, get_args, get_origin

import msgspec

from capneg._client.judging import Callee, unmapped_in, with_own_rules
from capneg._client.sessions import json_form, to_json
from capneg._client.signatures import (
    Default,
    Marks,
    annotation_of,
    as_data,
    default_of,
    innermost,
    marks_of_function,
    parameters_of,
    reachable,
    stating_default,
    uses_in,
)
from capneg._messages import printable
from capneg._paths import Schema
from capneg._readers import MAX_TOOLS, tool_digest
from capneg_schemas.documents import Descriptor, applies_to
from capneg_schemas.errors import InvalidInput

Functions = Iterable["Callable[..., Any] | Function"] | Mapping[str, Callable[..., Any]]

_BY_NAME: Final = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_PYDANTIC_HOOKS: Final = ("__get_pydantic_core_schema__", "__pydantic_validator__")
_CONSTRAINTS: Final = "gt ge lt le multiple_of pattern min_length max_length tz".split()  # noqa: SIM905
_UNREADABLE: Final = (TypeError, ValueError, NameError, AttributeError, SyntaxError, RuntimeError)

_log = logging.getLogger("capneg")


class Function:
    """Raises `InvalidInput` for one that cannot be served."""

    binds_quickly = True
    """Whether `bind` may run on the event loop."""

    def __init__(self, name: str, run: Callable[..., Any]) -> None:
        self.name = name
        self.run = run
        inner = innermost(run)[0]
        self.streams = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)
        # A plain wrapper may block, even if what it wraps is asynchronous.
        outer = run if inspect.isroutine(run) or isinstance(run, functools.partial) else inner
        self.is_async = inspect.iscoroutinefunction(outer) or inspect.isasyncgenfunction(outer)
        try:
            self._parameters, stating, self._wrapped = _parameters(run)
            schema, marks = _schema_of(self._parameters), marks_of_function(run)
            defaults = {key: make for key, each in stating.items() if (make := default_of(each))}
            # A factory's value is not shown, as it would change the digest from run to run.
            for key, each in stating.items():
                if not getattr(each, "default_factory", None):
                    shown = as_data(each.default, is_public=True)
                    to_json(each.default)
                    schema["properties"][key]["default"] = msgspec.json.decode(to_json(shown))
            msgspec.json.Decoder(self._parameters)
        except _UNREADABLE as error:
            raise InvalidInput(f"cannot be served: {error}", source=name) from None
        self.define(schema, inspect.cleandoc(inner.__doc__ or ""), marks, defaults)

    def define(
        self, schema: dict[str, Any], description: str, marks: Marks, defaults: dict[str, Default]
    ) -> None:
        """Also for a subclass whose schema comes from elsewhere than a signature."""
        self.schema, self.description = schema, description
        self.definition: dict[str, Any] = {
            "name": self.name,
            "description": self.description,
            "inputSchema": self.schema,
        }
        self.digest = tool_digest(self.definition | ({"streams": True} if self.streams else {}))
        self.callee = Callee(self.name, Schema(schema), marks, defaults)
        self.accesses = uses_in(marks) - {"text"}

    def check_ready(self) -> None:
        """Raises `Unavailable` if a call had better go to another replica."""

    def bind(self, given: Any) -> dict[str, Any]:
        """What the function is to receive, defaults included."""
        try:
            parsed = msgspec.convert(given, self._parameters, dec_hook=_build)
        except (msgspec.ValidationError, RecursionError) as error:
            raise InvalidInput(f"the arguments do not fit {self.name}: {error}") from None
        bound = msgspec.structs.asdict(parsed)
        for key in self._wrapped:
            if key in given:
                bound[key] = bound[key].root
        return bound


def read_functions(functions: Functions) -> dict[str, Function]:
    if isinstance(functions, str) or not isinstance(functions, Iterable):
        problem = "expected a list of functions, or a mapping of names to functions"
        raise InvalidInput(problem, field="functions")
    named: Iterable[tuple[object, object]] = (
        functions.items()
        if isinstance(functions, Mapping)
        else ((_name_of(each), each) for each in functions)
    )
    found: dict[str, Function] = {}
    for name, run in named:
        if not (callable(run) or isinstance(run, Function)) or inspect.isclass(run):
            raise InvalidInput(f"{run!r:.80} is not a function", field="functions")
        if not isinstance(name, str) or name in ("<lambda>", "__call__"):
            problem = f"{run!r:.80} has no name: give a mapping of names to functions"
            raise InvalidInput(problem, field="functions")
        if name in found:
            raise InvalidInput(f"two are named {name!r}", field="functions")
        found[name] = run if isinstance(run, Function) else Function(name, run)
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


def account_for_text(
    functions: Mapping[str, Function], descriptor: Descriptor, no_files: bool
) -> None:
    """Add what else the provider says of their arguments, and log those that it leaves open."""
    if not isinstance(no_files, bool):
        raise InvalidInput("must be true or false", field="no_files")
    unmapped: list[str] = []
    for name, function in functions.items():
        own = (each for tools, each in descriptor.arguments.items() if applies_to(tools, name))
        function.callee = with_own_rules(function.callee, own)
        if no_files:
            function.callee.marks[()] = {"text"}
        unmapped += (f"{name}({each})" for each in unmapped_in(function.callee))
    if unmapped:
        _warn_once(printable(", ".join(unmapped)[:2000]))


@functools.lru_cache(100)
def _warn_once(unmapped: str) -> None:
    _log.warning(
        "a grant that restricts paths will deny text in these as `unmapped`: %s. Mark each with "
        "capneg.READ, capneg.WRITE or capneg.TEXT, in an annotation or under `paths`; or serve "
        "with `no_files` if no tool touches a file",
        unmapped,
    )


def _name_of(run: object) -> object:
    return run.name if isinstance(run, Function) else getattr(innermost(run)[0], "__name__", None)


def _parameters(
    run: Callable[..., Any],
) -> tuple[type[msgspec.Struct], dict[str, Any], list[str]]:
    """A type with them as its fields, what states each default, and those within a RootModel."""
    fields: list[Any] = []
    stating: dict[str, Any] = {}
    wrapped = []
    for parameter in parameters_of(run):
        key, kind = parameter.name, annotation_of(run, parameter)
        if parameter.kind not in _BY_NAME:
            raise TypeError(
                f"a call names its arguments, and {key!r} is {parameter.kind.description}"
            )
        # Each library passes over the constraints of the other.
        if any(map(_needs_pydantic, reachable(kind, stop=_is_model))):
            import pydantic

            kind = pydantic.create_model(key, __base__=pydantic.RootModel[kind])  # type: ignore[valid-type]
            wrapped.append(key)
        models = filter(_is_model, reachable(kind))
        if any(_is_constraint(each) for model in models for each in reachable(model)):
            raise TypeError(f"pydantic reads {key!r}, and would ignore the msgspec.Meta in it")
        if stated := stating_default(run, parameter):
            # By a factory, since msgspec takes only some values as plain defaults.
            stating[key] = stated
            fields.append((key, kind, msgspec.field(default_factory=default_of(stated))))  # type: ignore[arg-type]
        else:
            fields.append((key, kind))
    options: dict[str, Any] = {"kw_only": True, "forbid_unknown_fields": True}
    return msgspec.defstruct("capneg.arguments", fields, **options), stating, wrapped


def _is_model(hint: object) -> bool:
    return inspect.isclass(hint) and hasattr(hint, "model_json_schema")


def _needs_pydantic(hint: object) -> bool:
    is_own = type(hint).__module__.partition(".")[0] in ("pydantic", "annotated_types")
    has_schema = any(hasattr(hint, key) for key in _PYDANTIC_HOOKS)
    # msgspec reads a model in a union only beside None.
    branches = get_args(hint) if get_origin(hint) in (Union, UnionType) else ()
    others = [each for each in branches if each is not NoneType]
    is_mixed = len(others) > 1 and any(map(_is_model, others))
    return (is_own or has_schema or is_mixed) and not _is_model(hint)


def _is_constraint(hint: object) -> bool:
    return isinstance(hint, msgspec.Meta) and any(
        getattr(hint, key) is not None for key in _CONSTRAINTS
    )


def _schema_of(parameters: type[msgspec.Struct]) -> dict[str, Any]:
    models: dict[str, Any] = {}

    def of_other(kind: Any) -> dict[str, Any]:
        if issubclass(kind, PurePath):
            return {"type": "string", "format": "path"}
        if kind is object:
            return {}
        if not hasattr(kind, "model_json_schema"):
            raise TypeError(f"a {kind.__name__} has no JSON form")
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
