"""Change members of a JSON object in its text, so that comments, order and layout stay.

Each function takes valid JSON, which may have comments and trailing commas.
"""

import json
import re
from collections.abc import Iterator
from typing import Final, NamedTuple

from capneg._readers import without_comments, without_trailing_commas

_GAP: Final = re.compile(r"[\s,:\ufeff]*")
_DECODER: Final = json.JSONDecoder()


class Member(NamedTuple):
    """The positions of its key, of its value, and of its end."""

    key: int
    start: int
    end: int


class Layout:
    """Where things are in one text."""

    def __init__(self, text: str) -> None:
        self._strict = without_trailing_commas(without_comments(text))
        self._members: dict[tuple[str, ...], dict[str, Member]] = {}

    def members(self, *keys: str) -> dict[str, Member]:
        """Those of the object that the keys lead to."""
        if keys not in self._members:
            start = self.members(*keys[:-1])[keys[-1]].start if keys else self._strict.index("{")
            values = self.values(start)
            self._members[keys] = {
                json.loads(self._strict[slice(*key)]): Member(key[0], *value)
                for key, value in zip(values, values, strict=True)
            }
        return self._members[keys]

    def values(self, start: int) -> Iterator[tuple[int, int]]:
        """The spans of an array's items, or of an object's keys and values."""
        end = start + 1
        while self._strict[position := self._after_gap(end)] not in "]}":
            end = _DECODER.raw_decode(self._strict, position)[1]
            yield position, end

    def _after_gap(self, position: int) -> int:
        gap = _GAP.match(self._strict, position)
        return gap.end() if gap else position


def with_member(text: str, key: str, value: object, *, after: str | None = None) -> str:
    """A member that is new follows `after`, or else the last one."""
    members = Layout(text).members()
    if found := members.get(key):
        return text[: found.start] + _encoded(value) + text[found.end :]
    new = f"{_encoded(key)}: {_encoded(value)}"
    if not members:
        return "{" + new + text[1:]
    last = members[after] if after else max(members.values())
    return f"{text[: last.end]},{_space_before(text, last.key)}{new}{text[last.end :]}"


def without_member(text: str, key: str) -> str:
    members = Layout(text).members()
    return _without(text, members[key].key, members[key].end) if key in members else text


def with_inner_member(text: str, outer: str, key: str, value: str) -> str:
    found = Layout(text).members().get(outer)
    if not found or text[found.start] != "{":
        return with_member(text, outer, {key: value})
    inner = with_member(text[found.start : found.end], key, value)
    return text[: found.start] + inner + text[found.end :]


def without_inner_member(text: str, outer: str, key: str) -> str:
    """The outer member goes with its last one."""
    layout = Layout(text)
    found = layout.members().get(outer)
    inner = layout.members(outer) if found and text[found.start] == "{" else {}
    if key not in inner:
        return text
    if len(inner) == 1:
        return without_member(text, outer)
    return _without(text, inner[key].key, inner[key].end)


def with_first_items(text: str, key: str, items: list[str], *, after: str) -> str:
    layout = Layout(text)
    found = layout.members().get(key)
    if not found or text[found.start] != "[":
        return with_member(text, key, items, after=after)
    first = next(layout.values(found.start), None)
    new = ", ".join(map(_encoded, items))
    position = first[0] if first else found.start + 1
    return (
        text[:position]
        + new
        + (f",{_space_before(text, position)}" if first else "")
        + text[position:]
    )


def without_first_items(text: str, key: str, count: int) -> str:
    for _ in range(count):
        layout = Layout(text)
        start, end = next(layout.values(layout.members()[key].start))
        following = re.compile(r"\s*,\s*").match(text, end)
        text = text[:start] + text[following.end() :] if following else _without(text, start, end)
    return text


def _without(text: str, start: int, end: int) -> str:
    """One of the commas beside it goes too, and no comment does."""
    bare = without_comments(text)
    before = len(bare[:start].rstrip()) - 1
    after = len(bare) - len(bare[end:].lstrip())
    # A line comment must keep the end of its line.
    is_after_comment = bool(text[before + 1 : start].strip())
    head = text[:start] if is_after_comment else text[:start].rstrip()
    if bare[before] == ",":
        return head[:before] + head[before + 1 :] + text[end:]
    return head + (text[end:after] + text[after + 1 :] if bare[after] == "," else text[end:])


def _space_before(text: str, position: int) -> str:
    """The line end and indentation of what starts a line, or else one space."""
    found = re.search(r"(\r\n|\r|\n)[ \t]*\Z", text[:position])
    return found[0] if found else " "


def _encoded(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
