"""Which argument of which tool is a path, and the check of a call's paths against the scope."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from itertools import product
from pathlib import Path
from typing import Final, Literal

from msgspec import field

from capneg._gateway.jsonrpc import Message, refuse_lookalikes
from capneg._gateway.permit import Item
from capneg._gateway.reach import Reach, absolute
from capneg._readers.files import read_text
from capneg._readers.syntax import parse
from capneg_schemas.convert import convert
from capneg_schemas.documents import ACCESSES, Part
from capneg_schemas.errors import Denied, InvalidInput

Extent = Literal["path", "tree", "history"]

_MOST_PATHS: Final = 1000


class Argument(Part, frozen=True):
    read: Extent | None = None
    write: Extent | None = None
    is_list: bool = field(default=False, name="list")
    optional: bool = False
    base: str | None = None
    filled_from: str | None = field(default=None, name="from")
    refuse: str | None = None
    follows_links: bool = True
    repository: bool = False
    revisions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not (self.read or self.write):
            raise ValueError("say what the tool does with it: give read or write")
        if self.filled_from and self.write != "tree":
            raise ValueError("from goes with write: tree")
        if self.revisions and not self.repository:
            raise ValueError("revisions goes with repository: true")
        if self.repository and (self.is_list or self.optional):
            raise ValueError("a repository is always one path")
        try:
            re.compile(self.refuse or "")
        except re.error as error:
            raise ValueError(f"refuse is no regular expression: {error}") from None


class _Match(Part, frozen=True):
    """A server of that name, or with all of those tools."""

    name: str
    tools: tuple[str, ...]


class _MapFile(Part, frozen=True):
    tools: dict[str, dict[str, Argument]]


class _ShippedMap(_MapFile, frozen=True):
    match: _Match


PathMap = Mapping[str, Mapping[str, Argument]]


def read_path_map(path: str | os.PathLike[str]) -> PathMap:
    text, source = read_text(path)
    tools = convert(parse(text, source), _MapFile, source).tools
    for tool, arguments in tools.items():
        for name, argument in arguments.items():
            for other in filter(None, (argument.base, argument.filled_from)):
                named = arguments.get(other)
                if named is None or named.is_list or named.optional or other == name:
                    problem = f"{other!r} is not another argument that is always one path"
                    raise InvalidInput(problem, source=source, field=f"tools.{tool}.{name}")
    return tools


def shipped_map(server_name: object, tools: Collection[str]) -> PathMap:
    return {
        tool: arguments
        for shipped in _shipped()
        if server_name == shipped.match.name or all(each in tools for each in shipped.match.tools)
        for tool, arguments in shipped.tools.items()
    }


def is_brief(mapped: Mapping[str, Argument], given: Message, reach: Reach) -> bool:
    """Whether `check_paths` will take less time than handing it to a thread."""
    return all(
        extent == "path"
        and not (argument.repository or argument.refuse)
        and reach.is_brief(given.get(name), access)
        for name, argument in mapped.items()
        for access in ACCESSES
        if (extent := getattr(argument, access))
    )


def check_paths(
    mapped: Mapping[str, Argument], given: Message, reach: Reach, used: list[Item]
) -> None:
    """Raise `Denied` unless each path is granted. It may wait for the disk."""
    refuse_lookalikes(given, [*mapped, *(key for a in mapped.values() for key in a.revisions)])
    paths = {name: list(_paths(name, argument, given)) for name, argument in mapped.items()}

    def place_of(name: str | None) -> str | None:
        if name is None:
            return None
        base = mapped[name].base
        return absolute(paths[name][0], paths[base][0] if base else None)

    for name, argument in mapped.items():
        for path, access in product(paths[name], ACCESSES):
            if extent := getattr(argument, access):
                used.append((access, path))
                place = absolute(path, place_of(argument.base))
                reach.check(
                    place,
                    access,
                    tree=extent == "tree",
                    history=extent == "history",
                    follows_links=argument.follows_links,
                    filled_from=place_of(argument.filled_from) if access == "write" else None,
                )
                if argument.repository:
                    staged = (
                        k for k, other in mapped.items() if other.base == name and other.write
                    )
                    reach.check_repository(
                        place,
                        access,
                        revisions=[_revision(key, given) for key in argument.revisions],
                        staging=[absolute(each, place) for key in staged for each in paths[key]],
                    )


def _revision(name: str, given: Message) -> str:
    if isinstance(value := given.get(name), str):
        return value
    raise Denied(f"the argument {name!r} must be a revision, as text", code="bad_path")


def _paths(name: str, argument: Argument, given: Message) -> Iterator[str]:
    value = given.get(name)
    if value is None and argument.optional:
        return
    # A server may decode text that is given for a list, so the types come first.
    values = value if argument.is_list else [value]
    if not (isinstance(values, list) and all(isinstance(each, str) for each in values)):
        kind = "a list of paths" if argument.is_list else "a path, as text"
        raise Denied(f"the argument {name!r} must be {kind}", code="bad_path")
    if len(values) > _MOST_PATHS:
        raise Denied(f"the argument {name!r} has over {_MOST_PATHS:,} paths", code="bad_path")
    for path in values:
        if argument.refuse and (found := re.search(argument.refuse, path)):
            cause = f"the server gives {found[0][:20]!r} a meaning of its own"
            raise Denied(f"the path {path[:200]!r} cannot be checked: {cause}", code="bad_path")
        yield path


@cache
def _shipped() -> list[_ShippedMap]:
    files = map(read_text, sorted(Path(__file__).with_name("maps").glob("*.yaml")))
    return [convert(parse(text, source), _ShippedMap, source) for text, source in files]
