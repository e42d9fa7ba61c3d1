"""The checks and limits that manifests, negotiations and requirements share.

Unlike `convert`, nothing here rewrites a value, since a signature covers it exactly as it is. Every
tool and pattern that `agent-capability-negotiation` accepts passes.
"""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, Final

from capneg.manifest._errors import ManifestError
from capneg_schemas.documents import MAX_DOCUMENT_SIZE, MAX_TEXT_LENGTH, to_text
from capneg_schemas.errors import Error
from capneg_schemas.scopes import expand_braces, parse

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

    def no_call_restrictions(self, data: Mapping[str, object], field: str) -> None:
        """The format ignores unknown members, and so would allow what these take away."""
        for key in ("arguments", "budgets", "confirm"):
            if data.get(key):
                raise self._error(
                    f"{field}: {key!r} would be neither signed nor enforced in this format: "
                    "state it in a descriptor, a request or a policy"
                )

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


MODES: Final = ("read", "write", "forbid")

_TOOL: Final = re.compile(r"\w[\w./-]*(:[\w.-]+)?")
_PLAIN_GLOB: Final = re.compile(r"[\w./*?{}\[\]!(),-]+", re.ASCII)
_CHECK: Final = Checks(ManifestError)


def is_valid_tool_token(token: str) -> bool:
    """Whether the text is NAME or NAME:QUALIFIER."""
    return isinstance(token, str) and len(token) <= MAX_TEXT_LENGTH and bool(_TOOL.fullmatch(token))


def is_valid_path_glob(pattern: str) -> bool:
    """Whether a manifest may hold the pattern. It may still cover nothing, as a relative one."""
    try:
        checked_patterns([pattern], "pattern")
    except ManifestError:
        return False
    return not pattern.endswith("\n")


def checked_tools(value: object, field: str) -> list[str]:
    tools = _CHECK.texts(value, field)
    for tool in tools:
        if not is_valid_tool_token(_without_line_end(tool, field)):
            raise ManifestError(
                f"{field}: {quote(tool)} is neither NAME nor NAME:QUALIFIER; "
                "use letters, digits, '_', '-' and '.'"
            )
    return tools


def checked_scope(value: object, field: str) -> dict[str, list[str]]:
    scope: Mapping[str, object] = _CHECK.mapping(value, field)
    return {mode: checked_patterns(scope.get(mode, []), f"{field}.{mode}") for mode in MODES}


def checked_patterns(value: object, field: str) -> list[str]:
    patterns = _CHECK.texts(value, field)
    size = 0
    for entry in patterns:
        pattern = _without_line_end(entry, field)
        try:
            size += sum(3 + len(text) for text in expand_braces(to_text(pattern)))
        except ValueError as error:
            raise ManifestError(f"{field}: bad pattern {quote(entry)}: {error}") from None
        if size > MAX_DOCUMENT_SIZE:
            raise _CHECK.too_large(field, f"{MAX_DOCUMENT_SIZE >> 10} KiB, with braces expanded")
        if not _PLAIN_GLOB.fullmatch(pattern):
            _check_strictly(pattern.removeprefix("!"), field)
    return patterns


def _check_strictly(pattern: str, field: str) -> None:
    """The package refuses these characters, so such a pattern can be held to our own syntax."""
    try:
        parse(f"/{pattern}" if pattern.startswith("**") else pattern)
    except ValueError as error:
        raise ManifestError(f"{field}: {error}") from None


def _without_line_end(entry: str, field: str) -> str:
    if len(entry) > MAX_TEXT_LENGTH:
        raise _CHECK.too_large(field, f"{MAX_TEXT_LENGTH:,} characters in a name or a pattern")
    # The package lets a final line feed through, so signed manifests may have one.
    return entry.removesuffix("\n")
