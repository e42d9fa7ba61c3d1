"""Whether one path lies in a set, in time linear in the path's length."""

import unicodedata
from collections.abc import Iterator
from functools import lru_cache

from capneg_schemas.scopes.automaton import CACHED_CHARACTERS, Automaton
from capneg_schemas.scopes.patterns import Chain, Step, parse, with_descendants


def normalise(path: str) -> str | None:
    """The path as the automata read it (the root is empty), or None if it can never be granted."""
    if not path.startswith("/") or "\0" in path:
        return None
    kept: list[str] = []
    for segment in unicodedata.normalize("NFC", path).split("/"):
        if segment == "..":
            del kept[-1:]
        elif segment not in ("", "."):
            kept.append(segment)
    return "".join(f"/{segment}" for segment in kept)


def is_matched(patterns: tuple[str, ...], path: str) -> bool:
    """Whether a pattern matches the normalised path."""
    automaton = _exact(patterns)
    states = automaton.start
    for char in path:
        states = automaton.step(states, char)
    return bool(states & automaton.accepting)


def is_forbidden(patterns: tuple[str, ...], path: str) -> bool:
    """Whether a pattern matches the normalised path or an ancestor, in any letter case."""
    spellings = {path}
    if not path.isascii():
        # A change of case can also change which accents compose with their letter.
        spellings |= {
            unicodedata.normalize("NFC", text) for text in (path.casefold(), path.upper())
        }
    return any(map(_caseless(patterns).matches, spellings))


class _CaselessTrees:
    """Matches as a case-insensitive file system compares names, where `.ßh` opens `.ssh`."""

    def __init__(self, patterns: tuple[str, ...]) -> None:
        chains = (with_descendants(chain) for pattern in patterns for chain in parse(pattern))
        self._automaton = Automaton(tuple(_fold(chain)) for chain in chains)
        self._moves: dict[str, tuple[int, list[tuple[str, int]]]] = {}

    def matches(self, path: str) -> bool:
        automaton = self._automaton
        states = automaton.start
        for char in path:
            whole, pieces = self._moves.get(char) or self._learn(char)
            folded = states
            for piece, entered in pieces:
                folded = automaton.move(folded, piece, entered)
            states = automaton.move(states, char, whole) | folded
        return bool(states & automaton.accepting)

    def _learn(self, char: str) -> tuple[int, list[tuple[str, int]]]:
        """The states entered by the character as it is, and by each piece of its folded form."""
        automaton = self._automaton

        def entered(literal: str, spelling: str) -> int:
            cases = {spelling, spelling.lower(), spelling.upper(), spelling.title()}
            letters = [case for case in cases if len(case) == 1]
            classes = [members for members in automaton.classes if any(map(members.has, letters))]
            return automaton.entered_by(literal, classes)

        whole = entered("", char)
        pieces = [(piece, entered(piece, piece)) for piece in char.casefold()]
        if len(self._moves) >= CACHED_CHARACTERS:
            self._moves.clear()
        self._moves[char] = whole, pieces
        return whole, pieces


def _fold(chain: Chain) -> Iterator[Step]:
    for step in chain:
        if isinstance(step.takes, str):
            *leading, last = list(step.takes.casefold())
            yield from map(Step, leading)
            yield step._replace(takes=last)
        else:
            yield step


@lru_cache(maxsize=1024)
def _exact(patterns: tuple[str, ...]) -> Automaton:
    return Automaton(chain for pattern in patterns for chain in parse(pattern))


@lru_cache(maxsize=1024)
def _caseless(patterns: tuple[str, ...]) -> _CaselessTrees:
    return _CaselessTrees(patterns)
