"""Check that a path, and everything that a tool can reach through it, is in the scope.

A path must be granted however a server might resolve it: as written, with `..` collapsed, and
with symbolic links followed. A whole tree passes if the patterns prove that nothing forbidden
could be in it. Failing that, on this machine, it is walked and each entry is checked: for a
search, each that the search reaches. A denial names nothing that a listing of a folder which may
be read would not show.
"""

import os
import re
import unicodedata
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Final

from capneg._paths.history import History, is_work_tree
from capneg._paths.search import Reach
from capneg_schemas.decision import AgreedScope, PathSet
from capneg_schemas.documents import Access
from capneg_schemas.errors import Denied
from capneg_schemas.scopes import (
    Algebra,
    Budget,
    SetMatcher,
    TooComplex,
    escape,
    is_forbidden,
    is_matched,
    normalise,
)

MAX_ENTRIES: Final = 2_000_000
_PRUNED_DEPTH: Final = 3
"""Any deeper, to list a folder costs less than to ask whether a search enters it."""
_MAX_LENGTH: Final = 4096
_BRIEF_LENGTH: Final = 512
_PROOF_STEPS: Final = 100_000
_FORBIDS_TRIED: Final = 16
"""To name one in a denial."""


class TreeDenied(Denied):
    """The path is granted, but not all that is beneath it. A narrower path may pass."""

    def __init__(self, access: Access, path: str, cause: str) -> None:
        problem = f"the grant does not cover {access} {path[:200]!r} as a whole: {cause}"
        super().__init__(problem, code="not_granted")


class PathChecker:
    """For one call: what git says of a repository is asked once, and then remembered.

    `local` says that the tool sees this machine's files. A check may then wait for the disk.
    """

    def __init__(self, scope: AgreedScope, *, local: bool) -> None:
        self._scope = scope
        self._local = local
        self._histories: dict[str, History] = {}

    def history_of(self, repository: str) -> History:
        if repository not in self._histories:
            self._histories[repository] = History(repository)
        return self._histories[repository]

    def check(
        self,
        path: str,
        access: Access,
        *,
        base: str | None = None,
        tree: bool = False,
        history: bool = False,
        follows_links: bool = True,
        filled_from: str | None = None,
    ) -> None:
        """Raise `Denied` unless the access is granted.

        `tree` takes in all beneath the path, and `history` all that its git repository has ever
        held too. `follows_links` is False for a tool known to leave the links in a tree alone.
        `filled_from` is the absolute path of a tree that is moved or copied to this one.
        """
        check = self._check_of(absolute(path, base), access)
        places = check.places()
        if not (tree or history):
            return
        for place in places:
            check.tree(place, follows_links)
            if filled_from is not None and self._local:
                check.arrivals(place, filled_from)
        if history:
            check.history(places)

    def check_search(self, path: str, reach: Reach) -> None:
        """Raise `Denied` unless the absolute path can be read, and all that the search reaches."""
        check = self._check_of(absolute(path, None), "read")
        for place in check.places():
            check.search(place, reach)

    def is_brief(self, path: object, access: Access) -> bool:
        """Whether checking the path needs no folder listed and no search of the patterns."""
        return (
            isinstance(path, str)
            and len(path) <= _BRIEF_LENGTH
            and path.isascii()
            and not re.search(r"\.\.|\.git", path, re.IGNORECASE)
            # First, so that no disk outside the scope is waited for.
            and path in getattr(self._scope, access)
            and (not self._local or os.path.lexists(path))
        )

    def check_repository(
        self,
        path: str,
        access: Access,
        *,
        revisions: Iterable[str] = (),
        staging: Iterable[str] = (),
    ) -> None:
        """What only git can tell of the repository at that path, so only on this machine.

        `revisions` are read in it, and the absolute paths in `staging` are added to its index.
        """
        if self._local:
            self._check_of(path, access).repository(revisions)
            for tree in staging:
                self._check_of(tree, "write").staging(path)

    def _check_of(self, path: str, access: Access) -> "_Check":
        return _Check(self._scope, access, path, self._local, self.history_of)


