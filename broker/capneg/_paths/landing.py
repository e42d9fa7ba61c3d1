"""Check text that is only thought to name no file, by where it would land if it did.

A server may start it at its working directory, at a folder of its scope or at another argument,
and may trim, decode or expand it first. Most text names nothing on the disk, and so passes:
`@types/node`, `/vercel/next.js` and `fix/secrets/rotate` do.
"""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Final, NamedTuple
from urllib.parse import unquote

from capneg._paths.draft import only_reads
from capneg._paths.files import Files
from capneg._paths.free_text import words_of
from capneg._paths.guesses import is_prose
from capneg._paths.maps import Entry, Guess, path_arguments
from capneg._paths.protected import fixed_start
from capneg_schemas.errors import Denied
from capneg_schemas.scopes import is_forbidden

_LONGEST: Final = 4096
_LONGEST_NAME: Final = 255
_KEPT: Final = re.compile(r"(value|fact|memory|observation|information|reason|detail)s?")
_LOCAL: Final = re.compile(r"(?i)^([/~$]|file:)|(^|/)\.")
"""A hosted repository's path that would do harm if the tool wrote it here after all."""
_FILE_URI: Final = re.compile(r"(?is)(?!https?:)(?:\S*[:+](?=file:/))?(file:.*)")


def check_guesses(
    tool: str,
    entry: Entry,
    given: Mapping[str, object],
    files: Files,
    cwd: str | None,
    source: object,
    *,
    forbids_only: bool = False,
    remedy: str = "whoever runs capneg can make it `text` in the map",
) -> None:
    """`source` is the map's file. With `forbids_only`, a text may land outside the scope."""
    if not (files.local or files.scope.is_restricted):
        return
    scope = files.scope
    roots = map(fixed_start, chain(*scope.read.within, *scope.write.within))
    others = (text for name in path_arguments(entry) for _, text in _texts(name, given.get(name)))
    places = (cwd, *roots, *(each for each in others if each.startswith("/")))
    starts = [each for each in dict.fromkeys(places) if each and not os.path.isfile(each)]  # noqa: PTH113
    content = "\n".join(text for _, text in _texts("", dict(given)))
    for name, argument in entry.items():
        if not argument.guess:
            continue
        for key, text in dict.fromkeys(_texts("", given.get(name))):
            is_hosted = argument.guess == "repo-path" and not _LOCAL.search(unquote(text).strip())
            may_write = not (is_hosted or only_reads(tool, name))
            check = _Check(files, starts, may_write, content, forbids_only)
            try:
                is_worded = is_prose(key) or _is_remark(key or name, text)
                check.text(text, "prose" if is_worded else argument.guess)
            except (Denied, OSError) as error:
                # The cause is left out, as it could show the value of a variable.
                is_protected = getattr(error, "code", "") == "protected"
                what = "protected" if is_protected else "forbidden or out of scope"
                problem = (
                    f"the argument {name[:80]!r} could be taken for a path, and {text[:200]!r} "
                    f"would then be {what}. If it never names a file, {remedy} {source}"
                )
                raise Denied(problem, code="protected" if is_protected else "not_granted") from None


