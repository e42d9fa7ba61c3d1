"""The repository that a command would run in. Nothing asked of git here runs a hook or a filter."""

import os
import subprocess
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Final

from capneg._hook.git.syntax import refusal

_SECONDS: Final = 20


class Repository:
    def __init__(self, cwd: str) -> None:
        self.cwd = self.top = os.path.realpath(cwd)
        asked = ("--show-toplevel", "--git-dir", "--git-common-dir", "--git-path", "hooks")
        found = self._git("rev-parse", "--path-format=absolute", *asked).splitlines()
        if len(found) != 4:
            raise refusal("needs git 2.31 or later, and a repository with a plain path")
        self.top, *stores, self._hooks = found
        # Any other store could be one that the agent wrote, with a `config` of its own.
        if not all(".git" in Path(store).resolve().parts for store in stores):
            raise refusal("works only in a repository that is kept in a `.git` folder")
        if not Path(self.cwd).is_relative_to(self.top):
            raise refusal("works only inside the repository's working tree")

    def name_of(self, path: str) -> str:
        """From the top, which is itself the empty name."""
        place = Path(os.path.normpath(Path(self.cwd, path)))
        if not place.is_relative_to(self.top):
            raise refusal(f"takes no path outside the repository, as {path[:200]!r} is")
        return "/".join(place.relative_to(self.top).parts)

    def kind_of(self, revision: str) -> str | None:
        """`commit`, also for a tag of one; another kind of object; or None for no object."""
        given = f"{revision}\n{revision}^{{commit}}\n"
        answer = self._git("cat-file", "--batch-check=%(objecttype)", given=given)
        itself, peeled = answer.splitlines()
        if itself.endswith(" missing"):
            return None
        return "commit" if itself in ("commit", "tag") and peeled == "commit" else "other"

    @cached_property
    def head(self) -> list[str]:
        """Empty before the first commit."""
        return ["HEAD"] if self.kind_of("HEAD") else []

    def names_in(self, revisions: Iterable[str]) -> set[str]:
        """The files of the index, of HEAD and of the commits."""
        names = self._names("ls-files", "-z")
        for revision in {*self.head, *revisions}:
            names |= self._names("ls-tree", "-r", "-z", "--name-only", revision)
        return names

    def staged(self) -> set[str]:
        if not self.head:
            return self.names_in(())
        return self._differences("diff-index", "--cached", "HEAD")

    def changed_by(self, revision: str) -> set[str]:
        """What differs between HEAD and the commit."""
        if not self.head:
            return self.names_in([revision])
        return self._differences("diff-tree", "-r", "HEAD", revision)

    def is_set(self, key: str) -> bool:
        return any(name == key and value != "false" for _, name, value in self._config)

    def controls(self) -> Iterator[str]:
        """The files, present or not, that tell git which programs to run."""
        yield str(Path(self._hooks, "pre-commit"))
        yield from (str(hook) for hook in Path(self._hooks).glob("*") if hook.suffix != ".sample")
        for origin, key, value in self._config:
            if origin.startswith("file:"):
                file = Path(self.top, origin.removeprefix("file:"))
                yield str(file)
                if key.startswith(("include.", "includeif.")) and key.endswith(".path"):
                    yield str(file.parent / Path(value).expanduser())

    @cached_property
    def _config(self) -> list[tuple[str, str, str]]:
        parts = self._git("config", "--list", "--show-origin", "-z").split("\0")[:-1]
        entries = zip(parts[::2], (part.partition("\n") for part in parts[1::2]), strict=True)
        return [(origin, key, value) for origin, (key, _, value) in entries]

    def _differences(self, command: str, *arguments: str) -> set[str]:
        flags = ("-z", "--name-only", "--no-renames", "--ignore-submodules=none")
        return self._names(command, *flags, *arguments, "--")

    def _names(self, *arguments: str) -> set[str]:
        return set(self._git(*arguments).split("\0")[:-1])

    def _git(self, *arguments: str, given: str = "") -> str:
        # GIT_* stays, since the command itself would inherit it.
        kept = {name: value for name, value in os.environ.items() if not name.startswith("CAPNEG_")}
        try:
            done = subprocess.run(
                ["git", "-c", "core.fsmonitor=false", "-C", self.top, *arguments],
                input=os.fsencode(given),
                capture_output=True,
                env=kept | {"GIT_NO_LAZY_FETCH": "1", "GIT_OPTIONAL_LOCKS": "0"},
                timeout=_SECONDS,
                check=True,
            )
        except subprocess.CalledProcessError as error:
            said = os.fsdecode(error.stderr).partition("\n")[0][:200]
            raise refusal(f"cannot look at the repository: {said}") from None
        except (OSError, subprocess.TimeoutExpired) as error:
            raise refusal(f"cannot run git: {error}") from None
        return os.fsdecode(done.stdout)
