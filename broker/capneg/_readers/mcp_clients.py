"""Recognise a server of an MCP client's configuration that runs behind `capneg mcp wrap`."""

import os
import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import PurePath
from typing import Any, NamedTuple


class Wrapper(NamedTuple):
    flags: list[str]
    command: list[str]
    """The server's own, which is empty for one that has a URL."""

    def value_of(self, flag: str) -> str | None:
        words = [part for word in self.flags for part in _split(word)]
        values = [value for name, value in pairwise(words) if name == flag]
        return values[-1] if values else None


def wrapper_of(entry: Any) -> Wrapper | None:
    """Also where a launcher starts capneg, as in `uvx capneg mcp wrap`."""
    if not (isinstance(entry, dict) and isinstance(entry.get("args"), list)):
        return None
    words = [str(word) for word in (entry.get("command"), *entry["args"])]
    for index, word in enumerate(words):
        is_ours = PurePath(word).name in ("capneg", "capneg_ops")
        if is_ours and words[index + 1 : index + 3] == ["mcp", "wrap"]:
            rest = words[index + 3 :]
            end = rest.index("--") if "--" in rest else len(rest)
            return Wrapper(rest[:end], rest[end + 1 :])
    return None


def expand_variables(text: str, value_of: Callable[[str], str | None] = os.environ.get) -> str:
    """`${NAME}` and `${NAME:-default}`. One that has no value stays as it is written."""

    def expanded(found: re.Match[str]) -> str:
        name, has_default, default = found[1].partition(":-")
        value = value_of(name)
        return value or default if has_default else found[0] if value is None else value

    return re.sub(r"\$\{([^}]+)}", expanded, text)


def _split(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("--") else [word]
