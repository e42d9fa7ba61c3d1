"""Server-sent events, from a live stream or from a saved one."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class ServerSentEvent(NamedTuple):
    name: str
    data: str
    line: int


def is_capture(text: str) -> bool:
    """Whether the text is a saved stream of JSON-RPC messages, with or without HTTP's headers."""
    return '"jsonrpc"' in text and re.search(r"^data: ?[\[{]", text, re.MULTILINE) is not None


def read_events(lines: Iterable[str]) -> Iterator[ServerSentEvent]:
    name, start = "message", 0
    data: list[str] = []
    for number, line in enumerate(lines, 1):
        field, _, value = line.partition(":")
        if field == "data":
            start = start if data else number
            data.append(value.removeprefix(" "))
        elif field == "event":
            name = value.strip()
        elif not line:
            if any(data):
                yield ServerSentEvent(name, "\n".join(data), start)
            name, data = "message", []
    if any(data):
        yield ServerSentEvent(name, "\n".join(data), start)
