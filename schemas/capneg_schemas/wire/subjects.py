"""NATS subjects and headers.

An agent's name, or an instance's address, is one token of a subject, so permissions can confine it
to its own. Headers are optional and unsigned, and only telemetry reads them.
"""

import re
from typing import Final, Literal

from capneg_schemas.wire.messages import ADDRESS

QUEUE: Final = "capneg-workers"
URGENT_QUEUE: Final = "capneg-workers-urgent"
FROM_ANY_AGENT: Final = "capneg.v1.from.*.*"

Push = Literal["query", "approval", "revocations"]
Notification = Literal[
    "bell.decision", "bell.change", "bell.handshake", "bell.confirmation", "bell.holder"
]
"""Tells an agent that there is something to ask for. A handshake's carries the query's `key`, and
a confirmation's the id of the request. `bell.holder` tells a provider a new grant's holder."""
Topic = Push | Notification
SHARED_TOPICS: Final[tuple[Topic, ...]] = (
    *("query", "approval", "revocations"),
    *("bell.decision", "bell.change", "bell.confirmation", "bell.holder"),
)
"""What an instance hears under its agent's name, beside all that goes to its own address."""

_FROM: Final = re.compile(rf"capneg\.v1\.from\.({ADDRESS})\.([a-z_]+)")
_INBOX_TAIL: Final = re.compile(r"(\.[\w-]{1,64}){1,3}", re.ASCII)

TRACE_PARENT: Final = "traceparent"
TRACE_STATE: Final = "tracestate"
MAX_TRACE_STATE: Final = 512
AFTER: Final = "capneg-after"
"""On a retry or a `give_up`: the code with which the attempt before it failed."""


def from_agent(agent: str, kind: str) -> str:
    return f"capneg.v1.from.{agent}.{kind}"


def sender(subject: str) -> tuple[str, str] | None:
    """The address and the kind of message that a subject names."""
    found = _FROM.fullmatch(subject)
    return (found[1], found[2]) if found else None


def to_agent(agent: str, topic: Topic) -> str:
    return f"capneg.v1.to.{agent}.{topic}"


def inbox(agent: str) -> str:
    return f"capneg.v1.to.{agent}.inbox"


def is_in_inbox(agent: str, subject: str) -> bool:
    """NATS lets a sender name any reply subject, so a worker must ask this before it answers."""
    prefix = inbox(agent)
    return subject.startswith(prefix) and bool(_INBOX_TAIL.fullmatch(subject, len(prefix)))
