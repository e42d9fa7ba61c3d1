"""A manifest's or a binding's lists of patterns, as sets of paths.

A `!` entry only ever takes away, and what takes away is never dropped for being unreadable.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Final

from capneg.manifest._dialect import is_plain, narrowest, widest
from capneg.manifest._errors import ManifestError
from capneg.manifest._grammar import MODES, checked_patterns
from capneg.manifest._values import Checks, quote
from capneg_schemas.decision import PathSet
from capneg_schemas.documents import Access
from capneg_schemas.scopes.algebra import Patterns

Scope = Mapping[str, Sequence[str]]

ACCESSES: Final[tuple[Access, ...]] = ("read", "write")

_CHECK: Final = Checks(ManifestError)


def scope_covers(patterns: Sequence[str], path: str) -> bool:
    """Whether a `read` or `write` list grants the path. For `forbid`, use `scope_forbids`."""
    return isinstance(path, str) and path in _paths(_frozen(patterns), ())


def scope_forbids(patterns: Sequence[str], path: str) -> bool:
    """Whether a `forbid` list denies the path. One that is not absolute is always denied."""
    return not (isinstance(path, str) and path in _paths(("/**",), _frozen(patterns)))


def paths_of(scope: Scope, access: Access) -> PathSet:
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


def spelled(reading: Callable[[str], Patterns], patterns: Iterable[str]) -> Patterns:
    return tuple(dict.fromkeys(text for pattern in patterns for text in reading(pattern)))


def scope_warnings(scope: Scope) -> Iterator[str]:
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
    taken = spelled(widest, forbids(forbid) + negations(entries))
    return PathSet((spelled(narrowest, positives(entries)),), taken)
