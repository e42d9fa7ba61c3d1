"""What the text of patterns proves without a search.

Most patterns are a folder, a file, or a name at any depth. Each answer here is exactly the
search's; in any doubt there is no answer, and the search runs. Patterns must be well formed.

The constants below bound the work of one question, so it costs no steps. That is what lets large
ordinary requests fit the budget: a change here changes which requests are `too_complex`.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Final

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

_LONGEST_OPENING: Final = 64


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


class _Outline:
    """A list of patterns, sorted into whole folders, single paths, and words of the others."""

    __slots__ = ("clues", "paths", "trees")

    def __init__(self, patterns: Patterns) -> None:
        self.trees: set[str] = set()
        self.paths: set[str] = set()
        clues = set()
        for text in {text for pattern in set(patterns) for text in expand_braces(pattern)}:
            stem, rest = split_stem(text)
            if rest in TREE_ENDINGS:
                self.trees.add(stem)
            elif not rest:
                self.paths.add(stem)
            else:
                words = re.findall("[^/*?]+", text) if is_simple(text) else ()
                clues.add(words[-1] if words else stem)
        self.clues = tuple(clues) if len(clues) <= _MOST_CLUES else ("",)
        """Each of the other patterns matches only paths that have one of these in them."""


class Avoided:
    """What `outside` matches, and all that is at or beneath a match of `forbidden`."""

    __slots__ = ("_clues", "_outside", "_paths", "_trees")

    def __init__(self, outside: Patterns, forbidden: Patterns) -> None:
        matched, beneath = _Outline(outside), _Outline(forbidden)
        self._outside = set(outside)
        self._trees = matched.trees | beneath.trees | beneath.paths
        self._paths = matched.paths
        self._clues = matched.clues + beneath.clues

    def covers_one_of(self, inside: Sequence[Patterns]) -> bool:
        """Whether it plainly has every path that one of the lists matches."""
        for patterns in inside:
            if len(patterns) > _MOST_MEMBERS:
                continue
            for pattern in patterns:
                if pattern not in self._outside and self._trees.isdisjoint(_member(pattern).stems):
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
        if sample is None or sample in self._paths or not self._trees.isdisjoint(member.ancestors):
            return False
        return not any(map(sample.__contains__, self._clues))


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
    return tuple(accumulate(path.split("/")[: _DEEPEST + 1], "{}/{}".format))


_member: Final = lru_cache(maxsize=256)(_Member)
"""A pattern is asked about many times in one decision. An entry takes 25 KB at most."""


def forbids_near(patterns: Patterns, forbids: Patterns) -> Patterns:
    """The forbids that may touch the patterns, so that a grant does not reveal the others.

    The algebra cannot decide this, because a forbid holds in every letter case. One is left out
    only if its opening ASCII characters differ, in any case, from those of every pattern.
    """
    openings = {opening for pattern in patterns for opening in _openings(pattern)}
    on_the_way = {start for opening in openings for start in _starts(opening)}
    return tuple(
        forbid
        for forbid in forbids
        if any(
            opening in on_the_way or not openings.isdisjoint(_starts(opening))
            for opening in _openings(forbid)
        )
    )


def _openings(pattern: str) -> tuple[str, ...]:
    """For each alternative, text that all its paths start with, in lower case."""
    # The last letter may be half of what another spelling writes as one, accent included.
    starts = (start for text in set(expand_braces(pattern)) for start in _literal_starts(text))
    return tuple({start[:-1].lower() for start in starts})


def _literal_starts(pattern: str) -> Iterator[str]:
    stem, rest = split_stem(pattern)
    if not rest or rest in TREE_ENDINGS:
        yield stem[:_LONGEST_OPENING]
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


def _starts(text: str) -> Iterator[str]:
    return (text[:length] for length in range(len(text) + 1))
