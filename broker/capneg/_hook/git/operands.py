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
# The others take such a word for a path, or for a merge base.
_TAKE_RANGES: Final = ("blame", "diff", "log", "show")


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


def entry(repository: Repository, word: str) -> tuple[str, str]:
    """The commit and the path of `COMMIT:PATH`. Git has yet to confirm that reading."""
    revision, _, path = word.partition(":")
    if ".." in path or _PATHSPEC.search(path or "."):
        raise refusal(f"takes a plain path with no '..' after the colon, unlike {word[:200]!r}")
    start = repository.cwd if path.startswith("./") else repository.top
    return commit(repository, revision), f"{start}/{path}"


def refuse_if_a_path(repository: Repository, word: str) -> None:
    """For a revision with no `--` after it."""
    if os.path.lexists(Path(repository.cwd, word)):
        raise refusal(f"cannot tell if {word[:200]!r} is a path or a revision; paths go after `--`")


def commits_and_paths(repository: Repository, command: Command) -> tuple[list[str], list[str]]:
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
            if not any(ends) or (len(ends) > 1 and command.name not in _TAKE_RANGES):
                raise refusal(f"cannot tell what {word[:200]!r} is; paths go after `--`")
            commits += [commit(repository, end or "HEAD") for end in ends]
            if command.paths is None:
                refuse_if_a_path(repository, word)
    return commits, paths + (command.paths or [])


def _is_surely_a_path(repository: Repository, word: str) -> bool:
    return (
        not (_LIKE_A_REVISION.search(word) or _PATHSPEC.search(word))
        and os.path.lexists(Path(repository.cwd, word))
        and repository.kind_of(word) is None
    )


def _kind(repository: Repository, word: str) -> str | None:
    return repository.kind_of(word) if word and _REVISION.fullmatch(word) else None
