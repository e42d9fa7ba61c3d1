"""What the audit may know of a call's arguments: a statement that the call passes.

It has names, truth values and classes of size, and the origin or the mail domain of an argument
that is meant to have one. Any other text in it is the grant's or the tool schema's own, and never
the caller's. Being a statement, it can be compared with a policy's, and `join` makes one that
passes several calls.
"""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any, Final

from capneg_schemas.decision import Agreement, statements_for
from capneg_schemas.documents import OTHERS, ArgumentRule
from capneg_schemas.values import CommandSet, command_entry, parse_address, parse_command, parse_url

Shape = dict[str, Any]
"""A statement, as JSON data."""

LIST_KEYS: Final = ("one_of", "url", "email", "command")

_MOST_NAMES: Final = 32
_MOST_VALUES: Final = 64
_MOST_ENTRIES: Final = 16
_MOST_CHOICES: Final = 256
_LONGEST_SHAPE: Final = 1000
_LONGEST_PARSED: Final = 8192
_MOST_HELD: Final = 1024
"""Characters of a call that may wait in a queue."""
_LARGEST: Final = 10**15
_IMMUTABLE: Final = frozenset((bool, float, type(None)))
_PORTS: Final = {"http": 80, "https": 443, "ws": 80, "wss": 443}

_PARAMETER: Final = re.compile(r"[a-z]{1,14}(?:_[a-z]{1,14}|[A-Z][a-z]{1,13}){0,3}")
_FOR_A_SECRET: Final = re.compile(r"(?i)pass|pwd|secret|token|key|credential|auth(?!or)|webhook")
_LAST_WORD: Final = re.compile(r"(?:[A-Z]?[a-z]+|[A-Z]+s?)(?=[\d_]*$)")
_NAMES: Final = {
    "url": re.compile(r"(?:ur[il]|link|href|endpoint|origin|(?:web)?site)s?|address(?:es)?"),
    "email": re.compile(r"to|from|b?cc|(?:e?mail|recipient|sender|attendee)s?|address(?:es)?"),
}
"""By its last word, as `email_body` is no address."""
_FORMATS: Final = {
    "url": ("uri", "url", "iri", "uri-reference", "iri-reference"),
    "email": ("email", "idn-email"),
}
_DOMAIN: Final = re.compile(r"(?:[^.]+\.)+[a-z]{2,12}")
_UP_TO_A_TOKEN: Final = re.compile(r"(?:.*\.)?(?:[^.]{25,}|(?=[^.]*\d)[^.]{12,})(?:\.|$)")
"""A host, up to its last label that is long enough to be a token."""


class CallShape:
    """An item of a call's record, worked out by `str` so that a check need not wait for it.

    Arguments that could change meanwhile, or are too large to keep, are worked out at once.
    """

    __slots__ = ("_call", "_text")

    def __init__(
        self, agreed: Agreement, tool: str, arguments: Mapping[Any, object], schema: object = None
    ) -> None:
        self._text: str | None = None
        held = _small_copy(arguments)
        self._call = None if held is None else (agreed, tool, held, schema)
        if held is None:
            self._text = _text_of(agreed, tool, arguments, schema)

    def __str__(self) -> str:
        return _text_of(*self._call) if self._call else self._text or ""


def _small_copy(arguments: Mapping[Any, Any]) -> dict[str, object] | None:
    if type(arguments) is not dict or len(arguments) > _MOST_NAMES:
        return None
    held, size = arguments.copy(), 0
    for name, value in held.items():
        kind = type(value)
        if type(name) is not str:
            return None
        if kind is str:
            size += len(value)
        elif not (-_LARGEST < value < _LARGEST if kind is int else kind in _IMMUTABLE):
            return None
        size += len(name)
    return held if size <= _MOST_HELD else None


