"""Whether an argument carries free text: words of the caller's own, which could name a file."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Final

_COMBINATORS: Final = ("allOf", "anyOf", "oneOf")
_PATH_STARTS: Final = ("/", "~", ".")


class Schema:
    """A part of a tool's JSON Schema, with all its alternatives. It may be missing or malformed."""

    def __init__(self, whole: object, parts: list[Any] | None = None) -> None:
        self._whole = whole
        self._parts: list[dict[str, Any]] = []
        waiting, seen = [whole] if parts is None else list(parts), set()
        while waiting:
            if isinstance(part := waiting.pop(), dict) and id(part) not in seen:
                seen.add(id(part))
                self._parts.append(part)
                waiting += [each for key in _COMBINATORS for each in _as_list(part.get(key))]
                waiting.append(self._resolve(part.get("$ref")))

    @property
    def names(self) -> list[str] | None:
        """Its properties, or None if it does not list them."""
        listed = [each for each in self._values("properties") if isinstance(each, dict)]
        return list(dict.fromkeys(name for each in listed for name in each)) if listed else None

    @property
    def default(self) -> object:
        return next(self._values("default"), None)

    @property
    def types(self) -> set[str]:
        return {str(name) for each in self._values("type") for name in _as_list(each)} - {"null"}

    @property
    def choices(self) -> list[Any]:
        return [*self._values("const"), *(c for e in self._values("enum") for c in _as_list(e))]

    @property
    def description(self) -> str:
        return str(next(self._values("description"), ""))

    @property
    def may_be_text(self) -> bool:
        """Whether it allows more than numbers and truth values."""
        return not (self.types and self.types <= {"boolean", "integer", "number"})

    def requires(self, name: str) -> bool:
        return any(name in _as_list(each) for each in self._values("required"))

    def member(self, name: str) -> "Schema":
        listed = (each for each in self._values("properties") if isinstance(each, dict))
        return Schema(self._whole, [each.get(name) for each in listed])

    def item(self) -> "Schema":
        return Schema(self._whole, list(self._values("items")))

    def _values(self, key: str) -> Iterator[Any]:
        return (part[key] for part in self._parts if key in part)

    def _resolve(self, reference: object) -> object:
        if not (isinstance(reference, str) and reference.startswith("#")):
            return None
        found = self._whole
        for step in reference.split("/")[1:]:
            found = found.get(step) if isinstance(found, dict) else None
        return found


def schemas_of(listings: Iterable[list[Any]]) -> dict[str, list[Schema]]:
    """By tool. A server may word one differently for different clients."""
    schemas: dict[str, list[Schema]] = {}
    for tool in (tool for listing in listings for tool in listing if isinstance(tool, dict)):
        schemas.setdefault(str(tool.get("name")), []).append(Schema(tool.get("inputSchema")))
    return schemas


def with_free_text(arguments: Mapping[str, object], schema: Schema) -> Iterator[str]:
    """The names of the arguments that carry it. A default that looks like a path counts."""
    listed = schema.names or ()
    for name, value in arguments.items():
        is_named = name in listed or re.fullmatch(r"[A-Za-z_][\w-]*", name)
        if not is_named or _is_free(value, schema, name):
            yield name
    for name in listed:
        if arguments.get(name) is None and _looks_like_path(schema.member(name).default):
            yield name


def _is_free(value: object, parent: Schema, name: str) -> bool:
    return isinstance(value, str | list | dict) and _holds_text(value, parent.member(name))


def _holds_text(value: object, schema: Schema) -> bool:
    if isinstance(value, str):
        return _looks_like_path(value) or value not in ("", *schema.choices)
    if isinstance(value, list):
        item = schema.item()
        return any(_holds_text(each, item) for each in value)
    if isinstance(value, dict):
        listed = schema.names or ()
        return any(key not in listed or _is_free(value[key], schema, key) for key in value)
    return False


def _looks_like_path(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_looks_like_path, value))
    return isinstance(value, str) and value.startswith(_PATH_STARTS)


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value is not None else []
