"""Show a tool as it is granted, so that a model gets a call right at the first try.

A narrowed schema accepts nothing that the server's own does not, and all of that which the
statements pass. What keywords cannot say exactly is left as it is, and said in a description.
Nothing is enforced by it.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, Final
from urllib.parse import unquote

from msgspec.structs import replace

from capneg._paths import Schema
from capneg_schemas.arguments import (
    conjoin,
    describe_budget,
    describe_rule,
    describe_statement,
    is_required,
    is_within,
    rule_for,
)
from capneg_schemas.calls import budgets_for
from capneg_schemas.decision import Agreement, statements_for
from capneg_schemas.documents import OTHERS, AnyRule, ArgumentRule, Statement, applies_to

Message = dict[str, Any]

OWN_SCHEMA_KEY: Final = "capneg/inputSchema"
"""In the `_meta` of a tool whose schema a gateway has narrowed: the server's own."""

_SUMMED: Final = ArgumentRule(min=0)
_MOST_STEPS: Final = 5000
_DEEPEST: Final = 24
_DEFINITIONS: Final = ("$defs", "definitions")
_BY_NAME: Final = (*_DEFINITIONS, "properties", "patternProperties", "dependentSchemas")
_DATA: Final = ("const", "default", "enum", "examples")
_BESIDE_A_REFERENCE: Final = {*_DEFINITIONS, "$schema", "$id", "default", "description", "title"}
_NOT_LOCAL: Final = {"$anchor", "$dynamicRef", "$recursiveRef", "unevaluatedProperties"}
"""With these, a change to one part of a schema changes the meaning of another."""


class _TooIntricateError(Exception):
    pass


def own_schema(definition: Mapping[str, Any]) -> object:
    meta = definition.get("_meta")
    own = meta.get(OWN_SCHEMA_KEY) if isinstance(meta, dict) else None
    return own if isinstance(own, dict) else definition.get("inputSchema")


def summing(name: str) -> Statement:
    """What a budget asks of the argument that it sums."""
    return {name: _SUMMED, OTHERS: "any"}


def left_without_values(schema: object, statement: Statement) -> list[str]:
    """The arguments that are required or have a rule, and for which the two share no value."""
    with contextlib.suppress(_TooIntricateError):
        return _Narrower(schema).without_values(statement) if isinstance(schema, dict) else []
    return []


def narrowed_tool(definition: Message, agreed: Agreement) -> Message:
    """A copy, if anything is to change. It is the same for as long as the terms are."""
    name, given = definition["name"], definition["inputSchema"]
    statements, budgets = list(statements_for(agreed, name)), budgets_for(agreed, name)
    sums = [summing(each) for each in dict.fromkeys(b.sum for b in budgets if b.sum)]
    try:
        schema = _Narrower(given).narrowed([*statements, *sums]) if statements or sums else given
    except _TooIntricateError:
        schema = given
    notes = []
    if statements:
        schema, unplaced = _described(schema, conjoin(statements))
        notes += [f"Arguments allowed: {describe_statement(unplaced)}."] if unplaced else []
        notes += _default_notes(Schema(own_schema(definition)), conjoin(statements))
    notes += dict.fromkeys(f"Budget: at most {describe_budget(each)}." for each in budgets)
    notes += _confirmation_notes(agreed, name)
    shown = _with_note(definition, " ".join(notes), "\n\n") if notes else definition
    if schema == given:
        return shown
    meta = found if isinstance(found := definition.get("_meta"), dict) else {}
    return shown | {"inputSchema": schema, "_meta": meta | {OWN_SCHEMA_KEY: own_schema(definition)}}


def _default_notes(schema: Schema, statement: Statement) -> list[str]:
    """The schema no longer shows an argument that cannot be given, yet its default applies."""
    fixed = [
        f"{name} is {json.dumps(default, ensure_ascii=False)[:200]}"
        for name in schema.names or ()
        if rule_for(statement, name) is None and (default := schema.member(name).default)
    ]
    return [f"Fixed at the server's default: {'; '.join(fixed)}."] if fixed else []


def _confirmation_notes(agreed: Agreement, tool: str) -> list[str]:
    exemptions = [rule.unless for rule in agreed.confirm if applies_to(rule.tool, tool)]
    if not exemptions:
        return []
    if None in exemptions:
        return ["A person must confirm each call."]
    unless = conjoin([each | {OTHERS: "any"} for each in exemptions if each])
    return [f"A person must confirm each call, unless it has {describe_statement(unless)}."]


def _described(schema: Message, statement: Statement) -> tuple[Message, Statement | None]:
    """With each rule in its property's description, and the statement if that is not all of it."""
    properties = dict(schema.get("properties") or {})
    placed = {OTHERS}
    for name, node in properties.items():
        if isinstance(node, dict) and (rule := rule_for(statement, name) or "absent") != "any":
            properties[name] = _with_note(node, f"Must be {describe_rule(rule)}.", " ")
            placed.add(name)
    is_told = all(
        name in placed or not is_required(rule) for name, rule in statement.items()
    ) and bool(properties)
    described = schema | {"properties": properties} if properties else schema
    return described, None if is_told else statement


