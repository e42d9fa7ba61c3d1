"""The small languages inside documents: names, protocol versions and the terms of constraints."""

import hashlib
import re
import unicodedata
from functools import lru_cache
from typing import Final, Literal, NamedTuple

AGENT_NAME: Final = "[a-z0-9][a-z0-9_-]{0,62}"
_AGENT_NAME: Final = re.compile(AGENT_NAME)

_MAX_VERSION_LENGTH: Final = 64
_VERSION: Final = re.compile(
    r"v?(?P<release>\d++(?:-\d++)*+(?:\.\d++)*+)"
    r"(?:(?:-|(?=[a-z]))(?P<early>[a-z\d][a-z\d.-]*))?(?:\+[a-z\d.-]+)?",
    re.ASCII | re.IGNORECASE,
)
_YEAR_LAST: Final = re.compile(r"(\d\d?-\d\d?-|\d\d\.\d\d\.)20\d\d")

NONE: Final = "none"
"""The value of an option that is not in use."""

_TERM_VALUE: Final = r"\S(?:.*\S)?"
_TERM_KEY: Final = r"[^\s=](?:[^=]*[^\s=])?"


def is_agent_name(text: str) -> bool:
    return _AGENT_NAME.fullmatch(text) is not None


def check_agent_name(name: str) -> None:
    if not is_agent_name(name):
        raise ValueError(
            f"{name!r} is not an agent's name: use up to 63 of a-z, 0-9, '_' and '-', "
            "and start with a letter or digit"
        )


def derive_agent_name(foreign: str) -> str:
    """The nearest name that can be enrolled: `Café Agent` becomes `cafe-agent`."""
    decomposed = unicodedata.normalize("NFKD", foreign).casefold()
    letters = "".join(char for char in decomposed if not unicodedata.combining(char))
    name = re.sub("[^a-z0-9_-]+", "-", letters).lstrip("_-").rstrip("-")
    if name and len(name) <= 63 and all(char.isascii() for char in letters if char.isalnum()):
        return foreign if is_agent_name(foreign) else re.sub("--+", "-", name)
    # Words were lost, so a digest keeps two such names apart.
    mark = hashlib.sha256(foreign.encode(errors="replace")).hexdigest()[:8]
    return f"{name[:54].rstrip('-') or 'agent'}-{mark}"


def check_literal(name: str) -> None:
    if "*" in name:
        raise ValueError(f"{name!r} has a '*', but only an exact name can stand here")


def check_tool(tool: str) -> None:
    name, colon, qualifier = tool.partition(":")
    if colon and not (name and qualifier):
        raise ValueError(f"{tool!r} is neither NAME nor NAME:QUALIFIER")


def matches(pattern: str, text: str) -> bool:
    """Match without backtracking: the leftmost place for each piece is always a right one."""
    first, wildcard, rest = pattern.partition("*")
    if not rest:
        return text.startswith(first) if wildcard else pattern == text
    *middle, last = rest.split("*")
    start, end = len(first), len(text) - len(last)
    if start > end or not text.startswith(first) or not text.endswith(last):
        return False
    for piece in middle:
        start = text.find(piece, start, end)
        if start < 0:
            return False
        start += len(piece)
    return True


class Rank(NamedTuple):
    """A version's place in the order. Two spellings of one version have the same rank."""

    release: tuple[int, ...]
    final: bool
    early: tuple[tuple[str, int], ...]


@lru_cache(maxsize=4096)
def rank(version: str) -> Rank:
    found = _VERSION.fullmatch(version) if len(version) <= _MAX_VERSION_LENGTH else None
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


class Term(NamedTuple):
    kind: Literal["feature", "option", "protocol"]
    name: str
    value: str = ""
    or_later: bool = False

    def fits_protocol(self, name: str, version: str) -> bool:
        here, stated = rank(version), rank(self.value)
        return name == self.name and (here >= stated if self.or_later else here == stated)


@lru_cache(maxsize=512)
def parse_term(text: str) -> Term:
    if "*" in text:
        # Read as a literal, it would switch off the constraint that its author meant to widen.
        raise ValueError(f"{text!r} has a '*', but a term names one exact value")
    if found := re.fullmatch(f"feature:({_TERM_VALUE})", text):
        return Term("feature", found[1])
    if found := re.fullmatch(f"option:({_TERM_KEY})=(?!=)({_TERM_VALUE})", text):
        if found[1][-1] in "!<>":
            raise ValueError(f"{text!r} compares with something other than '='")
        return Term("option", found[1], found[2])
    if found := re.fullmatch(f"protocol:({_TERM_KEY})([>=])=(.+)", text):
        rank(found[3])
        return Term("protocol", found[1], found[3], or_later=found[2] == ">")
    raise ValueError(
        f"{text!r} is not feature:NAME, option:KEY=VALUE, protocol:NAME>=VERSION "
        "or protocol:NAME==VERSION, with no space around the signs"
    )
