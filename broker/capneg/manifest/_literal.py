"""`Offer`'s answers for a diff report, with no search where the texts alone settle them.

That takes a manifest of plain paths and whole trees. Both pattern languages read `/a/b` and
`/a/b/**` alike, and one lies in another exactly when their texts say so. The shortest path of
either is its root, which is the example that a search would find. The manifest may also forbid
a name in every folder, as `/**/.env` does.
"""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Final

from capneg.manifest._offer import Gap, Offer
from capneg.manifest._scope import Scope
from capneg.manifest._values import all_match
from capneg_schemas.documents import Access

_ROOT: Final = r"(?:/\.?[\w-][\w.-]*+(?![*?]))++"
_LITERALS: Final = re.compile(rf"(?:{_ROOT}(?:/\*\*)?\n)*+", re.ASCII)
_FORBIDS: Final = re.compile(rf"(?:(?:{_ROOT}(?:/\*\*)?|/\*\*/\.?[\w-][\w.-]*+)\n)*+", re.ASCII)
_ROOTED: Final = re.compile(rf"({_ROOT})((?:/\.?[\w*?-][\w.*?-]*+)*+)", re.ASCII)
_MOST: Final = 64
"""A pattern is compared with each of the manifest's, and no budget counts that."""


class LiteralOffer:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        forbid = scope["forbid"]
        self._forbidden = tuple([t.removesuffix("/**") + "/" for t in forbid if t[1] != "*"])
        self._names = [text.removeprefix("/**/") for text in forbid if text[1] == "*"]

    @staticmethod
    def suits(scope: Scope) -> bool:
        offered, forbid = [*scope["read"], *scope["write"]], list(scope["forbid"])
        is_short = len(offered) + len(forbid) <= _MOST
        return is_short and all_match(offered, _LITERALS) and all_match(forbid, _FORBIDS)

    def shortfall(self, access: Access, patterns: Sequence[str]) -> tuple[list[Gap], str | None]:
        return self._by_text(access, patterns) or self._offer.shortfall(access, patterns)

    def unforbidden(self, patterns: list[str]) -> Iterator[Gap]:
        if not all_match(patterns, _LITERALS):
            return self._offer.unforbidden(patterns)
        roots = [pattern.removesuffix("/**") for pattern in dict.fromkeys(patterns)]
        return (Gap.not_forbidden(r) for r in roots if not self._forbids(f"{r}/"))

    def _forbids(self, folder: str) -> bool:
        for name in self._names:
            if f"/{name}/" in folder:
                return True
        return folder.startswith(self._forbidden)

    def _by_text(
        self, access: Access, patterns: Sequence[str]
    ) -> tuple[list[Gap], str | None] | None:
        offered = self._scope[access]
        trees = tuple([text[:-2] for text in offered if text[-1] == "*"])
        gaps, withheld = [], []
        # Lower bounds on the lengths of withheld paths that only a search can spell.
        unknown: list[int] = []
        for pattern in dict.fromkeys(patterns):
            if not (parts := _ROOTED.fullmatch(pattern)):
                return None
            root, rest = parts.groups()
            folder = f"{root}/"
            beneath = [text[:-1] for text in self._forbidden if rest and text.startswith(folder)]
            is_literal = rest in ("", "/**")
            if self._forbids(folder):
                gaps.append(Gap.forbidden(pattern))
            elif not is_literal and (beneath or self._may_spell_a_name(rest)):
                return None
            elif folder.startswith(trees) or pattern in offered:
                withheld += beneath
                for name in self._names if rest else ():
                    if is_literal:
                        withheld.append(folder + name)
                    else:
                        unknown.append(len(pattern) - rest.count("*") + 1 + len(name))
            elif is_literal and root not in offered:
                gaps.append(Gap.not_offered(pattern, root))
            else:
                return None
        if gaps or not (withheld or unknown):
            return gaps, None
        if self._names:
            # Which of two examples that are as short comes first is for the search to say.
            lengths = [*map(len, set(withheld)), *unknown]
            if lengths.count(least := min(lengths)) > 1 or least in unknown:
                return None
        return gaps, min(sorted(withheld), key=len)

    def _may_spell_a_name(self, rest: str) -> bool:
        for name in self._names:
            if "**" in rest or any(fnmatchcase(name, segment) for segment in rest.split("/")):
                return True
        return False

    @cached_property
    def _offer(self) -> Offer:
        return Offer(self._scope)
