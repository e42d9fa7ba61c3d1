"""Check a call whose arguments may name files.

To `check_call`, `like` and `one_of` are plain text, so `/p/docs/*` passes `/p/docs/../key`. Here a
path must meet them however a tool might read it: as given, normalised, and with its links resolved.
"""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Final, NamedTuple
from urllib.parse import unquote

from capneg._paths.checker import _resolved, absolute
from capneg_schemas.arguments import ArgumentDenied, PathTest, describe_rule
from capneg_schemas.calls import Dues, check_call
from capneg_schemas.decision import Agreement, statements_for
from capneg_schemas.documents import ArgumentRule, Statement, applies_to, matches
from capneg_schemas.errors import Denied

_CLIMBS: Final = re.compile(r"(^|[/\\])\.\.([/\\]|$)")
_FILE_URL: Final = re.compile(r"(?i)file:(//(localhost)?)?(?=/)")
_MOST_PATHS: Final = 1000


class CallPaths(NamedTuple):
    bases: Mapping[str, str | None]
    """The arguments that are paths, dotted for a field, and where a relative one starts."""
    project: str | None
    """The folder that the agent works in. None if the tool does not see this disk."""


def check_call_with_paths(
    agreed: Agreement, tool: str, arguments: object, allows: PathTest, paths: CallPaths
) -> Dues | None:
    """As `check_call`. It may wait for the disk."""
    dues = check_call(agreed, tool, arguments, allows)
    for statement in statements_for(agreed, tool):
        _check(statement, arguments, paths)
    if dues and dues.needs_confirmation:
        return dues
    try:
        for rule in agreed.confirm:
            if rule.unless and applies_to(rule.tool, tool):
                _check(rule.unless, arguments, paths)
    except Denied:
        return (dues or Dues((), {}, False))._replace(needs_confirmation=True)
    return dues


def likely_paths(value: object, project: str | None, name: str = "") -> Iterator[str]:
    """The arguments that count as paths with no map: text that starts with an entry of `/` or
    of the project."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from likely_paths(each, project, f"{name}.{key}" if name else key)
    elif isinstance(value, list):
        for each in value:
            yield from likely_paths(each, project, name)
    elif isinstance(value, str) and value:
        start = re.match(r"/*[^/]*", _expanded(value))
        if (
            start
            and (start[0][:1] == "/" or project)
            and os.path.lexists(Path(project or "/", start[0]))
        ):
            yield name


def _expanded(text: str) -> str:
    """As the many tools read it that take `~/` or a `file:` URL for a path."""
    if text.startswith("~/"):
        return f"{Path.home()}{text[1:]}"
    return unquote(text[url.end() :]) if (url := _FILE_URL.match(text)) else text


def _check(statement: Statement, given: object, paths: CallPaths, within: str = "") -> None:
    """For arguments that have passed the statement as text."""
    for key, rule in statement.items():
        if isinstance(rule, str) or not isinstance(given, Mapping):
            continue
        name, values = within + key, list(_items(given.get(key)))
        is_path = name in paths.bases or any(part.path for part in rule.parts)
        texts = {each for each in values if isinstance(each, str)}
        for part in rule.parts:
            for value in values if part.fields else ():
                _check(part.fields or {}, value, paths, f"{name}.")
            if is_path and (part.like or part.one_of):
                if len(texts) > _MOST_PATHS:
                    problem = f"the argument {name!r} has over {_MOST_PATHS:,} paths"
                    raise Denied(problem, code="bad_path")
                if not all(_stays(part, each, paths.bases.get(name), paths) for each in texts):
                    raise _denied(name, "leads elsewhere by '..' or a symbolic link", rule)
            elif part.like and any(_CLIMBS.search(unquote(t)) for t in texts - {*part.like}):
                raise _denied(name, "has a '..' segment, which no '*' stands for", rule)


def _items(value: object) -> Iterator[object]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _items(each)
    else:
        yield value


def _stays(rule: ArgumentRule, path: str, base: str | None, paths: CallPaths) -> bool:
    """Whether each other reading of the path meets the rule too."""
    path = path if paths.project is None else _expanded(path)
    is_relative = not path.startswith("/")
    start, end = "./" * path.startswith("./"), "/" * path.endswith("/")

    def meets(reading: str) -> bool:
        if is_relative and _CLIMBS.search(reading):
            return reading == path and path in (*(rule.one_of or ()), *(rule.like or ()))
        spellings = {reading, reading + end, start + reading, start + reading + end}
        return all(
            any(
                matches(entry, each) if is_pattern else entry == each
                for entry in _entries(stated, paths.project)
                for each in spellings
            )
            for stated, is_pattern in ((rule.like, True), (rule.one_of, False))
            if stated
        )

    if not meets(os.path.normpath(path)):
        return False
    if paths.project is None or (is_relative and base is None):
        return True
    whole = absolute(path, base)
    places = _resolved(whole) | _resolved(os.path.normpath(whole))
    if is_relative:
        places = {os.path.relpath(each, os.path.realpath(base or "/")) for each in places}
    return all(map(meets, places))


def _entries(stated: tuple[object, ...], project: str | None) -> Iterator[str]:
    """Each as it is written, and then with the links resolved that lead to it or to the project.

    A link inside the project may have come with a checkout, so it does not move an entry.
    """
    texts = [each for each in stated if isinstance(each, str)]
    yield from texts
    if project is None:
        return
    yield from (texts := [*map(_expanded, texts)])
    top = os.path.realpath(project)
    for entry in (each for each in texts if each.startswith("/") and "\0" not in each):
        fixed = entry.partition("*")[0].rpartition("/")[0] if "*" in entry else entry.rstrip("/")
        folders = list(accumulate(fixed.split("/"), "{}/{}".format))[1:]
        inside = (
            f for f in folders if top != "/" and Path(os.path.realpath(f)).is_relative_to(top)
        )
        if (folder := next(inside, fixed)) and "*" not in (real := os.path.realpath(folder)):
            yield real + entry.removeprefix(folder)


def _denied(name: str, fault: str, rule: ArgumentRule) -> ArgumentDenied:
    return ArgumentDenied(f"the argument {name!r} {fault}: it must be {describe_rule(rule)}", name)
