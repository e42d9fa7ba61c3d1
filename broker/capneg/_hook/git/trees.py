"""The scope as git meets it: a folder also has the files of the index and of commits."""

import os
import unicodedata
from collections.abc import Callable, Iterable
from functools import partial

from capneg._hook.files import ProjectFiles
from capneg._hook.git.repository import Repository
from capneg._paths import History, PathChecker, TreeDenied
from capneg_schemas.documents import Access
from capneg_schemas.errors import Denied


class Trees:
    """Each name is a path from the repository's top. With none, the whole of it is meant."""

    def __init__(self, repository: Repository, files: ProjectFiles) -> None:
        self._repository = repository
        self._files = files

    def read(self, names: list[str], commits: Iterable[str] = ()) -> None:
        self._check("read", names, lambda: self._repository.names_in(commits))

    def read_history(self, names: list[str]) -> None:
        if not names or "" in names:
            self._files.checker.check(
                self._repository.top, "read", history=True, follows_links=False
            )
        else:
            self._check("read", names, lambda: self._history.names)

    def record(self, names: list[str], commits: Iterable[str] = ()) -> None:
        """Change what the index or the branch holds of them."""
        self.read(names, commits)
        self._check("write", names, lambda: self._repository.names_in(commits))

    def replace(self, names: list[str], commits: list[str]) -> None:
        """Put on disk what the commits hold of them, or with none what the index does."""
        self.record(names, commits)
        touched = beneath(names or [""], self._repository.names_in(commits))
        sources: list[str | None] = [*commits] or [None]
        for source in sources:
            self._files.check_replaced(
                {self.path_of(n): partial(self._history.content, source, n) for n in touched}
            )

    def remove(self, names: list[str]) -> None:
        self.record(names)
        touched = beneath(names or [""], self._repository.names_in(()))
        self._files.check_unprotected(*map(self.path_of, sorted(touched)))

    def are_granted(self, access: Access, names: Iterable[str]) -> bool:
        granted = getattr(self._files.scope, access)
        return all(self.path_of(name) in granted for name in names)

    def path_of(self, name: str) -> str:
        return os.path.normpath(f"{self._repository.top}/{name}")

    @property
    def _history(self) -> History:
        return self._files.checker.history_of(self._repository.top)

    def _check(self, access: Access, names: list[str], held: Callable[[], set[str]]) -> None:
        # A linked worktree shares its commits with the main one, whose forbids count as well.
        roots = self._history.roots if access == "read" else {self._repository.top}
        granted = getattr(self._files.scope, access)
        unproven: list[str] = []
        for name in names or [""]:
            self._files.checker.check(self.path_of(name), access, tree=True, follows_links=False)
            if not all(self._is_proven(access, f"{root}/{name}") for root in roots):
                unproven.append(name)
        found = beneath(unproven, held()) if unproven else ()
        if any(f"{root}/{name}" not in granted for name in found for root in roots):
            cause = "git holds something there that is not granted"
            raise TreeDenied(access, self.path_of(unproven[0]), cause)

    def _is_proven(self, access: Access, path: str) -> bool:
        try:
            PathChecker(self._files.scope, local=False).check(path, access, tree=True)
        except Denied:
            return False
        return True


def beneath(folders: list[str], names: Iterable[str]) -> list[str]:
    """In any spelling that a file system might take for the same."""
    starts = tuple(_folded(f"{folder}/") if folder else "" for folder in folders)
    return [name for name in names if _folded(f"{name}/").startswith(starts)]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
