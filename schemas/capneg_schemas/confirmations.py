"""The exact call that a person confirms: its one spelling, its digest, and how it is shown."""

import itertools
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Final

from capneg_schemas.encoding import digest, encode
from capneg_schemas.errors import Denied

MAX_ARGUMENT_BYTES: Final = 64 << 10
_MAX_DEPTH: Final = 32
_MOST_MARKS: Final = 3
_MOST_SPACES: Final = 32
_BLANK: Final = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    r"\U00016fe4\U0001d159\U000e0100-\U000e01ef]"
)
"""Characters that draw nothing, although Python calls them printable."""


def canonical_arguments(arguments: object) -> str:
    """JSON with sorted keys, and whole numbers as integers. Raises `Denied`."""
    if not isinstance(arguments, Mapping | None):
        raise _unfit("are not an object")
    data = _plain({} if arguments is None else arguments, 0, itertools.count())
    try:
        text = json.dumps(data, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
        size = len(text.encode())
    except UnicodeError:
        raise _unfit("hold text that is not Unicode") from None
    except ValueError:
        raise _unfit("hold a number with too many digits") from None
    if size > MAX_ARGUMENT_BYTES:
        raise _too_large()
    return text


def read_arguments(text: str) -> str:
    """The canonical form of arguments that are JSON already. Raises `Denied`."""
    try:
        return canonical_arguments(json.loads(text, parse_float=Decimal))
    except (ValueError, ArithmeticError, RecursionError):
        raise _unfit("are not JSON") from None


def call_digest(
    holders: Sequence[str], provider: str, tool: str, arguments: str, context: str
) -> str:
    """`holders` are those of the grant's lineage. `arguments` and `context` are canonical."""
    return digest(encode([holders, provider, tool, arguments, context]))


def show_holders(holders: Sequence[str], subject: str | None = None) -> str:
    """Whose call it is, such as `server for planner`. `subject` is that of the last's token."""
    last = f"{holders[-1]} ({visible(subject)})" if subject else holders[-1]
    return " for ".join((last, *reversed(holders[:-1])))


def show_call(arguments: str, context: str) -> str:
    """All that a person confirms besides the parties and the tool."""
    shown = "no arguments given" if arguments == "{}" else show_arguments(arguments)
    return shown if context == "{}" else f"{shown}\nand the context {show_arguments(context)}"


def show_arguments(canonical: str) -> str:
    """Indented JSON of the same value, in which every character can be seen."""
    text = json.dumps(json.loads(canonical), ensure_ascii=False, indent=2)
    return re.sub(r"[^ \n].*", lambda line: visible(line[0]), text)


def visible(text: str) -> str:
    """With JSON's escapes for what is invisible, or moves or covers other text."""
    shown, marks, spaces = [], 0, 0
    for char in text:
        marks = marks + 1 if unicodedata.category(char).startswith("M") else 0
        is_plain = char.isprintable() and marks <= _MOST_MARKS and not _BLANK.match(char)
        spaces = spaces + 1 if char == " " else 0
        if spaces > _MOST_SPACES:
            shown.append("\\u0020")
        else:
            shown.append(char if is_plain else json.dumps(char)[1:-1])
    return "".join(shown)


def _plain(value: object, depth: int, count: Iterator[int]) -> object:
    if next(count) > MAX_ARGUMENT_BYTES or (
        isinstance(value, str) and len(value) > MAX_ARGUMENT_BYTES
    ):
        raise _too_large()
    if depth > _MAX_DEPTH:
        raise _unfit(f"are nested more than {_MAX_DEPTH} deep")
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, float | Decimal):
        return _number(value)
    if isinstance(value, list | tuple):
        return [_plain(each, depth + 1, count) for each in value]
    if not isinstance(value, Mapping):
        raise _unfit(f"hold a value of type {type(value).__name__}, which is not JSON")
    if not all(isinstance(key, str) for key in value):
        raise _unfit("hold a key that is not text")
    return {key: _plain(each, depth + 1, count) for key, each in value.items()}


def _number(value: float | Decimal) -> int | float:
    """A float is taken as it is written, and is an integer only if it is exactly that one."""
    written = Decimal(float.__repr__(value)) if isinstance(value, float) else value
    if not (written.is_finite() and math.isfinite(nearest := float(written))):
        raise _unfit("hold a number that is not finite")
    if Decimal(repr(nearest)) == written:
        return int(written) if int(written) == nearest else nearest
    if written != written.to_integral_value():
        raise _unfit("hold a fraction with more digits than a float has")
    return int(written)


def _too_large() -> Denied:
    most = MAX_ARGUMENT_BYTES >> 10
    return _unfit(f"are more than {most} KiB of JSON, so split the call into smaller ones")


def _unfit(why: str) -> Denied:
    problem = f"a person has to confirm this call, and cannot be shown its arguments: they {why}"
    return Denied(problem, code="bad_arguments")
