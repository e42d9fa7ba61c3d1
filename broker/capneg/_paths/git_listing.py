"""Ask git which files a command would show or take. Each name is a path from the repository's top.

A listing may hold more than the command would reach, and never less. Where it would depend on a
pattern of the agent's, the pattern is widened: a verdict that depended on it would let the agent
spell out a forbidden name, one letter for each call.
"""

import codecs
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Final, NamedTuple

from capneg_schemas.errors import Denied

_SECONDS: Final = 20
_WILDCARD: Final = re.compile(r"[*?\[\\]")
_RAW: Final = ("-r", "-z", "--raw", "--no-renames", "--no-relative", "--ignore-submodules=none")
_GITLINK: Final = "160000"
_WARNED_OF: Final = re.compile(
    r"^warning: (?:could not open directory|unable to access) '([^/].*)'"
    r"|^([^/].*): Permission denied$",
    re.MULTILINE,
)


class GitFailed(Exception):
    """If git ran, `said` is the first line of its own error, and `status` its exit code."""

    def __init__(self, cause: str, said: str = "", status: int | None = None) -> None:
        self.cause = cause
        self.said = said
        self.status = status


class Output(NamedTuple):
    text: str
    warnings: str


def run_git(
    folder: str, arguments: Iterable[str], given: str, variables: Mapping[str, str]
) -> Output:
    """It takes no lock, fetches nothing and starts no file-system monitor."""
    import subprocess  # On use: the hook loads this module for every call.

    fixed = {"GIT_NO_LAZY_FETCH": "1", "GIT_OPTIONAL_LOCKS": "0", "LANGUAGE": "en"}
    try:
        done = subprocess.run(
            ["git", "-c", "core.fsmonitor=false", "-C", folder, *arguments],
            input=os.fsencode(re.sub("[\ud800-\udc7f\udd00-\udfff]", "?", given)),
            capture_output=True,
            env={**variables, **fixed},
            timeout=_SECONDS,
            check=True,
        )
    except subprocess.TimeoutExpired:
        raise GitFailed(f"that takes over {_SECONDS} s; give a log a count with -n") from None
    except subprocess.CalledProcessError as error:
        said = os.fsdecode(error.stderr).partition("\n")[0][:200]
        raise GitFailed("git does not take it for a repository", said, error.returncode) from None
    except OSError:
        raise GitFailed("git cannot be run") from None
    return Output(os.fsdecode(done.stdout), os.fsdecode(done.stderr))


class Pathspec(NamedTuple):
    """The paths that a command is limited to. One that ends in a slash can only be a folder."""

    included: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()

    @property
    def has_glob(self) -> bool:
        return any(map(_WILDCARD.search, (*self.included, *self.excluded)))

    @property
    def is_plain(self) -> bool:
        """Whether git is asked about just what the command names."""
        return not (self.has_glob or self.excluded)

    @property
    def trees(self) -> list[str]:
        """A glob stands for the whole folder in which it starts. The top is the empty name."""
        return [re.sub(r"[^/]*[*?\[\\].*", "", each, flags=re.DOTALL) for each in self.included]

    @property
    def arguments(self) -> list[str]:
        return ["--", *(() if "" in self.trees else (f":(literal){each}" for each in self.trees))]

    @property
    def limits(self) -> list[str]:
        """For a log of plain paths. Given the top, unlike nothing, it skips empty commits."""
        return ["--", *(f":(literal){each}" if each else "." for each in self.included)]

    def keeps(self, name: str) -> bool:
        return not (self.excluded and any(_is_in(name, each) for each in self._sure_exclusions()))

    def _sure_exclusions(self) -> Iterable[str]:
        # Some commands skip the paths' common start in an exclusion too, and then misread it.
        common = os.path.commonpath([each.rpartition("/")[0] for each in self.trees] or [""])
        start = f"{common}/" if common else ""
        literal = (each for each in self.excluded if not _WILDCARD.search(each))
        return (each for each in literal if each.startswith(start) and each != start)


WHOLE: Final = Pathspec()


class Status(NamedTuple):
    codes: dict[str, str]
    """The two letters of `git status --short`, for each file that is changed or untracked."""
    ignored: set[str]
    """What matches an ignore rule. Git does not look into such a folder."""
    unreadable: set[str]
    """What git would name in a warning."""