def _text_of(agreed: Agreement, tool: str, arguments: Mapping[Any, object], schema: object) -> str:
    # The caller's own types can raise anything, which must end neither the check nor the log.
    with contextlib.suppress(Exception):
        text = json.dumps(_shape(agreed, tool, arguments, schema), separators=(",", ":"))
        if len(text) <= _LONGEST_SHAPE:
            return text
    return json.dumps({OTHERS: "any"})


def _shape(agreed: Agreement, tool: str, arguments: Mapping[Any, object], schema: object) -> Shape:
    if len(arguments) > _MOST_NAMES:
        return {OTHERS: "any"}
    statements = statements_for(agreed, tool)
    declared = _member(schema, "properties")
    shape: Shape = {}
    # A gateway holds the default of an argument that is left out to its rule.
    defaults = {
        name: default
        for name in islice(declared, _MOST_CHOICES)
        if arguments.get(name) in (None, [])
        and (default := _member(declared, name).get("default")) is not None
    }
    for name, value in {**arguments, **defaults}.items():
        stated = [each[name] for each in statements if name in each]
        is_known = stated or (_is_parameter(name) if schema is None else name in declared)
        if is_known and name.isprintable() and name == name.strip() and "*" not in name and name:
            rules = [p for rule in stated if isinstance(rule, ArgumentRule) for p in rule.parts]
            shape[name] = _rule_of(name, value, rules, _member(declared, name))
            if name in defaults and isinstance(shape[name], dict):
                shape[name]["optional"] = True
        else:
            shape[OTHERS] = "any"
    return _without_lookalikes(shape, {*shape, *arguments})


def _without_lookalikes(shape: Shape, names: Iterable[object]) -> Shape:
    """A statement that restricts `url` denies a call that has `URL`."""
    folded = Counter(name[:200].upper().casefold() for name in names if isinstance(name, str))
    return {
        name: "any" if folded[name[:200].upper().casefold()] > 1 else shape[name]
        for name in sorted(shape)
    }


def _is_parameter(name: object) -> bool:
    """With no schema to go by: a few short words, as a programmer names one and no header is."""
    return isinstance(name, str) and len(name) <= 32 and _PARAMETER.fullmatch(name) is not None


def _member(schema: object, key: str) -> dict[str, Any]:
    found = schema.get(key) if isinstance(schema, dict) else None
    return found if isinstance(found, dict) else {}


def _rule_of(name: str, value: object, rules: Sequence[ArgumentRule], schema: Shape) -> Any:
    values = value if isinstance(value, list | tuple) else [value]
    if value is None or not values:
        return "absent"
    if len(values) > _MOST_VALUES or _FOR_A_SECRET.search(name):
        return "any"
    enums = (schema.get("enum"), _member(schema, "items").get("enum"))
    lists = [*(rule.one_of or () for rule in rules), *(e for e in enums if isinstance(e, list))]
    choices = [choice for each in lists for choice in islice(each, _MOST_CHOICES)]
    commands = [entry for rule in rules for entry in islice(rule.command or (), _MOST_CHOICES)]
    kinds = [kind for kind in _NAMES if _is_meant_as(kind, name, rules, schema)]
    keys = [_keys_of(each, choices, commands, kinds) for each in values]
    return (_either(keys) if len(keys) > 1 else keys[0]) or "any"


def _is_meant_as(kind: str, name: str, rules: Sequence[ArgumentRule], schema: Shape) -> bool:
    """The value itself is no sign: a typed password can look like an address."""
    word = _LAST_WORD.search(name[-32:])
    return (
        any(getattr(rule, kind) for rule in rules)
        or bool(word and _NAMES[kind].fullmatch(word[0].lower()))
        or _has_format(schema, _FORMATS[kind])
    )


def _has_format(schema: object, formats: Sequence[str], depth: int = 3) -> bool:
    """In the items of a list too, and in the `anyOf` that makes an argument optional."""
    if not (depth and isinstance(schema, dict)):
        return False
    branches = found[:4] if isinstance(found := schema.get("anyOf"), list) else []
    return schema.get("format") in formats or any(
        _has_format(each, formats, depth - 1) for each in (schema.get("items"), *branches)
    )