def _with_note(node: Message, note: str, gap: str) -> Message:
    words = str(node.get("description") or "").rstrip()
    if gap == " " and words and not words.endswith((".", "!", "?")):
        words += "."
    return node | {"description": f"{words}{gap}{note}" if words else note}


class _Narrower:
    """It changes nothing in place: a part that is narrowed is a copy, with its `$ref` put in."""

    def __init__(self, schema: Message) -> None:
        self._given = schema
        self._steps = count()
        self._moved: dict[str, str] = {}
        whole = self._detached(schema, is_root=True)
        definitions = {}
        while waiting := [(ref, to) for ref, to in self._moved.items() if to not in definitions]:
            for reference, name in waiting:
                target = _resolved(schema, reference)
                definitions[name] = self._detached(
                    _without(target, *_DEFINITIONS, "$id", "$schema")
                )
        own = whole.get("$defs", {})
        if definitions and not (isinstance(own, dict) and own.keys().isdisjoint(definitions)):
            raise _TooIntricateError
        self._whole: Message = whole | {"$defs": own | definitions} if definitions else whole

    def narrowed(self, statements: list[Statement]) -> Message:
        schema = self._whole
        for statement in statements:
            schema = self._object(schema, statement, 0)
        return schema

    def without_values(self, statement: Statement) -> list[str]:
        node = self._inlined(self._whole, 0)
        listed, required = node.get("properties"), node.get("required") or []
        if "$ref" in node or not (isinstance(listed, dict) and isinstance(required, list)):
            return []

        def has_value(name: str, rule: AnyRule | None) -> bool:
            if isinstance(rule, ArgumentRule):
                rule = replace(rule, optional=False)
            elif name not in required:
                return True
            return rule is not None and self._member(listed[name], rule, 1) is not None

        return [name for name in listed if not has_value(name, rule_for(statement, name))]

    def _detached(self, node: Any, *, is_root: bool = False) -> Any:
        """A reference to a property, as zod makes them, leads to a copy of it among the `$defs`."""
        if isinstance(node, list):
            return list(map(self._detached, node))
        if not isinstance(node, dict):
            return node
        if node.keys() & _NOT_LOCAL or ("$id" in node and not is_root):
            raise _TooIntricateError
        copy: Message = {}
        for key, value in node.items():
            if key in _BY_NAME and isinstance(value, dict):
                copy[key] = {name: self._detached(each) for name, each in value.items()}
            else:
                copy[key] = value if key in _DATA else self._detached(value)
        if "$ref" in node:
            _resolved(self._given, reference := node["$ref"])
            if "".join(reference.split("/")[1:2]) not in _DEFINITIONS:
                self._step(0)
                name = self._moved.setdefault(reference, f"capneg{len(self._moved)}")
                copy["$ref"] = f"#/$defs/{name}"
        return copy

    def _step(self, depth: int) -> None:
        if depth > _DEEPEST or next(self._steps) > _MOST_STEPS:
            raise _TooIntricateError

    def _inlined(self, node: Message, depth: int) -> Message:
        """Drafts differ on keywords beside a `$ref`, so one that has any is left in place."""
        self._step(depth)
        if "$ref" in node:
            rest, target = _without(node, "$ref"), _resolved(self._whole, node["$ref"])
        elif isinstance(parts := node.get("allOf"), list) and len(parts) == 1:
            rest, target = _without(node, "allOf"), parts[0]
        else:
            return node
        if not isinstance(target, dict) or not all(
            key in _BESIDE_A_REFERENCE or (key == "type" and value == target.get(key))
            for key, value in rest.items()
        ):
            return node
        return self._inlined(target | rest, depth + 1)

    def _object(self, given: Message, statement: Statement, depth: int) -> Message:
        node = dict(self._inlined(given, depth))
        if "$ref" in node:
            return node
        # Not `oneOf`: a value that met two of its alternatives could come to meet just one.
        for key in ("allOf", "anyOf"):
            if isinstance(node.get(key), list):
                node[key] = [
                    self._object(each, statement, depth + 1) if isinstance(each, dict) else each
                    for each in node[key]
                ]
        listed, required = node.get("properties"), node.get("required") or []
        if not (isinstance(listed, dict) and isinstance(required, list)):
            return node
        is_closed = node.get("additionalProperties") is False
        can_close = OTHERS not in statement and statement.keys() <= listed.keys()
        can_drop = (is_closed or can_close) and "patternProperties" not in node
        node["properties"] = properties = {}
        for name, member in listed.items():
            rule = rule_for(statement, name)
            kept = None if rule is None else self._member(member, rule, depth + 1)
            if kept is not None or name in required or not can_drop:
                properties[name] = member if kept is None else kept
        if can_drop:
            node["additionalProperties"] = False
        needed = [n for n in properties if is_required(statement.get(n)) and n not in required]
        return node | {"required": [*required, *needed]} if needed else node

    def _member(self, node: Any, rule: AnyRule, depth: int) -> Any:
        """None if no value is left."""
        if rule == "any":
            return node
        for part in rule.parts if isinstance(rule, ArgumentRule) else [None]:
            node = self._value(node, part, depth, may_be_empty=not is_required(rule))
        return node

    def _value(
        self, given: Any, rule: ArgumentRule | None, depth: int, *, may_be_empty: bool
    ) -> Any:
        """With no rule, only what counts as left out passes: null, or an empty list."""
        if not isinstance(given, dict):
            return given
        node = dict(self._inlined(given, depth))
        if "$ref" in node:
            return node
        if "default" in node and not _passes(node["default"], rule, may_be_empty):
            del node["default"]
        if isinstance(node.get("anyOf"), list):
            kept = (
                self._value(n, rule, depth + 1, may_be_empty=may_be_empty) for n in node["anyOf"]
            )
            node["anyOf"] = [each for each in kept if each is not None]
            return node if node["anyOf"] else None
        if "const" in node or isinstance(node.get("enum"), list):
            return _with_choices_left(node, rule, may_be_empty)
        stated = node.get("type", [])
        types = [stated] if isinstance(stated, str) else stated
        if not isinstance(types, list):
            return node
        kinds = ["array", *["null"] * may_be_empty, *_kinds(rule)]
        types = [each for each in types if each in kinds]
        if "array" in types and not self._narrow_items(node, rule, depth, may_be_empty):
            types.remove("array")
        if stated and not types:
            return None
        if stated:
            node["type"] = stated if isinstance(stated, str) else types
        if rule and rule.fields is not None and "object" in (types or ["object"]):
            return self._object(node, rule.fields, depth)
        return _bounded(node, rule, types) if rule else node

    def _narrow_items(
        self, node: Message, rule: ArgumentRule | None, depth: int, may_be_empty: bool
    ) -> bool:
        """In place. False if no list is left."""
        if not may_be_empty and not node.get("minItems"):
            node["minItems"] = 1
        if "prefixItems" in node or not isinstance(node.get("items"), dict):
            return True
        items = self._value(node["items"], rule, depth + 1, may_be_empty=False)
        node |= {"maxItems": 0} if items is None else {"items": items}
        return items is not None or may_be_empty


