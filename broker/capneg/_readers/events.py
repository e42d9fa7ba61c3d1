"""Server-sent events, from a live stream or from a saved one."""

import re
from collections.abc import Iterator
from typing import NamedTuple


class ServerSentEvent(NamedTuple):
    """One with no `data` only carries an `id` to resume from, or the milliseconds of `retry`."""

    name: str
    data: str
    line: int
    id: str | None
    retry: int | None


def is_capture(text: str) -> bool:
    """Whether the text is a saved stream of JSON-RPC messages, with or without HTTP's headers."""
    return '"jsonrpc"' in text and re.search(r"^data: ?[\[{]", text, re.MULTILINE) is not None


def read_events(text: str) -> Iterator[ServerSentEvent]:
    """The last one needs no empty line after it."""
    fields: dict[str, str] = {}
    data: list[str] = []
    start = 0
    # Not `splitlines`, which also ends a line at U+2028, and JSON may hold that.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in enumerate([*lines, ""], 1):
        field, _, value = line.partition(":")
        if field == "data":
            start = start if data else number
            data.append(value.removeprefix(" "))
        elif field in ("event", "id", "retry"):
            fields[field] = value.strip()
        elif not line and (data or fields):
            retry = fields.get("retry", "")
            yield ServerSentEvent(
                fields.get("event") or "message",
                "\n".join(data) if any(data) else "",
                start,
                fields.get("id"),
                int(retry) if re.fullmatch("[0-9]{1,12}", retry) else None,
            )
            fields, data = {}, []