class Listings:
    """`variables` are the environment that the command itself would have."""

    def __init__(self, top: str, variables: Mapping[str, str]) -> None:
        self.top = top
        self._variables = variables
        self.submodules: set[str] = set()
        """Those among the names that have been listed so far."""

    def status(self, paths: Pathspec, *, untracked: bool, submodules: str = "none") -> Status:
        """Like the command, this runs the clean filter on a file whose time has changed."""
        others = ("-uall", "--ignored=matching") if untracked else ("-uno",)
        flags = ("--porcelain", "-z", "--no-renames", f"--ignore-submodules={submodules}")
        output = self._run("status", *flags, *others, *paths.arguments)
        found = [(entry[3:].rstrip("/"), entry[:2]) for entry in _split(output.text)]
        found = [(name, code) for name, code in found if paths.keeps(name)]
        codes: dict[str, str] = {}
        for name, code in found:
            # A file that has left the index alone is listed twice: as deleted, and as untracked.
            if code != "!!":
                codes[name] = code if name not in codes else "D?"
        warned = (match[1] or match[2] for match in _WARNED_OF.finditer(output.warnings))
        ignored = {name for name, code in found if code == "!!"}
        return Status(codes, ignored, {name.rstrip("/") for name in warned})

    def ignore_rules(self, paths: Iterable[str]) -> set[tuple[str, str]]:
        """The file and the pattern of each rule that decides on one of these paths."""
        given = "".join(f"./{path}\0" for path in paths)
        flags = ("--verbose", "--non-matching", "--no-index", "-z", "--stdin")
        try:
            fields = run_git(self.top, ("check-ignore", *flags), given, self._variables).text
        except GitFailed as failure:
            if failure.status == 1:  # None of them is ignored.
                return set()
            raise self._unknown(failure) from None
        parts = fields.split("\0")
        return {rule for rule in zip(parts[:-1:4], parts[2::4], strict=True) if rule[0]}

    def rule_files(self) -> set[str]:
        """The real paths of the files of ignore rules and attributes that can have any name."""
        home = Path(self._variables.get("HOME", "/"), ".config")
        folder = Path(self._variables.get("XDG_CONFIG_HOME") or home, "git")
        asked = ("--git-path", "info/exclude", "--git-path", "info/attributes")
        paths = self.ask("rev-parse", *asked).splitlines()
        for key, name in (("core.excludesFile", "ignore"), ("core.attributesFile", "attributes")):
            paths.append(self.ask("config", "--type=path", f"--default={folder / name}", key)[:-1])
        return {os.path.realpath(Path(self.top, path)) for path in paths if path}

    def tracked(self, paths: Pathspec) -> set[str]:
        return self._entries(paths, "ls-files", "-z", "--stage")

    def files(self, flags: Iterable[str], paths: Pathspec) -> set[str]:
        """What `git ls-files` prints with these flags."""
        names = _split(self.ask("ls-files", "-z", *flags, *paths.arguments))
        return {name.rstrip("/") for name in names if paths.keeps(name)}

    def held_by(self, commit: str, paths: Pathspec) -> set[str]:
        return self._entries(paths, "ls-tree", "-r", "-z", commit)

    def children(self, commit: str, name: str) -> set[str]:
        """The entries of a commit's folder."""
        folder = [f":(literal){name}/"] if name else []
        return set(_split(self.ask("ls-tree", "-z", "--name-only", commit, "--", *folder)))

    def unstaged(self, paths: Pathspec) -> set[str]:
        """With the files of which only the time has changed, which a warning may name."""
        return self._changes(paths, "diff-files")

    def unwatched(self, paths: Pathspec) -> set[str]:
        """Those of which git does not tell whether they have changed."""
        entries = _split(self.ask("ls-files", "-z", "-v", *paths.arguments))
        names = {entry[2:] for entry in entries if entry[0] != "H"}
        return {*filter(paths.keeps, names), *self.status(paths, untracked=False).unreadable}

    def with_new_lines(self, paths: Pathspec) -> set[str]:
        """Those whose lines differ from the index's. `git status` also counts a change of line
        endings that staging would undo."""
        flags = ("-z", "--numstat", "--no-renames", "--ignore-submodules=all")
        rows = (
            row.split("\t", 2) for row in _split(self.ask("diff-files", *flags, *paths.arguments))
        )
        return {name for *counts, name in rows if {*counts} - {"0", "-"}}

    def staged(self, paths: Pathspec = WHOLE, commit: str | None = None) -> set[str]:
        """What differs between the index and the commit, or HEAD."""
        return self._changes(paths, "diff-index", "--cached", commit or self._base)

    def has_staged_files(self) -> bool:
        """`git add -N` stages none, and a setting can make git overlook a submodule."""
        flags = ("--cached", "--name-only", "--ita-invisible-in-index", "--ignore-submodules=all")
        return bool(self.ask("diff-index", *flags, self._base, "--"))

    def changed_since(self, commit: str, paths: Pathspec) -> set[str]:
        """What differs between the commit and the disk."""
        return self._changes(paths, "diff-index", commit)

    def between(self, first: str, second: str, paths: Pathspec = WHOLE) -> set[str]:
        return self._changes(paths, "diff-tree", first, second)

    def checked_out_by(self, commit: str) -> set[str]:
        """What may change as HEAD moves to the commit."""
        if self.head:
            return self.between("HEAD", commit)
        return self.tracked(WHOLE) | self.held_by(commit, WHOLE)

    def changed_by(
        self, commits: Iterable[str], paths: Pathspec = WHOLE, merges: str = "first-parent"
    ) -> set[str]:
        """Given their ids. By default a merge counts with what it brings to its first parent."""
        flags = ("--stdin", "--root", "--no-commit-id", f"--diff-merges={merges}")
        return self._changes(paths, "diff-tree", *flags, given="\n".join((*commits, "")))

    def shown_by(self, commits: Sequence[str], paths: Pathspec = WHOLE) -> set[str]:
        """As `git show` prints them. Where a merge's combined diff has a file that a parent lacks,
        git may take any other of that parent's files for its earlier version, and print that."""
        flags = ("--stdin", "-c", "-r", "--raw", "--no-renames", *paths.arguments)
        combined = self.ask("diff-tree", *flags, given="\n".join((*commits, "")))
        may_rename = re.search(r"(?m)^::[^\t]*A[A-Z]*\t", combined)
        return self.changed_by(commits, paths, "separate" if may_rename else "first-parent")

    def ever_held(self, paths: Pathspec) -> set[str]:
        """What any commit has held, even one that no branch leads to."""
        objects = self.ask("cat-file", "--batch-all-objects", "--unordered", "--batch-check")
        commits = re.findall(r"^(\w+) commit ", objects, re.MULTILINE)
        return self.changed_by(commits, paths) | self.tracked(paths)

    def commits(self, command: str, arguments: Sequence[str]) -> list[str]:
        """The ids of those that `git log` or `git show` would print."""
        flags = ("--no-patch", "--no-show-signature", "--format=%x00%H")
        # `--grep` searches a commit's notes too, if the format would print them.
        is_grep = any(each.startswith("--grep") for each in arguments)
        notes = ("--no-notes", "--notes") if is_grep else ("--no-notes",)
        listed = "".join(self.ask(command, *flags, each, *arguments) for each in notes)
        return list(dict.fromkeys(re.findall(r"\0([0-9a-f]+)", listed)))

    def merge_bases(self, first: str, second: str) -> list[str]:
        return self.ask("merge-base", "--all", first, second).split()

    def blamed(self, arguments: Sequence[str]) -> set[str]:
        """The names that the file had in the commits which `git blame` would print."""
        text = self.ask("blame", "--incremental", *arguments)
        return set(map(_unquoted, re.findall(r"(?m)^(?:filename|previous \w+) (.*)", text)))

    def setting(self, key: str) -> str:
        return self.ask("config", "--default=", "--get", key).strip().lower()

    def is_on(self, key: str) -> bool:
        return self.ask("config", "--type=bool", "--default=false", "--get", key) == "true\n"

    def id_of(self, revision: str) -> str | None:
        """That of the commit which git takes it for."""
        # Where `stash@{0}^3` is missing, git reads all of `@{0}^3^{commit}` as a date.
        given = f"{revision}\n{revision}^{{commit}}\n"
        found = self.ask("cat-file", "--batch-check=%(objectname)", given=given)
        return None if " " in found else found.split()[-1]

    @cached_property
    def head(self) -> list[str]:
        """Its id. Empty before the first commit."""
        return list(filter(None, [self.id_of("HEAD")]))

    def ask(self, *arguments: str, given: str = "") -> str:
        return self._run(*arguments, given=given).text

    @property
    def _base(self) -> str:
        return (self.head or self.ask("hash-object", "-t", "tree", "--stdin").split())[0]

    def _entries(self, paths: Pathspec, *arguments: str) -> set[str]:
        entries = (each.partition("\t") for each in _split(self.ask(*arguments, *paths.arguments)))
        return self._kept(paths, ((details, name) for details, _, name in entries))

    def _changes(self, paths: Pathspec, command: str, *arguments: str, given: str = "") -> set[str]:
        parts = _split(self.ask(command, *_RAW, *arguments, *paths.arguments, given=given))
        return self._kept(paths, zip(parts[::2], parts[1::2], strict=True))

    def _kept(self, paths: Pathspec, entries: Iterable[tuple[str, str]]) -> set[str]:
        """Each entry is a name, after details that start with its modes."""
        names = set()
        for details, name in entries:
            names.add(name)
            if _GITLINK in details[:14]:
                self.submodules.add(name)
        return set(filter(paths.keeps, names))

    def _run(self, *arguments: str, given: str = "") -> Output:
        try:
            return run_git(self.top, arguments, given, self._variables)
        except GitFailed as failure:
            raise self._unknown(failure, arguments[0]) from None

    def _unknown(self, failure: GitFailed, command: str = "check-ignore") -> Denied:
        # Git's own error may name a forbidden file.
        cause = failure.cause if failure.status is None else f"`git {command}` fails"
        problem = f"what git would reach in {self.top[:200]!r} cannot be checked: {cause}"
        return Denied(problem, code="bad_path")


def _is_in(name: str, tree: str) -> bool:
    return name == tree or name.startswith(f"{tree.removesuffix('/')}/")


def _split(listing: str) -> list[str]:
    return listing.split("\0")[:-1]


def _unquoted(name: str) -> str:
    """Git quotes an unusual name as C does."""
    if not name.startswith('"'):
        return name
    return os.fsdecode(codecs.decode(os.fsencode(name[1:-1]), "unicode_escape").encode("latin-1"))
