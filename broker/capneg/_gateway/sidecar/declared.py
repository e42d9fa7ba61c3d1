"""A tool that the program declares with a JSON Schema, as a function for `Agent.serve`."""

import copy
import itertools
import time
from collections.abc import AsyncGenerator, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, Final

import jsonschema
import regex
from referencing import Registry
from referencing.exceptions import Unresolvable

from capneg._client import KEYWORDS, Function, Marks
from capneg._gateway.sidecar.bodies import Declaration, Json
from capneg._gateway.sidecar.call_queue import CallQueue
from capneg._paths import Schema
from capneg._upstream import Fault, refuse_lookalikes
from capneg_schemas.errors import InvalidInput

MAX_VALUES: Final = 20_000
"""In one call's arguments."""
MAX_SECONDS: Final = 2.0
"""Of processor time, to validate them: a pattern or a recursive schema can take without end."""

_CONDITIONAL: Final = {"$ref", "if", "dependentSchemas", "dependencies", "unevaluatedProperties"}
_BY_NAME: Final = {
    *("properties", "patternProperties", "$defs", "definitions"),
    *("dependentSchemas", "dependentRequired", "dependencies"),
}
_deadline: ContextVar[float] = ContextVar("capneg.validation")


class DeclaredTool(Function):
    """Raises `InvalidInput` for a declaration that cannot be enforced."""

    binds_quickly = False

    def __init__(self, declared: Declaration, queue: CallQueue) -> None:
        name, self._queue = declared.name, queue

        async def once(**arguments: Any) -> Any:
            (result,) = [each async for each in queue.run(name, arguments, streams=False)]
            return result

        def stream(**arguments: Any) -> AsyncGenerator[Any, None]:
            return queue.run(name, arguments, streams=True)

        super().__init__(name, lambda: None)
        self.streams, self.is_async = declared.streams, True
        self.run = stream if declared.streams else once
        kind = _validator_of(declared.input_schema, name)
        marks: Marks = {
            tuple(key.split(".")): set(uses.split("_")) for key, uses in declared.paths.items()
        }
        self.define(_enforced_schema(declared), declared.description, marks, {})
        # Meeting `$schema` again, it would go back to the library's own keywords.
        self._whole = copy.deepcopy(self.schema)
        for node in _schemas(self._whole):
            node.pop("$schema", None)
        # With no registry of its own, it would fetch what a reference names.
        self._validator = kind(self._whole, registry=Registry())
        filling: Json = {"properties": self._fill, "if": self._fill_if, "not": lambda *_: ()}
        filling |= dict.fromkeys(("anyOf", "oneOf"), self._fill_branches)
        self._filler = jsonschema.validators.extend(kind, filling)(self._whole, registry=Registry())

    def check_ready(self) -> None:
        """It comes before anything is spent, so a call that is refused here can go elsewhere."""
        self._queue.check_attended()

    def bind(self, given: Any) -> Json:
        _deadline.set(time.thread_time() + MAX_SECONDS)
        try:
            if list(itertools.islice(_values(given), MAX_VALUES, MAX_VALUES + 1)):
                problem = f"they hold over {MAX_VALUES:,} values"
            elif error := next(self._validator.iter_errors(given), None):
                problem = f"at {error.json_path}, {error.message}"
            else:
                return self._with_defaults(given)
        except RecursionError:
            problem = "they, or the schema's references, are nested too deeply"
        except TimeoutError:
            problem = f"they take over {MAX_SECONDS:g} s to validate"
        except (Fault, Unresolvable) as error:
            problem = str(error)
        raise InvalidInput(f"the arguments do not fit {self.name}: {problem[:500]}")

    def _with_defaults(self, given: Json) -> Json:
        """Those of each part of the schema that applies. One default may make another apply."""
        arguments, earlier = copy.deepcopy(given), None
        while arguments != earlier:
            earlier = copy.deepcopy(arguments)
            for _ in self._filler.iter_errors(arguments):
                _time_left()
        return arguments

    def _fill(self, filler: Any, properties: Json, value: object, _schema: Json) -> Iterator[Any]:
        if not isinstance(value, dict):
            return
        refuse_lookalikes(value, properties)
        for key, part in properties.items():
            member = Schema(self._whole, [part])
            # A program is likely to take its default for a null path too.
            is_path = member.states(KEYWORDS["read"]) or member.states(KEYWORDS["write"])
            if member.states("default") and (key not in value or (is_path and value[key] is None)):
                value[key] = copy.deepcopy(member.default)
            if key in value:
                yield from filler.descend(value[key], part)

    def _fill_branches(self, filler: Any, parts: list[Any], value: object, _schema: Json) -> Any:
        for part in [each for each in parts if self._validator.evolve(schema=each).is_valid(value)]:
            yield from filler.descend(value, part)

    def _fill_if(self, filler: Any, condition: object, value: object, schema: Json) -> Any:
        branch = "then" if self._validator.evolve(schema=condition).is_valid(value) else "else"
        yield from filler.descend(value, schema.get(branch, True))


