"""The repository that a command would run in. Nothing asked of git here runs a hook or a filter."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import dropwhile
from pathlib import Path

from capneg._paths.git_listing import GitFailed, run_git
from capneg_schemas.errors import Denied


class Repository:
    """`variables` are the command's environment. `refusal` puts a subject before a problem."""

    def __init__(
        self, cwd: str, variables: Mapping[str, str], refusal: Callable[[str], Denied]
    ) -> None:
        self.variables, self.refusal = variables, refusal
        self.cwd = self.top = os.path.realpath(cwd)
        asked = ("--show-toplevel", "--git-dir", "--git-common-dir", "--git-path", "hooks")
        # Before 2.31, git does not know --path-format, and prints it as a fifth line.
        locating = ("rev-parse", "--path-format=absolute", *asked)
        found = self._git(*locating).splitlines()
        if len(found) != 4:
            raise self.refusal("needs git 2.31 or later, and a repository with a plain path")
        self.top, *stores, self.hooks = found
        # Any other store could be one that the agent wrote, with a `config` of its own.
        if not all(".git" in Path(store).resolve().parts for store in stores):
            raise self.refusal("works only in a repository that is kept in a `.git` folder")
        if not Path(self.cwd).is_relative_to(self.top):
            raise self.refusal("works only inside the repository's working tree")
        if self.cwd != self.top and self._git(*locating).splitlines() != found:
            raise self.refusal("finds another repository at the top of this working tree")

    def name_of(self, path: str) -> str:
        """From the top, which is itself the empty name.

        Git takes a path that leaves the top for an outside one even if it comes back, and `git
        diff` then compares any two files on disk, where `..` after a link leads elsewhere.
        """
        if ".." in dropwhile(lambda part: part == "..", Path(path).parts):
            raise self.refusal(f"takes '..' only at the start of a path, unlike {path[:200]!r}")
        place = Path(os.path.normpath(Path(self.cwd, path)))
        depth = len(Path(self.cwd).relative_to(self.top).parts)
        if Path(path).parts.count("..") > depth or not place.is_relative_to(self.top):
            raise self.refusal(f"takes no path outside the repository, as {path[:200]!r} is")
        return "/".join(place.relative_to(self.top).parts)

    def kind_of(self, revision: str) -> str | None:
        """`commit`, also for a tag of one; another kind of object; or None for no object."""
        given = f"{revision}\n{revision}^{{commit}}\n"
        try:
            asked = ("cat-file", "--batch-check=%(objecttype)")
            answer = run_git(self.top, asked, given, self.variables).text
        except GitFailed as failure:
            # Git gives up on an upstream, or an entry of the reflog, that is not there.
            if "@{" in revision and failure.status == 128:
                return None
            raise self._unknown(failure) from None
        itself, peeled = answer.splitlines()
        if itself.endswith(" missing"):
            return None
        return "commit" if itself in ("commit", "tag") and peeled == "commit" else "other"

    def is_entry(self, word: str, revision: str, name: str) -> bool:
        """Whether git reads the word as just the commit's file or folder of that name."""
        if name:
            listing = self._git("ls-tree", "-z", revision, "--", f":(literal){name}")
            listed = listing.partition("\t")[0].split()
            # A submodule's entry is a commit, which git would show whole.
            wanted = listed[2:] if listed[1:2] in (["blob"], ["tree"]) else []
        else:
            wanted = self._git("rev-parse", f"{revision}^{{tree}}").split()
        return bool(wanted) and (
            self._git("-C", self.cwd, "rev-parse", word, "--").split() == [*wanted, "--"]
        )

    @cached_property
    def gitlinks(self) -> set[str]:
        """The names of the submodules in the index."""
        entries = self._git("ls-files", "-z", "--stage").split("\0")
        return {entry.partition("\t")[2] for entry in entries if entry.startswith("160000 ")}

    def submodules(self) -> Iterator["Repository"]:
        """Those that are checked out."""
        for name in self.gitlinks:
            folder = str(Path(self.top, name))
            if os.path.lexists(Path(folder, ".git")):
                submodule = Repository(folder, self.variables, self.refusal)
                if submodule.top != folder:
                    raise self.refusal("works with no submodule whose working tree is elsewhere")
                yield submodule

    @cached_property
    def config(self) -> list[tuple[str, str, str]]:
        """Each setting's origin, key and value."""
        parts = self._git("config", "--list", "--show-origin", "-z").split("\0")[:-1]
        entries = zip(parts[::2], (part.partition("\n") for part in parts[1::2]), strict=True)
        return [(origin, key, value) for origin, (key, _, value) in entries]

    def _git(self, *arguments: str, given: str = "") -> str:
        try:
            return run_git(self.top, arguments, given, self.variables).text
        except GitFailed as failure:
            raise self._unknown(failure) from None

    def _unknown(self, failure: GitFailed) -> Denied:
        return self.refusal(f"cannot look at the repository: {failure.said or failure.cause}")
