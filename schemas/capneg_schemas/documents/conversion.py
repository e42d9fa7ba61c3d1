"""Turn plain data, as people write it, into a typed document, or say exactly what is wrong.

The document's type drives it. Files, dicts and messages all come through here, so a document
means the same everywhere.
"""

import datetime
import math
import re
import types
import typing
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Final, Literal, TypeVar

import msgspec

from capneg_schemas.errors import InvalidInput
from capneg_schemas.memo import Memo

MAX_DOCUMENT_SIZE: Final = 1024 * 1024

_OVERHEAD: Final = 3
"""What a key or a value counts towards the size limit, beyond its text."""

T = TypeVar("T")

MAX_TEXT_LENGTH: Final = 1024
MAX_NUMBER: Final = 2**53 - 1

# Controls, surrogates, and what comes along with text pasted from a page or a chat: it would leave
# a deny that looks right and matches nothing.
_INVISIBLE: Final = (
    r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\xad\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff]"
)
_CURLY_QUOTES: Final = "\u2018\u201c\u201e"
_NUMBER: Final = r"(?a)[+-]?\d+(_\d+)*(\.\d+)?([eE][+-]?\d{1,3})?"
_PLAIN_NUMBER: Final = r"(?a)-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?"


Scalar = str | int | float | bool


