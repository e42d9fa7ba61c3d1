"""Hold the files that a git command would show or change to the scope.

What git ignores is never walked, so a forbidden file is in the way only of a command that would
reach it. A denial names no more than the grant itself, or a listing of a granted folder, does.
"""

import os
import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Final, NamedTuple

from capneg._paths.checker import PathChecker
from capneg._paths.files import Files
from capneg._paths.git_listing import WHOLE, Listings, Pathspec, Status
from capneg._paths.instructions import text_on_disk
from capneg_schemas.decision import PathSet
from capneg_schemas.documents import Access
from capneg_schemas.errors import Denied
from capneg_schemas.scopes import is_forbidden, normalise

_NARROW: Final = "name the granted paths that you need"
_IGNORE: Final = f"{_NARROW}, or have git ignore it as a whole"
_IN_HISTORY: Final = f"{_NARROW}, or other commits; a log that shows and searches no file passes"
_UNSTAGE: Final = "ask the user to unstage it"
# A rule for all that is in one folder, and an exception that is a pattern.
_ALL_IN_A_FOLDER: Final = re.compile(r"(\*\*/)?([^*?\[\\]*/)?\*\*?")
_WILD_EXCEPTION: Final = re.compile(r"^\ufeff?!.*[*?\[]", re.MULTILINE)


class Staging(NamedTuple):
    names: set[str]
    is_sure: bool
    """Whether the index will then differ from HEAD, so that there is something to commit."""


