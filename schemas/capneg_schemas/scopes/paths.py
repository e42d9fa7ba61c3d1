"""Whether one path lies in a set, in time linear in the path's length."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from sys import getsizeof
from typing import Final, Generic, TypeVar

from capneg_schemas.kept import Bounded
from capneg_schemas.scopes.automaton import CACHED_CHARACTERS, Automaton
from capneg_schemas.scopes.folding import LONGEST_FOLD, fold, stands_for, unfinished_folds
from capneg_schemas.scopes.patterns import Chain, Loop, Step, parse, with_descendants
from capneg_schemas.scopes.trail import Trails

_CAPACITY: Final = 32 << 20
"""In bytes, for each of the two kinds of matcher, with all that they remember."""
_LONGEST_NAME_TO_NORMALISE: Final = 1024
_PLAIN_TREE: Final = re.compile(r"((?:/[\w-][\w.-]*+)*+/)\*\*", re.ASCII)
"""A folder and all in it, with nothing to expand or normalise. Most patterns are such."""


def normalise(path: str) -> str | None:
    """The path as the automata read it (the root is empty), or None if it can never be granted."""
    if not path.startswith("/") or "\0" in path:
        return None
    if path.isascii() and "/." not in path and "//" not in path:
        return path.removesuffix("/")
    if not path.isascii() and any(map(_is_costly, path.split("/"))):
        return None
    kept: list[str] = []
    for segment in unicodedata.normalize("NFC", path).split("/"):
        if segment == "..":
            del kept[-1:]
        elif segment not in ("", "."):
            kept.append(segment)
    return "".join(f"/{segment}" for segment in kept)


def _is_costly(name: str) -> bool:
    """To put a run of accents in order takes quadratic time."""
    return len(name) > _LONGEST_NAME_TO_NORMALISE and not unicodedata.is_normalized("NFC", name)


def is_matched(patterns: tuple[str, ...], path: str) -> bool:
    """Whether a pattern matches the normalised path."""
    return _EXACT[patterns].matches(path)


def is_forbidden(patterns: tuple[str, ...], path: str) -> bool:
    """Whether a pattern matches the normalised path or an ancestor, in any letter case."""
    if not patterns:
        return False
    trees = _CASELESS[patterns]
    if path.isascii():
        return trees.matches(path)
    # A change of case can also change which accents compose with their letter.
    cases = path.casefold(), fold(path), path.upper()
    recased = (unicodedata.normalize("NFC", text) for text in cases)
    return any(map(trees.matches, {path, *recased}))


class _Exact:
    def __init__(self, patterns: tuple[str, ...], spend: Callable[[int], None]) -> None:
        trees = {pattern: _PLAIN_TREE.fullmatch(pattern) for pattern in patterns}
        self._folders = tuple(tree[1] for tree in trees.values() if tree)
        self._trails: Trails[int] | None = None
        self.weight = 0
        if others := [pattern for pattern, tree in trees.items() if not tree]:
            automaton = Automaton(chain for pattern in others for chain in parse(pattern))
            self._trails = Trails(automaton.start, automaton.step, automaton.size, spend)
            self.weight = automaton.weight
            self._accepting = automaton.accepting

    def matches(self, path: str) -> bool:
        if f"{path}/".startswith(self._folders):
            return True
        return self._trails is not None and self._trails.end_of(path) & self._accepting != 0


_Position = tuple[int, tuple[tuple[str, int], ...]]
"""The live states; and each fold that has begun, with the classes that may yet take it whole."""


class _CaselessTrees:
    """Matches as a case-insensitive file system compares names, where `.ßh` opens `.ssh`."""

    def __init__(self, patterns: tuple[str, ...], spend: Callable[[int], None]) -> None:
        chains = (with_descendants(chain) for pattern in patterns for chain in parse(pattern))
        # Folded as one text, an accent may move to another letter. Both spellings must match.
        folded = ({tuple(_fold(chain, way)) for way in (str.casefold, fold)} for chain in chains)
        self._automaton = automaton = Automaton(chain for ways in folded for chain in ways)
        self._classes = automaton.entered_by("", automaton.classes)
        self._entered: dict[str, int] = {}
        start: _Position = automaton.start, ()
        size = automaton.size * (LONGEST_FOLD if self._classes else 1)
        self._trails = Trails(start, self._step, size, spend)
        self.weight = automaton.weight

    def matches(self, path: str) -> bool:
        return self._trails.end_of(path)[0] & self._automaton.accepting != 0

    def _step(self, position: _Position, char: str) -> _Position:
        states, begun = position
        whole = self._automaton.move(states, char, self._entered_by(char) & self._classes)
        for piece in char.casefold():
            folds = [(text + piece, classes) for text, classes in begun]
            if classes := (states << 1) & self._classes:
                folds.append((piece, classes))
            states = self._automaton.move(states, piece, self._entered_by(piece))
            for text, classes in folds:
                states |= classes & self._entered_by(text)
            begun = tuple(each for each in folds if each[0] in unfinished_folds())
        return states | whole, begun

    def _entered_by(self, text: str) -> int:
        """The states that take the text as one character."""
        if (entered := self._entered.get(text)) is None:
            classes = [each for each in self._automaton.classes if stands_for(each, text)]
            if len(self._entered) >= CACHED_CHARACTERS:
                self._entered.clear()
            entered = self._entered[text] = self._automaton.entered_by(text, classes)
        return entered


def _fold(chain: Chain, way: Callable[[str], str]) -> Iterator[Step]:
    """Fold each run of literals. The chain's final `/**` ends its last run."""
    run = ""
    for step in chain:
        if isinstance(step.takes, str) and step.loop is Loop.NONE:
            run += step.takes
        elif isinstance(step.takes, str):
            *leading, last = list(way(run + step.takes))
            yield from map(Step, leading)
            yield step._replace(takes=last)
            run = ""
        else:
            yield from map(Step, way(run))
            yield step
            run = ""


_M = TypeVar("_M", _Exact, _CaselessTrees)


class _Matchers(Bounded[tuple[str, ...], _M], Generic[_M]):
    def __init__(self, kind: type[_M], capacity: int = _CAPACITY) -> None:
        super().__init__(capacity)
        self._kind: type[_M] = kind

    def __missing__(self, patterns: tuple[str, ...]) -> _M:
        matcher = self._kind(patterns, self.spend)
        size = 500 + matcher.weight + sum(16 + 2 * getsizeof(pattern) for pattern in patterns)
        # A giant is kept too, two at most: to build it for each check would cost more.
        self.keep(patterns, matcher, min(size, self._capacity // 2))
        return matcher


_EXACT: Final = _Matchers(_Exact)
_CASELESS: Final = _Matchers(_CaselessTrees)
