"""Whether one path lies in a set, in time linear in the path's length.

A grant matches in exact case. A forbid matches as a file system that ignores letter case and
Unicode form would. Such folding can change a name's length (`ß` is `ss`, and `ﬃ` is `ffi`), so one
character of a class may stand for several in a path.
"""

import re
import sys
import unicodedata
from _thread import allocate_lock
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, reduce
from sys import getsizeof
from typing import Any, Final, Generic, TypeVar
from unicodedata import is_normalized, normalize

from cachetools import FIFOCache

from capneg_schemas.scopes.automaton import CACHED_CHARACTERS, Automaton
from capneg_schemas.scopes.patterns import Chain, CharClass, Loop, Step, parse, with_descendants

_CAPACITY: Final = 64 << 20
"""Of the cache of compiled lists, in bytes, since agents choose the patterns."""
_CACHED_NAMES: Final = 1 << 16
_LONGEST_NAME_TO_NORMALISE: Final = 1024
_PLAIN_TREE: Final = re.compile(r"((?:/[\w-][\w.-]*+)*+/)\*\*", re.ASCII)
"""A folder and all in it, with nothing to expand or normalise. Most patterns are such."""

_END_OF_FOLDING: Final = 0x30000
"""No character from here on has a case or a decomposition."""
_BLOCK: Final = 128
_STATE_BYTES: Final = 400
_MOVE_BYTES: Final = 48

_S = TypeVar("_S")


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
    """Whether normalising it could be slow: ordering a run of accents takes quadratic time."""
    return len(name) > _LONGEST_NAME_TO_NORMALISE and not unicodedata.is_normalized("NFC", name)


def is_matched(patterns: tuple[str, ...], path: str) -> bool:
    """Whether a pattern matches the normalised path."""
    return _MATCHERS[_Exact, patterns].matches(path)


def is_forbidden(patterns: tuple[str, ...], path: str) -> bool:
    """Whether a pattern matches the normalised path or an ancestor, in any letter case."""
    if not patterns:
        return False
    trees = _MATCHERS[_CaselessTrees, patterns]
    return trees.matches(path) if path.isascii() else any(map(trees.matches, set(_spellings(path))))


def _spellings(text: str) -> tuple[str, ...]:
    """A change of case can also change which accents compose with their letter."""
    if text.isascii():
        return (text,) * 4
    cases = text.casefold(), fold(text), text.upper()
    return text, *(unicodedata.normalize("NFC", each) for each in cases)