def _validator_of(schema: Json, name: str) -> Any:
    kind = jsonschema.Draft202012Validator
    try:
        if isinstance(schema.get("$schema"), str):
            kind = jsonschema.validators.validator_for(schema, kind)
        kind.check_schema(schema, format_checker=None)
        problem = next(_faults(schema), None)
    except jsonschema.SchemaError as error:
        problem = f"is not a JSON Schema: at {error.json_path}, {error.message[:300]}"
    except (ValueError, regex.error) as error:
        problem = f"has a `$schema` or a pattern that cannot be read: {error}"
    if problem:
        raise InvalidInput(problem, source=name, field="input_schema")
    own = kind.VALIDATORS

    def reference(*arguments: object) -> Any:
        _time_left()
        return own["$ref"](*arguments)

    def additional(validator: Any, part: object, value: object, schema: Json) -> Any:
        if isinstance(value, dict):
            patterns = schema.get("patternProperties", ())
            rest = {k: v for k, v in value.items() if not any(_finds(p, k) for p in patterns)}
            listed = {"properties": schema.get("properties", {})}
            yield from own["additionalProperties"](validator, part, rest, listed)

    keywords = {"$ref": reference, "additionalProperties": additional, "pattern": _pattern}
    keywords |= {"patternProperties": _pattern_properties, "uniqueItems": _unique_items}
    return jsonschema.validators.extend(kind, keywords)


def _faults(schema: Json) -> Iterator[str]:
    if schema.get("type") != "object":
        yield 'must have "type": "object"'
    nodes = list(_schemas(schema))
    used = {key for node in nodes for key in node}
    if not used.isdisjoint(KEYWORDS.values()):
        yield "has an x-capneg keyword: name such an argument in `paths`"
    if {"patternProperties", "unevaluatedProperties"} <= used:
        yield "has patternProperties with unevaluatedProperties: use additionalProperties"
    if used & {"$dynamicRef", "$recursiveRef"} or any("$id" in each for each in nodes[1:]):
        yield "has a dynamic reference or an inner $id: use $ref and $defs"
    for node in nodes:
        for pattern in (node.get("pattern", ""), *node.get("patternProperties", ())):
            regex.compile(pattern)
        if not isinstance(target := node.get("$ref", "#"), str) or not target.startswith("#"):
            yield f"refers to {target!r:.200}, but nothing is fetched: put it in $defs"
        elif target != "#" and not any(_at(schema, target) is each for each in nodes):
            yield f"refers to {target[:200]!r}, which is not the path of one of its schemas"


def _at(schema: Any, reference: str) -> object:
    for step in reference.split("/")[1:] or [reference]:
        schema = schema.get(step) if isinstance(schema, dict) else None
    return schema


def _enforced_schema(declared: Declaration) -> Json:
    """With its paths marked. As for a Python function, an unlisted argument is refused."""
    schema = copy.deepcopy(declared.input_schema)
    root = Schema(schema)
    is_all_listed = "properties" in schema and root.names == list(schema["properties"])
    if is_all_listed and not any(map(root.states, _CONDITIONAL)):
        schema.setdefault("additionalProperties", False)
    _deadline.set(time.thread_time() + MAX_SECONDS)
    for name, uses in declared.paths.items():
        parts = [schema]
        for key in name.split("."):
            parts = [each for each in _describing(schema, parts, key) if isinstance(each, dict)]
        if not parts:
            problem = "is not described in the `properties` of input_schema"
            raise InvalidInput(problem, source=declared.name, field=f"paths.{name}")
        for part in parts:
            part |= {KEYWORDS[use]: True for use in uses.split("_")}
    return schema


def _describing(whole: Json, parts: list[Any], key: str) -> Iterator[object]:
    """The schemas of that field: in any branch of these, and in the items of a list."""
    waiting, seen = list(parts), set()
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        seen.add(id(part))
        schema = Schema(whole, [part])
        yield from (each.get(key) for each in schema.states("properties"))
        for patterns in schema.states("patternProperties"):
            yield from (each for pattern, each in patterns.items() if _finds(pattern, key))
        waiting += [each for word in ("then", "else", "items") for each in schema.states(word)]
        waiting += [each for group in schema.states("prefixItems") for each in group]
        waiting += [each for group in schema.states("dependentSchemas") for each in group.values()]


def _schemas(node: object) -> Iterator[Json]:
    """It and those within it, but no data, and no mapping of names to schemas."""
    if isinstance(node, list):
        yield from (inner for each in node for inner in _schemas(each))
    elif isinstance(node, dict):
        yield node
        for key, each in node.items():
            if key in _BY_NAME and isinstance(each, dict):
                yield from _schemas(list(each.values()))
            elif key not in ("const", "default", "enum", "examples"):
                yield from _schemas(each)


def _time_left() -> float:
    if (left := _deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return left


def _finds(pattern: str, text: str) -> bool:
    """Unlike `re`, it lets other threads run, and can be stopped."""
    return bool(regex.search(pattern, text, concurrent=True, timeout=_time_left()))


def _pattern(_validator: object, pattern: str, value: object, _schema: object) -> Any:
    if isinstance(value, str) and not _finds(pattern, value):
        yield jsonschema.ValidationError(f"it does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Json, value: object, _schema: object) -> Any:
    for pattern, key in itertools.product(patterns, value if isinstance(value, dict) else ()):
        if isinstance(value, dict) and _finds(pattern, key):
            yield from validator.descend(value[key], patterns[pattern], path=key)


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
