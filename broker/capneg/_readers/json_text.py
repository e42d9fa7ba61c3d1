"""JSON as people save it: with comments and trailing commas, and one value or several.

The standard decoder does the work. Only when it meets a fault whose place it cannot tell is the
text scanned again, token by token, to find the line.
"""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, Final, NoReturn, Self

from capneg_schemas.documents import Unquoted
from capneg_schemas.errors import InvalidInput

MAX_DEPTH: Final = 128
MAX_VALUES: Final = 2_000_000
MAX_MESSAGES: Final = 50_000
MAX_DIGITS: Final = 400

# Each of these also matches what is left unclosed, so that no text is scanned twice.
_STRING: Final = r'"(?:[^"\\]++|\\.)*+"?'
_STRING_OR_COMMENT: Final = re.compile(rf"{_STRING}|//[^\r\n]*+|/\*.*?(?:\*/|\Z)", re.DOTALL)
_STRING_OR_COMMA: Final = re.compile(rf"{_STRING}|[\[{{]\s*+,|,(?=\s*+[\]}}])", re.DOTALL)
_TOKEN: Final = re.compile(rf"({_STRING})(\s*+:)?|[\[\]{{}}]|[\w.+-]++", re.DOTALL)
_GAP: Final = re.compile(r"[ \t\r\n\ufeff]*+")


class WrittenFloat(float):
    """A number that remembers its spelling, for where `1.10` is a version."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        if not math.isfinite(number):
            raise ValueError(f"{text[:20]} is not a finite number")
        number.text = str(text)
        return number


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The `object_pairs_hook` for `json.loads` that raises ValueError for a repeated key.

    Parsers disagree on which of the two values counts, so a check could pass the one not used.
    """
    members = dict(pairs)
    if len(members) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"duplicate key {key[:60]!r}")
            seen.add(key)
    return members


def parse_json(text: str | bytes, source: str) -> Any:
    """Strict JSON from a program, with `1.10` kept as typed."""
    try:
        return json.loads(text, parse_float=Unquoted, object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}"
    except ValueError as error:
        problem = str(error)
    except RecursionError:
        problem = "is nested too deeply"
    raise InvalidInput(problem, source=source)


def parse_json_file(text: str, source: str, fraction: Callable[[str], Any] = WrittenFloat) -> Any:
    """The text's one value. `fraction` reads each number that has a point or an exponent."""
    return parse_json_values(text, source, fraction, several=False)[0]


def parse_json_values(
    text: str, source: str, fraction: Callable[[str], Any] = WrittenFloat, *, several: bool = True
) -> list[Any]:
    """The values that follow one another in the text, as in JSON Lines."""
    _check_count(text, source)
    bare = text
    try:
        try:
            return list(_decode(text, source, fraction, several))
        except json.JSONDecodeError:
            bare = without_comments(text)
            return list(_decode(without_trailing_commas(bare), source, fraction, several))
    except json.JSONDecodeError as error:
        position, problem = error.pos, f"not valid JSON: {error.msg.removesuffix(' at')}"
        problem += _remark_on_comments(text, bare, position)
    except (ValueError, RecursionError):
        position, problem = _find_fault(bare)
    raise InvalidInput(f"{_place(text, position)}: {problem}", source=source)


def without_comments(text: str) -> str:
    """With spaces in their place, so that all else keeps its position."""
    return _STRING_OR_COMMENT.sub(_blank_comment, text)


def without_trailing_commas(bare: str) -> str:
    return _STRING_OR_COMMA.sub(_blank_comma, bare)


def _check_count(text: str, source: str) -> None:
    def is_over(part: str) -> bool:
        return sum(map(part.count, ",[{/\n")) > MAX_VALUES

    if text.count('"') > 8 * MAX_VALUES or (is_over(text) and is_over(re.sub(_STRING, "", text))):
        raise InvalidInput(
            f"has more than {MAX_VALUES:,} values, comments and lines", source=source
        )


def _decode(text: str, source: str, fraction: Callable[[str], Any], several: bool) -> Iterator[Any]:
    decoder = json.JSONDecoder(
        parse_float=fraction,
        parse_int=_whole,
        parse_constant=_refuse,
        object_pairs_hook=unique_keys,
    )
    position = _skip_gap(text, 0)
    for count in itertools.count(1):
        value, position = decoder.raw_decode(text, position)
        check_depth(value)
        yield value
        position = _skip_gap(text, position)
        if position == len(text):
            return
        if not several:
            raise json.JSONDecodeError("more follows the end of the document", text, position)
        if count == MAX_MESSAGES:
            raise InvalidInput(f"has more than {MAX_MESSAGES:,} messages", source=source)


def _skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _whole(digits: str) -> int:
    return int(digits) if len(digits) <= MAX_DIGITS else _refuse(digits)


def _refuse(word: str) -> NoReturn:
    raise ValueError(word)


def check_depth(value: object) -> None:
    """Raises RecursionError if the value is nested more than `MAX_DEPTH` levels deep."""
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        if not level:
            return
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
    if level:
        raise RecursionError


def _blank_comment(found: re.Match[str]) -> str:
    token = found[0]
    is_comment = token.startswith("//") or (token.startswith("/*") and token[2:].endswith("*/"))
    return " " * len(token) if is_comment else token


def _blank_comma(found: re.Match[str]) -> str:
    return " " if found[0] == "," else found[0]


def _remark_on_comments(text: str, bare: str, position: int) -> str:
    hint = "; a comment starts with //" if text.startswith("#", position) else ""
    if text[:position] == bare[:position]:
        return hint
    # Any other JSON tool stops at the first comment, and so names another line.
    first = next(m.start() for m in _STRING_OR_COMMENT.finditer(text) if m[0][0] == "/")
    return f"{hint} (strict JSON already ends at the comment on {_place(text, first)})"


def _find_fault(text: str) -> tuple[int, str]:
    open_keys: list[set[str]] = []
    for token in _TOKEN.finditer(text):
        word = token[0]
        if word in ("[", "{"):
            open_keys.append(set())
            if len(open_keys) > MAX_DEPTH:
                return token.start(), f"nested more than {MAX_DEPTH} levels deep"
        elif word in ("]", "}"):
            open_keys.pop()
        elif token[2]:
            key = json.loads(token[1])
            if key in open_keys[-1]:
                return token.start(), f"duplicate key {key[:60]!r}"
            open_keys[-1].add(key)
        elif not token[1] and (problem := _fault_of_number(word)):
            return token.start(), problem
    return 0, "is nested too deeply"


def _fault_of_number(word: str) -> str | None:
    if word.lstrip("-").isdecimal():
        return f"a number has more than {MAX_DIGITS} digits" if len(word) > MAX_DIGITS else None
    number = re.match(r"NaN|-?Infinity|-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?", word)
    if number and not math.isfinite(float(number[0])):
        return f"not valid JSON: {word[:20]} is not a finite number"
    return None


def _place(text: str, position: int) -> str:
    line = text.count("\n", 0, position) + 1
    column = position - text.rfind("\n", 0, position)
    return f"line {line}, column {column}"
