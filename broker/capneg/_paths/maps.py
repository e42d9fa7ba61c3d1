"""A path map: which arguments of a server's tools and prompts are paths, and which are not."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Final, Literal, get_args

from msgspec import field

from capneg._paths.free_text import Schema
from capneg._readers import parse, read_text
from capneg_schemas.documents import Part, Prepare, convert
from capneg_schemas.errors import InvalidInput

Extent = Literal["path", "names", "tree", "history"]
Guess = Literal["prose", "repo-path", "no-path", "maybe-path"]
"""How likely a text is to name a file after all, from least to most."""
GitCommand = Literal[
    "status", "diff", "diff --cached", "show", "add", "commit", "reset", "branch", "checkout"
]

_REVISIONS: Final = {"diff": (0, 1, 2), "diff --cached": (0, 1), "show": (1,), "checkout": (1,)}

TEXT: Final = "text"
"""Stands for an argument that names no file."""
CWD: Final = "cwd"
ASK_TOOL: Final = "tool:"
"""What a path can be relative to, besides a folder: the server's own, or what a tool answers."""


class Argument(Part, frozen=True):
    """A path; or `text`; or, with `fields`, an object or a list of objects that holds paths."""

    text: bool = False
    guess: Guess | None = None
    read: Extent | None = None
    write: Literal["path", "folder", "tree", "history"] | None = None
    is_list: bool = field(default=False, name="list")
    optional: bool = False
    base: str | None = None
    relative_to: str | None = None
    matching: str | None = None
    excluding: str | None = None
    excludes_anywhere: bool = False
    filled_from: str | None = field(default=None, name="from")
    content: str | None = None
    edits: str | None = None
    staged: bool = False
    refuse: str | None = None
    follows_links: bool = True
    repository: bool = False
    revisions: tuple[str, ...] = ()
    runs: GitCommand | None = None
    fields: "Entry" = {}

    def __post_init__(self) -> None:
        if bool(self.read or self.write) + self.text + bool(self.fields) != 1:
            raise ValueError("say what the tool does with it: give read or write, fields, or text")
        if (self.refuse and self.text) or (self.guess and not self.text):
            raise ValueError("refuse goes with a path, and guess with text")
        if self.filled_from and self.write != "tree":
            raise ValueError("from goes with write: tree")
        if (self.content or self.edits) and (self.write != "path" or self.is_list):
            raise ValueError("content and edits go with write: path, for one path")
        if self.staged and not self.base:
            raise ValueError("staged goes with base, which names the repository")
        if self.revisions and not self.repository:
            raise ValueError("revisions goes with repository: true")
        if self.runs and not self.repository:
            raise ValueError("runs goes with repository: true")
        if self.runs and len(self.revisions) not in _REVISIONS.get(self.runs, (0,)):
            raise ValueError(f"runs: {self.runs} takes another number of revisions")
        if self.repository and not self.is_one_path:
            raise ValueError("a repository is always one path")
        self._check_places()
        try:
            re.compile(self.refuse or "")
        except (re.error, OverflowError) as error:
            raise ValueError(f"refuse is no regular expression: {error}") from None

    def _check_places(self) -> None:
        if (self.matching or self.excluding) and self.read != "names":
            raise ValueError("matching and excluding go with read: names")
        if self.excludes_anywhere and not self.excluding:
            raise ValueError("excludes_anywhere goes with excluding")
        if self.relative_to is None:
            return
        if self.base or not (self.read or self.write):
            raise ValueError("relative_to goes with read or write, and not with base")
        if not re.fullmatch(rf"{CWD}|{ASK_TOOL}.+|/.*", self.relative_to):
            raise ValueError(f"relative_to is an absolute path, {CWD} or {ASK_TOOL}NAME")

    @property
    def is_one_path(self) -> bool:
        return bool(self.read or self.write) and not (self.is_list or self.optional)


TEXTS: Final = {TEXT: Argument(text=True)} | {
    guess: Argument(text=True, guess=guess) for guess in get_args(Guess)
}
"""The kinds of text. The stricter ones are for an argument that is only thought to name no file."""


def _text_or_keys(value: object) -> object:
    if isinstance(value, str) and (kind := TEXTS.get(value)):
        return {TEXT: True} | ({"guess": kind.guess} if kind.guess else {})
    if value is None or isinstance(value, str):
        raise ValueError(f"say what it is: {TEXT}, or a path such as {{read: path}}")
    return value


Entry = Annotated[
    dict[str, Annotated[Argument, Prepare(_text_or_keys)]],
    Prepare(lambda value: {} if value is None else value),
]
"""The arguments of one tool or prompt."""


