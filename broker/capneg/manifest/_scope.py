"""A manifest's or a binding's lists of patterns, as sets of paths.

The format's pattern language and ours read some text differently, and nobody knows which the signer
meant. So each pattern has two translations: `narrowest` where it grants, and `widest` where it
takes away. A `!` entry only ever takes away, and is never dropped for being unreadable.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Final, NamedTuple

from capneg.manifest._errors import ManifestError, NegotiationError
from capneg.manifest._validation import MODES, Checks, checked_patterns, quote
from capneg_schemas.decision import PathSet
from capneg_schemas.documents import ACCESSES, MAX_TEXT_LENGTH, Access, to_text
from capneg_schemas.scopes import (
    DECISION_STEPS,
    Algebra,
    Budget,
    Patterns,
    TooComplex,
    expand_braces,
    parse,
)

ScopeLists = Mapping[str, Sequence[str]]


_CHECK: Final = Checks(ManifestError)

_CLASS: Final = re.compile(r"\[[^]]*]")
_LONE_BRACES: Final = re.compile(r"\{([^][{}]*)}")
_ROOT_ALONE: Final = "/."


def scope_covers(patterns: Sequence[str], path: str) -> bool:
    """Whether a `read` or `write` list grants the path. For `forbid`, use `scope_forbids`."""
    return isinstance(path, str) and path in _paths(_frozen(patterns), ())


def scope_forbids(patterns: Sequence[str], path: str) -> bool:
    """Whether a `forbid` list denies the path. One that is not absolute is always denied."""
    return not (isinstance(path, str) and path in _paths(("/**",), _frozen(patterns)))


def paths_of(scope: ScopeLists, access: Access) -> PathSet:
    """What the scope grants, with its `forbid` applied. `within` has exactly one list."""
    return _paths(_frozen(scope.get(access, ())), _frozen(scope.get("forbid", ())))


def positives(entries: Iterable[str]) -> list[str]:
    return [entry for entry in entries if not entry.startswith("!")]


def negations(entries: Iterable[str]) -> list[str]:
    """What the `!` entries subtract."""
    subtracted = [entry[1:] for entry in entries if entry.startswith("!")]
    for pattern in subtracted:
        if not pattern.strip() or pattern.startswith("!"):
            problem = f"{quote('!' + pattern)} has no meaning: write one '!' and then a pattern"
            raise ManifestError(problem, code="unreadable_scope")
    return subtracted


def forbids(entries: Sequence[str]) -> list[str]:
    if entries and not positives(entries):
        raise ManifestError(
            f"forbid has only '!' entries, such as {quote(entries[0])}; "
            "list what is forbidden, or narrow read and write instead",
            code="unreadable_scope",
        )
    return positives(entries)


def translated(reading: Callable[[str], Patterns], patterns: Iterable[str]) -> Patterns:
    return tuple(dict.fromkeys(text for pattern in patterns for text in reading(pattern)))


def scope_warnings(scope: ScopeLists) -> Iterator[str]:
    """A line for each entry that may not do what its writer expects."""
    for mode in MODES:
        entries = scope.get(mode, ())
        if entries and not positives(entries):
            effect = "cannot be used" if mode == "forbid" else "covers nothing"
            yield f"scope.{mode} has only '!' entries, so it {effect}"
            continue
        for entry in dict.fromkeys(entries):
            if remark := _remark(mode, entry):
                yield f"scope.{mode}: {quote(entry)} {remark}"


def _remark(mode: str, entry: str) -> str | None:
    negated = entry.startswith("!")
    if negated and mode == "forbid":
        return "is ignored: nothing is taken out of a forbid"
    pattern = entry.removeprefix("!")
    if negated or mode == "forbid":
        reading = widest(pattern)
        unchanged = reading == (pattern,) or is_plain(pattern)
        return None if unchanged else f"is unclear, so it takes away all of {_listed(reading)}"
    if not narrowest(pattern):
        return "covers nothing: it must be absolute, with no '..', '[!', '{a}' or open bracket"
    return None if is_plain(pattern) else f"covers only {_listed(narrowest(pattern))}"


def _listed(patterns: Patterns) -> str:
    return quote(list(patterns))[1:-1]


def _frozen(entries: object) -> tuple[str, ...]:
    return tuple(_CHECK.texts(entries, "patterns"))


@lru_cache(maxsize=256)
def _paths(entries: tuple[str, ...], forbid: tuple[str, ...]) -> PathSet:
    checked_patterns(entries, "patterns")
    checked_patterns(forbid, "forbid")
    taken = translated(widest, forbids(forbid) + negations(entries))
    return PathSet((translated(narrowest, positives(entries)),), taken)


@lru_cache(maxsize=4096)
def narrowest(pattern: str) -> Patterns:
    """Only what the pattern matches in both languages: perhaps nothing."""
    if _splits_a_class(pattern):
        return ()
    # Two single stars that meet when braces are expanded must not become `**`.
    marked = expand_braces(re.sub(r"\*\*+", "\0", pattern))
    texts = [_anchored(re.sub(r"\*+", "*", text).replace("\0", "**")) for text in marked]
    texts = [text.rstrip("/") or _ROOT_ALONE for text in texts if text]
    return _as_written([text for text in texts if _is_undisputed(text)], pattern)


@lru_cache(maxsize=4096)
def widest(pattern: str) -> Patterns:
    """All that the pattern could be meant to match, and more where that is unclear."""
    trimmed = pattern.removesuffix("\n")
    texts = []
    for text in expand_braces(_cut(trimmed) if _splits_a_class(trimmed) else trimmed):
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
    return bool(re.search("[{,}]", classes)) and expand_braces(pattern) != [pattern]


def _parses(text: str) -> bool:
    try:
        parse(to_text(text))
    except ValueError:
        return False
    return True


def _as_written(texts: list[str], pattern: str) -> Patterns:
    return (pattern,) if texts == expand_braces(pattern) else tuple(dict.fromkeys(texts))


class Gap(NamedTuple):
    """Why a pattern is not met. The code is a finding's."""

    code: str
    message: str


