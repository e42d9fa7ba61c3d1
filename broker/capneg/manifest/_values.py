"""The checks and the limits that manifests, negotiations and requirements share.

Unlike `convert`, nothing here rewrites a value: a signature covers it exactly as it is.
"""

import reprlib
from collections.abc import Mapping
from typing import Any, Final

from capneg_schemas.errors import Error

MAX_ENTRIES: Final = 10_000
MAX_FREE_TEXT: Final = 65_536
MAX_DEPTH: Final = 32
MAX_DIGITS: Final = 30

_TOO_MANY_DIGITS: Final = 10**MAX_DIGITS
_SHORT: Final = reprlib.Repr()
_SHORT.maxstring = 120


def quote(value: object) -> str:
    """A value for a message, cut short."""
    # Python refuses to spell a very long integer.
    too_long = isinstance(value, int) and abs(value) >= _TOO_MANY_DIGITS
    return "a very long number" if too_long else _SHORT.repr(value)


class Checks:
    """Each returns the value (a container as a copy), or raises the error that it was made with."""

    def __init__(self, error: type[Error]) -> None:
        self._error = error

    def text(self, value: object, field: str, *, empty: bool = True) -> str:
        if not isinstance(value, str):
            raise self._error(f"{field}: expected text, got {quote(value)}")
        if not (value or empty):
            raise self._error(f"{field}: is empty")
        if len(value) > MAX_FREE_TEXT:
            raise self.too_large(field, f"{MAX_FREE_TEXT:,} characters")
        return value

    def number(self, value: object, field: str, *, least: int = 0) -> int:
        if not isinstance(value, int) or type(value) is bool or value < least:
            raise self._error(f"{field}: expected a whole number from {least}, got {quote(value)}")
        if value >= _TOO_MANY_DIGITS:
            raise self.too_large(field, f"{MAX_DIGITS} digits")
        return value

    def entries(self, value: object, field: str) -> list[Any]:
        if not isinstance(value, (list, tuple)):
            raise self._error(f"{field}: expected a list, got {quote(value)}")
        if len(value) > MAX_ENTRIES:
            raise self.too_large(field, f"{MAX_ENTRIES:,} entries")
        return list(value)

    def texts(self, value: object, field: str) -> list[str]:
        entries = enumerate(self.entries(value, field))
        return [self.text(entry, f"{field}[{index}]") for index, entry in entries]

    def mapping(self, value: object, field: str) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise self._error(f"{field}: expected an object, got {quote(value)}")
        return dict(value)

    def data(self, value: object, field: str, depth: int = MAX_DEPTH) -> Any:
        """Any JSON value."""
        if value is None or isinstance(value, (str, int, float)):
            return value
        if not depth:
            raise self.too_large(field, f"{MAX_DEPTH} levels of nesting")
        if isinstance(value, Mapping):
            return {self.text(k, field): self.data(v, field, depth - 1) for k, v in value.items()}
        return [self.data(entry, field, depth - 1) for entry in self.entries(value, field)]

    def too_large(self, field: str, limit: str) -> Error:
        return self._error(f"{field}: exceeds the limit of {limit}", code="too_large")
