"""The terms that constraints are made of."""

import re
from functools import lru_cache
from typing import Final, Literal, NamedTuple

from capneg_schemas.versions import rank

NONE: Final = "none"
"""The value of an option that is not in use."""

_WORDS: Final = r"\S(?:.*\S)?"
_KEY: Final = r"[^\s=](?:[^=]*[^\s=])?"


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
    if found := re.fullmatch(f"feature:({_WORDS})", text):
        return Term("feature", found[1])
    if found := re.fullmatch(f"option:({_KEY})=(?!=)({_WORDS})", text):
        if found[1][-1] in "!<>":
            raise ValueError(f"{text!r} compares with something other than '='")
        return Term("option", found[1], found[2])
    if found := re.fullmatch(f"protocol:({_KEY})([>=])=(.+)", text):
        rank(found[3])
        return Term("protocol", found[1], found[3], or_later=found[2] == ">")
    raise ValueError(
        f"{text!r} is not feature:NAME, option:KEY=VALUE, protocol:NAME>=VERSION "
        "or protocol:NAME==VERSION, with no space around the signs"
    )
