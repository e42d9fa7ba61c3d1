"""The order of protocol versions: 1.10 > 1.9, 1.0 = 1.0.0, dates in order, 2.0-rc1 < 2.0."""

import re
from functools import lru_cache
from typing import Final, NamedTuple

_MAX_LENGTH: Final = 64
_VERSION: Final = re.compile(
    r"v?(?P<release>\d++(?:-\d++)*+(?:\.\d++)*+)"
    r"(?:(?:-|(?=[a-z]))(?P<early>[a-z\d][a-z\d.-]*))?(?:\+[a-z\d.-]+)?",
    re.ASCII | re.IGNORECASE,
)
_YEAR_LAST: Final = re.compile(r"(\d\d?-\d\d?-|\d\d\.\d\d\.)20\d\d")


class Rank(NamedTuple):
    """A version's place in the order. Two spellings of one version have the same rank."""

    release: tuple[int, ...]
    final: bool
    early: tuple[tuple[str, int], ...]


@lru_cache(maxsize=4096)
def rank(version: str) -> Rank:
    found = _VERSION.fullmatch(version) if len(version) <= _MAX_LENGTH else None
    if found is None:
        raise ValueError(f"{version!r} is not a version such as 1.2, 2.0-rc1 or 2025-06-18")
    if _YEAR_LAST.fullmatch(version):
        # It would rank below every date, and so be no floor at all.
        raise ValueError(f"{version!r} is not a version: write a date with its year first")
    release = [int(part) for part in re.split(r"[.-]", found["release"])]
    while release and release[-1] == 0:
        release.pop()
    words = re.findall(r"[a-z]+|\d+", (found["early"] or "").lower())
    early = tuple(("", int(word)) if word.isdigit() else (word, 0) for word in words)
    return Rank(tuple(release), not early, early)
