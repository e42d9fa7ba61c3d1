"""Check the arguments of a call to an MCP server, by its entry in a path map."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Final

from capneg._paths.checker import absolute
from capneg._paths.files import Files
from capneg._paths.free_text import Schema, with_free_text
from capneg._paths.git_tools import check_git_settings, check_git_tool, refuse_pathspecs
from capneg._paths.instructions import text_on_disk
from capneg._paths.maps import Argument, Entry, named_by, objects_in, path_arguments
from capneg._paths.search import Listing
from capneg_schemas.documents import ACCESSES, Access
from capneg_schemas.errors import Denied

_MOST_PATHS: Final = 1000

Given = Mapping[str, object]
Used = list[tuple[str, object]]
"""Each access and its path, for the audit."""


def unmapped(entry: Entry, given: Given, schema: Schema) -> Iterator[str]:
    """The arguments that carry free text, and that the entry does not account for."""
    named = named_by(entry)
    yield from (name for name in with_free_text(given, schema) if name not in named)
    for name, fields, member in _objects(entry, given, schema):
        inner = unmapped(fields, member, objects_in(schema.member(name)))
        yield from (f"{name}.{each}" for each in inner)


def unmapped_denial(what: str, remedy: str) -> Denied:
    problem = (
        f"the grant restricts paths, and no map says whether {what} names a file. "
        f"Whoever runs capneg can {remedy}"
    )
    return Denied(problem, code="unmapped")


def relative_paths(entry: Entry, given: Given, schema: Schema) -> set[str]:
    """What the paths of the call that are not absolute are `relative_to`."""
    starts = {
        argument.relative_to
        for name, argument in path_arguments(entry).items()
        if argument.relative_to
        and not all(
            path.startswith("/") for path in _paths(name, argument, given.get(name), schema)
        )
    }
    for name, fields, member in _objects(entry, given, schema):
        starts |= relative_paths(fields, member, objects_in(schema.member(name)))
    return starts


def make_absolute(
    entry: Entry, given: Given, schema: Schema, folders: Mapping[str, str], home: str | None
) -> dict[str, Any]:
    """The arguments to replace, so that the server is given the very paths that are checked.

    `folders` has a folder for each `relative_to` that is known. Other relative paths stay as they
    are, and with no `home` so does each that starts with `~`.
    """
    changed: dict[str, Any] = {}
    for name, argument in path_arguments(entry).items():
        value = given.get(name)
        if argument.fields:
            inner = objects_in(schema.member(name))
            members = [
                each | make_absolute(argument.fields, each, inner, folders, home)
                if isinstance(each, dict)
                else each
                for each in (value if isinstance(value, list) else [value])
            ]
            changed |= {name: members if isinstance(value, list) else members[0]} if value else {}
            continue
        folder = "." if argument.base else folders.get(argument.relative_to or "")
        paths = list(_paths(name, argument, value, schema))
        if (placed := [_placed(path, folder, home) for path in paths]) != paths:
            changed[name] = placed if argument.is_list else placed[0]
    return changed


def _placed(path: str, folder: str | None, home: str | None) -> str:
    """`folder` is `.` for a path that starts at another argument, and so can stay relative."""
    if path.startswith("~") and home is None:
        return path
    if path.partition("/")[0] == "~":
        return path if folder == "." else f"{home}{path[1:]}"
    if folder == ".":
        return f"./{path}" if path.startswith("~") else path
    return str(Path(folder, path)) if folder and path and not path.startswith("/") else path


def is_brief(entry: Entry, given: Given, files: Files) -> bool:
    """Whether `check_paths` will take less time than handing it to a thread."""
    return all(
        argument == Argument(read="path", relative_to=argument.relative_to)
        and files.checker.is_brief(given.get(name), "read")
        for name, argument in path_arguments(entry).items()
    )


def check_paths(entry: Entry, given: Given, schema: Schema, files: Files, used: Used) -> None:
    """Raise `Denied` unless each path is granted. It may wait for the disk."""
    try:
        _Call(entry, given, schema, files).check(used)
    except OSError as error:
        raise Denied(f"a path cannot be checked: {error.strerror}", code="bad_path") from None
    for name, fields, member in _objects(entry, given, schema):
        check_paths(fields, member, objects_in(schema.member(name)), files, used)


class _Call:
    def __init__(self, entry: Entry, given: Given, schema: Schema, files: Files) -> None:
        self._given = given
        self._schema = schema
        self._files = files
        self._arguments = {k: v for k, v in path_arguments(entry).items() if not v.fields}
        self._paths = {
            name: list(_paths(name, argument, given.get(name), schema))
            for name, argument in self._arguments.items()
        }

    def check(self, used: Used) -> None:
        for name, argument in self._arguments.items():
            for path, access in product(self._paths[name], ACCESSES):
                if getattr(argument, access):
                    used.append((access, path))
                    self._check(name, absolute(path, self._place_of(argument.base)), access)

    def _check(self, name: str, place: str, access: Access) -> None:
        argument = self._arguments[name]
        if self._files.local and argument.runs:
            revisions = [self._revision(key) for key in argument.revisions]
            staged = (k for k, each in self._arguments.items() if each.staged and each.base == name)
            paths = [path for key in staged for path in self._paths[key]]
            check_git_tool(argument.runs, place, self._files, revisions, paths, self._schema)
            return
        if argument.staged and self._arguments[argument.base or ""].runs:
            if self._files.local:
                return  # It is checked with its repository.
            refuse_pathspecs(self._paths[name])
        extent = getattr(argument, access)
        self._files.checker.check(
            place,
            access,
            tree=extent == "tree",
            history=extent == "history",
            follows_links=argument.follows_links,
            filled_from=self._place_of(argument.filled_from) if access == "write" else None,
        )
        if extent == "names":
            self._files.checker.check_search(place, self._listing(argument))
        if argument.repository:
            self._check_repository(name, place, access)
        elif access == "write" and not argument.staged:
            self._check_write(name, place)

    def _listing(self, argument: Argument) -> Listing:
        # A server passes over an argument that its version lacks.
        known = (self._schema.names or ()) if self._schema.is_known else named_by(self._arguments)
        matching, excluding = (
            name if name in known else None for name in (argument.matching, argument.excluding)
        )
        given = (self._given.get(name) if name else None for name in (matching, excluding))
        return Listing(*given, exclusions=excluding, anywhere=argument.excludes_anywhere)

    def _check_repository(self, name: str, place: str, access: Access) -> None:
        argument = self._arguments[name]
        revisions = [self._revision(key) for key in argument.revisions]
        staged = (k for k, other in self._arguments.items() if other.base == name and other.write)
        staging = [absolute(each, place) for key in staged for each in self._paths[key]]
        self._files.checker.check_repository(place, access, revisions=revisions, staging=staging)
        if self._files.local:
            check_git_settings(place, self._files)
        if access == "write" and self._files.local:
            self._files.check_autostash(place)
            self._files.check_checkout(place, revisions)

    def _check_write(self, name: str, place: str) -> None:
        argument, files = self._arguments[name], self._files
        files.check_unprotected(place, extent=argument.write or "path")
        is_moved_away = any(each.filled_from == name for each in self._arguments.values())
        if is_moved_away or argument.write == "folder":
            return
        if files.local and (source := self._place_of(argument.filled_from)):
            landing = _landing(os.path.realpath(source), os.path.realpath(place))
            files.check_replaced({to: partial(text_on_disk, was) for to, was in landing})
        else:
            content = partial(self._content, argument, place)
            files.check_content(place, content, tree=argument.write != "path")

    def _content(self, argument: Argument, place: str) -> str | None:
        """What the file will hold, if the call shows that."""
        if argument.edits and self._files.local:
            return _edited(text_on_disk(os.path.normpath(place)), self._given.get(argument.edits))
        content = self._given.get(argument.content or "")
        return content if isinstance(content, str) else None

    def _place_of(self, name: str | None) -> str | None:
        if name is None:
            return None
        base = self._arguments[name].base
        return absolute(self._paths[name][0], self._paths[base][0] if base else None)

    def _revision(self, name: str) -> str:
        if isinstance(value := self._given.get(name), str):
            return value
        raise Denied(f"the argument {name!r} must be a revision, as text", code="bad_path")


def _edited(text: str | None, edits: object) -> str | None:
    """None unless each edit is an exact replacement, which leaves a server no other reading."""
    if text is None or not isinstance(edits, list):
        return None
    for edit in edits:
        old, new = map(edit.get, ("oldText", "newText")) if isinstance(edit, dict) else (None, None)
        # JavaScript expands `$&` and the like in a replacement.
        if not (isinstance(old, str) and isinstance(new, str)) or re.search(r"\r|\$[$&`']", new):
            return None
        if old not in text:
            return None
        text = text.replace(old, new, 1)
    return text


def _landing(source: str, target: str) -> Iterator[tuple[str, str]]:
    """Where each file of a tree would be after its move, and where it is."""
    inside = [f"{folder}/{name}" for folder, _, names in os.walk(source) for name in names]
    for path in inside if Path(source).is_dir() else [source]:
        yield target + path.removeprefix(source), path


def _objects(entry: Entry, given: Given, schema: Schema) -> Iterator[tuple[str, Entry, Given]]:
    for name, argument in path_arguments(entry).items():
        if not argument.fields:
            continue
        if (value := given.get(name)) in (None, []):
            # With no default to go by, it is checked as an object whose paths are left out.
            value = schema.member(name).default or ([] if argument.optional else {})
        members: list[Any] = value if isinstance(value, list) else [value]
        if len(members) > _MOST_PATHS or not all(isinstance(each, dict) for each in members):
            problem = f"the argument {name!r} must be an object, or up to {_MOST_PATHS:,} of them"
            raise Denied(problem, code="bad_path")
        yield from ((name, argument.fields, member) for member in members)


def _paths(name: str, argument: Argument, value: object, schema: Schema) -> Iterator[str]:
    # A server takes its default for what is left out, and often for an empty list too.
    if value in (None, []) and argument.optional and schema.is_known:
        value = schema.member(name).default
        if value in (None, []):
            return
    # A server may decode text that is given for a list, so the types come first.
    values = value if argument.is_list else [value]
    if not (values and isinstance(values, list) and all(isinstance(each, str) for each in values)):
        kind = "a list of paths" if argument.is_list else "a path, as text"
        raise Denied(f"the argument {name!r} must be {kind}", code="bad_path")
    if len(values) > _MOST_PATHS:
        raise Denied(f"the argument {name!r} has over {_MOST_PATHS:,} paths", code="bad_path")
    for path in values:
        if argument.refuse and (found := re.search(argument.refuse, path)):
            cause = f"the server gives {found[0][:20]!r} a meaning of its own"
            raise Denied(f"the path {path[:200]!r} cannot be checked: {cause}", code="bad_path")
        yield path
