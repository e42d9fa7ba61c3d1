"""What the text of patterns proves without a search.

Most patterns are a folder, a file, or a name at any depth. Each answer here is exactly the
search's; in any doubt there is no answer, and the search runs. Patterns must be well formed.

The constants below bound the work of one question, so it costs no steps. That is what lets large
ordinary requests fit the budget: a change here changes which requests are `too_complex`.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Final

from capneg_schemas.memo import Memo
from capneg_schemas.scopes.patterns import (
    TREE_ENDINGS,
    Loop,
    expand_braces,
    is_simple,
    parse,
    split_stem,
)

Patterns = tuple[str, ...]

_DEEPEST: Final = 32
_LONGEST: Final = 256
_MOST_MEMBERS: Final = 32
_MOST_CLUES: Final = 128

_WORD: Final = re.compile("[^/*?]+")
_WILDCARD: Final = re.compile(r"/\*\*+(?![^/])|[*?]|/\Z")
_LONGEST_OPENING: Final = 64
_OPENINGS: Final[Memo[str, tuple[str, ...]]] = Memo(1 << 20)


class _Member:
    """A pattern that a path has to match."""

    __slots__ = ("ancestors", "is_shortest", "sample", "stem", "stems")

    def __init__(self, pattern: str) -> None:
        self.stem, rest = split_stem(pattern) if len(pattern) <= _LONGEST else ("", pattern)
        self.stems = _lineage(self.stem)
        """Folders that each of its paths is at or beneath."""
        self.is_shortest = not rest or rest in TREE_ENDINGS
        """Whether all its other paths are longer than the sample."""
        self.sample = self.stem if self.is_shortest else _sample(pattern)
        """One of its paths, with the root as the empty text."""
        if self.sample is not None and self.sample.count("/") > _DEEPEST:
            self.sample = None
        self.ancestors = self.stems if self.is_shortest else _lineage(self.sample or "")
        """The sample, and the folders above it."""


class Outline:
    """A list of patterns, sorted into whole folders, single paths, and words of the others."""

    __slots__ = ("clues", "paths", "patterns", "roots", "trees")

    def __init__(self, patterns: Patterns) -> None:
        self.patterns = set(patterns)
        self.trees: set[str] = set()
        self.paths: set[str] = set()
        clues = set()
        for text in {text for pattern in self.patterns for text in expand_braces(pattern)}:
            stem, rest = split_stem(text)
            if rest in TREE_ENDINGS:
                self.trees.add(stem)
            elif not rest:
                self.paths.add(stem)
            else:
                words = _WORD.findall(text) if is_simple(text) else ()
                clues.add(words[-1] if words else stem)
        self.roots = self.trees | self.paths
        """As forbids, a path and a folder are the same."""
        self.clues = tuple(clues) if len(clues) <= _MOST_CLUES else ("",)
        """Each of the other patterns matches only paths that have one of these in them."""


class Avoided:
    """What `outside` matches, and all that is at or beneath a match of `forbidden`."""

    __slots__ = ("_clues", "_forbidden", "_outside")

    def __init__(self, outside: Outline, forbidden: Outline) -> None:
        self._outside = outside
        self._forbidden = forbidden.roots
        self._clues = outside.clues + forbidden.clues

    def covers_one_of(self, inside: Sequence[Patterns]) -> bool:
        """Whether it plainly has every path that one of the lists matches."""
        for patterns in inside:
            if len(patterns) > _MOST_MEMBERS:
                continue
            for pattern in patterns:
                if pattern not in self._outside.patterns and self._misses(_member(pattern).stems):
                    break
            else:
                return True
        return False

    def shortest_beyond(self, pattern: str) -> str | None:
        """The pattern's one shortest path, if it has one that is plainly not avoided."""
        member = _member(pattern)
        return (member.stem or "/") if member.is_shortest and self._spares(member) else None

    def leaves_a_path(self, inside: Sequence[Patterns]) -> bool:
        """Whether some path is plainly in every list, and not avoided."""
        if len(inside) == 1 == len(inside[0]):
            return self._spares(_member(inside[0][0]))
        if sum(map(len, inside)) > _MOST_MEMBERS:
            return False
        for member in (_member(pattern) for patterns in inside for pattern in patterns):
            if self._spares(member) and all(_has(patterns, member) for patterns in inside):
                return True
        return False

    def _spares(self, member: _Member) -> bool:
        sample = member.sample
        if sample is None or sample in self._outside.paths or not self._misses(member.ancestors):
            return False
        return not any(map(sample.__contains__, self._clues))

    def _misses(self, folders: tuple[str, ...]) -> bool:
        return self._outside.trees.isdisjoint(folders) and self._forbidden.isdisjoint(folders)