class Part(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A part of a document."""


class Unquoted(str):
    """A number or a truth value as it was typed. It is text, unless a `Scalar` is wanted."""

    __slots__ = ()


class Signed(msgspec.Struct, frozen=True):
    """In an `Annotated` type: a number that may be negative."""


class Check(msgspec.Struct, frozen=True):
    """In an `Annotated` type: a test of the converted value that raises ValueError."""

    test: Callable[[Any], object]


class Prepare(msgspec.Struct, frozen=True):
    """In an `Annotated` type: rewrites a shorthand before the usual conversion."""

    rewrite: Callable[[object], object]


class Weigh(msgspec.Struct, frozen=True):
    """In an `Annotated` type: the size of a text whose braces make it stand for more."""

    size: Callable[[Any], int]


class Lines(msgspec.Struct, frozen=True):
    """In an `Annotated` type: a set of texts, one to a line, which may be written as a list."""


class _Problem(Exception):
    def __init__(self, text: str, place: str = "") -> None:
        self.text = text
        self.place = place


class _SizeBudget(msgspec.Struct):
    left: int = MAX_DOCUMENT_SIZE
    remembers: bool = False

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise ValueError(
                f"the document grows past {MAX_DOCUMENT_SIZE // 1024} KiB here, "
                "counted with its braces expanded"
            )


_Converter = Callable[[Any, _SizeBudget], Any]


_MEMBERS: Final[Memo[object, tuple[Any, int]]] = Memo(4 << 20)
"""What some data became, and its size. Messages that differ still have most of it in common."""
_LARGEST_REMEMBERED: Final = 4096
_BYTES_PER_SIZE: Final = 8
_spelling: Final = msgspec.msgpack.Encoder(
    enc_hook=lambda unquoted: msgspec.msgpack.Ext(0, unquoted.encode())
).encode


def convert(data: object, kind: type[T], source: str, *, remember: bool = False) -> T:
    """Raises InvalidInput, which names `source` and the field.

    To `remember`, the data must be small and come straight from a JSON parser. The document then
    shares its parts with others.
    """
    try:
        if data is None:
            raise _Problem("is empty")
        budget = _SizeBudget(remembers=remember)
        converted: T = _at("", _converter(typing.cast("Hashable", kind)), data, budget)
    except _Problem as problem:
        field = problem.place.removeprefix(".") or None
        raise InvalidInput(problem.text, field=field, source=source) from None
    except RecursionError:
        raise InvalidInput("is nested too deeply", source=source) from None
    return converted


def _at(
    place: str, converter: _Converter, value: object, budget: _SizeBudget, weight: int = _OVERHEAD
) -> Any:
    try:
        budget.spend(weight + len(value) if isinstance(value, str) else weight)
        return converter(value, budget)
    except _Problem as inner:
        inner.place = place + inner.place
        raise
    except ValueError as error:
        raise _Problem(str(error), place) from None


def _member(place: str | int, converter: _Converter, value: object, budget: _SizeBudget) -> Any:
    """A struct's field, by its key, or a list's item, by its index."""
    key = None
    if budget.remembers:
        try:
            key = converter, value if type(value) is str else _spelling(value)
        except (OverflowError, UnicodeError, RecursionError):
            key = None  # The converter says what is wrong with it.
    weight = _OVERHEAD if isinstance(place, int) else len(place) + 2 * _OVERHEAD
    if (known := _MEMBERS.get(key)) and weight + known[1] <= budget.left:
        budget.left -= weight + known[1]
        return known[0]
    before, path = budget.left - weight, f"[{place}]" if isinstance(place, int) else f".{place}"
    result = _at(path, converter, value, budget, weight)
    if key and len(key[1]) <= _LARGEST_REMEMBERED:
        size = before - budget.left
        _MEMBERS.keep(key, (result, size), 200 + 4 * len(key[1]) + _BYTES_PER_SIZE * size)
    return result


@cache
def _converter(hint: Any) -> _Converter:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return _to_json
    if origin is Annotated:
        return _annotated(arguments[0], arguments[1:])
    if origin in (typing.Union, types.UnionType):
        if hint == Scalar:
            return lambda value, _: _to_scalar(value)
        if typing.get_origin(arguments[0]) is Literal and arguments[1] is not types.NoneType:
            return _word_or(typing.get_args(arguments[0]), _converter(arguments[1]))
        if arguments == (int, float):
            return lambda value, _: to_number(value)
        inner = _converter(int | float if arguments[:2] == (int, float) else arguments[0])
        if types.NoneType not in arguments:
            return inner
        return lambda value, budget: None if value is None else inner(value, budget)
    if origin is Literal:
        return lambda value, _: _one_of(arguments, to_text(value))
    if origin is tuple:
        return _list(_converter(arguments[0]))
    if origin is dict:
        return _mapping(*map(_converter, arguments))
    if read := {str: to_text, int: to_whole_number, bool: to_truth}.get(hint):
        return lambda value, _: read(value)
    return _struct(hint)


def _annotated(hint: Any, notes: tuple[object, ...]) -> _Converter:
    inner: _Converter = (
        _lines if Lines() in notes else _signed if Signed() in notes else _converter(hint)
    )
    rewrites = [note.rewrite for note in notes if isinstance(note, Prepare)]
    weights = [note.size for note in notes if isinstance(note, Weigh)]
    tests = [note.test for note in notes if isinstance(note, Check)]

    def read(value: object, budget: _SizeBudget) -> Any:
        for rewrite in rewrites:
            value = rewrite(value)
        result = inner(value, budget)
        for size in weights if weights and "{" in result else ():
            budget.spend(max(0, size(result) - len(result)))
        for test in tests:
            test(result)
        return result

    return read


def _lines(value: object, budget: _SizeBudget) -> str:
    if isinstance(value, list | tuple) and value:
        lines = _list(_converter(str))(value, budget)
    else:
        lines = tuple(map(to_text, value.split("\n") if isinstance(value, str) else [value]))
    return "\n".join(sorted(set(lines)))


def _signed(value: object, _: _SizeBudget) -> int | float:
    return to_number(value, -MAX_NUMBER)


def _word_or(words: tuple[str, ...], mapping: _Converter) -> _Converter:
    def read(value: object, budget: _SizeBudget) -> Any:
        if isinstance(value, Mapping):
            return mapping(value, budget)
        if isinstance(value, str) and value in words:
            return to_text(value)
        raise ValueError(
            f"expected {', '.join(words)} or a rule such as {{one_of: [a, b]}}, "
            f"got {describe(value)}"
        )

    return read


def _to_scalar(value: object) -> Scalar:
    if value is None:
        raise ValueError("is null, which counts as absent; write optional: true for that")
    if isinstance(value, Unquoted) and value.lower() in ("true", "false"):
        return to_truth(value)
    if isinstance(value, bool):
        return value
    is_number = isinstance(value, Unquoted | int | float)
    if isinstance(value, Unquoted) and not re.fullmatch(_PLAIN_NUMBER, value):
        raise ValueError(f"{value[:60]} may be a number or a text; write it plainly, or quote it")
    if isinstance(value, datetime.datetime | datetime.time):
        raise ValueError("is a time, which has many spellings; quote the text that a call gives")
    try:
        return to_number(value, -MAX_NUMBER) if is_number else "" if value == "" else to_text(value)
    except ValueError as error:
        raise ValueError(f"{error}; quote it if it is a text" if is_number else error) from None


def _to_json(value: object, budget: _SizeBudget) -> object:
    """Any JSON value. Its texts are data, so they may hold what a name may not."""
    if isinstance(value, Mapping):
        return _mapping(_converter(str), _to_json)(value, budget)
    if isinstance(value, list | tuple):
        return list(_list(_to_json)(value, budget))
    if isinstance(value, str) and not isinstance(value, Unquoted):
        return value.encode().decode()  # This refuses a lone surrogate.
    return None if value is None else _to_scalar(value)


def _one_of(choices: tuple[str, ...], text: str) -> str:
    if text not in choices:
        raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
    return text


def _list(item: _Converter) -> _Converter:
    def read(value: object, budget: _SizeBudget) -> tuple[Any, ...]:
        if value is None:
            return ()
        if isinstance(value, str) and "," in value and ("{" not in value or ", " in value):
            raise ValueError(f"{describe(value)} is one text; write a list as [a, b]")
        if not isinstance(value, (list, tuple)):
            if not isinstance(value, str | int | float | datetime.date):
                raise ValueError(f"expected a list, got {describe(value)}")
            return (item(value, budget),)
        return tuple([_member(i, item, entry, budget) for i, entry in enumerate(value)])

    return read


def _entries(value: object) -> Iterable[tuple[Any, object]]:
    if value is None:
        return ()
    if not isinstance(value, (dict, Mapping)):
        raise ValueError(f"expected a mapping, got {describe(value)}")
    return value.items()


def _mapping(key: _Converter, item: _Converter) -> _Converter:
    def read(value: object, budget: _SizeBudget) -> dict[str, Any]:
        result = {}
        for raw_name, entry in _entries(value):
            name = _at("", key, raw_name, budget)
            if name in result:
                raise ValueError(f"the key {name!r} appears twice")
            result[name] = _at(f".{name}", item, entry, budget)
        # Sorted, so that nothing downstream can depend on the order of keys.
        return dict(sorted(result.items()))

    return read


def _struct(kind: Any) -> _Converter:
    fields = {field.encode_name: field for field in msgspec.structs.fields(kind)}
    required = [field for field in fields.values() if field.required]
    converters: dict[str, _Converter] = {}  # Made on first use, as a type may contain itself.

    def read(value: object, budget: _SizeBudget) -> Any:
        given = {}
        for key, entry in _entries(value):
            if (field := fields.get(key)) is None:
                _check_extension(str(key), list(fields))
                continue
            if key not in converters:
                converters[key] = _converter(field.type)
            result = _member(key, converters[key], entry, budget)
            # A default that is spelled out must not change the document's digest.
            if result != field.default:
                given[field.name] = result
        for field in required:
            if field.name not in given:
                raise _Problem("is missing", f".{field.encode_name}")
        return kind(**given)

    return read


def _check_extension(key: str, known: list[str]) -> None:
    if not key.startswith("x-"):
        raise ValueError(_unknown(key[:60], known))


def _unknown(key: str, known: list[str]) -> str:
    import difflib

    if close := difflib.get_close_matches(key.lower(), known, n=1):
        return f"unknown key {key!r}; did you mean {close[0]!r}?"
    nearest = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)[0]
    return f"unknown key {key!r}; the nearest is {nearest!r} (known here: {', '.join(known)})"


def to_text(value: object) -> str:
    if not isinstance(value, str):
        if isinstance(value, datetime.date):
            return value.isoformat()
        if isinstance(value, int | float) and not isinstance(value, bool):
            return str(value) if abs(value) <= MAX_NUMBER else str(to_number(value))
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


def to_number(value: object, least: int = 0) -> int | float:
    if isinstance(value, str) and len(value) < 64 and re.fullmatch(_NUMBER, value.strip()):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"expected a number, got {describe(value)}")
    if not least <= value <= MAX_NUMBER:
        raise ValueError(f"must lie between {least} and {MAX_NUMBER}")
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
