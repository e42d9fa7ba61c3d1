"""One git command in its repository. Where git might read an operand otherwise, it is refused."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from capneg._hook.call import Session
from capneg._hook.files import ProjectFiles
from capneg._hook.git.shell import refusal
from capneg._hook.git.syntax import Command
from capneg._paths import GitScope, Pathspec, Repository

_REVISION: Final = re.compile(
    r"(?:\w[\w./+-]*|@|(?=@))(?:@\{(?:u|upstream|push|\d+)})?(?:[~^]\d*)*"
)
_RANGE: Final = re.compile(r"\.\.\.?")
_EXCLUSION: Final = re.compile(r":[!^](?![!^/:])|:\(exclude\)")
_NO_PATH: Final = re.compile(r"^[:~]|^$|\n")
_LIKE_A_REVISION: Final = re.compile(r"\.\.|[:~@^]")
# The others take such a word for a path, or for a merge base.
_WALKS: Final = ("log", "rev-list", "shortlog")
_TAKE_RANGES: Final = ("blame", "diff", "show", *_WALKS)


class UnknownRevision(Exception):
    """Git will only say so, and the script may have an answer to that after `||`."""


@dataclass
class Earlier:
    """What the commands before this one in the script may have done, if they ran and worked.

    All are checked before any runs. Each changes only names that may be read and written, so a
    listing that is taken now lacks only such names, unless one of these says otherwise.
    """

    top: str | None = None
    """The repository that they change."""
    kinds: set[str] = field(default_factory=set)
    """The name of each, or `unstage` for one that only puts HEAD's files into the index."""
    moved_refs: bool = False
    """A revision may stand for another commit."""
    rewrote_head: bool = False
    """HEAD may have done more than gain commits."""
    changed_files: bool = False
    """A path may lead elsewhere."""
    changed_rules: bool = False
    """Git may ignore other files, or enter another repository. Nothing can be told after that."""
    staged: bool | None = None
    """Whether something will be staged for certain. None while the index is as it is now."""