def are_apart(inside: Sequence[Patterns]) -> bool:
    """Whether the first list plainly shares no path with one of the others."""
    if sum(map(len, inside)) > _MOST_MEMBERS:
        return False
    first, *others = ([_member(pattern) for pattern in patterns] for patterns in inside)
    return any(all(_diverge(a, b) for a in first for b in other) for other in others)


def _diverge(one: _Member, other: _Member) -> bool:
    return one.stems[-1] not in other.stems and other.stems[-1] not in one.stems


def _has(patterns: Patterns, member: _Member) -> bool:
    for pattern in patterns:
        other = _member(pattern)
        is_tree = other.is_shortest and pattern != other.stem
        if other.sample == member.sample or (is_tree and other.stem in member.ancestors):
            return True
    return False


def _sample(pattern: str) -> str | None:
    if len(pattern) > _LONGEST or not is_simple(pattern):
        return None
    return pattern.replace("*", "x").replace("?", "x").removesuffix("/")


def _lineage(path: str) -> tuple[str, ...]:
    """The root, and each folder on the way down to the path, as far as `_DEEPEST`."""
    lineage = [""]
    for segment in path.split("/")[1 : _DEEPEST + 1]:
        lineage += [f"{lineage[-1]}/{segment}"]
    return tuple(lineage)


_member: Final = lru_cache(maxsize=256)(_Member)
"""A pattern is asked about many times in one decision. An entry takes 25 KB at most."""


def forbids_near(patterns: Patterns, forbids: Patterns) -> Patterns:
    """The forbids that may touch the patterns, so that a grant does not reveal the others.

    The algebra cannot decide this, because a forbid holds in every letter case. One is left out
    only if its opening ASCII characters differ, in any case, from those of every pattern.
    """
    if not forbids:
        return ()
    # With none that starts with another, only a text's two neighbours can agree with it.
    openings: list[str] = []
    for opening in sorted([each for pattern in patterns for each in _openings(pattern)]):
        if not (openings and opening.startswith(openings[-1])):
            openings.append(opening)
    near = []
    for forbid in forbids:
        for opening in _openings(forbid):
            place = bisect_right(openings, opening)
            if (place and opening.startswith(openings[place - 1])) or (
                place < len(openings) and openings[place].startswith(opening)
            ):
                near.append(forbid)
                break
    return tuple(near)


def _openings(pattern: str) -> tuple[str, ...]:
    """For each alternative, text that all its paths start with, in lower case."""
    if known := _OPENINGS.get(pattern):
        return known
    # The last letter may be half of what another spelling writes as one, accent included.
    texts = set(expand_braces(pattern))
    openings = tuple({start[:-1].lower() for text in texts for start in _literal_starts(text)})
    return _OPENINGS.keep(pattern, openings, 4 * len(pattern) + 128 * (1 + len(openings)))


def _literal_starts(pattern: str) -> Iterator[str]:
    if is_simple(pattern):
        yield _WILDCARD.split(pattern, maxsplit=1)[0][:_LONGEST_OPENING]
        return
    for chain in parse(pattern):
        opening = ""
        for takes, loop, optional in chain[:_LONGEST_OPENING]:
            if optional or not isinstance(takes, str) or not takes.isascii():
                break
            opening += takes
            if loop is not Loop.NONE:
                break
        yield opening
