"""Build data from a YAML parser's events.

PyYAML's own builder turns `1.10` into 1.1 and `no` into false, and lets a repeated key replace the
first. Here every scalar but null stays text, and a repeated key is an error. An alias shares its
anchor's value, so it costs nothing until `convert` walks it, within the limit on a document's size.

YAML reads a non-breaking space as a letter, so one that is pasted after `:` or `-`, or into the
indentation, can give another document with no error. It is refused anywhere but within text.
"""

import re
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import yaml

from capneg._readers.json_text import parse_json_file
from capneg_schemas.documents import Unquoted
from capneg_schemas.errors import InvalidInput

MAX_DEPTH: Final = 64
MAX_VALUES: Final = 200_000

_LOADER: Final = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS: Final = ("", "~", "null", "Null", "NULL")
_NUMBER_OR_TRUTH: Final = re.compile(
    r"true|True|TRUE|false|False|FALSE"
    r"|[+-]?(\d[\d_]*+(\.\d*+)?|\.\d++)([eE][+-]?\d++)?|0x[\dA-Fa-f]+",
    re.ASCII,
)
_JSON_WORD: Final = re.compile(r"true|false|-?(0|[1-9]\d{0,40})(\.\d+)?([eE][+-]?\d\d?)?", re.ASCII)
_PLAIN_TAGS: Final = (None, *(f"tag:yaml.org,2002:{tag}" for tag in ("str", "seq", "map")))

_BREAKS: Final = "\r\n\x85\u2028\u2029"
_NON_BREAKING: Final = "\xa0\u2007\u202f"
_ODD_SPACES: Final = f"{_NON_BREAKING}\u1680\u2000-\u200a\u205f\u3000"
_LINE_END: Final = re.compile(f"\r\n|[{_BREAKS}]")
_ODD_SPACE: Final = re.compile(f"[{_ODD_SPACES}]")
_ODD_INDENT: Final = re.compile(f"(?<![^{_BREAKS}])[ \t]*+[{_ODD_SPACES}]")
_COMMENT_OR_ODD_SPACE: Final = re.compile(f"#[^{_BREAKS}]*|([{_ODD_SPACES}])")


def parse_yaml(text: str, source: str, *, as_json: bool = False) -> Any:
    """`as_json` is for foreign data, which `convert` does not bound.

    It gives JSON's numbers and booleans their types, and counts an alias as all that it repeats.
    """
    text = text.lstrip("\ufeff")
    try:
        if _ODD_SPACE.search(text) and (index := _misplaced_space(text, as_json)) is not None:
            lines = _LINE_END.split(text[:index])
            raise InvalidInput(_blame(text[index], len(lines) - 1, len(lines[-1])), source=source)
        return _Builder(yaml.parse(text, Loader=_LOADER), as_json).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        is_syntax = not isinstance(error, _NotAllowed)
        if mark and is_syntax and (blamed := _space_at(text, mark.line, mark.column)):
            raise InvalidInput(blamed, source=source) from None
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        hint = "; quote text that starts with '*'" if "alias" in cause else ""
        raise InvalidInput(f"{place}{cause}{hint}", source=source) from None
    except (yaml.YAMLError, UnicodeError) as error:
        cause = str(error).splitlines()[0]
        raise InvalidInput(f"not valid YAML: {cause}", source=source) from None


def _misplaced_space(text: str, as_json: bool) -> int | None:
    """The index of an odd space that stands where an ordinary one would be syntax."""
    if indent := _ODD_INDENT.search(text):
        return indent.end() - 1
    clean = _ODD_SPACE.sub(" ", text)
    # The builder enforces the limits on size and depth, which the scan then stays within.
    _Builder(yaml.parse(clean, Loader=_LOADER), as_json).document()
    start = 0
    for token in yaml.scan(clean, Loader=_LOADER):
        if isinstance(token, yaml.ScalarToken | yaml.StreamEndToken):
            for found in _COMMENT_OR_ODD_SPACE.finditer(text, start, token.start_mark.index):
                if found[1]:
                    return found.start()
            start = token.end_mark.index
    return None