@dataclass
class Call:
    command: Command
    repository: Repository
    files: ProjectFiles
    scope: GitScope
    earlier: Earlier
    session: Session

    def commit(self, word: str) -> str:
        """A blob or a tree has no path to check, so only a commit will do."""
        is_plain = _REVISION.fullmatch(word) and ".." not in word
        if not (word and is_plain and self.repository.kind_of(word) == "commit"):
            raise refusal(f"expected a commit, and {word[:200]!r} is none; paths go after `--`")
        return word

    def commit_or_nothing(self, word: str) -> None:
        """For a command that prints no file. Git is left to say that a name is unknown."""
        is_plain = _REVISION.fullmatch(word) and ".." not in word
        if not is_plain or self.repository.kind_of(word) == "other":
            self.commit(word)

    def are_known(self, commits: list[str]) -> bool:
        """Whether what they hold now is all that they will, but for granted names."""
        return not self.earlier.moved_refs or set(commits) <= {"HEAD"}

    def commits_and_paths(self) -> tuple[list[str], Pathspec]:
        """A range gives both of its ends."""
        command = self.command
        commits: list[str] = []
        paths: list[str] = []
        fails = False
        for word in command.operands:
            if command.paths is None and self._is_surely_a_path(word):
                paths.append(word)
                continue
            ends = _RANGE.split(word, maxsplit=1)
            if paths or not any(ends) or (len(ends) > 1 and command.name not in _TAKE_RANGES):
                raise refusal(f"cannot tell what {word[:200]!r} is; paths go after `--`")
            if command.name in _WALKS and len(ends) == 1:
                ends = [word.removeprefix("^") or word]
            for end in ends:
                if self._is_unknown(end or "HEAD"):
                    fails = True
                else:
                    commits.append(self.commit(end or "HEAD"))
            if command.paths is None:
                self.refuse_if_a_path(word)
        pathspec = self.pathspec(paths + (command.paths or []))
        if fails:
            raise UnknownRevision
        return commits, pathspec

    def revisions(self) -> list[str]:
        """The operands that `commits_and_paths` does not take for paths, as they were given."""
        has_cut = self.command.paths is not None
        return [w for w in self.command.operands if has_cut or not self._is_surely_a_path(w)]

    def paths(self) -> Pathspec:
        """For a command whose every operand is a path."""
        return self.pathspec(self.command.operands + (self.command.paths or []))

    def pathspec(self, words: list[str]) -> Pathspec:
        included, excluded = [], []
        for word in words:
            if magic := _EXCLUSION.match(word):
                excluded.append(self._name_of(word[magic.end() :]))
            else:
                included.append(self._name_of(word))
                # It must also be granted as it is written, should git hand it to the system.
                self.files.checker.check(word, "read", base=self.repository.cwd)
        if excluded and not included and self.repository.cwd != self.repository.top:
            # Some commands then start from the top, and others from here.
            raise refusal("needs a path beside an exclusion in a subfolder, such as `.`")
        paths = Pathspec(tuple(included), tuple(excluded))
        self.scope.select(paths)
        if not included:
            self.read_top()
        return paths

    def from_here(self) -> None:
        """For a command that keeps to the working directory unless it is given paths."""
        self.command = self.command._replace(paths=self.command.paths or ["."])

    def entry(self, word: str) -> None:
        """Check `COMMIT:PATH`."""
        revision, _, path = word.partition(":")
        if ".." in path.split("/") or _NO_PATH.search(path or "."):
            raise refusal(f"takes a plain path with no '..' after the colon, unlike {word[:200]!r}")
        if self.earlier.moved_refs:
            raise self.too_late()
        start = self.repository.cwd if path.startswith("./") else self.repository.top
        commit, name = self.commit(revision), self.repository.name_of(f"{start}/{path}")
        self.scope.entry(commit, name)
        # Git tries other readings first: to it, `HEAD:a-g1234abc` may be the commit 1234abc.
        if not self.repository.is_entry(word, commit, name):
            raise refusal(f"finds that git reads {word[:200]!r} as no file or folder there")

    def read_top(self) -> None:
        """Enough for branches, tags and the messages of commits."""
        self.files.check(self.repository.top, "read")

    def refuse_if_a_path(self, word: str) -> None:
        """For a revision with no `--` after it."""
        if os.path.lexists(Path(self.repository.cwd, word)):
            problem = f"cannot tell if {word[:200]!r} is a path or a revision; paths go after `--`"
            raise refusal(problem)

    def no_paths(self) -> None:
        if self.command.paths is not None:
            raise refusal(f"takes no `--` here for git {self.command.name}")

    def too_late(self) -> Exception:
        return refusal(
            f"cannot tell what this `git {self.command.name}` would reach after the commands "
            "before it; run it in a call of its own"
        )

    def _name_of(self, path: str) -> str:
        if _NO_PATH.search(path):
            raise refusal(f"takes no '~', and no magic but an exclusion, unlike {path[:200]!r}")
        name = self.repository.name_of(path)
        return f"{name}/" if name and path.rpartition("/")[2] in ("", ".", "..") else name

    def _is_unknown(self, word: str) -> bool:
        """Whether git is sure to stop at it. Other commands may take it for a path."""
        return (
            self.command.name in ("diff", "show", *_WALKS)
            and not (self.earlier.moved_refs or self.earlier.changed_files)
            and bool(_REVISION.fullmatch(word) and ".." not in word)
            and self.repository.kind_of(word) is None
        )

    def _is_surely_a_path(self, word: str) -> bool:
        # The file may be gone by then, and a branch have its name.
        if self.earlier.changed_files and self.earlier.moved_refs:
            return False
        is_like_a_path = bool(_EXCLUSION.match(word)) or (
            not (_LIKE_A_REVISION.search(word) or _NO_PATH.search(word))
            and ("*" in word or os.path.lexists(Path(self.repository.cwd, word)))
        )
        return is_like_a_path and "\n" not in word and self.repository.kind_of(word) is None
