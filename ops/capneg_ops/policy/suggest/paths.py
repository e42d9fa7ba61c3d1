"""A bounded list of patterns that covers the paths and the patterns put into it."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from typing import Final

from capneg_schemas.documents import MAX_TEXT_LENGTH
from capneg_schemas.scopes import (
    Algebra,
    Budget,
    Patterns,
    TooComplex,
    escape,
    normalise,
)

MOST_PATTERNS: Final = 100

_SPECIAL: Final = re.compile(r"[*?\[{]")
_Segments = tuple[str, ...]


def pattern_for(folder: _Segments, *, tree: bool) -> str:
    """The pattern for exactly that path, wherever the syntax can say so."""
    path = "".join(f"/{name}" for name in folder)
    text = "".join(char if char.isprintable() else "?" for char in escape(path))
    text = f"{text}/**" if tree else re.sub(r" $", "[ ]", text) or "/."
    return text if len(text) <= MAX_TEXT_LENGTH else pattern_for(folder[:-1], tree=True)


class PathCover:
    """Once there are too many patterns, the deepest folder with several replaces them."""

    def __init__(self) -> None:
        self._entries: dict[str, _Segments] = {}
        """Each pattern, and a folder that all its paths are at or beneath."""
        self._trees: set[_Segments] = set()
        self.is_folded = False

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._entries))

    def __len__(self) -> int:
        return len(self._entries)

    def add_path(self, path: str, *, tree: bool = False) -> None:
        folder = tuple((normalise(path) or "").split("/")[1:])
        if not self._has_tree_over(folder):
            self._put(pattern_for(folder, tree=tree), folder, tree=tree)

    def add_pattern(self, pattern: str) -> None:
        names = [name for name in pattern.split("/") if name not in ("", ".")]
        plain = takewhile(lambda name: not _SPECIAL.search(name), names)
        folder = tuple((normalise("/" + "/".join(plain)) or "").split("/")[1:])
        if not self._has_tree_over(folder):
            rest = names[len(folder) :]
            self._put(pattern, folder, tree=rest == ["**"] or (not rest and pattern[-1] == "/"))

    def fold_to(self, most: int) -> None:
        while len(self._entries) > max(1, most):
            folders = self._entries.values()
            held = Counter(each[:depth] for each in folders for depth in range(len(each) + 1))
            crowded = (folder for folder, count in held.items() if count > 1)
            self._plant(max(crowded, key=lambda folder: (len(folder), held[folder], folder)))
            self.is_folded = True

    def _has_tree_over(self, folder: _Segments) -> bool:
        return any(folder[:depth] in self._trees for depth in range(len(folder) + 1))

    def _put(self, pattern: str, folder: _Segments, *, tree: bool) -> None:
        if tree:
            self._plant(folder)
        else:
            self._entries[pattern] = folder
        self.fold_to(MOST_PATTERNS)

    def _plant(self, root: _Segments) -> None:
        depth = len(root)
        self._entries = {p: f for p, f in self._entries.items() if f[:depth] != root}
        self._trees = {folder for folder in self._trees if folder[:depth] != root} | {root}
        self._entries[pattern_for(root, tree=True)] = root


def is_within(inner: Patterns, outer: Patterns) -> bool:
    """False also if it is too complex to prove."""
    try:
        return Algebra(Budget()).find_path(inner, outside=outer) is None
    except TooComplex:
        return False


def may_meet(first: Patterns, second: Patterns) -> bool:
    try:
        return Algebra(Budget()).find_path(first, second) is not None
    except TooComplex:
        return True


@lru_cache(maxsize=4096)
def clipped(pattern: str, allowed: Patterns) -> Patterns:
    """Patterns within `allowed` that cover all that it shares with this one.

    Forbids excuse nothing here: they may be an agent's own, or hold only under some label.
    """
    if pattern in allowed or is_within((pattern,), allowed):
        return (pattern,)
    return tuple(each for each in allowed if may_meet((pattern,), (each,)))


def without_repeats(patterns: set[str]) -> Patterns:
    """Drop each pattern that the others cover."""
    kept = set(patterns)
    for pattern in sorted(patterns, key=lambda each: (-len(each), each)):
        opening = _opening(pattern)
        near = tuple(
            sorted(p for p in kept if p != pattern and opening.startswith(_opening(p)) and "*" in p)
        )
        if near and is_within((pattern,), near):
            kept.remove(pattern)
    return tuple(sorted(kept))


@lru_cache(maxsize=1024)
def _opening(pattern: str) -> str:
    return _SPECIAL.split(pattern, maxsplit=1)[0].rstrip("/")