class GitScope:
    """Each name is a path from the top of the repository that `git` lists."""

    def __init__(self, files: Files, git: Listings) -> None:
        self.git = git
        self._files = files
        # A linked worktree shares its commits with the main one, whose forbids count as well.
        self._roots = sorted({git.top, *files.checker.history_of(git.top).roots})
        self._is_proven = cache(self._proves)

    def may_read_all(self, paths: Pathspec = WHOLE) -> bool:
        """Whether the patterns alone grant it, so that git need not be asked."""
        return all(self._is_proven(tree) for tree in paths.trees or [""])

    def read(self, names: Iterable[str], remedy: str = _NARROW) -> None:
        self._require("read", names, "show", remedy)

    def read_history(self, names: Iterable[str]) -> None:
        self._require("read", names, "read, in its history,", _IN_HISTORY)

    def write(self, names: set[str], remedy: str = _NARROW) -> None:
        """Change what the disk, the index or the branch holds of them."""
        for access in ("read", "write"):
            self._require(access, names, "change", remedy)
        # A nested repository, or a folder that a file would replace with all that it holds.
        for path in map(self.path_of, sorted(names)):
            if Path(path).is_dir() and not Path(path).is_symlink():
                self._files.checker.check(path, "write", tree=True, follows_links=False)

    def write_something(self) -> None:
        """For a change to the repository and to none of its files, such as a new branch."""
        granted = self._files.scope.write
        if self.git.top not in granted and not any(
            self.path_of(name) in granted for name in self.git.tracked(WHOLE)
        ):
            raise Denied("the grant covers no write in this repository", code="not_granted")

    def select(self, paths: Pathspec) -> None:
        """Git says whether a glob matches a tracked file, even one that it would not show."""
        if paths.has_glob and not self.may_read_all(paths):
            self._require("read", self.git.tracked(paths), "match a glob against", _NARROW)

    def stay_out_of_submodules(self, names: set[str], remedy: str) -> None:
        """For a command that would show what is in them, at commits that are theirs."""
        for name in sorted(names & self.git.submodules):
            if not self._is_proven(name):
                problem = (
                    f"git would look into the submodule {name[:200]!r}, where something that is "
                    f"not granted could lie; {remedy}"
                )
                raise Denied(problem, code="not_granted")

    def status(self, paths: Pathspec = WHOLE, *, untracked: bool | None = None) -> None:
        if not self.may_read_all(paths):
            if untracked is None:
                untracked = self.git.setting("status.showUntrackedFiles") not in ("no", "false")
            self.read(self._status(paths, untracked=untracked).codes)

    def untracked(self, paths: Pathspec) -> None:
        if not self.may_read_all(paths):
            self._status(paths, untracked=True)

    def diff(self, commits: Sequence[str], paths: Pathspec = WHOLE, *, staged: bool) -> set[str]:
        """With none, one or two commits. Returns the names, unless all could be read."""
        if self.may_read_all(paths):
            return set()
        if len(commits) == 2:
            names = self.git.between(commits[0], commits[1], paths)
        elif staged:
            names = self.git.staged(paths, *commits)
        else:
            names = self.git.changed_since(commits[0], paths) if commits else set()
            names |= self.git.unstaged(paths)
        self.read(names)
        return names

    def entry(self, commit: str, name: str) -> None:
        """`COMMIT:PATH` gives a file's content, or the names in a folder."""
        self.read([name])
        if not self.may_read_all():
            self.read(self.git.children(commit, name))

    def stage(self, paths: Pathspec, *, untracked: bool) -> Staging:
        """As `git add` does; without `untracked`, as `git add -u` and `git commit -a` do."""
        codes = self._status(paths, untracked=untracked, submodules="dirty").codes
        taken = {name: code for name, code in codes.items() if code[1] != " "}
        self.write(set(taken))
        if not self.may_read_all(paths):
            self.read(self.git.unstaged(paths))
        edited = {name for name, code in taken.items() if code in (" M", " D")}
        is_sure = paths.is_plain and (
            "??" in taken.values() or bool(edited and edited & self.git.with_new_lines(paths))
        )
        return Staging(set(taken), is_sure)

    def commit(self) -> set[str]:
        """What is staged now. Returns its names."""
        staged = self.git.staged()
        self.write(staged, _UNSTAGE)
        self._files.check_autostash(self.git.top)
        return staged

    def check_out(self, commits: Iterable[str]) -> set[str]:
        """Move HEAD and the disk to one of them. Returns the names that may change."""
        changed = {name for commit in commits for name in self.git.checked_out_by(commit)}
        self.write(changed, "ask the user to switch")
        # Git lists the changes that it carries over.
        self.status(untracked=False)
        return changed

    def path_of(self, name: str) -> str:
        return os.path.normpath(f"{self.git.top}/{name}")

    def _status(self, paths: Pathspec, *, untracked: bool, submodules: str = "none") -> Status:
        """With its untracked names checked, even those that git would sum up as their folder."""
        status = self.git.status(paths, untracked=untracked, submodules=submodules)
        others = {name for name, code in status.codes.items() if code == "??"}
        self._require("read", others | self._probed(status.ignored), "list or stage", _IGNORE)
        self.read(status.unreadable)
        return status

    def _probed(self, ignored: set[str]) -> set[str]:
        """The ignored names in a forbidden folder, if the agent's own rules may be sifting them.

        With `secrets/*` and `!secrets/a*`, the verdict would tell whether one starts with `a`.
        """
        scope = self._files.scope
        inside = {name for name in ignored if self._forbid_on(str(Path(name).parent), scope.read)}
        folders = {folder for name in inside for folder in Path(self.path_of(name)).parents}
        rules = [str(folder / ".gitignore") for folder in folders]
        rules += self.git.rule_files() if inside else ()
        if not (writable := [path for path in rules if path in scope.write]):
            return set()
        texts = (text_on_disk(path) if os.path.lexists(path) else "" for path in writable)
        if any(text is None or _WILD_EXCEPTION.search(text) for text in texts):
            return inside
        patterns = (pattern for _, pattern in self.git.ignore_rules(inside))
        return set() if all(map(_ALL_IN_A_FOLDER.fullmatch, patterns)) else inside

    def _require(self, access: Access, names: Iterable[str], verb: str, remedy: str) -> None:
        granted, names = getattr(self._files.scope, access), sorted(names)
        for root in self._roots if access == "read" else [self.git.top]:
            for name in names:
                if f"{root}/{name}" not in granted:
                    problem = f"git would {verb} {self._obstacle(root, name, access)}; {remedy}"
                    raise Denied(problem, code="not_granted")

    def _obstacle(self, root: str, name: str, access: Access) -> str:
        scope = self._files.scope
        granted = getattr(scope, access)
        steps = list(accumulate(name.split("/"), lambda above, part: f"{above}/{part}"))
        for step in steps:
            if pattern := self._forbid_on(step, granted, root):
                # A name that only a wildcard matches is not the agent's to learn.
                is_spelled = f"/{Path(step).name}/" in f"{pattern}/"
                if is_spelled and str(Path(root, step).parent) in scope.read:
                    return f"{step[:200]!r}, which is forbidden"
                return f"something that the forbid {pattern[:200]!r} covers"
        # Only the first step out of what may be read can be named.
        unread = [step for step in steps if f"{root}/{step}" not in scope.read]
        shown = name if name not in unread else unread[0]
        if shown == name not in unread or str(Path(root, shown).parent) in scope.read:
            return f"{shown[:200]!r}, on which the grant does not cover {access}"
        return f"something in {root[:200]!r} on which the grant does not cover {access}"

    def _forbid_on(self, name: str, granted: PathSet, root: str | None = None) -> str | None:
        path = normalise(f"{root or self.git.top}/{name}") or ""
        if not is_forbidden(granted.except_, path):
            return None
        return next(each for each in granted.except_ if is_forbidden((each,), path))

    def _proves(self, name: str) -> bool:
        try:
            for root in self._roots:
                checker = PathChecker(self._files.scope, local=False)
                checker.check(f"{root}/{name}", "read", tree=True)
        except Denied:
            return False
        return True
