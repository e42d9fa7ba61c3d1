"""Keep an instruction file, such as CLAUDE.md, from pulling in a file that may not be read.

Claude Code loads these files by itself, with no tool call to check, and with them each file that
they import as `@path`, and so on. So a change is judged by what would be loaded after it. Imports
are found without parsing Markdown, in every reading that a parser could give the text.
"""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Final

from capneg._paths.checker import PathChecker
from capneg._paths.history import Symlink
from capneg._paths.protected import OF_PROCESSES, fixed_start
from capneg_schemas.decision import AgreedScope, PathSet
from capneg_schemas.errors import Denied
from capneg_schemas.scopes import normalise

_NAMES: Final = ("CLAUDE.md", "CLAUDE.local.md", "AGENTS.md")
_FOLDED_NAMES: Final = frozenset(name.casefold() for name in _NAMES)
_DEEPEST: Final = 6
"""Claude Code follows five imports in a row."""
_MOST_IMPORTS: Final = 20_000
_SEARCHED: Final = 2000
"""Folders, where no project bounds the search."""
_SEARCHED_AT_MOST: Final = 200_000
"""The same, for a text that names a forbidden file."""
_MOST_BYTES: Final = 8 << 20
_SPACE: Final = r"\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
"""White space to JavaScript, which is not Python's."""
_IMPORT: Final = re.compile(rf"(?<![a-zA-Z0-9])@(?=((?:[^{_SPACE}\\]|\\ )+))")
_MARK: Final = re.compile(r"[*_\[\]<`!#]|\Z")
"""Where emphasis, a link, code or a fragment may end a name."""
_LONGEST_NAME: Final = 255


Content = str | Symlink | None
"""What a path will hold. None if that cannot be told."""
Changes = Mapping[str, Callable[[], Content]]
"""By absolute path. Few of them are ever asked for."""


class _Unknown(Exception):
    """The content of this path cannot be told."""


