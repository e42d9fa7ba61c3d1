"""What a search reaches beneath its root, where that is less than the whole tree."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from copy import copy
from itertools import chain
from typing import Final, Self

from capneg._paths.globs import UNKNOWN, Glob, coarse_part, narrowed, read_glob, widened
from capneg_schemas.scopes import is_matched

MOST_GLOBS: Final = 100


class Reach(ABC):
    """It errs towards more. A search follows no link beneath its root.

    `relative` is the path from the root, with a slash before it.
    """

    reads_content = False
    """Whether more than names come out."""
    is_listing = False
    """Whether it may show what a listing of a granted folder does: the name of each entry."""
    has_our_rights = False
    """Whether a folder that this process may not list is closed to the search too."""

    @abstractmethod
    def enters(self, root: str, relative: str) -> bool:
        """Whether it goes into that folder, once it is in the folder above."""

    @abstractmethod
    def shows(self, root: str, relative: str, entry: os.DirEntry[str]) -> bool:
        """Whether the entry can come out, once the search is in its folder."""

    @abstractmethod
    def coarse(self) -> Self:
        """A wider reach that depends on no part of a name, for where names may not be learned."""

    @abstractmethod
    def remedy(self, relative: str) -> str:
        """How the call can keep clear of that entry."""


class Listing(Reach):
    """The names in a tree, as an MCP server's tool lists them.

    `matching` is a glob on the relative path or else, in other versions, a part of the name.
    A glob in `excluding` with no `*` leaves out what is beneath that path; with `anywhere`, at
    any depth. `exclusions` names the argument, if the tool has one.
    """

    is_listing = True

    def __init__(
        self, matching: object, excluding: object, *, exclusions: str | None, anywhere: bool
    ) -> None:
        self._exclusions = exclusions
        self._part = matching.casefold() if isinstance(matching, str) else ""
        self._matched = (_minimatch(matching) if isinstance(matching, str) else UNKNOWN).may
        given = excluding if isinstance(excluding, list) else []
        texts = given[:MOST_GLOBS] if all(isinstance(each, str) for each in given) else []
        globs = chain.from_iterable(_excluded_by(text, anywhere) for text in texts)
        self._excluded = tuple(pattern for glob in globs for pattern in _minimatch(glob).must)

    def enters(self, root: str, relative: str) -> bool:
        return not is_matched(self._excluded, relative)

    def shows(self, root: str, relative: str, entry: os.DirEntry[str]) -> bool:
        is_found = self._part in entry.name.casefold() or is_matched(self._matched, relative)
        return is_found and not is_matched(self._excluded, relative)

    def coarse(self) -> Self:
        wider = copy(self)
        wider._part = coarse_part(self._part)
        wider._matched, wider._excluded = widened(self._matched), narrowed(self._excluded)
        return wider

    def remedy(self, relative: str) -> str:
        glob = f"{relative[1:]}/**"
        if self._exclusions and _minimatch(glob).must and "[" not in glob:
            return f"add {glob[:200]!r} to {self._exclusions}, or give a path beside it"
        return "give a path beside it"


def _minimatch(text: str) -> Glob:
    if text.startswith(("!", "#")):
        return UNKNOWN
    glob = read_glob(text)
    # An alternative that starts so is a negation or a comment in some versions.
    return glob if not any(each.startswith(("/!", "/#")) for each in glob.may) else UNKNOWN


def _excluded_by(text: str, anywhere: bool) -> Iterable[str]:
    if "*" in text:
        return [text]
    if anywhere and not text.startswith(("!", "#")):
        return [f"**/{text}", f"**/{text.removesuffix('/')}/**"]
    return [f"{text}/**"]
