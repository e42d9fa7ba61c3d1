"""Settle a tool's arguments by their names, where nobody is there to finish a draft by hand.

What is named or described as a path is one. What could be run is not settled, and stays denied.
The rest is text, which must not look like a path unless it is plainly prose.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Final

from msgspec.structs import replace

from capneg._paths.draft import as_path
from capneg._paths.free_text import Schema, is_named_as_path, words_of
from capneg._paths.maps import TEXT, TEXTS, Argument, Entry, PathMap, named_by, objects_in

_PROSE: Final = re.compile(
    r"(body|comment|content|description|endpoint|message|prompt|q|query|question|route|subject"
    r"|summary|text|thought|title|topic)s?"
)
_RUNS: Final = re.compile(r"(command|cmd)(s|line)?|(shell|python|js)?(script|code)|shell|arg[sv]")
_DESCRIBED_AS_PATH: Final = re.compile(
    r"(\w+ ){0,3}(file ?path|file ?name|directory)\b|(\w+ ){0,2}path (to|of)\b", re.IGNORECASE
)
_HOSTED: Final = {"owner", "bucket", "project_id", "projectId", "repo_slug"}
"""Beside one of these, a path is that of a file at some service."""
_DEEPEST: Final = 4


def takes_paths(schemas: Mapping[str, Schema]) -> bool:
    return any(
        _is_path(name, member) or _holds_paths(member)
        for schema in schemas.values()
        if _HOSTED.isdisjoint(schema.names or ())
        for name, member in _members(schema)
    )


def guessed_entry(tool: str, schema: Schema, *, has_files: bool, is_local: bool) -> Entry:
    """`has_files` says that the server works on files, so that any text could be a name of one."""
    if not is_local:
        return {name: TEXTS[TEXT] for name, _ in _members(schema)}
    siblings = schema.names or ()
    guesses = {
        name: _guess(tool, name, schema, siblings, has_files) for name, _ in _members(schema)
    }
    return {name: argument for name, argument in guesses.items() if argument}


def with_other_text(
    paths: PathMap, entry: Entry | None, given: Mapping[str, object], schema: Schema
) -> Entry | None:
    """The entry, with the arguments of this call that `others: text` accounts for."""
    if paths.others != TEXT:
        return entry
    others = {
        name: argument
        for name in given.keys() - named_by(entry or {})
        if (argument := _guess("", name, schema, schema.names or given, has_files=False))
        and argument.text
        and (schema.member(name).types or not any(map(is_named_as_path, _keys(given[name]))))
    }
    return (entry or {}) | others


def _guess(
    tool: str, name: str, whole: Schema, siblings: Collection[str], has_files: bool
) -> Argument | None:
    member, words = whole.member(name), words_of(name) or [""]
    if _RUNS.fullmatch("".join(words)):
        return None
    if not _HOSTED.isdisjoint(siblings) and "local" not in words:
        return TEXTS[TEXT]
    if _is_path(name, member):
        # A folder that is left out commonly means the working directory, and a file means none.
        is_optional = not whole.requires(name) and words[-1] in ("file", "filename", "files")
        return replace(as_path(tool, name, member), optional=is_optional)
    if _holds_paths(member):
        return None
    if _PROSE.fullmatch(words[-1]) or (member.choices and not has_files):
        return TEXTS[TEXT]
    is_address = words[-1].removesuffix("s") in ("url", "uri", "pattern", "glob")
    return TEXTS["word" if has_files and not is_address else "no-path"]


def _is_path(name: str, member: Schema) -> bool:
    is_prose = _PROSE.fullmatch("".join(words_of(name)[-1:]))
    return is_named_as_path(name) or bool(
        _DESCRIBED_AS_PATH.match(member.description) and not is_prose
    )


def _holds_paths(schema: Schema, depth: int = 0) -> bool:
    return depth < _DEEPEST and any(
        _is_path(name, member) or _holds_paths(member, depth + 1)
        for name, member in _members(objects_in(schema))
    )


def _members(schema: Schema) -> Iterator[tuple[str, Schema]]:
    members = ((name, schema.member(name)) for name in schema.names or ())
    return ((name, member) for name, member in members if member.may_be_text)


def _keys(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
    for inner in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        yield from _keys(inner)
