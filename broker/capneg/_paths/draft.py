"""Draft a path map from the schemas of a server's tools.

It goes by names, so it errs on the strict side: what may be a path is checked as a whole tree,
and an argument that it cannot place is left as a comment, which keeps it denied.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Final, Literal

import msgspec
import yaml

from capneg._paths.free_text import Schema, is_named_as_path, may_be_path, words_of
from capneg._paths.maps import TEXT, TEXTS, Argument, Entry, named_by, objects_in

_HEADER: Final = """\
# A draft, guessed from names. Check each line against what the tool does.
# A line that is commented out stays denied while a grant restricts paths. Uncomment it if the
# argument can never name a file; if it is a path, write {read: path} or {write: path} instead.
tools:"""
_READS: Final = {"cat", "find", "get", "grep", "head", "list", "read", "search", "show", "view"}
_WRITES: Final = {
    *("and", "create", "delete", "dest", "destination", "dst", "edit", "move", "out"),
    *("output", "remove", "replace", "save", "target", "to", "write"),
}
_PROSE: Final = {"body", "comment", "content", "description", "message", "subject", "text", "title"}
_DEEPEST: Final = 4


def draft_map(schemas: Mapping[str, Schema], shipped: Mapping[str, Entry]) -> str:
    """As YAML. The entries in `shipped` are known, and need no guess."""
    lines = [_HEADER if schemas else "tools: {}"]
    for tool, schema in sorted(schemas.items()):
        entry = {name: _fitted(each, schema) for name, each in shipped.get(tool, {}).items()}
        known = [f"{_key(name)}: {_value(argument)}" for name, argument in entry.items()]
        rest = [name for name in schema.names or () if name not in named_by(entry)]
        lines.append(f"  {_key(tool)}:")
        lines += [f"    {line}" for line in (*known, *_guesses(tool, schema, rest, 0))]
    return "\n".join(lines) + "\n"


def _fitted(argument: Argument, schema: Schema) -> Argument:
    """An older version of the server may lack the argument for exclusions."""
    if argument.excluding and argument.excluding not in (schema.names or ()):
        return msgspec.structs.replace(argument, excluding=None, excludes_anywhere=False)
    return argument


def _guesses(tool: str, schema: Schema, names: list[str], depth: int) -> Iterator[str]:
    for name in names:
        member, key = schema.member(name), _key(name)
        if not member.may_be_text:
            continue
        if (inner := objects_in(member)).names and depth < _DEEPEST:
            lines = list(_guesses(tool, inner, inner.names, depth + 1))
            if any(not line.startswith("#") for line in lines):
                yield from (f"{key}:", "  fields:", *(f"    {line}" for line in lines))
            elif lines:
                yield f"# {key}: {TEXT}"
        elif is_named_as_path(name):
            yield f"{key}: {_value(as_path(tool, name, member))}"
        elif _is_choice(name, member) or _is_prose(name, member):
            yield f"{key}: {TEXT}"
        else:
            yield f"# {key}: {TEXT}"


def as_path(tool: str, name: str, schema: Schema) -> Argument:
    write: Literal["tree"] | None = None if only_reads(tool, name) else "tree"
    return Argument(read="tree", write=write, is_list="array" in schema.types)


def only_reads(tool: str, argument: str) -> bool:
    words = {*words_of(tool), *words_of(argument)}
    return bool(_READS.intersection(words_of(tool))) and not words & _WRITES


def _is_prose(name: str, schema: Schema) -> bool:
    is_doubtful = re.search(r"path|filename|ur[il]\b", schema.description, re.IGNORECASE)
    return name.casefold() in _PROSE and not is_doubtful


def _is_choice(name: str, schema: Schema) -> bool:
    return bool(schema.choices) and not may_be_path(name, schema.choices)


def _key(name: str) -> str:
    """A server's name for something stays one key on one line, whatever it holds."""
    is_plain = re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII) and yaml.safe_load(name) == name
    return name if is_plain else json.dumps(name)


def _value(argument: Argument) -> str:
    if argument.text:
        return next(name for name, kind in TEXTS.items() if kind == argument)
    keys = json.loads(msgspec.json.encode(argument))
    return yaml.safe_dump(keys, default_flow_style=True, sort_keys=False, width=4096).strip()