def _space_at(text: str, line: int, column: int) -> str | None:
    """The cause of a syntax error, if a tab or an odd space is at its place or indents its line."""
    written = "".join(_LINE_END.split(text, maxsplit=line + 1)[line : line + 1])
    for place in (column, len(written) - len(written.lstrip(" "))):
        if written[place : place + 1] == "\t":
            return _blame("\t", line, place)
    # After a `:` within text, the error is at the colon.
    odd = _ODD_SPACE.search(written, column, column + 2)
    return _blame(odd[0], line, odd.start()) if odd else None


def _blame(space: str, line: int, column: int) -> str:
    place = f"line {line + 1}, column {column + 1}"
    if space == "\t":
        return f"{place}: YAML does not allow a tab here; use spaces"
    kind = "non-breaking" if space in _NON_BREAKING else "Unicode"
    return (
        f"{place}: a {kind} space (U+{ord(space):04X}), which YAML does not read as a space; "
        "replace it with an ordinary one, or quote the text that it belongs to"
    )


class _NotAllowed(yaml.MarkedYAMLError):
    """Valid YAML that the builder refuses."""


class _Anchored(NamedTuple):
    value: Any
    size: int
    height: int


class _Builder:
    def __init__(self, events: Iterator[Any], as_json: bool) -> None:
        self._as_json = as_json
        self._events = events
        self._anchors: dict[str, _Anchored] = {}
        self._deepest = 0
        self._values = 0

    def document(self) -> Any:
        data = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                later = self._node(event, 0)
                if data is not None and later is not None:
                    raise _error(event, "a second document; a file holds one")
                data = later if data is None else data
        return data

    def _node(self, event: Any, depth: int) -> Any:
        self._count(event, 1)
        self._reach(event, depth)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        values_before, deepest_before, self._deepest = self._values, self._deepest, depth
        if event.tag not in _PLAIN_TAGS:
            raise _error(event, f"the tag {event.tag!r} means nothing here")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._node(child, depth + 1) for child in self._children()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            size, height = self._values - values_before, self._deepest - depth
            self._anchors[event.anchor] = _Anchored(value, size, height)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise _error(event, f"the alias *{event.anchor} has no anchor")
        anchored = self._anchors[event.anchor]
        if self._as_json:
            self._count(event, anchored.size)
            self._reach(event, depth + anchored.height)
        return anchored.value

    def _scalar(self, event: Any) -> Any:
        if self._as_json:
            # Long text weighs more, or aliases could repeat it without bound.
            self._count(event, len(event.value) // 128)
        if event.style or event.tag:
            return event.value
        if self._as_json and _JSON_WORD.fullmatch(event.value):
            return parse_json_file(event.value, "a number")
        if not self._as_json and _NUMBER_OR_TRUTH.fullmatch(event.value):
            return Unquoted(event.value)
        return None if event.value in _NULLS else event.value

    def _reach(self, event: Any, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise _error(event, f"nested more than {MAX_DEPTH} levels deep")

    def _count(self, event: Any, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise _error(event, f"more than {MAX_VALUES:,} keys and values")

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merge_event = None
        for event in self._children():
            key = self._node(event, depth)
            if key is not None and isinstance(event, yaml.ScalarEvent):
                key = event.value
            if not isinstance(key, str):
                raise _error(event, "a key must be text")
            if key in mapping:
                raise _error(event, f"duplicate key {key[:60]!r}")
            mapping[key] = self._node(next(self._events), depth)
            if key == "<<" and not getattr(event, "style", None):
                merge_event = event
        if merge_event:
            self._merge(mapping, merge_event)
        return mapping

    def _merge(self, mapping: dict[str, Any], event: Any) -> None:
        merged = mapping.pop("<<")
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise _error(event, "'<<' merges only mappings")
            self._count(event, 1 + len(defaults))
            for key, value in defaults.items():
                mapping.setdefault(key, value)


def _error(event: Any, problem: str) -> yaml.MarkedYAMLError:
    return _NotAllowed(problem=problem, problem_mark=event.start_mark)