def _kinds(rule: ArgumentRule | None) -> Iterator[str]:
    """The types of the values that may pass, other than lists."""
    if rule is None:
        return
    if rule.one_of:
        for value in rule.one_of:
            yield from _types_of(value)
    elif rule.min is not None or rule.max is not None:
        yield from _types_of(0)
    elif rule.fields is not None:
        yield "object"
    elif rule.all_of:
        yield from ("boolean", "integer", "number", "object", "string")
    else:
        yield "string"


def _types_of(value: object) -> tuple[str, ...]:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return ("boolean",) if isinstance(value, bool) else ("string",)
    return ("integer", "number") if value == int(value) else ("number",)


def _passes(value: object, rule: ArgumentRule | None, may_be_empty: bool) -> bool:
    if value is None or value == []:
        return may_be_empty
    return rule is not None and is_within({"": rule}, {"": value}, lambda *_: True)


def _with_choices_left(node: Message, rule: ArgumentRule | None, may_be_empty: bool) -> Any:
    if "const" in node:
        return node if _passes(node["const"], rule, may_be_empty) else None
    left = [each for each in node["enum"] if _passes(each, rule, may_be_empty)]
    if len(left) == len(node["enum"]):
        return node
    # Such keys as `enumNames` label the choices by their places.
    labels = [key for key in node if "enum" in key.lower()]
    return _without(node, *labels) | {"enum": left} if left else None


def _bounded(node: Message, rule: ArgumentRule, types: list[str]) -> Message:
    """With no `types`, any may come. A bound holds only for its own type, and `enum` for all."""
    if rule.one_of and types and "array" not in types:
        choices = [each for each in rule.one_of if not set(_types_of(each)).isdisjoint(types)]
        node["enum"] = [*choices, *[None] * ("null" in types or node.get("nullable") is True)]
    bounds: list[tuple[str, Any]] = []
    if (rule.min, rule.max) != (None, None) and (not types or {"integer", "number"} & {*types}):
        bounds += [("minimum", rule.min or 0), ("maximum", rule.max)]
    if not types or "string" in types:
        bounds.append(("maxLength", rule.max_length))
    for key, bound in bounds:
        old = node.get(key)
        is_tighter = not isinstance(old, int | float) or (
            bound is not None and (bound > old if key == "minimum" else bound < old)
        )
        if bound is not None and is_tighter:
            node[key] = bound
            # In draft 4 it is a flag on the bound that has been replaced.
            if node.get(flag := f"exclusive{key.title()}") is True:
                del node[flag]
    return node


def _resolved(whole: Message, reference: object) -> Any:
    if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
        raise _TooIntricateError
    found: Any = whole
    try:
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
    except (LookupError, TypeError, ValueError):
        raise _TooIntricateError from None
    return found


def _without(node: Any, *keys: str) -> Any:
    return {k: v for k, v in node.items() if k not in keys} if isinstance(node, dict) else node
