"""The arguments of `capneg call`. The tool's schema gives a value its type, never its looks."""

from collections.abc import Iterator
from typing import Any

from capneg._client import KEYWORDS
from capneg._paths import Schema
from capneg._readers import parse_json_file, read_text
from capneg_schemas.errors import InvalidInput
from capneg_schemas.scopes import escape


class TypedArguments:
    """All that can be refused without the schema is refused at once, before any negotiation."""

    def __init__(self, pairs: list[str], whole: str | None) -> None:
        self._values: dict[str, Any] = {}
        self._texts: dict[str, str] = {}
        if whole is not None:
            text = read_text(whole)[0] if whole == "-" else whole
            self._values = parse_json_file(text, "--arguments", float)
            if not isinstance(self._values, dict):
                raise InvalidInput("must be a JSON object", field="--arguments", code="usage")
        for pair in pairs:
            key, equals, value = pair.partition("=")
            name = key.removesuffix(":")
            if not (name and equals) or pair.startswith("{"):
                problem = f"{pair[:80]!r} is not NAME=VALUE; give an object with --arguments"
                raise InvalidInput(problem, code="usage")
            if name in self._values or name in self._texts:
                raise InvalidInput("is given twice", field=name, code="usage")
            if name == key:
                self._texts[name] = value
            else:
                self._values[name] = parse_json_file(value, name, float)

    def read(self, schema: dict[str, Any]) -> dict[str, Any]:
        root = Schema(schema)
        read = {name: _typed(name, text, root.member(name)) for name, text in self._texts.items()}
        return self._values | read


def _typed(name: str, text: str, schema: Schema) -> object:
    if text in schema.choices or "string" in schema.types:
        return text
    if not (schema.types or any(not isinstance(each, str) for each in schema.choices)):
        return text
    try:
        return parse_json_file(text, name, float)
    except InvalidInput:
        wanted = " or ".join(sorted(schema.types)) or "one of its choices"
        raise InvalidInput(
            f"{text[:80]!r} is not JSON, and it takes {wanted}", field=name
        ) from None


def scope_for(schema: dict[str, Any], given: dict[str, Any]) -> dict[str, list[str]]:
    """The paths that the call names, or has as defaults, each with all that may be beneath it."""
    root = Schema(schema)
    received = {name: root.member(name).default for name in root.names or ()} | given
    scope: dict[str, list[str]] = {}
    for access in ("read", "write"):
        for path in _marked(received, root, KEYWORDS[access]):
            if path.startswith("/") and ".." not in path.split("/"):
                pattern = escape(
                    "/".join(each for each in path.split("/") if each not in ("", "."))
                )
                scope.setdefault(access, []).append(f"/{pattern}/**" if pattern else "/**")
    return scope


def _marked(value: object, schema: Schema, keyword: str, is_marked: bool = False) -> Iterator[str]:
    is_marked = is_marked or bool(schema.states(keyword))
    if isinstance(value, str) and is_marked:
        yield value
    elif isinstance(value, list):
        for place, each in enumerate(value):
            yield from _marked(each, schema.item_at(place), keyword, is_marked)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from _marked(each, schema.member(key), keyword, is_marked)
