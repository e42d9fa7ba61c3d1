"""Spell one of a manifest's patterns in our own pattern language.

The two languages read some text differently, and nobody knows which the signer meant. So each
pattern has two readings: `narrowest` for where it grants, and `widest` for where it takes away.
"""

import re
from functools import lru_cache
from typing import Final

from capneg_schemas.scalars import MAX_TEXT_LENGTH, to_text
from capneg_schemas.scopes.algebra import Patterns
from capneg_schemas.scopes.braces import expand
from capneg_schemas.scopes.patterns import parse

_CLASS: Final = re.compile(r"\[[^]]*]")
_LONE_BRACES: Final = re.compile(r"\{([^][{}]*)}")
_ROOT_ALONE: Final = "/."


@lru_cache(maxsize=4096)
def narrowest(pattern: str) -> Patterns:
    """Only what the pattern matches in both languages: perhaps nothing."""
    if _splits_a_class(pattern):
        return ()
    # Two single stars that meet when braces are expanded must not become `**`.
    marked = expand(re.sub(r"\*\*+", "\0", pattern))
    texts = [_anchored(re.sub(r"\*+", "*", text).replace("\0", "**")) for text in marked]
    texts = [text.rstrip("/") or _ROOT_ALONE for text in texts if text]
    return _as_written([text for text in texts if _is_undisputed(text)], pattern)


@lru_cache(maxsize=4096)
def widest(pattern: str) -> Patterns:
    """All that the pattern could be meant to match, and more where that is unclear."""
    trimmed = pattern.removesuffix("\n")
    texts = []
    for text in expand(_cut(trimmed) if _splits_a_class(trimmed) else trimmed):
        if (unbraced := _LONE_BRACES.sub(r"\1", text)) != text:
            texts.append(text if _parses(text) else _widened(text))
        texts.append(_widened(unbraced))
    return _as_written(texts, pattern)


def is_plain(pattern: str) -> bool:
    """Whether there is only one way to read the pattern."""
    return narrowest(pattern) == widest(pattern)


def _widened(text: str) -> str:
    text = _CLASS.sub(lambda found: "?" if _is_negation(found[0]) else found[0], _anchored(text))
    *climbs, text = re.split(r"(?<![^/])\.\.(?![^/])", text)
    if climbs or not text.startswith("/"):
        # A leading star may stand for no text at all.
        text = "/**/" + re.sub(r"^[*/]*/", "", text)
    return text if _is_undisputed(text) else _cut(text)


def _anchored(text: str) -> str:
    """A leading `**` takes the root's slash as well, so such a pattern is not relative."""
    return f"/{text}" if text.startswith("**") else text


def _cut(text: str) -> str:
    return re.split(r"[\[{]", text)[0][: MAX_TEXT_LENGTH - 2] + "**"


def _is_undisputed(text: str) -> bool:
    classes = _CLASS.findall(text)
    if any(members.startswith(("[!", "[]")) or _has_slash(members) for members in classes):
        return False
    return "{" not in _CLASS.sub("", text) and _parses(text)


def _is_negation(members: str) -> bool:
    return members.startswith("[!") and members != "[!]" and not _has_slash(members)


def _has_slash(members: str) -> bool:
    ranges = re.findall(r"(.)-(.)", members[1:-1])
    return "/" in members or any(low <= "/" <= high for low, high in ranges)


def _splits_a_class(pattern: str) -> bool:
    """Whether braces, which we expand first, may reach into brackets."""
    classes = "".join(_CLASS.findall(pattern))
    return bool(re.search("[{,}]", classes)) and expand(pattern) != [pattern]


def _parses(text: str) -> bool:
    try:
        parse(to_text(text))
    except ValueError:
        return False
    return True


def _as_written(texts: list[str], pattern: str) -> Patterns:
    return (pattern,) if texts == expand(pattern) else tuple(dict.fromkeys(texts))
