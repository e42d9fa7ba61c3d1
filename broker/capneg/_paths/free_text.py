"""Whether an argument carries free text: words of the caller's own, which could name a file."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Final

_COMBINATORS: Final = ("allOf", "anyOf", "oneOf")
_PATH_WORDS: Final = re.compile(
    r"(file)?path|file(name)?|(work)?dir|director(y|ie)|folder|cwd|root"
)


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
    def is_known(self) -> bool:
        return self._whole is not None

    @property
    def names(self) -> list[str] | None:
        """Its properties, or None if it does not list them."""
        listed = [each for each in self._values("properties") if isinstance(each, dict)]
        return list(dict.fromkeys(name for each in listed for name in each)) if listed else None

    @property
    def is_open(self) -> bool:
        """Whether it invites properties that it does not list. Mere silence on them does not."""
        further = [each is not False for each in self._values("additionalProperties")]
        is_silent = not further and self.names is None
        return any(further) or any(self._values("patternProperties")) or is_silent

    @property
    def default(self) -> object:
        return next(self._values("default"), None)

    @property
    def fewest_items(self) -> object:
        return next(self._values("minItems"), 0)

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

    def item_at(self, place: int) -> "Schema":
        """Of a list, or of a tuple."""
        fixed = [each[place] for each in self._values("prefixItems") if place < len(each)]
        return Schema(self._whole, [*fixed, *self._values("items")])

    def beneath(self, keyword: str) -> "Schema":
        return Schema(self._whole, self.states(keyword))

    def states(self, keyword: str) -> list[Any]:
        """Its value in each alternative that has it."""
        return list(self._values(keyword))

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
    """The names of the arguments that carry it, or whose choice or default may be a path."""
    listed = schema.names or ()
    for name, value in arguments.items():
        is_named = name in listed or re.fullmatch(r"[A-Za-z_][\w-]*", name)
        is_empty_path = value == [] and is_named_as_path(name)
        if not is_named or is_empty_path or _is_free(name, value, schema.member(name)):
            yield name
    for name in listed:
        if arguments.get(name) in (None, []) and _defaults_to_path(name, arguments, schema):
            yield name


def _defaults_to_path(name: str, arguments: Mapping[str, object], schema: Schema) -> bool:
    """A server that is given no path commonly takes its working directory."""
    member = schema.member(name)
    is_accepted = name in arguments or not schema.requires(name)
    is_path = is_named_as_path(name) and member.may_be_text
    return (is_path and is_accepted) or may_be_path(name, member.default)


def may_be_path(name: str, value: object) -> bool:
    """For a value that the server has chosen itself, such as a default."""
    if isinstance(value, dict):
        return any(may_be_path(str(key), each) for key, each in value.items())
    if isinstance(value, list):
        return any(may_be_path(name, each) for each in value)
    return isinstance(value, str) and bool(is_named_as_path(name) or re.search(r"[/.~]", value))


def is_named_as_path(name: str) -> bool:
    last = words_of(name)[-1:]
    return any(_PATH_WORDS.fullmatch(word.removesuffix("s")) for word in last)


def words_of(name: str) -> list[str]:
    return [word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _is_free(name: str, value: object, schema: Schema) -> bool:
    if isinstance(value, str):
        return value not in schema.choices or may_be_path(name, value)
    if isinstance(value, list):
        item = schema.item()
        return any(_is_free(name, each, item) for each in value)
    if isinstance(value, dict):
        return not value.keys() <= set(schema.names or ()) or any(with_free_text(value, schema))
    return False


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value is not None else []