class PathMap(Part, frozen=True):
    """`resources` are the starts of the URIs that name no file."""

    tools: dict[str, Entry] = {}
    prompts: dict[str, Entry] = {}
    resources: tuple[str, ...] = ()
    others: Literal["denied", "text"] = "denied"
    """What an argument or a resource is that the map leaves out, unless it is named like a path."""


class _Match(Part, frozen=True):
    """A server of that name, or with all of those tools."""

    name: str
    tools: tuple[str, ...]


class _ShippedMap(Part, frozen=True):
    match: _Match
    tools: dict[str, Entry]


def read_path_map(path: str | os.PathLike[str]) -> PathMap:
    text, source = read_text(path)
    found = convert(parse(text, source), PathMap, source)
    for kind, entries in (("tools", found.tools), ("prompts", found.prompts)):
        for name, entry in entries.items():
            _check_references(entry, source, f"{kind}.{name}")
    for start in found.resources:
        if not re.match(r"(?!file:)[a-z][a-z0-9+.-]*:", start, re.IGNORECASE):
            problem = f"{start[:80]!r} must start with a scheme other than file:, such as 'notes:'"
            raise InvalidInput(problem, source=source, field="resources")
    return found


def shipped_map(server_name: object, tools: Collection[str]) -> dict[str, Entry]:
    return {
        tool: entry
        for shipped in _shipped()
        if server_name == shipped.match.name or all(each in tools for each in shipped.match.tools)
        for tool, entry in shipped.tools.items()
    }


def shipped_entries() -> dict[str, Entry]:
    """Of every built-in map, for a caller that cannot tell which server it is."""
    return {tool: entry for shipped in _shipped() for tool, entry in shipped.tools.items()}


def path_arguments(entry: Entry) -> dict[str, Argument]:
    return {name: argument for name, argument in entry.items() if not argument.text}


def named_by(entry: Entry) -> set[str]:
    """The arguments that the entry accounts for."""
    others = (
        (*each.revisions, each.content, each.edits, each.matching, each.excluding)
        for each in path_arguments(entry).values()
    )
    return {*entry, *(name for names in others for name in names if name)}


def lacks_text(entry: Entry, schema: Schema) -> bool:
    """Whether the schema has an argument for free text that the entry does not account for."""
    members = map(schema.member, set(schema.names or ()) - named_by(entry))
    return any(member.may_be_text and not member.choices for member in members)


def check_fit(tools: Mapping[str, Entry], schemas: Mapping[str, list[Schema]], source: str) -> None:
    """Raise `InvalidInput` for an argument that is in none of its tool's schemas."""
    for tool in tools.keys() & schemas.keys():
        for where, problem in _misfits(tools[tool], schemas[tool], f"tools.{tool}"):
            raise InvalidInput(problem, source=source, field=where)


def _misfits(entry: Entry, schemas: list[Schema], where: str) -> Iterator[tuple[str, str]]:
    if any(schema.names is None for schema in schemas):
        return
    known = {name for schema in schemas for name in schema.names or ()}
    for name in sorted(named_by(entry) - known):
        theirs = ", ".join(sorted(known))[:300] or "none"
        yield where, f"the server knows no argument {name!r} here; it has: {theirs}"
    for name, argument in path_arguments(entry).items():
        if argument.fields:
            inner = [objects_in(schema.member(name)) for schema in schemas]
            yield from _misfits(argument.fields, inner, f"{where}.{name}.fields")


def objects_in(schema: Schema) -> Schema:
    """That of the objects in an argument which is one, or a list of them."""
    return schema if schema.names is not None else schema.item()


def _check_references(entry: Entry, source: str, where: str) -> None:
    arguments = path_arguments(entry)
    for name, argument in arguments.items():
        for other in filter(None, (argument.base, argument.filled_from)):
            named = arguments.get(other)
            if named is None or not named.is_one_path or other == name:
                problem = f"{other!r} is not another argument that is always one path"
                raise InvalidInput(problem, source=source, field=f"{where}.{name}")
        if argument.staged and not arguments[argument.base or ""].repository:
            problem = "staged needs a base with repository: true"
            raise InvalidInput(problem, source=source, field=f"{where}.{name}")
        _check_references(argument.fields, source, f"{where}.{name}.fields")


@cache
def _shipped() -> list[_ShippedMap]:
    files = map(read_text, sorted(Path(__file__).with_name("shipped").glob("*.yaml")))
    return [convert(parse(text, source), _ShippedMap, source) for text, source in files]
