"""Keep from a caller the parts of an agent's replies whose media types are not granted.

A note stands in each one's place, so the caller still gets the task and the rest, and knows why.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Final

from capneg._gateway.a2a import media
from capneg._gateway.a2a.calls import Call
from capneg._gateway.a2a.cards import Card
from capneg._gateway.a2a.dialects import LEGACY
from capneg._gateway.jsonrpc import Message
from capneg._gateway.permit import Permit
from capneg._readers.foreign import camel_case
from capneg_schemas.errors import Denied

_WAY_TO_PARTS: Final = frozenset(
    {"task", "tasks", "statusUpdate", "artifactUpdate"}
    | {"status", "history", "message", "artifact", "artifacts"}
)


class OutputFilter:
    """For one call. Each type that it withholds is recorded once, however long the stream."""

    def __init__(self, call: Call, card: Card, permit: Permit) -> None:
        self._call = call
        self._permit = permit
        self._granted = media.granted_outputs(permit.agreed)
        offered = media.outputs_in(card.features)
        self._admits_bare_text = media.admits_bare_text(self._granted, offered)
        self._recorded: set[str] = set()

    def apply(self, reply: Message) -> None:
        for parts in _lists_of_parts(reply.get("result")):
            parts[:] = map(self._shown, parts)

    def _shown(self, part: object) -> object:
        if self._admits_bare_text and media.is_bare_text(part):
            return part
        for media_type in media.types_of(part):
            if media_type not in self._granted:
                self._record(feature := f"output:{media_type}")
                return part if self._permit.observe else self._note(feature)
        return part

    def _record(self, feature: str) -> None:
        if feature not in self._recorded:
            self._recorded.add(feature)
            items = ("reply", self._call.name), ("feature", feature)
            with contextlib.suppress(Denied), self._permit.checking(*items):
                self._permit.require("feature", feature)

    def _note(self, feature: str) -> Message:
        text = f"[capneg withheld a part: the grant does not cover feature {feature[:200]!r}]"
        kind = {"kind": "text"} if self._call.version == LEGACY else {}
        return {**kind, "text": text, "metadata": {"capneg": "not_granted"}}


def _lists_of_parts(result: object) -> Iterator[list[Any]]:
    """In either version and spelling. The caller's own messages in a history are no output."""
    unread = [("", result)]
    while unread:
        place, value = unread.pop()
        if isinstance(value, list):
            if place == "parts":
                yield value
            else:
                unread += ((place, each) for each in value)
        elif isinstance(value, dict) and not (
            place == "history" and value.get("role") in ("user", "ROLE_USER")
        ):
            members = ((camel_case(key), member) for key, member in value.items())
            unread += (each for each in members if each[0] in _WAY_TO_PARTS or each[0] == "parts")