def absolute(path: str, base: str | None) -> str:
    """Make the path absolute. Its `..` stays, as after a link that can lead to two places."""
    problem = None
    if not path or len(path) > _MAX_LENGTH:
        problem = "it is empty or too long"
    elif re.search("[\0\ud800-\udfff]", path):
        problem = "it holds a character that no path can"
    elif path.startswith("~"):
        problem = "'~' is the server's to expand; give the absolute path, or put './' before it"
    elif not path.startswith("/") and base is None:
        problem = "it is relative; give the absolute path"
    if problem:
        raise Denied(f"the path {path[:200]!r} cannot be checked: {problem}", code="bad_path")
    return path if path.startswith("/") or base is None else f"{absolute(base, None)}/{path}"


class _Check:
    def __init__(
        self,
        scope: AgreedScope,
        access: Access,
        path: str,
        local: bool,
        history_of: Callable[[str], History],
    ) -> None:
        self._history_of = history_of
        self._granted: PathSet = getattr(scope, access)
        self._readable = scope.read
        self._access = access
        self._path = path
        self._local = local
        self._entries_left = MAX_ENTRIES
        self._walked: set[str] = set()

    def places(self) -> set[str]:
        """Every place that the path may resolve to. Raises `Denied` unless all are granted."""
        if self._path not in self._granted:
            raise self._denied(_why_not(self._granted, self._path))
        places = {os.path.normpath(f"/{self._path.lstrip('/')}")}
        if self._local:
            places |= {place for path in {self._path, *places} for place in _resolved(path)}
        if any(place not in self._granted for place in places):
            links = filter(os.path.islink, _lineage(self._path))
            link = next((each for each in links if os.path.realpath(each) not in self._granted), "")
            named = f"the symbolic link {link[:200]!r}" if link else "a symbolic link"
            raise self._denied(f": {named} leads out of the scope")
        for place in places:
            self._check_git_store(place)
        return places

    def tree(self, root: str, follows_links: bool) -> None:
        if not self._needs_walk(root, follows_links):
            return
        waiting = [root]
        while waiting:
            if (folder := waiting.pop()) in self._walked:
                continue
            self._walked.add(folder)
            for entry in self._beneath(folder):
                if entry.path not in self._members:
                    raise self._tree_denied(f"{self._named(entry.path)} in it is not granted")
                if follows_links and entry.is_symlink():
                    waiting.append(os.path.realpath(entry.path))
                    link = self._named(entry.path)
                    self._require(waiting[-1:], f"{link}, a link in it, leads out of the scope")

    def search(self, root: str, reach: Reach) -> None:
        if not self._needs_walk(root, follows_links=False):
            return
        top = root.rstrip("/")
        coarse = reach.coarse()

        @cache
        def enters(relative: str, barred: str) -> bool:
            is_beneath = barred and len(top + relative) > len(barred)
            return (coarse if is_beneath else reach).enters(top, relative)

        def is_entered(folder: str, barred: str) -> bool:
            return all(enters(each, barred) for each in _lineage(folder[len(top) :].rstrip("/")))

        def matters(barred: str, folder: str, error: OSError) -> bool:
            is_closed = reach.has_our_rights and isinstance(error, PermissionError)
            return not is_closed and is_entered(folder, barred)

        # Each folder, with the topmost entry on the way to it that is not granted.
        waiting = [(root, "")]
        while waiting:
            folder, barred = waiting.pop()
            shows = (coarse if barred else reach).shows
            for entry in self._listing(folder, partial(matters, barred)):
                relative = entry.path[len(top) :]
                is_open = entry.path in self._members and not self._is_store(entry, barred, reach)
                obstacle = "" if is_open else barred or entry.path
                is_hidden = obstacle and (barred or not reach.is_listing)
                if is_hidden and is_entered(folder, barred) and shows(top, relative, entry):
                    raise self._reached(obstacle, reach.remedy(obstacle[len(top) :]))
                if entry.is_dir(follow_symlinks=False):
                    is_deep = is_open and relative.count("/") > _PRUNED_DEPTH
                    if is_deep or is_entered(entry.path, barred):
                        waiting.append((entry.path, barred or obstacle))

    def arrivals(self, root: str, source: str) -> None:
        for origin in {place for p in (source, os.path.normpath(source)) for place in _resolved(p)}:
            entries = list(self._beneath(origin))
            if any(entry.is_symlink() for entry in entries):
                # It could also arrive between another call's check and that call's use.
                raise self._tree_denied("a symbolic link would land in it")
            landing = (root + entry.path.removeprefix(origin) for entry in entries)
            self._require(landing, "something would land where it is not granted")

    def history(self, places: set[str]) -> None:
        if not self._local:
            return
        history = self._history_of(self._path)
        for root in history.roots | places:
            self._require([root], "its repository lies outside the scope")
            if not _is_all_granted(self._granted, root):
                self.tree(root, follows_links=False)
                held = (f"{root}/{name}" for name in history.names)
                self._require(held, "something in its git history is not granted")

    def repository(self, revisions: Iterable[str]) -> None:
        if not all(map(is_work_tree, self.places())):
            raise self._denied(": it is not the top of a git work tree")
        history = self._history_of(self._path)
        self._require(history.roots, "its repository lies outside the scope")
        for root in history.roots:
            if _is_all_granted(self._granted, root):
                continue
            if not all(map(history.is_commit, revisions)):
                raise self._tree_denied("a revision must name a commit, and nothing else")
            if self._access == "write":
                staged = (f"{root}/{name}" for name in history.staged())
                self._require(staged, "something that is staged is not granted")

    def staging(self, repository: str) -> None:
        """Check what git tracks beneath the path too, since staging records deleted files."""
        places = [place for place in self.places() if not _is_all_granted(self._granted, place)]
        top = os.path.realpath(repository)
        for name in self._history_of(top).tracked if places else ():
            if any(f"{top}/{name}".startswith(f"{place}/") for place in places):
                self._require([f"{top}/{name}"], "something that git tracks in it is not granted")

    @cached_property
    def _members(self) -> SetMatcher:
        return SetMatcher(self._granted.within, self._granted.except_)

    def _needs_walk(self, root: str, follows_links: bool) -> bool:
        is_proven = _is_all_granted(self._granted, root)
        if is_proven and not (self._local and follows_links):
            return False
        if not (self._local and (is_proven or self._is_on_this_disk(root))):
            forbids = self._granted.except_[:_FORBIDS_TRIED]
            reaching = (f for f in forbids if not _is_all_granted(_all_but(f), root))
            what = next((f"the forbidden {each[:200]!r}" for each in reaching), "")
            raise self._tree_denied(f"{what or 'something that is not granted'} could lie in it")
        return True

    def _is_store(self, entry: os.DirEntry[str], barred: str, reach: Reach) -> bool:
        """Whether the search would read what git keeps of a folder that is not all granted."""
        if not reach.reads_content:
            return False
        if entry.name.lower() == ".git":
            return not _is_all_granted(self._granted, str(Path(entry.path).parent))
        return barred.lower().endswith("/.git")

    def _reached(self, obstacle: str, remedy: str) -> Denied:
        problem = (
            f"the grant does not cover this search of {self._path[:200]!r}: it would reach "
            f"{self._named(obstacle)}, which may not be read; {remedy}"
        )
        return Denied(problem, code="not_granted")

    def _named(self, path: str) -> str:
        return repr(path[:300]) if str(Path(path).parent) in self._readable else "something"

    def _is_on_this_disk(self, root: str) -> bool:
        """A missing tree is empty only if its folder shows that the tool sees this disk too."""
        folder = Path(root).parent
        is_familiar = self._access == "write" or (folder.name and str(folder) in self._granted)
        return os.path.lexists(root) or bool(is_familiar and folder.is_dir())

    def _check_git_store(self, place: str) -> None:
        if not (found := re.search(r"/\.git(/|$)", place, re.IGNORECASE)):
            return
        if self._access == "write":
            cause = "what is written in .git can run as a command"
            raise Denied(f"no grant covers write {self._path[:200]!r}: {cause}", code="protected")
        if not _is_all_granted(self._granted, place[: found.start()] or "/"):
            raise self._denied(": it holds the history of the folder above it, not all granted")

    def _beneath(self, root: str) -> Iterator[os.DirEntry[str]]:
        folders = [root]
        while folders:
            entries = self._listing(folders.pop(), lambda _folder, _error: True)
            yield from entries
            folders += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]

    def _listing(
        self, folder: str, matters: Callable[[str, OSError], bool]
    ) -> list[os.DirEntry[str]]:
        """`matters` says whether the tool might list a folder that this process cannot."""
        try:
            with os.scandir(folder) as listing:
                entries = list(listing)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            if not matters(folder, error):
                return []
            cause = f"{self._named(folder)} cannot be listed ({error.strerror})"
            raise self._tree_denied(cause) from None
        self._entries_left -= len(entries)
        if self._entries_left < 0:
            raise self._tree_denied(f"it has over {MAX_ENTRIES:,} entries to check")
        return entries

    def _require(self, paths: Iterable[str], cause: str) -> None:
        # The message must not name the path, which the caller may not learn of.
        if any(path not in self._granted for path in paths):
            raise self._tree_denied(cause)

    def _tree_denied(self, cause: str) -> TreeDenied:
        return TreeDenied(self._access, self._path, cause)

    def _denied(self, ending: str) -> Denied:
        problem = f"the grant does not cover {self._access} {self._path[:200]!r}{ending}"
        return Denied(problem, code="not_granted")


