"""Bounds on what another program's glob matches, as patterns of a scope.

Programs, and the versions of one, agree only on the plain part of the syntax. So a glob has two
readings: all that it may match in any of them, and all that it must match in each. Both are
matched in linear time, since the agent writes the glob. They are for a path that is relative to
where the glob applies, with a slash before it.

Beneath a folder that may not be read, the bounds are made coarse. Otherwise the verdicts on `a*`,
`b*` and so on would spell out a name there. A coarse pattern can only guess a whole name, a whole
extension, or one of a few conventional words.
"""

import re
import unicodedata
from functools import lru_cache
from typing import Final, NamedTuple

from capneg_schemas.scopes import Patterns, check_pattern, escape, expand_braces, split_literal

_LONGEST: Final = 2048
"""In characters, with its braces expanded."""
_MEMBERS: Final = r"(?:\w(?:-\w)?|[.@+~$#% ])+"
_TOKEN: Final = re.compile(rf"\\[^/{{}},]|\[[!^]?{_MEMBERS}]|\*+|.", re.ASCII | re.DOTALL)
_CHOICE: Final = r"\{[^{},]*(?:,[^{},]*)+}"
_DISPUTED: Final = re.compile(r"\.\.|[?*+@!]\(|[{,]\*\*[^/]|[^/]\{.*\*\*.*}|\*\*[{,}]|\*\*\*")
"""A way up, a sequence, an extended glob, or a `**` that may or may not be a whole segment."""
_LOOSE: Final = re.compile(r"[?\\]|\[[!^]|[{,][,}/]|[*/][,}]|\*\{|[^/{,]\*\*|\*\*[^/]")
"""Where the first reading is wider than some program's."""
_WORDS: Final = (
    *("changelog", "compose", "config", "docker", "dockerfile", "env", "eslint", "index"),
    *("license", "main", "makefile", "package", "readme", "requirements", "setup", "spec"),
    *("test", "tsconfig", "util"),
)
_EXTENSION: Final = r"\.[A-Za-z0-9]+"
_CONVENTIONAL: Final = re.compile(
    rf"\*?[._-]?(?:{'|'.join(_WORDS)})s?[._-]?\*?(?:{_EXTENSION})?", re.IGNORECASE | re.ASCII
)
_PARTS: Final = (*"/*?[{", *_WORDS, ".go", ".js", ".md", ".py", ".rs", ".toml", ".ts", ".txt")


class Glob(NamedTuple):
    may: Patterns
    must: Patterns


UNKNOWN: Final = Glob(("/**",), ())


def read_glob(text: str) -> Glob:
    """The glob is anchored: a leading `**/` is the caller's to add."""
    if len(text) > _LONGEST or _DISPUTED.search(text) or re.search("[{}]", _bare(text)):
        return UNKNOWN
    tokens = _TOKEN.findall(text)
    # Expanding braces may use up a backslash.
    if "[" in tokens or "\\" in tokens or {"\\", "{"} <= set(text):
        return UNKNOWN
    try:
        may = _patterns("".join(map(_widened, tokens)))
        return Glob(may, _patterns(text) if _is_exact(text) else ())
    except ValueError:
        return UNKNOWN


@lru_cache(maxsize=256)
def widened(patterns: Patterns) -> Patterns:
    """Coarse patterns that match all that these do."""
    return tuple(dict.fromkeys(map(_coarse, patterns)))


@lru_cache(maxsize=256)
def narrowed(patterns: Patterns) -> Patterns:
    """Those that are coarse already."""
    return tuple(each for each in patterns if _coarse(each) == each)


def coarse_part(text: str) -> str:
    """A part of the text, from a fixed list, for a search of the names that hold the text."""
    return next((part for part in _PARTS if part in text), "")


def _coarse(pattern: str) -> str:
    return "/".join(map(_coarse_segment, pattern.split("/")))


def _coarse_segment(segment: str) -> str:
    if segment in ("", "**") or _CONVENTIONAL.fullmatch(segment):
        return segment
    if not split_literal(f"/{segment}")[1]:
        return segment
    extension = re.search(rf"{_EXTENSION}\Z", segment)
    return ("**/*" if "**" in segment else "*") + (extension[0] if extension else "")


def _bare(text: str) -> str:
    """Any brace that is left is nested, unpaired, or no choice."""
    return re.sub(_CHOICE, "", text)


def _is_exact(text: str) -> bool:
    return (
        text.isprintable()
        and unicodedata.is_normalized("NFC", text)
        and not _LOOSE.search(text)
        and not any({"", "."} & set(each.split("/")) for each in expand_braces(text))
    )


def _widened(token: str) -> str:
    # A `?` may take a byte or half a surrogate pair, and a negated class may take a slash.
    if token == "?" or not (token.isascii() and token.isprintable()):
        return "*"
    if token.startswith(("[!", "[^")):
        return "**"
    return escape(token[1]) if token[0] == "\\" else token


def _patterns(text: str) -> Patterns:
    alternatives = expand_braces(f"/{text}")
    if sum(map(len, alternatives)) > _LONGEST:
        raise ValueError("it is too long")
    # In a scope, `a/**` takes in `a` itself.
    patterns = tuple(re.sub(r"/\*\*\Z", "/*/**", each) for each in alternatives)
    for pattern in patterns:
        check_pattern(pattern)
    return patterns
