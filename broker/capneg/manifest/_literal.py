"""`Offer`'s answers for a diff report, with no search where the texts alone settle them.

That takes a manifest of plain paths and whole trees. Both pattern languages read `/a/b` and
`/a/b/**` alike, and one lies in another exactly when their texts say so. The shortest path of
either is its root, which is the example that a search would find.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Final

from capneg.manifest._offer import Gap, Offer
from capneg.manifest._scope import Scope
from capneg.manifest._values import all_match
from capneg_schemas.documents import Access

_ROOT: Final = r"(?:/\.?[\w-][\w.-]*+(?![*?]))++"
_LITERALS: Final = re.compile(rf"(?:{_ROOT}(?:/\*\*)?\n)*+", re.ASCII)
_ROOTED: Final = re.compile(rf"({_ROOT})((?:/\.?[\w*?-][\w.*?-]*+)*+)", re.ASCII)
_MOST: Final = 64
"""A pattern is compared with each of the manifest's, and no budget counts that."""


class LiteralOffer:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._forbidden = tuple([text.removesuffix("/**") + "/" for text in scope["forbid"]])

    @staticmethod
    def suits(scope: Scope) -> bool:
        patterns = [*scope["read"], *scope["write"], *scope["forbid"]]
        return len(patterns) <= _MOST and all_match(patterns, _LITERALS)

    def shortfall(self, access: Access, patterns: Sequence[str]) -> tuple[list[Gap], str | None]:
        return self._by_text(access, patterns) or self._offer.shortfall(access, patterns)

    def unforbidden(self, patterns: list[str]) -> Iterator[Gap]:
        if not all_match(patterns, _LITERALS):
            return self._offer.unforbidden(patterns)
        roots = [pattern.removesuffix("/**") for pattern in dict.fromkeys(patterns)]
        return (Gap.not_forbidden(r) for r in roots if not f"{r}/".startswith(self._forbidden))

    def _by_text(
        self, access: Access, patterns: Sequence[str]
    ) -> tuple[list[Gap], str | None] | None:
        offered = self._scope[access]
        trees = tuple([text[:-2] for text in offered if text[-1] == "*"])
        gaps, withheld = [], []
        for pattern in dict.fromkeys(patterns):
            if not (parts := _ROOTED.fullmatch(pattern)):
                return None
            root, rest = parts.groups()
            folder = f"{root}/"
            beneath = [text[:-1] for text in self._forbidden if rest and text.startswith(folder)]
            is_literal = rest in ("", "/**")
            if folder.startswith(self._forbidden):
                gaps.append(Gap.forbidden(pattern))
            elif beneath and not is_literal:
                return None
            elif folder.startswith(trees) or pattern in offered:
                withheld += beneath
            elif is_literal and root not in offered:
                gaps.append(Gap.not_offered(pattern, root))
            else:
                return None
        return gaps, min(sorted(withheld), key=len) if withheld and not gaps else None

    @cached_property
    def _offer(self) -> Offer:
        return Offer(self._scope)
