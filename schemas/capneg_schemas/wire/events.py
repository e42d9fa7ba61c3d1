"""What happens to grants, as agents and operators hear of it."""

from typing import Literal, NamedTuple, Self

from msgspec import Struct

from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import Cause

EventType = Literal[
    "agreed",
    "rejected",
    "renewed",
    "revoked",
    "expiring",
    "capabilities_changed",
    "confirmation_requested",
    "confirmation_given",
    "confirmation_refused",
    "wake",
]


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`time` and `expires_at` are Unix seconds. `cursor` resumes after this event.

    `epoch` is the store's, in which the grant was agreed or renewed. With a `confirmation_id`,
    `expires_at` is that request's. `instance` is the requester's, if an instance holds the grant.
    """

    type: EventType
    time: float
    requester: str
    provider: str
    grant_id: str | None = None
    expires_at: int | None = None
    cause: Cause | None = None
    reason: str | None = None
    renews: str | None = None
    parent: str | None = None
    cursor: str = ""
    epoch: int = 0
    confirmation_id: str | None = None
    tool: str | None = None
    instance: str | None = None


class Cursor(NamedTuple):
    """A place in each of the streams that events come from, and a time in Unix milliseconds.

    `partitions` has the places in the decisions' further streams, if there are any. A cursor of
    version 1 has no place in the confirmations.
    """

    decision: int
    revocation: int
    notice: int
    time: int
    partitions: tuple[int, ...] = ()
    confirmation: int | None = None

    def __str__(self) -> str:
        head = (1,) if self.confirmation is None else (2, self.confirmation)
        return ".".join(map(str, (*head, *self[:4], *self.partitions)))

    @classmethod
    def parse(cls, text: object) -> Self:
        version, *parts = text.split(".") if isinstance(text, str) else [""]
        is_sound = all(part.isascii() and part.isdigit() and len(part) < 16 for part in parts)
        if version not in ("1", "2") or len(parts) < 3 + int(version) or not is_sound:
            raise InvalidInput("is not the cursor of an event", field="after")
        confirmation = int(parts.pop(0)) if version == "2" else None
        decision, revocation, notice, time, *partitions = map(int, parts)
        return cls(decision, revocation, notice, time, tuple(partitions), confirmation)
