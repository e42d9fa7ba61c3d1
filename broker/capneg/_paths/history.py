"""What a git repository on this machine has ever held. Only git's plumbing is run."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Final, NamedTuple

from capneg._environment import child_environment
from capneg._paths.git_listing import WHOLE, GitFailed, Listings, run_git
from capneg_schemas.errors import Denied

_AUTOSTASH: Final = "MERGE_AUTOSTASH"
_LINK_MODE: Final = "120000"


class Symlink(NamedTuple):
    target: str


def plain_environment() -> dict[str, str]:
    """Without git's variables: a repository that they name is not the one at a given path."""
    return {k: v for k, v in child_environment().items() if not k.startswith("GIT_")}


class History:
    def __init__(self, path: str) -> None:
        self._path = self.top = path
        self._variables = plain_environment()
        asked = ("--path-format=absolute", "--git-common-dir", "--is-inside-work-tree")
        common, _, is_inside = self._git("rev-parse", *asked)[:-1].rpartition("\n")
        store = Path(common)
        if (store / "objects/info/alternates").exists() or (store / "objects").is_symlink():
            raise self._unknown("it borrows objects from another")
        store = store.resolve()
        self.roots = {str(store.parent if store.name == ".git" else store)}
        """The top of the work tree and, for a linked worktree, that of the main one too."""
        if is_inside == "true":
            # From a subfolder, git would list that folder alone.
            self.top = self._git("rev-parse", "--show-toplevel")[:-1]
            self.roots.add(self.top)
        self._listings = Listings(self.top, self._variables)

    @cached_property
    def names(self) -> set[str]:
        """Every path in the index or in a commit, even in one that no branch leads to."""
        unreplaced = Listings(self.top, self._variables | {"GIT_NO_REPLACE_OBJECTS": "1"})
        return unreplaced.ever_held(WHOLE)

    @cached_property
    def tracked(self) -> set[str]:
        return self._listings.tracked(WHOLE)

    def staged(self) -> set[str]:
        """What the next commit would change."""
        return self._listings.staged()

    def autostashed(self) -> set[str]:
        """What the end of an open merge may write, if it set changes aside."""
        if self._kinds([_AUTOSTASH]) != ["commit"]:
            return set()
        # A file that the merge has renamed gets the changes under its new name.
        return self._listings.between(f"{_AUTOSTASH}^", _AUTOSTASH) | self.staged()

    def commits_named(self, revision: str) -> list[str]:
        """In a checkout a branch wins over a tag of the same name, and elsewhere the tag does."""
        if not re.fullmatch(r"[^\0- ]+", revision):
            return []
        names = [f"{name}^{{commit}}" for name in (revision, f"refs/heads/{revision}")]
        given = "".join(f"{name}\n" for name in names)
        found = self._git("cat-file", "--batch-check=%(objectname)", given=given).splitlines()
        return sorted({line for line in found if " " not in line})

    def changed_by(self, commit: str) -> set[str]:
        """What differs between HEAD and the commit."""
        return self._listings.checked_out_by(commit)

    def content(self, commit: str | None, name: str) -> str | Symlink:
        """What the commit, or else the index, holds under that name. No file is empty text."""
        command = ("ls-tree", commit) if commit else ("ls-files", "--stage")
        listed = self._git("--literal-pathspecs", command[0], "-z", command[1], "--", name)
        texts = []
        for details, _, found in (entry.partition("\t") for entry in _names(listed)):
            mode, *rest = details.split()
            if found == name and mode.startswith(("100", _LINK_MODE)):
                texts.append(self._git("cat-file", "blob", rest[1 if commit else 0]))
                if mode == _LINK_MODE:
                    return Symlink(texts[-1])
        return "\n".join(texts)

    def is_commit(self, revision: str) -> bool:
        """Whether the revision can only start from a commit. A blob has no path to check."""
        name = revision.partition(":")[0]
        if not re.fullmatch(r"[^\0- ]+", name):
            return False
        readings = [f"{name}^{{commit}}"]
        for digits in re.findall(r"(?:^|-g)([0-9a-fA-F]{4,64})(?=[~^@]|$)", name):
            readings += self._git("rev-parse", f"--disambiguate={digits.lower()}").split()
        return all(kind == "commit" for kind in self._kinds(readings))

    def _kinds(self, names: list[str]) -> list[str]:
        given = "".join(f"{name}\n" for name in names)
        return self._git("cat-file", "--batch-check=%(objecttype)", given=given).splitlines()

    def _git(self, *arguments: str, given: str = "") -> str:
        try:
            return run_git(self.top, arguments, given, self._variables).text
        except GitFailed as failure:
            raise self._unknown(failure.cause) from None

    def _unknown(self, cause: str) -> Denied:
        problem = f"the history of {self._path[:200]!r} cannot be checked: {cause}"
        return Denied(problem, code="bad_path")


def is_git_store(folder: str) -> bool:
    """Whether git's libraries would take the folder for a `.git`, whatever its name."""
    inside = (os.path.lexists(f"{folder}/{name}") for name in ("objects", "commondir", "gitdir"))
    return os.path.lexists(f"{folder}/HEAD") and any(inside)


def is_work_tree(path: str) -> bool:
    return os.path.lexists(Path(path, ".git")) and not is_git_store(path)


def _names(listing: str) -> set[str]:
    return set(filter(None, listing.split("\0")))
