"""Read one text, number or truth value as people write it. Each raises ValueError."""

import datetime
import math
import re
from collections.abc import Mapping
from typing import Final

MAX_TEXT_LENGTH: Final = 1024
MAX_NUMBER: Final = 2**53 - 1

# Controls, surrogates, and what comes along with text pasted from a page or a chat: it would leave
# a deny that looks right and matches nothing.
_INVISIBLE: Final = (
    r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\xad\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff]"
)
_CURLY_QUOTES: Final = "\u2018\u201c\u201e"
_NUMBER: Final = r"(?a)[+-]?\d+(_\d+)*(\.\d+)?([eE][+-]?\d{1,3})?"


def to_text(value: object) -> str:
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value) if abs(value) <= MAX_NUMBER else str(to_number(value))
    if not isinstance(value, str):
        raise ValueError(f"expected text, got {describe(value)}")
    if not value:
        raise ValueError("is empty")
    if len(value) > MAX_TEXT_LENGTH:
        raise ValueError(f"is longer than {MAX_TEXT_LENGTH} characters")
    if not value.isprintable() and re.search(_INVISIBLE, value):
        raise ValueError(f"{value!r} has an invisible character")
    if value[0] in _CURLY_QUOTES:
        raise ValueError(f"{value!r} is in curly quotes; use straight ones")
    if value != value.strip():
        raise ValueError(f"{value!r} starts or ends with a space")
    return str.__str__(value)


def to_number(value: object) -> int | float:
    if isinstance(value, str) and len(value) < 64 and re.fullmatch(_NUMBER, value.strip()):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"expected a number, got {describe(value)}")
    if not 0 <= value <= MAX_NUMBER:
        raise ValueError(f"must lie between 0 and {MAX_NUMBER}")
    return int(value) if value == math.floor(value) else float(value)


def to_whole_number(value: object) -> int:
    number = to_number(value)
    if not isinstance(number, int):
        raise ValueError(f"expected a whole number, got {number}")
    return number


def to_truth(value: object) -> bool:
    word = str(value).lower() if isinstance(value, bool | str) else ""
    if word not in ("true", "false"):
        raise ValueError(f"expected true or false, got {describe(value)}")
    return word == "true"


def describe(value: object) -> str:
    if value is None:
        return "nothing"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return repr(value[:60])
    if isinstance(value, Mapping):
        return "a mapping"
    return "a number" if isinstance(value, int | float) else f"a {type(value).__name__}"
