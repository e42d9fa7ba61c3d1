"""Find things in an agent's results, which come in two versions and two spellings."""

from collections.abc import Iterator
from typing import Any, Final, Literal, NamedTuple

from capneg._gateway.a2a.media import members_of
from capneg._readers import camel_case
from capneg._upstream import Message

_WRAPPERS: Final = ("task", "message", "statusUpdate", "artifactUpdate")
_NESTED: Final = frozenset({*_WRAPPERS, "tasks", "status", "history", "artifact", "artifacts"})
_UNDER_WAY: Final = ("submitted", "working", "TASK_STATE_SUBMITTED", "TASK_STATE_WORKING", 1, 2)


class Event(NamedTuple):
    """A result, without the wrapper that 1.0 puts round it."""

    kind: Literal["task", "message", "statusUpdate", "artifactUpdate"]
    members: Message

    @classmethod
    def of(cls, reply: Message) -> "Event":
        outer = members_of(reply.get("result"))
        for wrapper in _WRAPPERS:
            if wrapper in outer:
                return cls(wrapper, members_of(outer[wrapper]))
        if "status" in outer:
            return cls("statusUpdate" if "taskId" in outer else "task", outer)
        return cls("artifactUpdate" if "artifact" in outer else "message", outer)

    @property
    def task(self) -> str | None:
        return _text(self.members.get("id" if self.kind == "task" else "taskId"))

    @property
    def context(self) -> str | None:
        return _text(self.members.get("contextId"))

    @property
    def status(self) -> Message:
        return members_of(self.members.get("status"))

    @property
    def is_under_way(self) -> bool:
        """Whether it says that the task has neither ended nor been interrupted."""
        return self.status.get("state") in _UNDER_WAY


def lists_of_parts(reply: Message) -> Iterator[list[Any]]:
    """Every list of parts, apart from the caller's own messages in a history."""
    for place, found in _objects(reply):
        if not (place == "history" and found.get("role") in ("user", "ROLE_USER")):
            stated = (member for key, member in found.items() if camel_case(key) == "parts")
            yield from (parts for parts in stated if isinstance(parts, list))


def context_ids(reply: Message) -> list[tuple[Message, str]]:
    """Each object that names a context, with the key under which it does."""
    return [
        (found, key)
        for _, found in _objects(reply)
        for key in ("contextId", "context_id")
        if isinstance(found.get(key), str)
    ]


def _objects(reply: Message) -> Iterator[tuple[str, Message]]:
    """The tasks, events, messages and artifacts of a result, with the member that holds each."""
    unread: list[tuple[str, object]] = [("", reply.get("result"))]
    while unread:
        place, value = unread.pop()
        if isinstance(value, list):
            unread += ((place, each) for each in value)
        elif isinstance(value, dict):
            yield place, value
            members = ((camel_case(key), member) for key, member in value.items())
            unread += (each for each in members if each[0] in _NESTED)


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None