class ScopeComparer:
    """Compares patterns with a manifest's checked scope. All its questions share one budget.

    What is asked for is read at its widest and what is offered at its narrowest, unless the two are
    the same text. So the answer holds in whichever language a binding is later read.
    """

    def __init__(self, scope: ScopeLists) -> None:
        self._scope = scope
        self._algebra = Algebra(Budget())
        self._paths = {access: paths_of(scope, access) for access in ACCESSES}
        self._listed = {access: set(scope[access]) for access in ACCESSES}
        self._forbidden = translated(widest, forbids(scope["forbid"]))
        self._withheld = {*forbids(scope["forbid"]), *negations([*scope["read"], *scope["write"]])}

    def gaps(self, access: Access, asked: ScopeLists) -> Iterator[Gap]:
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
        asked: ScopeLists = {access: patterns}
        gaps = list(self.gaps(access, asked))
        return gaps, None if gaps else self.withheld_path(access, asked)

    def unforbidden(self, patterns: Sequence[str]) -> Iterator[Gap]:
        for pattern in dict.fromkeys(forbids(patterns)):
            if path := self._find(widest(pattern), forbidden=self._forbidden):
                yield Gap("not_forbidden", f"the manifest does not forbid {quote(path)}")

    def withheld_path(self, access: Access, asked: ScopeLists) -> str | None:
        """A path that is asked for, and that the manifest forbids or subtracts."""
        return self._path_under(self._paths[access].except_, access, asked)

    def excess(self, access: Access, agreed: ScopeLists) -> str | None:
        """A path that a binding, taken by itself, grants beyond the manifest."""
        reach = self._reach(access, positives(agreed[access]))
        offered, given_up = self._paths[access].within[0], self._given_up(access, agreed)
        unoffered = self._find(reach, outside=offered, forbidden=given_up)
        return unoffered or self.withheld_path(access, agreed)

    def inherited_by(self, asked: ScopeLists) -> dict[str, list[str]]:
        """The scope that was asked for, less all that the manifest takes away."""
        agreed = {mode: list(entries) for mode, entries in asked.items()}
        inherited = list(self._scope["forbid"])
        for access, other in (ACCESSES, ACCESSES[::-1]):
            agreed[access] = list(positives(asked[access]))
            entries = (*asked[access], *self._scope[access]) if agreed[access] else ()
            taken = list(dict.fromkeys(negations(entries)))
            shared = set(negations((*asked[other], *self._scope[other])))
            one_sided = translated(widest, (pattern for pattern in taken if pattern not in shared))
            # The package takes a `!` entry to grant nearly everything, so it is used only where
            # a forbid would take something from the other access.
            if self._path_under(one_sided, other, asked):
                agreed[access] += [f"!{pattern}" for pattern in taken]
            else:
                inherited += taken
        stated = set(asked["forbid"])
        agreed["forbid"] += [entry for entry in dict.fromkeys(inherited) if entry not in stated]
        return agreed

    def _path_under(self, roots: Patterns, access: Access, asked: ScopeLists) -> str | None:
        given_up = self._given_up(access, asked)
        settled = set(given_up)
        trees = tuple(f"{root}/**" for root in roots if root not in settled)
        reach = self._reach(access, positives(asked[access]))
        return self._find(reach, trees, forbidden=given_up) if reach and trees else None

    def _reach(self, access: Access, patterns: Iterable[str]) -> Patterns:
        listed = self._listed[access]
        return translated(
            lambda text: narrowest(text) if text in listed else widest(text), patterns
        )

    def _given_up(self, access: Access, asked: ScopeLists) -> Patterns:
        """What the sender's own `forbid` and `!` entries surely take away."""
        own = forbids(asked.get("forbid", ())) + negations(asked[access])
        return translated(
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
