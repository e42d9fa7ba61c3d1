"""Settle a tool's arguments by their names, where nobody is there to finish a draft by hand.

What is named or described as a path is one. What could be run is not settled, and stays denied.
The rest is text, which each call must keep from landing on a file that is not granted.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Final

from msgspec.structs import replace

from capneg._paths.draft import as_path
from capneg._paths.free_text import Schema, is_named_as_path, words_of
from capneg._paths.maps import CWD, TEXT, TEXTS, Argument, Entry, PathMap, named_by, objects_in

_PROSE: Final = re.compile(
    r"(body|comment|content|description|endpoint|message|prompt|q|query|question|route"
    r"|summary|text|thought)s?"
)
_HEADINGS: Final = ("subject", "title", "topic")
"""A server may name a file after one."""
_RUNS: Final = re.compile(r"(command|cmd)(s|line)?|(shell|python|js)?(script|code)|shell|arg[sv]")
_DESCRIBED_AS_PATH: Final = re.compile(
    r"(\w+ ){0,3}(file ?path|file ?name|directory)\b|(\w+ ){0,2}path (to|of)\b", re.IGNORECASE
)
_HOSTED: Final = {"owner", "bucket", "project_id", "projectId", "repo_slug"}
"""Beside one of these, a path may be that of a file at some service, so it is never rewritten."""
_IN_REPOSITORY: Final = {"repo", "repo_slug", "ref", "branch"}
_RECORDS: Final = re.compile(
    r"(issue|ticket|task|card|event|milestone|discussion|pull|merge|comment|message|mail|email"
    r"|entity|entitie|relation|observation|node|label|tag)s?"
)
"""In the name of a tool that keeps something other than files."""
_LABELS: Final = re.compile(
    r"(title|subject|topic|name|label|tag|entity|entitie|relation|observation)s?"
)
_TO_DISK: Final = {
    *("download", "save", "export", "dump", "clone", "checkout", "extract", "sync"),
    *("out", "output", "dest", "destination", "target", "dir", "directory", "folder"),
}
_DEEPEST: Final = 4


def takes_paths(schemas: Mapping[str, Schema]) -> bool:
    """Whether some are surely of the server's own disk."""
    return any(has_path(each) for each in schemas.values() if _HOSTED.isdisjoint(each.names or ()))


def has_path(schema: Schema) -> bool:
    return any(_is_path(name, member) or _holds_paths(member) for name, member in _members(schema))


def guessed_entry(tool: str, schema: Schema, *, is_local: bool) -> Entry:
    if not is_local:
        return {name: TEXTS[TEXT] for name, _ in _members(schema)}
    siblings = schema.names or ()
    guesses = {name: _guess(tool, name, schema, siblings) for name, _ in _members(schema)}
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
        if (argument := _guess("", name, schema, schema.names or given))
        and argument.text
        and (schema.member(name).types or not any(map(is_named_as_path, _keys(given[name]))))
    }
    return (entry or {}) | others


def is_prose(name: str) -> bool:
    return bool(_PROSE.fullmatch("".join(words_of(name)[-1:])))


def _guess(tool: str, name: str, whole: Schema, siblings: Collection[str]) -> Argument | None:
    member, words = whole.member(name), words_of(name) or [""]
    if _RUNS.fullmatch("".join(words)):
        return None
    is_hosted = not _HOSTED.isdisjoint(siblings) and "local" not in words
    action = words_of(tool)
    may_store = not (action and _TO_DISK.isdisjoint([*action, *words]))
    if is_hosted and (_is_path(name, member) or _holds_paths(member)):
        if _IN_REPOSITORY.isdisjoint(siblings):
            return TEXTS["maybe-path"]
        return TEXTS["no-path" if may_store else "repo-path"]
    if _is_path(name, member):
        # A folder that is left out commonly means the working directory, and a file means none.
        is_optional = not whole.requires(name) and words[-1] in ("file", "filename", "files")
        return replace(as_path(tool, name, member), optional=is_optional, relative_to=CWD)
    if _holds_paths(member):
        return None
    if name == "content" and any(map(is_named_as_path, siblings)):
        return TEXTS[TEXT]
    # Local git takes a branch that does not exist for a path, unless it is to create it.
    is_branch = "branch" in words or name in ("head", "base", "ref")
    is_at_service = is_hosted and (
        "branch" in words or not {"repo", "repo_slug"}.isdisjoint(siblings)
    )
    if is_branch and not may_store and (is_at_service or {"create", "branch"} <= {*action}):
        return TEXTS[TEXT]
    is_record = any(map(_RECORDS.fullmatch, action)) and not {"file", "note"} & {*action}
    is_label = is_record and not may_store and _LABELS.fullmatch(words[-1])
    return TEXTS["prose" if is_prose(name) or is_label else "no-path"]


def _is_path(name: str, member: Schema) -> bool:
    is_worded = is_prose(name) or "".join(words_of(name)[-1:]) in _HEADINGS
    return is_named_as_path(name) or bool(
        _DESCRIBED_AS_PATH.match(member.description) and not is_worded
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