class Instructions:
    """Instruction files are sought above each change, and anywhere beneath `project`.

    With no project, the folders that the scope names are searched, each from the top of its
    repository. If they are too large, or it names none, one could go unseen, and any file that is
    written is taken to be loaded. Nor may an instruction file then import a writable file from
    elsewhere than beneath itself.
    """

    def __init__(self, scope: AgreedScope, project: str | None) -> None:
        self._checker = PathChecker(scope, local=True)
        self._writable = scope.write
        patterns = chain(*scope.read.within, *scope.write.within)
        self._tops = set(map(fixed_start, patterns))
        # An alias such as `@/dev/utils` names no device.
        forbids = tuple(each for each in scope.read.except_ if each not in OF_PROCESSES)
        self._unforbidden = PathSet((("/**",),), forbids)
        self._project = project

    def check(self, changes: Changes, *, trees: bool, found: set[Path] | None = None) -> None:
        """Raise `Denied` if the changes would have a file loaded that may not be read.

        With `trees`, what cannot be told may be a folder or a link to one. `found` are the folders
        with instruction files, if they have been sought already.
        """
        after = _Disk(changes, trees)
        for root in self._roots(changes, self._sought() if found is None else found):
            after.has_met_change = False
            try:
                loaded = after.loaded_with(root)
                if after.has_met_change:
                    self._check_loaded(root, loaded, _Disk({}, trees).loaded_with(root))
            except _Unknown as unknown:
                raise _unchecked(unknown.args[0]) from None

    def check_write(self, path: str, content: Callable[[], Content], *, tree: bool) -> None:
        """As `check`, for one path. The project is searched only if the path could do harm."""
        found = None
        try:
            loaded = _Disk({path: content}, tree).loaded_with(path)
            if self._project is None:
                new = loaded - _Disk({}, tree).loaded_with(path)
                named = next(filter(self._is_forbidden, filter(os.path.isfile, new)), None)
                if named and (found := self._sought_everywhere()) is None:
                    raise _imports_ungranted(path, named)
            elif not any(self._is_forbidden(each) or self._is_withheld(each) for each in loaded):
                return
        except _Unknown:
            pass
        self.check({path: content}, trees=tree, found=found)

    def check_text(self, path: str, content: Content) -> None:
        """For a file on another machine, of which only its name and its new text are known."""
        if isinstance(content, str):
            imported = islice(_imports(content, [str(Path(path).parent)]), _MOST_IMPORTS)
            for count, each in enumerate(imported, 1):
                if self._is_forbidden(each):
                    raise _imports_ungranted(path, each)
                if count == _MOST_IMPORTS and _is_instruction_file(path):
                    raise _unchecked(path)
        elif _is_instruction_file(path):
            raise _unchecked(path)

    def _check_loaded(self, root: str, loaded: set[str], earlier: set[str]) -> None:
        for path in filter(self._is_forbidden, loaded):
            if path not in earlier or os.path.lexists(path):
                raise _imports_ungranted(root, path)
        # What the user already imports from outside the scope stays theirs to keep.
        for path in loaded - earlier:
            if self._is_withheld(path):
                raise _imports_ungranted(root, path)
            folder = str(Path(root).parent).partition("/.claude")[0]
            is_beneath = Path(path).is_relative_to(folder)
            if self._project is None and not is_beneath and path in self._writable:
                problem = (
                    f"{root[:200]!r} would import {path[:200]!r}, whose later changes could not "
                    f"be checked; import a writable file only from beneath {folder[:200]!r}"
                )
                raise Denied(problem, code="protected")

    def _is_forbidden(self, path: str) -> bool:
        # The scope denies a path that is too long to exist, and such a word imports nothing.
        return path not in self._unforbidden and normalise(path) is not None

    def _is_withheld(self, path: str) -> bool:
        """Most words with an `@` name no file, so only one that exists counts."""
        try:
            if os.path.isfile(path):  # noqa: PTH113  Unlike `Path`, it takes any text.
                self._checker.check(path, "read")
        except Denied:
            return True
        return False

    def _sought(self) -> set[Path]:
        tops, most = ([self._project], None) if self._project else (self._tops - {""}, _SEARCHED)
        return {Path(f) for top in tops for f, has_some in islice(_folders(top), most) if has_some}

    def _sought_everywhere(self) -> set[Path] | None:
        """None if the search cannot be finished."""
        if "" in self._tops:
            return None
        walks = map(_folders, set(map(_repository_of, self._tops)))
        seen = list(islice(chain.from_iterable(walks), _SEARCHED_AT_MOST))
        found = {Path(folder) for folder, has_some in seen if has_some}
        return found if len(seen) < _SEARCHED_AT_MOST else None

    def _roots(self, changed: Iterable[str], found: set[Path]) -> list[str]:
        roots = {path for path in changed if _is_instruction_file(path)}
        folders = {folder for path in changed for folder in Path(path).parents} | {Path.home()}
        if self._project:
            folders |= {Path(self._project), *Path(self._project).parents}
        folders |= found
        own = {folder / ".claude" for folder in folders}
        own |= set(map(Path, filter(None, [os.environ.get("CLAUDE_CONFIG_DIR")])))
        named = (str(folder / name) for folder in folders | own for name in _NAMES)
        roots |= set(filter(os.path.lexists, named))
        for each in own:
            rules = os.walk(each / "rules", followlinks=True)
            roots |= {f"{inner}/{name}" for inner, _, names in rules for name in names}
        return sorted(roots)