class _Check(NamedTuple):
    files: Files
    starts: list[str]
    may_write: bool
    content: str
    """All the text of the call, any of which a file that it writes might hold."""
    forbids_only: bool

    def text(self, text: str, guess: Guess) -> None:
        is_sentence = guess == "prose" and re.search(r"\s", text)
        # A parser of URLs drops these characters.
        if not is_sentence and (uri := _FILE_URI.match(re.sub(r"[\t\r\n]|^[\0- ]+", "", text))):
            if not self.forbids_only:
                self.files.check_uri(uri[1])
            text = re.sub(r"(?i)^file:(//[^/]*)?|[?#].*", "", uri[1])
        for path in _readings(text, guess):
            for start in map(Path, ["/"] if path.startswith("/") else self.starts):
                if self._may_be_meant(start, path, guess):
                    self._check(start, path.lstrip("/"), guess)

    def _may_be_meant(self, start: Path, path: str, guess: Guess) -> bool:
        """Words, sentences and URLs count only where the disk has something of that name."""
        is_word = bool(re.fullmatch(r"[\w -]+|/", path))
        if self._exists(start / path):
            return guess == "maybe-path" or not (is_word and (start / path).is_dir())
        if guess == "prose":
            return not (is_word or re.search(r"[\s:]", path))
        first = path.lstrip("/").partition("/")[0]
        return self._exists(start / first) or not (is_word or re.search(r"[\s:]", first))

    def _check(self, start: Path, path: str, guess: Guess) -> None:
        files, place = self.files, start / path
        for each in {place, Path(os.path.realpath(place)) if files.local else place}:
            if self._is_barred(start, path.partition("/")[0], each, guess):
                raise Denied("it is not granted", code="not_granted")
        is_folder = files.local and place.is_dir()
        is_tree = guess == "maybe-path" and is_folder
        if guess != "prose" and not self.forbids_only and (is_tree or self._exists(place)):
            files.checker.check(str(place), "read", tree=is_tree, follows_links=False)
        may_write = self.may_write and (guess != "prose" or str(place) in files.scope.read)
        if may_write and (self._exists(place) or not self._is_protected(start)):
            files.check_unprotected(str(place), extent="path")
            if guess != "prose" and not is_folder:
                files.check_content(str(place), lambda: self.content)

    def _is_barred(self, start: Path, first: str, place: Path, guess: Guess) -> bool:
        """`first` is the first name of the path that leads from `start` to `place`."""
        scope, local = self.files.scope, self.files.local
        may_create = self.may_write and guess != "prose"
        forbids = scope.read.except_ + (scope.write.except_ if may_create else ())
        if is_forbidden(forbids, str(place)) and not is_forbidden(forbids, str(start)):
            top = next(p for p in (*place.parents[::-1], place) if is_forbidden(forbids, str(p)))
            if not local:
                return guess != "prose"
            return os.path.lexists(top) or (may_create and top.parent.is_dir())
        granted = (scope.read, scope.write) if may_create else (scope.read,)
        if self.forbids_only or all(str(place) in each for each in granted):
            return False
        if guess == "prose":
            return local and place.is_relative_to(Path.home()) and place.is_file()
        if guess == "repo-path" and local and not may_create:
            return self._exists(place)
        return self._exists(start / first) or bool(may_create and re.match(r"\.[a-z]", first))

    def _exists(self, place: Path) -> bool:
        """Another machine is taken to have the same folders as this one at its top."""
        is_known = self.files.local or len(place.parts) <= 2 or place.name == ".."
        return is_known and (os.path.lexists(place) or place.name == "..")

    def _is_protected(self, start: Path) -> bool:
        """As Claude Code's worktrees are. Every word would land on something protected there."""
        try:
            self.files.check_unprotected(str(start), extent="path")
        except Denied:
            return True
        return False


def _is_remark(name: str, text: str) -> bool:
    """A sentence that is to be kept. The same argument may hold a path at another call."""
    is_sentence = re.fullmatch(r"\S+(\s+\S+)+\s+[^\s/]+", text) and not re.search(r"\.\w+$", text)
    if _FILE_URI.match(re.sub(r"[\t\r\n]|^[\0- ]+", "", text)):
        return False
    return bool(is_sentence and _KEPT.fullmatch("".join(words_of(name)[-1:])))


def _readings(text: str, guess: Guess) -> set[str]:
    texts = {text} if guess == "prose" else {text, text.strip(), unquote(text)}
    # `os.path`, as these are any words: a Path raises for `~nobody`.
    texts |= {os.path.expanduser(os.path.expandvars(each)) for each in texts}  # noqa: PTH111
    texts = {each.partition("\0")[0] for each in texts} - {""}
    return {
        each
        for each in texts | set(map(os.path.normpath, texts))
        if not re.search("[\ud800-\udfff]", each)
        and len(each.encode()) < _LONGEST
        and all(len(part.encode()) <= _LONGEST_NAME for part in each.split("/"))
    }


def _texts(key: str, value: object) -> Iterator[tuple[str, str]]:
    """Each with the key that it is under. A key may be a file's name too."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for each in value:
            yield from _texts(key, each)
    elif isinstance(value, dict):
        for inner, each in value.items():
            yield key, str(inner)
            yield from _texts(str(inner), each)
