"""Ask the scope algebra how some patterns stand to what a manifest offers.

What is asked for is read at its widest and what is offered at its narrowest, unless the two are
the same text. So the answer holds in whichever language a binding is later read.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from capneg.manifest._dialect import narrowest, widest
from capneg.manifest._errors import NegotiationError
from capneg.manifest._scope import (
    ACCESSES,
    Scope,
    forbids,
    negations,
    paths_of,
    positives,
    spelled,
)
from capneg.manifest._values import quote
from capneg_schemas.budget import DECISION_STEPS, Budget, TooComplex
from capneg_schemas.documents import Access
from capneg_schemas.scopes.algebra import Algebra, Patterns


class Gap(NamedTuple):
    """Why a pattern is not met. The code is a finding's."""

    code: str
    message: str


class Offer:
    """A manifest's checked scope. All questions share one budget."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._algebra = Algebra(Budget())
        self._paths = {access: paths_of(scope, access) for access in ACCESSES}
        self._listed = {access: set(scope[access]) for access in ACCESSES}
        self._forbidden = spelled(widest, forbids(scope["forbid"]))
        self._withheld = {*forbids(scope["forbid"]), *negations([*scope["read"], *scope["write"]])}

    def gaps(self, access: Access, asked: Scope) -> Iterator[Gap]:
        """As in a decision: some of a pattern must be left, and all that is left be offered."""
        offered = self._paths[access]
        taken = offered.except_ + self._given_up(access, asked)
        for pattern in dict.fromkeys(positives(asked[access])):
            reach = self._reach(access, [pattern])
            if not narrowest(pattern):
                problem = f"{quote(pattern)} is relative or unclear, and names no path"
                yield Gap("unreadable_scope", problem)
            elif not self._find(reach, forbidden=offered.except_):
                yield Gap("forbidden", f"the manifest forbids all of {quote(pattern)}")
            elif path := self._find(reach, outside=offered.within[0], forbidden=taken):
                example = "" if path == pattern else f", which {quote(pattern)} takes in"
                yield Gap("not_offered", f"the manifest does not offer {quote(path)}{example}")

    def shortfall(self, access: Access, patterns: Sequence[str]) -> tuple[list[Gap], str | None]:
        """The gaps; and if there is none, a path that is withheld."""
        asked: Scope = {access: patterns}
        gaps = list(self.gaps(access, asked))
        return gaps, None if gaps else self.withheld_path(access, asked)

    def unforbidden(self, patterns: Sequence[str]) -> Iterator[Gap]:
        for pattern in dict.fromkeys(forbids(patterns)):
            if path := self._find(widest(pattern), forbidden=self._forbidden):
                yield Gap("not_forbidden", f"the manifest does not forbid {quote(path)}")

    def withheld_path(self, access: Access, asked: Scope) -> str | None:
        """A path that is asked for, and that the manifest forbids or subtracts."""
        return self._path_under(self._paths[access].except_, access, asked)

    def excess(self, access: Access, agreed: Scope) -> str | None:
        """A path that a binding, taken by itself, grants beyond the manifest."""
        reach = self._reach(access, positives(agreed[access]))
        offered, given_up = self._paths[access].within[0], self._given_up(access, agreed)
        unoffered = self._find(reach, outside=offered, forbidden=given_up)
        return unoffered or self.withheld_path(access, agreed)

    def inherited_by(self, asked: Scope) -> dict[str, list[str]]:
        """The scope that was asked for, less all that the manifest takes away."""
        agreed = {mode: list(entries) for mode, entries in asked.items()}
        inherited = list(self._scope["forbid"])
        for access, other in (ACCESSES, ACCESSES[::-1]):
            agreed[access] = list(positives(asked[access]))
            entries = (*asked[access], *self._scope[access]) if agreed[access] else ()
            taken = list(dict.fromkeys(negations(entries)))
            shared = set(negations((*asked[other], *self._scope[other])))
            one_sided = spelled(widest, (pattern for pattern in taken if pattern not in shared))
            # Older readers take a `!` entry to grant nearly everything, so it is used only where
            # a forbid would take something from the other access.
            if self._path_under(one_sided, other, asked):
                agreed[access] += [f"!{pattern}" for pattern in taken]
            else:
                inherited += taken
        stated = set(asked["forbid"])
        agreed["forbid"] += [entry for entry in dict.fromkeys(inherited) if entry not in stated]
        return agreed

    def _path_under(self, roots: Patterns, access: Access, asked: Scope) -> str | None:
        given_up = self._given_up(access, asked)
        settled = set(given_up)
        trees = tuple(f"{root}/**" for root in roots if root not in settled)
        reach = self._reach(access, positives(asked[access]))
        return self._find(reach, trees, forbidden=given_up) if reach and trees else None

    def _reach(self, access: Access, patterns: Iterable[str]) -> Patterns:
        listed = self._listed[access]
        return spelled(lambda text: narrowest(text) if text in listed else widest(text), patterns)

    def _given_up(self, access: Access, asked: Scope) -> Patterns:
        """What the asker's own `forbid` and `!` entries surely take away."""
        own = forbids(asked.get("forbid", ())) + negations(asked[access])
        return spelled(
            lambda text: widest(text) if text in self._withheld else narrowest(text), own
        )

    def _find(
        self, *inside: Patterns, outside: Patterns = (), forbidden: Patterns = ()
    ) -> str | None:
        try:
            return self._algebra.find_path(*inside, outside=outside, forbidden=forbidden)
        except TooComplex:
            raise NegotiationError(
                f"comparing the patterns exceeds the limit of {DECISION_STEPS:,} steps; "
                "use fewer or simpler ones",
                code="too_complex",
            ) from None
