"""A tool that the program declares with a JSON Schema, as a function for `Agent.serve`."""

import copy
import itertools
from collections.abc import AsyncGenerator, Hashable, Iterator
from typing import Any, Final

import jsonschema
from referencing import Registry
from referencing.exceptions import Unresolvable

from capneg._client import KEYWORDS, Function
from capneg._gateway.sidecar.bodies import Declaration, Json
from capneg._gateway.sidecar.call_queue import CallQueue
from capneg._upstream import Fault, refuse_lookalikes
from capneg_schemas.errors import InvalidInput

MAX_VALUES: Final = 20_000
"""In one call's arguments. Validating them holds up every other call."""

_COMPOSING: Final = {"$ref", "allOf", "anyOf", "oneOf", "if", "unevaluatedProperties"}


class DeclaredTool(Function):
    """Raises `InvalidInput` for a declaration that cannot be enforced."""

    def __init__(self, declared: Declaration, queue: CallQueue) -> None:
        name, self._queue, self._paths = declared.name, queue, declared.paths

        async def once(**arguments: Any) -> Any:
            (result,) = [each async for each in queue.run(name, arguments, streams=False)]
            return result

        def stream(**arguments: Any) -> AsyncGenerator[Any, None]:
            return queue.run(name, arguments, streams=True)

        super().__init__(name, lambda: None)
        self.streams, self.is_async = declared.streams, True
        self.run = stream if declared.streams else once
        validator = _validator_of(declared.input_schema, name)
        self.define(_enforced_schema(declared), declared.description)
        # Meeting `$schema` again by a reference, it would go back to the library's own keywords.
        schema = {key: each for key, each in self.schema.items() if key != "$schema"}
        # With no registry of its own, it would fetch what a reference names.
        self._validator = validator(schema, registry=Registry())

    def bind(self, given: Any) -> Json:
        """It comes before anything is spent, so a call that is refused here can go elsewhere."""
        self._queue.check_attended()
        properties = self.schema.get("properties", {})
        defaults = {
            key: each["default"]
            for key, each in properties.items()
            if isinstance(each, dict) and "default" in each
        }
        arguments: Json = defaults | given
        try:
            problem = self._misfit(given, arguments)
        except RecursionError:
            problem = "they, or the schema's references, are nested too deeply"
        except (Fault, Unresolvable) as error:
            problem = str(error)
        if problem:
            raise InvalidInput(f"the arguments do not fit {self.name}: {problem[:500]}")
        return arguments

    def _misfit(self, given: Json, arguments: Json) -> str | None:
        if list(itertools.islice(_values(given), MAX_VALUES, MAX_VALUES + 1)):
            return f"they hold over {MAX_VALUES:,} values"
        if error := next(self._validator.iter_errors(given), None):
            return f"at {error.json_path}, {error.message}"
        refuse_lookalikes(given, self.schema.get("properties", {}))
        # A loose schema may let through a shape that the checks of paths would pass over.
        checked = {(each.name, each.value) for each in self.paths(arguments) if each.accesses}
        for name in (name for name, use in self._paths.items() if use != "text"):
            for path in _values_at(arguments, name.split(".")):
                if not (isinstance(path, str) and (name, path) in checked):
                    return f"{name!r} is neither a path nor a list of paths"
        return None


def _validator_of(schema: Json, name: str) -> Any:
    if schema.get("type") != "object":
        raise InvalidInput('must have "type": "object"', source=name, field="input_schema")
    kind = jsonschema.Draft202012Validator
    try:
        if isinstance(schema.get("$schema"), str):
            kind = jsonschema.validators.validator_for(schema, kind)
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        problem = f"is not a JSON Schema: at {error.json_path}, {error.message[:300]}"
        raise InvalidInput(problem, source=name, field="input_schema") from None
    for node in (each for each in _values(schema) if isinstance(each, dict)):
        if not node.keys().isdisjoint(KEYWORDS.values()):
            problem = "has an x-capneg keyword: name such an argument in `paths`"
            raise InvalidInput(problem, source=name, field="input_schema")
        if isinstance(target := node.get("$ref"), str) and not target.startswith("#"):
            problem = f"refers to {target[:200]!r}, but nothing is fetched: put it in $defs"
            raise InvalidInput(problem, source=name, field="input_schema")
    return jsonschema.validators.extend(kind, {"uniqueItems": _unique_items})


def _enforced_schema(declared: Declaration) -> Json:
    """With its paths marked. As for a Python function, an unlisted argument is refused."""
    schema = copy.deepcopy(declared.input_schema)
    if "properties" in schema and not _COMPOSING & schema.keys():
        schema.setdefault("additionalProperties", False)
    for name, uses in declared.paths.items():
        node: Any = schema
        for key in name.split("."):
            while isinstance(node.get("items"), dict):
                node = node["items"]
            if not isinstance(node := node.get("properties", {}).get(key), dict):
                problem = "is not described in the `properties` of input_schema"
                raise InvalidInput(problem, source=declared.name, field=f"paths.{name}")
        node |= {KEYWORDS[use]: True for use in uses.split("_")}
    return schema


def _values_at(value: object, keys: list[str]) -> Iterator[object]:
    if isinstance(value, list):
        for each in value:
            yield from _values_at(each, keys)
    elif keys and isinstance(value, dict):
        refuse_lookalikes(value, keys[:1])
        yield from _values_at(value.get(keys[0]), keys[1:])
    elif value is not None:
        yield value


def _values(value: object) -> Iterator[object]:
    yield value
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _values(each)


def _unique_items(_validator: object, is_wanted: bool, value: object, _schema: object) -> Any:
    """The library compares every pair of objects, which a caller could make take minutes."""
    if is_wanted and isinstance(value, list) and len(set(map(_frozen, value))) < len(value):
        yield jsonschema.ValidationError("its items are not unique")


def _frozen(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _frozen(each)) for key, each in value.items())
    if isinstance(value, list):
        return "list", *map(_frozen, value)
    return isinstance(value, bool), value
