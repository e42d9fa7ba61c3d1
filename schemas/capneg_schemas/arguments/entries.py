"""Intersect and compare the lists of `like`, `email`, `command` and `url`.

An entry is within a list only if it is within one entry of it, as a wildcard always has room for a
value that no other entry names. The paths of URLs are the exception, and use the scopes' algebra.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import product
from typing import Final, Literal

from capneg_schemas.documents import NameSet
from capneg_schemas.scopes import Algebra, Budget
from capneg_schemas.values import (
    AddressSet,
    CommandSet,
    UrlEntry,
    UrlSet,
    address_entry,
    command_entry,
    url_entry,
)

Key = Literal["like", "email", "command", "url"]
Entries = tuple[str, ...]

KEYS: Final[tuple[Key, ...]] = ("like", "email", "command", "url")
_SETS: Final[dict[Key, type[NameSet | AddressSet | CommandSet | UrlSet]]] = {
    "like": NameSet,
    "email": AddressSet,
    "command": CommandSet,
    "url": UrlSet,
}


def within(key: Key, entries: Entries, algebra: Algebra) -> Callable[[str], bool]:
    """A test of whether all that an entry admits is admitted by one of `entries`."""
    written, spend = set(entries), algebra.budget.spend
    spend(1 + len(entries) // 8)

    @cache
    def parsed() -> NameSet | AddressSet | CommandSet | UrlSet:
        spend(sum(_steps_to_parse(key, entry) for entry in entries))
        return _SETS[key](entries)

    def is_within(text: str) -> bool:
        if text in written:
            return True
        spend(_steps_to_parse(key, text))
        match parsed():
            case NameSet() as patterns:
                spend(patterns.cost * (256 + len(text)) // 512)
                return patterns.covers(text)
            case AddressSet() as addresses:
                return addresses.includes(address_entry(text))
            case CommandSet() as commands:
                spend(commands.cost)
                return commands.includes(command_entry(text))
            case UrlSet() as urls:
                inner = url_entry(text)
                paths = tuple(entry.path for entry in _near(urls, inner, algebra.budget))
                return bool(paths) and not algebra.has_path((inner.path,), outside=paths)

    return is_within


def common(key: Key, first: Entries, second: Entries, algebra: Algebra) -> Entries | None:
    """What both admit. None if no one list can say that, as with the paths `/a/*` and `/*/b`."""
    in_first, in_second = within(key, first, algebra), within(key, second, algebra)
    kept = dict.fromkeys(filter(in_second, first))
    ours = [entry for entry in first if entry not in kept]
    if not ours:
        return tuple(kept)
    in_kept = within(key, tuple(kept), algebra)
    theirs = [entry for entry in second if not in_kept(entry)]
    kept |= dict.fromkeys(filter(in_first, theirs))
    theirs = [entry for entry in theirs if entry not in kept]
    if key == "like":
        wild = ([pattern for pattern in side if "*" in pattern] for side in (ours, theirs))
        for one, other in product(*wild):
            kept |= dict.fromkeys(common_patterns(one, other, algebra.budget))
    elif key == "url":
        algebra.budget.spend(2 * sum(_steps_to_parse(key, each) for each in (*ours, *theirs)))
        for narrow, wide in _overlapping(ours, theirs, algebra.budget):
            if (both := _common_url(narrow, wide, algebra)) is None:
                return None
            kept |= dict.fromkeys(both)
    return tuple(kept)


def share_a_url(lists: Sequence[Entries], algebra: Algebra) -> bool:
    """The narrowest origin of a shared URL is that of some entry, so each is tried."""
    algebra.budget.spend(2 * sum(_steps_to_parse("url", e) for entries in lists for e in entries))
    sets = list(map(UrlSet, lists))
    for origin in (url_entry(entry) for entries in lists for entry in entries):
        paths = [tuple(e.path for e in _near(urls, origin, algebra.budget)) for urls in sets]
        if all(paths) and algebra.has_path(*paths):
            return True
    return False


def common_patterns(first: str, second: str, budget: Budget) -> list[str]:
    """Patterns that together match what both do: `a*` and `*a` give `a` and `a*a`."""
    # `row[j]` has the answer for `first[i:]` and `second[j:]`, and `below` that for the next `i`.
    below: list[set[str]] = []
    budget.spend(1 + len(first) * len(second) // 2)
    for i in range(len(first), -1, -1):
        row: list[set[str]] = [set() for _ in range(len(second) + 1)]
        for j in range(len(second), -1, -1):
            ours, theirs = first[i : i + 1], second[j : j + 1]
            if ours == theirs == "*":
                row[j] = {f"*{rest.removeprefix('*')}" for rest in below[j] | row[j + 1]}
            elif ours == "*":
                row[j] = below[j] | ({theirs + rest for rest in row[j + 1]} if theirs else set())
            elif theirs == "*":
                row[j] = row[j + 1] | ({ours + rest for rest in below[j]} if ours else set())
            elif ours == theirs:
                row[j] = {ours + rest for rest in below[j + 1]} if ours else {""}
            budget.spend(len(row[j]) * (1 + (len(first) + len(second) - i - j) // 256))
        below = row
    return _widest(below[0], budget)


def outline(key: Key, entry: str) -> str:
    """A `like` pattern in lower case that matches at least what the entry admits, in lower case."""
    if key != "url":
        return entry.casefold()
    url = url_entry(entry)
    return f"{url.scheme}://{'[' if url.host[0] == '[' else url.host}*"


def least_length(key: Key, entry: str) -> int:
    """No value that the entry admits is shorter."""
    match key:
        case "like":
            return len(entry.replace("*", ""))
        case "email":
            return len(entry)
        case "command":
            return max(1, len(" ".join(command_entry(entry).words)))
        case "url":
            return len(re.sub(r"\*$", "", outline(key, entry)))


def _widest(patterns: Iterable[str], budget: Budget) -> list[str]:
    kept: list[str] = []
    # A pattern comes after any that includes it.
    for pattern in sorted(patterns, key=lambda p: (len(p.replace("*", "")), -p.count("*"), p)):
        budget.spend(1 + len(kept))
        if not NameSet(kept).covers(pattern):
            kept.append(pattern)
    return kept


def _steps_to_parse(key: Key, entry: str) -> int:
    if key == "url":
        return 6 + (url_entry(entry).size if "{" in entry else len(entry)) // 16
    return 2 + len(entry) // 2 if key == "command" else 1


def _near(urls: UrlSet, entry: UrlEntry, budget: Budget) -> list[UrlEntry]:
    """Those that take in the entry's origin, and may share a path with it."""
    found, head = urls.at(entry), entry.head
    budget.spend(1 + len(found) // 16)
    return [each for each in found if head.startswith(each.head) or each.head.startswith(head)]


def _overlapping(
    first: Sequence[str], second: Sequence[str], budget: Budget
) -> Iterator[tuple[UrlEntry, UrlEntry]]:
    """Pairs of an entry from each list, of which the former's origin is within the latter's."""
    for ours, theirs in ((first, UrlSet(second)), (second, UrlSet(first))):
        for narrow in map(url_entry, ours):
            yield from ((narrow, wide) for wide in _near(theirs, narrow, budget))


def _common_url(narrow: UrlEntry, wide: UrlEntry, algebra: Algebra) -> Entries | None:
    algebra.budget.spend(1)
    if not algebra.has_path((narrow.path,), (wide.path,)):
        return ()
    for inner, outer in ((narrow, wide), (wide, narrow)):
        if not algebra.has_path((inner.path,), outside=(outer.path,)):
            return (narrow.written[0] + inner.written[1],)
    return None
