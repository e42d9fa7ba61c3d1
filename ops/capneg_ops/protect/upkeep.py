"""Bring a request that exists up to date with servers that came later. The user's edits stay."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from capneg._readers import parse, read_text
from capneg_ops.protect.drafts import hook_start, quoted
from capneg_schemas.documents import ACCESSES
from capneg_schemas.errors import Error


class Amendment(NamedTuple):
    path: Path
    text: str | None
    """None if it stays as it is."""
    notes: list[str]
    is_safe: bool = True


def amend(path: Path, forbids: list[str], scope: list[str]) -> Amendment:
    """Forbids are added to any request that restricts paths; `scope` only to an unedited one."""
    try:
        text = before = read_text(path)[0]
        data = parse(text, str(path))
    except (Error, OSError) as error:
        return Amendment(path, None, [f"cannot be read: {error}"], is_safe=not forbids)
    notes, is_safe = [], True
    read, write = (_listed(data, "want", "scope", access) for access in ACCESSES)
    if lacking := [each for each in scope if each not in read or each not in write]:
        if read[:1] == ["./**"] and text.startswith(start := hook_start(read)):
            text = hook_start(read + lacking) + text.removeprefix(start)
            notes.append(f"also lets Claude Code read and write {', '.join(lacking)}")
        else:
            notes.append(lacks(lacking))
    present = _listed(data, "forbid")
    restricts = present or read or write or _listed(data, "require", "scope")
    if restricts and (missing := [each for each in forbids if each not in present]):
        longer, names = _with_forbids(text, missing), ", ".join(map(quoted, missing))
        if is_safe := _forbids_in(longer, path) == [*missing, *present]:
            text = longer
        notes.append(
            f"also forbids {names}" if is_safe else f"is NOT safe until it forbids {names}"
        )
    return Amendment(path, text if text != before else None, notes, is_safe)


def lacks(scope: list[str]) -> str:
    names = ", ".join(map(quoted, scope))
    return f"needs {names} in scope.read and scope.write, or the hook denies those paths"


def _with_forbids(text: str, patterns: list[str]) -> str:
    if flow := re.search(r"(?m)^forbid:\s*\[", text):
        return f"{text[: flow.end()]}{', '.join(map(quoted, patterns))}, {text[flow.end() :]}"
    block = re.search(r"(?m)^forbid:.*\n(?=(?:\s*#.*\n)*\s*?( *)- )", text)
    lines = "".join(f"{block[1] if block else '  '}- {quoted(each)}\n" for each in patterns)
    if block:
        return text[: block.end()] + lines + text[block.end() :]
    return f"{text.rstrip()}\nforbid:\n{lines}"


def _forbids_in(text: str, path: Path) -> list[Any]:
    try:
        return _listed(parse(text, str(path)), "forbid")
    except Error:
        return []


def _listed(data: Any, *keys: str) -> list[Any]:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, list) else [data] if data else []
