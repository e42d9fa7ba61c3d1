"""What a git repository on this machine has ever held. Only git's plumbing is run."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Final, NamedTuple

from capneg._environment import child_environment
from capneg_schemas.errors import Denied

_SECONDS: Final = 20
_AUTOSTASH: Final = "MERGE_AUTOSTASH"
_LINK_MODE: Final = "120000"


class Symlink(NamedTuple):
    target: str


class GitFailed(Exception):
    """`said` is the first line of git's own error, if it ran."""

    def __init__(self, cause: str, said: str = "") -> None:
        self.cause = cause
        self.said = said


def run_git(folder: str, arguments: Iterable[str], given: str, variables: Mapping[str, str]) -> str:
    """Its output. It takes no lock, fetches nothing and starts no file-system monitor."""
    import subprocess  # On use: the hook loads this module for every call.

    try:
        done = subprocess.run(
            ["git", "-c", "core.fsmonitor=false", "-C", folder, *arguments],
            input=os.fsencode(re.sub("[\ud800-\udc7f\udd00-\udfff]", "?", given)),
            capture_output=True,
            env={**variables, "GIT_NO_LAZY_FETCH": "1", "GIT_OPTIONAL_LOCKS": "0"},
            timeout=_SECONDS,
            check=True,
        )
    except subprocess.TimeoutExpired:
        raise GitFailed(f"that takes over {_SECONDS} s") from None
    except subprocess.CalledProcessError as error:
        said = os.fsdecode(error.stderr).partition("\n")[0][:200]
        raise GitFailed("git does not take it for a repository", said) from None
    except OSError:
        raise GitFailed("git cannot be run") from None
    return os.fsdecode(done.stdout)


class History:
    def __init__(self, path: str) -> None:
        self._path = self.top = path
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

    @cached_property
    def names(self) -> set[str]:
        """Every path in the index or in a commit, even in one that no branch leads to."""
        objects = self._git("cat-file", "--batch-all-objects", "--unordered", "--batch-check")
        commits = [line.split()[0] for line in objects.splitlines() if " commit " in line]
        changed = self._git(
            *("diff-tree", "--stdin", "-r", "-m", "--root", "-z", "--no-commit-id", "--name-only"),
            *("--no-renames", "--no-relative", "--ignore-submodules=none"),
            given="".join(f"{commit}\n" for commit in commits),
        )
        return _names(changed) | self.tracked

    @cached_property
    def tracked(self) -> set[str]:
        return _names(self._git("ls-files", "-z"))

    def staged(self) -> set[str]:
        """What the next commit would change."""
        if self._kinds(["HEAD"]) != ["commit"]:
            return self.tracked
        flags = ("--cached", "--name-only", "-z", "--no-renames", "--ignore-submodules=none")
        return _names(self._git("diff-index", *flags, "HEAD", "--"))

    def autostashed(self) -> set[str]:
        """What the end of an open merge may write, if it set changes aside."""
        if self._kinds([_AUTOSTASH]) != ["commit"]:
            return set()
        # A file that the merge has renamed gets the changes under its new name.
        return self._differences(f"{_AUTOSTASH}^", _AUTOSTASH) | self.staged()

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
        if self._kinds(["HEAD"]) != ["commit"]:
            return self.tracked | _names(self._git("ls-tree", "-r", "-z", "--name-only", commit))
        return self._differences("HEAD", commit)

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

    def _differences(self, first: str, second: str) -> set[str]:
        flags = ("-r", "-z", "--name-only", "--no-renames", "--ignore-submodules=none")
        return _names(self._git("diff-tree", *flags, first, second, "--"))

    def _kinds(self, names: list[str]) -> list[str]:
        given = "".join(f"{name}\n" for name in names)
        return self._git("cat-file", "--batch-check=%(objecttype)", given=given).splitlines()

    def _git(self, *arguments: str, given: str = "") -> str:
        # A repository that the environment names is not the one at this path.
        kept = {k: v for k, v in child_environment().items() if not k.startswith("GIT_")}
        try:
            return run_git(self.top, ("--no-replace-objects", *arguments), given, kept)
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
