"""What agents and workers say to each other. Times are Unix milliseconds."""

from typing import Annotated, Final, Literal

from msgspec import Meta, Raw, Struct

from capneg_schemas.convert import MAX_NUMBER
from capneg_schemas.decision import Decision
from capneg_schemas.documents import Descriptor

VERSION: Final = 1

CLOCK_SKEW_SECONDS: Final = 10
MAX_TIMEOUT_SECONDS: Final = 60
"""The longest that one negotiation may go on, retries included."""
PRESENCE_SECONDS: Final = 10
"""How long a provider counts as present after its last message, if its `ttl` is no shorter."""

Count = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]
Millis = Annotated[Count, Meta(description="Unix time in milliseconds.")]
Nonce = Annotated[str, Meta(min_length=16, max_length=64)]
Short = Annotated[str, Meta(max_length=128)]


class Header(Struct, frozen=True):
    """What can be read of a message of any version: enough to refuse it in a way that is heard."""

    v: int = 0
    nonce: Short = ""
    deadline: Count = 0


class Message(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """From an agent to the broker, signed with the agent's key."""

    v: Literal[1]
    broker: Short
    agent: Short
    nonce: Nonce
    sent: Millis
    deadline: Millis


class Negotiate(Message, frozen=True, tag="negotiate"):
    """Ask for a grant. A retry repeats `provider`, `request`, `key` and `started`."""

    provider: Short
    request: Raw
    key: Nonce
    started: Millis


class GiveUp(Message, frozen=True, tag="give_up"):
    """The requester stopped retrying a negotiation that workers answered as unavailable."""


class Advertise(Message, frozen=True, tag="advertise"):
    """Offer a descriptor. It replaces one of a lower generation."""

    generation: Count
    descriptor: Raw


class Heartbeat(Message, frozen=True, tag="heartbeat"):
    """The advertisement still stands."""

    generation: Count
    digest: Short


class Withdraw(Message, frozen=True, tag="withdraw"):
    """The advertisement no longer stands."""

    generation: Count
    digest: Short


class Reply(Struct, frozen=True, kw_only=True):
    """From a worker, signed with the broker's key. It repeats the message's nonce and deadline."""

    v: Literal[1] = VERSION
    kid: str = ""
    nonce: str = ""
    deadline: Millis = 0


class Decided(Reply, frozen=True, tag="decided"):
    """The decision. `token` and `expires_at` (Unix seconds) are null when it is a refusal."""

    id: str
    decision: Decision
    token: str | None
    expires_at: int | None
    cached: bool


class Standing(Reply, frozen=True, tag="standing"):
    """The advertisement that the broker now holds for the agent. Generation 0 is none."""

    generation: Count
    digest: str


class Failed(Reply, frozen=True, tag="failed"):
    """No decision was made. Only `unavailable` is worth a retry."""

    error: Literal["invalid", "unavailable"]
    code: str
    message: str
    source: str | None = None
    field: str | None = None
    retry_after: float | None = None


AnyMessage = Negotiate | GiveUp | Advertise | Heartbeat | Withdraw
AnyReply = Decided | Standing | Failed


def presence_seconds(descriptor: Descriptor) -> int:
    """How long an advertisement stands after its provider's last message."""
    return min(descriptor.ttl, PRESENCE_SECONDS)


def kind_of(message: Message | type[Message]) -> str:
    """The message's `type`, which is also the last token of its subject."""
    return str(message.__struct_config__.tag)