class _Disk:
    """The files as they would be after the changes."""

    def __init__(self, changes: Changes, trees: bool) -> None:
        self._real_folder = cache(os.path.realpath)
        self._changes = {self._entry(path): (path, content) for path, content in changes.items()}
        self._trees = trees
        self.has_met_change = False

    def loaded_with(self, root: str) -> set[str]:
        """Each path that the file imports, directly or not."""
        loaded: set[str] = set()
        newest = {root}
        for _ in range(_DEEPEST):
            newest = {found for path in newest for found in self._imports_of(path)} - loaded
            loaded |= newest
            if len(loaded) >= _MOST_IMPORTS:
                raise _Unknown(root)
        return loaded

    def _imports_of(self, path: str) -> Iterable[str]:
        real = os.path.realpath(path)
        for folder in {*Path(path).parents, *Path(real).parents} if self._trees else ():
            if (change := self._changes.get(self._entry(folder))) and not _is_plain(*change):
                raise _Unknown(change[0])
        content: Content
        if change := self._changes.get(self._entry(path)) or self._changes.get(self._entry(real)):
            self.has_met_change = True
            if (content := change[1]()) is None:
                raise _Unknown(change[0])
        else:
            content = text_on_disk(path) or ""
        folders = {str(Path(each).parent) for each in (path, real)}
        if isinstance(content, Symlink):
            return [os.path.normpath(Path(folder, content.target)) for folder in folders]
        found = list(islice(_imports(content, folders), _MOST_IMPORTS))
        if len(found) == _MOST_IMPORTS:
            raise _Unknown(path)
        return found

    def _entry(self, path: str | Path) -> str:
        """One key for all the spellings of a name in a folder."""
        folder, name = os.path.split(path)
        return unicodedata.normalize("NFC", f"{self._real_folder(folder)}/{name}").casefold()


def text_on_disk(path: str) -> str | None:
    """As Claude Code would read it. None unless it is a regular file of a size that it loads."""
    try:
        if Path(path).is_file() and Path(path).stat().st_size <= _MOST_BYTES:
            return Path(path).read_text(encoding="utf-8", errors="replace")
    except OSError:
        pass
    return None


def _imports(text: str, folders: Iterable[str]) -> Iterator[str]:
    for reading in {text, re.sub(r"<!--.*?(-->|\Z)", "", text, flags=re.DOTALL)}:
        for word in (found[1] for found in _IMPORT.finditer(reading)):
            name = word.replace("\\ ", " ").partition("\0")[0]
            name = name.encode(errors="replace").decode()
            may_shrink = ".." in name
            for mark in _MARK.finditer(name):
                cut = name[: mark.start()]
                if not may_shrink and len(cut) - cut.rfind("/") > _LONGEST_NAME + 1:
                    break
                cut = f"{Path.home()}{cut[1:]}" if cut.startswith("~/") else cut
                yield from (os.path.normpath(Path(folder, cut)) for folder in folders if cut)


def _is_plain(path: str, content: Callable[[], Content]) -> bool:
    """Whether the change leaves alone where the paths beneath it lead."""
    held = content()
    if isinstance(held, Symlink):
        return Path(path).is_symlink() and Path(path).readlink() == Path(held.target)
    return held is not None


def _repository_of(folder: str) -> str:
    """The top of the work tree that holds the folder, or else the folder."""
    tops = (str(each) for each in (folder, *Path(folder).parents))
    return next((top for top in tops if os.path.lexists(f"{top}/.git")), folder)


def _folders(top: str) -> Iterator[tuple[str, bool]]:
    """The shallowest first, each with whether it has instruction files."""
    waiting = [top]
    for folder in waiting:
        _, inner, names = next(os.walk(folder), (folder, [], []))
        yield folder, ".claude" in inner or not _FOLDED_NAMES.isdisjoint(map(str.casefold, names))
        beneath = (f"{folder}/{name}" for name in inner if name != ".git")
        waiting.extend(path for path in beneath if not os.path.islink(path))  # noqa: PTH114


def _is_instruction_file(path: str) -> bool:
    return Path(path).name.casefold() in _FOLDED_NAMES


def _imports_ungranted(importer: str, path: str) -> Denied:
    problem = (
        f"{importer[:200]!r} would import {path[:200]!r}, which the grant does not cover, "
        "and Claude Code would load it"
    )
    return Denied(problem, code="not_granted")


def _unchecked(path: str) -> Denied:
    problem = (
        f"no grant covers this write to {path[:200]!r}: Claude Code loads it by itself, with the "
        "files that it names as @path, and what it would hold cannot be checked; write the whole "
        "file with a tool for that"
    )
    return Denied(problem, code="protected")
