"""What the readers of foreign formats share: lenient values, and messages safe to show."""

import re
from collections.abc import Iterable
from typing import Any, Final

from capneg._messages import printable, warn
from capneg._readers.json_text import WrittenFloat
from capneg_schemas.documents import Exact, Label, convert
from capneg_schemas.errors import InvalidInput

MAX_NAMES: Final = 20_000
MAX_WARNINGS: Final = 50


class Origin:
    """The file or server that data came from, which its warnings and errors name."""

    def __init__(self, source: str, *, quiet: bool = False) -> None:
        self.source = source
        self._quiet = quiet
        self._said: set[str] = set()

    def warn(self, text: str) -> None:
        if self._quiet or text in self._said:
            return
        self._said.add(text)
        if len(self._said) > MAX_WARNINGS:
            text, self._quiet = f"has more than {MAX_WARNINGS} warnings; no more are shown", True
        warn(self.source, text)

    def error(
        self, problem: str, field: str | None = None, code: str | None = None
    ) -> InvalidInput:
        place = printable(field) if field else None
        return InvalidInput(printable(problem), source=self.source, field=place, code=code)

    def entries(self, value: object, field: str, most: int = MAX_NAMES) -> list[Any]:
        """A list, for which null and a lone value may stand."""
        found = value if isinstance(value, list) else [] if value is None else [value]
        if len(found) > most:
            raise self.error(f"has more than {most:,} entries", field)
        return found

    def names(self, values: Iterable[object], what: str, kind: Any = Exact) -> list[str]:
        """The distinct values that a descriptor can hold. None is rewritten to make it fit."""
        kept: dict[str, None] = {}
        for count, value in enumerate(values):
            if count >= MAX_NAMES:
                raise self.error(f"has more than {MAX_NAMES:,} {what} names")
            try:
                kept[convert(spelled(value) or value, kind, what)] = None
            except InvalidInput as error:
                self.warn(f"the {what} {quoted(value)} is left out: {error.problem[-120:]}")
        return list(kept)

    def own_version(self, value: object) -> str | None:
        labels = self.names([value] if value not in (None, "") else [], "version", Label)
        return labels[0] if labels else None


def spelled(value: object) -> str:
    """Text, or a number as it was written. Anything else is empty."""
    if isinstance(value, WrittenFloat):
        return value.text
    return str(value) if isinstance(value, str | int) and not isinstance(value, bool) else ""


def truth(value: object) -> bool | None:
    """A boolean, also in quotes or as 0 or 1. None for whatever is neither."""
    word = str(value).lower() if isinstance(value, str | int) else ""
    return {"true": True, "1": True, "false": False, "0": False}.get(word)


def camel_case(key: str) -> str:
    return re.sub(r"(?<=[a-z0-9])_([a-z])", lambda found: found[1].upper(), key)


def quoted(value: object) -> str:
    if isinstance(value, dict | list):
        return "{...}" if isinstance(value, dict) else "[...]"
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:76]}...{text[0]}"