def _why_not(granted: PathSet, path: str) -> str:
    """The end of a denial. It names only the start of that path, or patterns of the grant."""
    normal = normalise(path) or ""
    for patterns in granted.within:
        if patterns and not is_matched(patterns, normal):
            more = ", …" if len(patterns) > 3 else ""
            return f": it is outside {', '.join(repr(each[:200]) for each in patterns[:3])}{more}"
    above = _lineage(normal)
    # A grant that is left with no path says so by forbidding everything.
    forbids = tuple(each for each in granted.except_ if each != "/**")
    topmost = bisect(above, False, key=partial(is_forbidden, forbids))
    if topmost < len(above):
        return f": {above[topmost][:200]!r} is forbidden"
    is_emptied = forbids != granted.except_
    cause = ": it has no path, as none was asked for, or each is forbidden or not on offer"
    return cause if is_emptied else ""


def _lineage(path: str) -> list[str]:
    """Each folder on the way down to the path, and the path."""
    return list(accumulate(path.split("/"), "{}/{}".format))[1:]


def _all_but(forbid: str) -> PathSet:
    return PathSet((("/**",),), (forbid,))


def _resolved(path: str) -> set[str]:
    """Follow links. Some servers also open a name that differs only in its Unicode form."""
    places = {os.path.realpath(path)}
    if not path.isascii() or not os.path.lexists(path):
        folders = {"/"}
        for name in filter(None, path.split("/")):
            folders = {
                os.path.realpath(Path(folder, spelling))
                for folder in folders
                for spelling in _spellings(folder, name)
            }
        places |= folders
    return places


def _spellings(folder: str, name: str) -> set[str]:
    if os.path.lexists(Path(folder, name)):
        return {name}
    try:
        others = [other.name for other in Path(folder).iterdir()]
    except OSError:
        others = []
    wanted = unicodedata.normalize("NFC", name)
    return {name, *(other for other in others if unicodedata.normalize("NFC", other) == wanted)}


@lru_cache(maxsize=1024)
def _is_all_granted(granted: PathSet, root: str) -> bool:
    """Whether the patterns alone prove that all beneath the root is granted."""
    everything = (escape(normalise(root) or "") + "/**",)
    algebra = Algebra(Budget(_PROOF_STEPS))
    try:
        return (
            bool(granted.within)
            and all(algebra.find_path(everything, outside=each) is None for each in granted.within)
            and not (
                granted.except_ and algebra.reaches(everything, trees=granted.except_, forbidden=())
            )
        )
    except (TooComplex, ValueError):
        return False
