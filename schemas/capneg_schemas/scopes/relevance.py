"""Leave out the forbids that plainly lie elsewhere, so that a grant does not reveal them.

The set algebra cannot decide this, because a forbid holds in every letter case. One is left out
only if its opening ASCII characters differ, in any case, from those of every granted pattern.
"""

from collections.abc import Iterator
from typing import Final

from capneg_schemas.scopes.braces import expand
from capneg_schemas.scopes.patterns import TREE_ENDINGS, Loop, parse, split_stem

_LONGEST_OPENING: Final = 64


def forbids_near(patterns: tuple[str, ...], forbids: tuple[str, ...]) -> tuple[str, ...]:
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
    starts = (start for text in set(expand(pattern)) for start in _literal_starts(text))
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
