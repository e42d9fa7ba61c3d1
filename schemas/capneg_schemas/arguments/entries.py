"""Intersect and compare the lists of `like`, `email`, `command` and `url`.

An entry is within a list only if it is within one entry of it, as a wildcard always has room for a
value that no other entry names. The paths of URLs are the exception, and use the scopes' algebra.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Final, Literal

from capneg_schemas.documents import NameSet
from capneg_schemas.scopes import Algebra, Budget
from capneg_schemas.values import UrlEntry, address_entry, command_entry, url_entry

Key = Literal["like", "email", "command", "url"]
Entries = tuple[str, ...]

KEYS: Final[tuple[Key, ...]] = ("like", "email", "command", "url")


def within(key: Key, entries: Entries, algebra: Algebra) -> Callable[[str], bool]:
    """A test of whether all that an entry admits is admitted by one of `entries`."""
    written, patterns = set(entries), NameSet(entries if key == "like" else ())

    def is_within(text: str) -> bool:
        if text in written:
            return True
        algebra.budget.spend(1 + (patterns.cost if key == "like" else len(entries)) // 2)
        match key:
            case "like":
                return patterns.covers(text)
            case "email":
                return any(address_entry(e).includes(address_entry(text)) for e in entries)
            case "command":
                return any(command_entry(e).includes(command_entry(text)) for e in entries)
            case "url":
                inner = url_entry(text)
                paths = tuple(e.path for e in map(url_entry, entries) if e.has_origin(inner))
                return bool(paths) and not algebra.has_path((inner.path,), outside=paths)

    algebra.budget.spend(1 + len(entries) // 8)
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
        for one, other in product(ours, theirs):
            if (both := _common_url(url_entry(one), url_entry(other), algebra)) is None:
                return None
            kept |= dict.fromkeys(both)
    return tuple(kept)


def share_a_url(lists: Sequence[Entries], algebra: Algebra) -> bool:
    """The narrowest origin of a shared URL is that of some entry, so each is tried."""
    parsed = [list(map(url_entry, entries)) for entries in lists]
    for origin in (entry for entries in parsed for entry in entries):
        algebra.budget.spend(sum(map(len, parsed)))
        paths = [tuple(e.path for e in entries if e.has_origin(origin)) for entries in parsed]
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
            budget.spend(len(row[j]))
        below = row
    return _widest(below[0], budget)


def outline(key: Key, entry: str) -> str:
    """A `like` pattern in lower case that matches at least what the entry admits, in lower case."""
    match key:
        case "command":
            return "*"
        case "url":
            url = url_entry(entry)
            return f"{url.scheme}://{'[' if url.host[0] == '[' else url.host}*"
        case _:
            return entry.casefold()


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


def _common_url(one: UrlEntry, other: UrlEntry, algebra: Algebra) -> Entries | None:
    algebra.budget.spend(1)
    origin = other if one.has_origin(other) else one if other.has_origin(one) else None
    if origin is None or not algebra.has_path((one.path,), (other.path,)):
        return ()
    for inner, outer in ((one, other), (other, one)):
        if not algebra.has_path((inner.path,), outside=(outer.path,)):
            return (origin.written[0] + inner.written[1],)
    return None
