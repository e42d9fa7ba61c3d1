"""Tell a command's commits from its paths. Where git might tell them otherwise, refuse."""

import os
import re
from pathlib import Path
from typing import Final

from capneg._hook.git.repository import Repository
from capneg._hook.git.syntax import Command, refusal

_REVISION: Final = re.compile(r"(?:\w[\w./+-]*|@|(?=@))(?:@\{(?:u|upstream|\d+)})?(?:[~^]\d*)*")
_RANGE: Final = re.compile(r"\.\.\.?")
_PATHSPEC: Final = re.compile(r"^[:~]|^$|[*?\[\\^\n]")
_LIKE_A_REVISION: Final = re.compile(r"\.\.|[:~@]")


def commit(repository: Repository, word: str) -> str:
    """A blob or a tree has no path to check, so only a commit will do."""
    if _kind(repository, word) != "commit" or ".." in word:
        raise refusal(f"expected a commit, and {word[:200]!r} is none; paths go after `--`")
    return word


def names(repository: Repository, paths: list[str]) -> list[str]:
    for path in paths:
        if _PATHSPEC.search(path):
            raise refusal(f"takes plain paths, with no glob, magic or '~', unlike {path[:200]!r}")
    return [repository.name_of(path) for path in paths]


def all_names(repository: Repository, command: Command) -> list[str]:
    """For a command whose every operand is a path."""
    return names(repository, command.operands + (command.paths or []))


def commits_and_names(repository: Repository, command: Command) -> tuple[list[str], list[str]]:
    """A range gives both of its ends."""
    commits: list[str] = []
    paths: list[str] = []
    for word in command.operands:
        if command.paths is None and _is_surely_a_path(repository, word):
            paths.append(word)
        elif paths:
            raise refusal(f"cannot tell what {word[:200]!r} is; paths go after `--`")
        else:
            ends = _RANGE.split(word, maxsplit=1)
            if not any(ends):
                raise refusal(f"cannot tell what {word!r} is; paths go after `--`")
            commits += [commit(repository, end or "HEAD") for end in ends]
    return commits, names(repository, paths + (command.paths or []))


def _is_surely_a_path(repository: Repository, word: str) -> bool:
    return (
        not (_LIKE_A_REVISION.search(word) or _PATHSPEC.search(word))
        and os.path.lexists(Path(repository.cwd, word))
        and repository.kind_of(word) is None
    )


def _kind(repository: Repository, word: str) -> str | None:
    return repository.kind_of(word) if word and _REVISION.fullmatch(word) else None