def _keys_of(
    value: object, choices: Sequence[object], commands: Sequence[str], kinds: Container[str]
) -> Shape:
    if isinstance(value, bool):
        return {"one_of": [value]}
    if isinstance(value, Mapping):
        return {"fields": {OTHERS: "any"}}
    if isinstance(value, str):
        if value[:_MOST_HELD].lstrip().startswith(("[", "{")):
            return {}  # A gateway lets JSON in text pass no rule but `any`.
        keys = {"max_length": _class_of(len(value), 16, 4)}
        keys |= _parsed(value, commands, kinds) if len(value) <= _LONGEST_PARSED else {}
    elif isinstance(value, int | float | Decimal) and -_LARGEST <= value <= _LARGEST:
        top = _class_of(max(value, -value), 1, 10)
        keys = {"min": top // 10, "max": top} if value >= 0 else {"min": -top, "max": -(top // 10)}
    else:
        return {}
    listed = [each for each in choices if each == value and _is_plain(each)]
    return keys | {"one_of": listed[:1]} if listed else keys


def _is_plain(choice: object) -> bool:
    """Whether a document could state it as it is."""
    if isinstance(choice, str):
        return choice.isprintable() and choice == choice.strip() != ""
    return not isinstance(choice, bool)


def _class_of(size: float | Decimal, top: int, factor: int) -> int:
    while top < size:
        top *= factor
    return top


def _parsed(text: str, commands: Sequence[str], kinds: Container[str]) -> Shape:
    with contextlib.suppress(ValueError):
        if commands:
            command = parse_command(text)
            entries = [each for each in commands if CommandSet([each]).includes(command)]
            return {"command": [max(entries, key=lambda each: len(command_entry(each).words))]}
        if "url" in kinds and "://" in text[:8]:
            scheme, host, port, _ = parse_url(text)
            if token := _UP_TO_A_TOKEN.match(host):
                host = f"*.{host[token.end() :]}"
            if scheme in _PORTS and not (token and not _DOMAIN.fullmatch(host[2:])):
                return {
                    "url": [f"{scheme}://{host}{'' if port == _PORTS[scheme] else f':{port}'}/"]
                }
        elif "email" in kinds and "@" in text:
            domain = parse_address(text).domain
            if _DOMAIN.fullmatch(domain) and not _UP_TO_A_TOKEN.match(domain):
                return {"email": [f"*@{domain}"]}
    return {}


def join(first: Shape, second: Shape) -> Shape:
    """A shape that passes the calls of both."""
    joined: Shape = {}
    for name in sorted(first.keys() | second.keys()):
        rules: list[Any] = [each.get(name, each.get(OTHERS, "absent")) for each in (first, second)]
        tests = [rule for rule in rules if rule != "absent"]
        if not tests:
            joined[name] = "absent"
        elif "any" in tests or not (keys := _either(tests)):
            joined[name] = "any"
        else:
            is_optional = len(tests) == 1 or any("optional" in rule for rule in tests)
            joined[name] = keys | {"optional": True} if is_optional else keys
    return _without_lookalikes(joined, joined)


def _either(rules: Sequence[Shape]) -> Shape:
    """The keys that all have, each wide enough for all."""
    keys: Shape = {}
    for key in (key for key in rules[0] if all(key in rule for rule in rules)):
        stated = [rule[key] for rule in rules]
        if key in LIST_KEYS and len(entries := _union(stated)) <= _MOST_ENTRIES:
            keys[key] = entries
        elif key in ("min", "max", "max_length"):
            keys[key] = min(stated) if key == "min" else max(stated)
        elif key == "fields":
            keys[key] = {OTHERS: "any"}
    return keys


def _union(lists: Iterable[list[object]]) -> list[object]:
    """By the JSON, as in Python `True == 1`."""
    found = {json.dumps(entry): entry for entries in lists for entry in entries}
    return [found[key] for key in sorted(found)]