class _LazyDfa(Generic[_S]):
    """Remembers an automaton's moves as they are first made, so a character costs one look-up.

    A state is a dict from a character to the next state. It has the automaton's own position under
    `None`. All is forgotten once it takes `room` bytes. Any thread may call it.
    """

    def __init__(self, start: _S, step: Callable[[_S, str], _S], automaton: Automaton) -> None:
        self._first = start
        self._step = step
        # A position is a set of the automaton's states, and up to two more for unfinished folds.
        self._state_bytes = _STATE_BYTES + 3 * (automaton.size // 7)
        self.room = automaton.weight
        self._forget()

    def after(self, text: str) -> _S:
        state = self._start
        for char in text:
            try:
                state = state[char]
            except KeyError:
                state = self._learn(state, char)
        position: _S = state[None]
        return position

    def _learn(self, state: dict[Any, Any], char: str) -> dict[Any, Any]:
        position = self._step(state[None], char)
        if self._left < 0:
            self._forget()
        if (following := self._states.get(position)) is None:
            following = self._states[position] = {None: position}
            self._left -= self._state_bytes
        self._left -= _MOVE_BYTES + (0 if char.isascii() else getsizeof(char))
        state[char] = following
        return following

    def _forget(self) -> None:
        self._start: dict[Any, Any] = {None: self._first}
        self._states = {self._first: self._start}
        self._left = self.room - 2 * self._state_bytes


class _Exact:
    """Matches in exact case. A plain tree is a prefix test, and so takes almost no memory."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        trees = {pattern: _PLAIN_TREE.fullmatch(pattern) for pattern in patterns}
        self._folders = tuple(tree[1] for tree in trees.values() if tree)
        chains = [chain for pattern, tree in trees.items() if not tree for chain in parse(pattern)]
        self._others: _LazyDfa[int] | None = None
        self.weight = _weight(patterns)
        if chains:
            automaton = Automaton(chains)
            self._others = _LazyDfa(automaton.start, automaton.step, automaton)
            self._accepting = automaton.accepting
            self.weight += automaton.weight + self._others.room

    def matches(self, path: str) -> bool:
        if f"{path}/".startswith(self._folders):
            return True
        return self._others is not None and self._others.after(path) & self._accepting != 0


_Position = tuple[int, tuple[tuple[str, int], ...]]
"""The live states; and each fold that has begun, with the classes that may yet take it whole."""


class _CaselessTrees:
    """Matches as a case-insensitive file system compares names, where `.ßh` opens `.ssh`."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        chains = (with_descendants(chain) for pattern in patterns for chain in parse(pattern))
        # Folded as one text, an accent may move to another letter. Both spellings must match.
        folded = ({tuple(_fold(chain, way)) for way in (str.casefold, fold)} for chain in chains)
        self._automaton = automaton = Automaton(chain for ways in folded for chain in ways)
        self._classes = automaton.entered_by("", automaton.classes)
        self._entered: dict[str, int] = {}
        self.start: _Position = automaton.start, ()
        self._dfa = _LazyDfa[_Position](self.start, self.after, automaton)
        self.weight = _weight(patterns) + automaton.weight + self._dfa.room

    def matches(self, path: str) -> bool:
        return self._dfa.after(path)[0] & self._automaton.accepting != 0

    def after(self, position: _Position, text: str) -> _Position:
        if not self._classes:
            # Only a class can take several folded characters as one.
            return reduce(self._automaton.step, text.casefold(), position[0]), ()
        return reduce(self._step, text, position)

    def accepts(self, position: _Position) -> bool:
        return position[0] & self._automaton.accepting != 0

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


_Place = tuple[tuple[int, ...], tuple[_Position, ...]]
"""The live states of each list to be in, and the forbids' position for each spelling."""


class SetMatcher:
    """Membership for the many paths of one walk: each folder and each name is read once."""

    def __init__(self, within: tuple[tuple[str, ...], ...], forbidden: tuple[str, ...]) -> None:
        self._wanted = [Automaton(c for each in listed for c in parse(each)) for listed in within]
        self._trees = _CaselessTrees(forbidden)
        starts = tuple(each.start for each in self._wanted)
        self._root: _Place = starts, tuple(self._trees.start for _ in _spellings(""))
        self._step = lru_cache(_CACHED_NAMES)(self._advance)
        self._after = lru_cache(_CACHED_NAMES)(self._read)
        self._folder = lru_cache(_CACHED_NAMES)(self._descend)

    def __contains__(self, path: str) -> bool:
        """The path lies beneath the root, and has no empty, `.` or `..` segment."""
        folder, _, name = path.rpartition("/")
        states, positions = self._after(self._folder(folder), name)
        is_within = all(s & side.accepting for side, s in zip(self._wanted, states, strict=True))
        return bool(states) and is_within and not any(map(self._trees.accepts, positions))

    def _descend(self, folder: str) -> _Place:
        return reduce(self._after, folder.split("/")[1:], self._root)

    def _read(self, place: _Place, name: str) -> _Place:
        text = f"/{normalize('NFC', name)}"
        # Beyond ASCII, how a character is spelled can depend on the next.
        return reduce(self._step, text if text.isascii() else [text], place)

    def _advance(self, place: _Place, text: str) -> _Place:
        sides = zip(self._wanted, place[0], strict=True)
        moves = list(zip(place[1], _spellings(text), strict=True))
        moved = {move: self._trees.after(*move) for move in set(moves)}
        return tuple(reduce(side.step, text, s) for side, s in sides), tuple(
            map(moved.__getitem__, moves)
        )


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


def _weight(patterns: tuple[str, ...]) -> int:
    return 800 + sum(16 + 2 * getsizeof(pattern) for pattern in patterns)


_Matcher = _Exact | _CaselessTrees


class _Matchers(FIFOCache[tuple[type[_Matcher], tuple[str, ...]], _Matcher]):
    """A look-up changes nothing in a FIFO cache, so only storing takes the lock."""

    _storing = allocate_lock()

    def __missing__(self, key: tuple[type[_Matcher], tuple[str, ...]]) -> _Matcher:
        kind, patterns = key
        matcher = kind(patterns)
        with self._storing:
            self[key] = matcher
        return matcher


# A huge matcher counts as half the capacity: to build it again for each check would cost more.
_MATCHERS: Final = _Matchers(_CAPACITY, lambda matcher: min(matcher.weight, _CAPACITY // 2))


def fold(text: str) -> str:
    """Unicode's canonical caseless form, with accents composed so that `e*` does not match `é`."""
    return normalize("NFC", normalize("NFD", text).casefold()).casefold()


def stands_for(members: CharClass, folded: str) -> bool:
    """Whether the class has a character that folds to this text."""
    first = folded[0]
    cases = first, first.lower(), first.upper(), first.title()
    takes_first = any(members.has(case) for case in cases if len(case) == 1)
    if takes_first and len(folded) == 1:
        return True
    # `[!sS]*` is meant to spare `src` and `static`, though it lists no long s and no `ﬆ`.
    if members.negated and not takes_first:
        return False
    # A pattern is in NFC, which splits a few letters: a class then lists their parts.
    spellings = _unfolded().get(folded, ())
    return any(members.has(c) or all(map(members.has, normalize("NFC", c))) for c in spellings)


@cache
def unfinished_folds() -> frozenset[str]:
    """Each text that the fold of some character starts with, and goes beyond."""
    return frozenset(text[:end] for text in _unfolded() for end in range(1, len(text)))


@cache
def _unfolded() -> dict[str, list[str]]:
    """For each text, the other characters that fold to it."""
    codes = array("I", range(_END_OF_FOLDING)).tobytes()
    everything = codes.decode(f"utf-32-{sys.byteorder[0]}e", "surrogatepass")
    found = defaultdict(list)
    for start in range(0, len(everything), _BLOCK):
        block = everything[start : start + _BLOCK]
        if block.casefold() != block or not is_normalized("NFC", block):
            for char in block:
                if (folded := fold(char)) != char:
                    found[folded].append(char)
    return dict(found)
