"""Names as a file system that ignores letter case and Unicode form compares them.

Folding can change a name's length: `ß` is `ss`, and `ﬃ` is `ffi`. So one character of a class may
stand for several in a path.
"""

import sys
from array import array
from collections import defaultdict
from functools import cache
from typing import Final
from unicodedata import is_normalized, normalize

from capneg_schemas.scopes.patterns import CharClass

_END_OF_FOLDING: Final = 0x30000
"""No character from here on has a case or a decomposition."""
_BLOCK: Final = 128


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
