"""What a grant's holder and a provider's replica say to each other, through no worker.

`Hello` and `Welcome` are signed. They agree on the keys of a session, which seal every `Frame`.
"""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from capneg_schemas.wire import Address, Count, Key, Millis, Name, Short

MAX_REPLICAS = 32
"""How many of a provider's replicas one caller uses."""
MAX_OPEN_CALLS = 128
"""In one session, with its reservations."""
MAX_UNRESERVED_BYTES = 32 << 10
"""A call with larger arguments first sends a `Reserve`."""
STREAM_WINDOW = 16
"""A stream's credit at its start. It may send an item while it has any."""
_BYTES_PER_CREDIT = 512 << 10
MAX_FAILURE_LENGTH = 4000

_Seconds = Annotated[float, Meta(ge=0)]


class _Strict(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Hello(_Strict, frozen=True, kw_only=True):
    """To all replicas but the `known` ones. It is signed with `key`, which the grants must name.

    `exchange_key` is a new X25519 key, and `link` is where the answers go.
    """

    v: Literal[1]
    broker: Short
    holder: Address
    provider: Name
    key: Short
    exchange_key: Short
    link: Key
    known: Annotated[tuple[Key, ...], Meta(max_length=MAX_REPLICAS)]


class Welcome(_Strict, frozen=True, kw_only=True):
    """Signed with the key in `voucher`, a frame of the broker's. `hello` is that one's digest."""

    v: Literal[1]
    hello: Short
    exchange_key: Short
    replica: Key
    session: Key
    calls: Count
    """How many the replica has in hand."""
    voucher: Annotated[str, Meta(max_length=1024)]


class Voucher(_Strict, frozen=True):
    """The broker's word that the agent was enrolled with this key at that time."""

    broker: Short
    agent: Name
    key: Short
    time: Millis


class Call(_Strict, frozen=True, tag="call"):
    """With no `tool`, it asks for the granted tools.

    The call ends after `seconds`, and does not start after `deadline`. `leased` says that renewals
    may follow. `trace` has the W3C trace context. `reservation` is the id of its `Reserve`.
    """

    id: Count
    token: str
    tool: Annotated[str, Meta(max_length=1024)] | None
    arguments: Raw
    streams: bool = False
    leased: bool = False
    wait: _Seconds = 0
    seconds: _Seconds | None = None
    deadline: Millis | None = None
    trace: dict[Short, Annotated[str, Meta(max_length=512)]] = {}
    reservation: Count | None = None


class Reserve(_Strict, frozen=True, tag="reserve"):
    """It waits its turn for room for one call, whose arguments take `size` bytes."""

    id: Count
    size: Count


class Ready(_Strict, frozen=True, tag="ready"):
    """The room is kept until its call comes, or a `Cancel`."""

    id: Count


class Renew(_Strict, frozen=True, tag="renew"):
    """A later grant, under which the call goes on if that allows it too."""

    id: Count
    token: str


class Credit(_Strict, frozen=True, tag="credit"):
    """It gives back the `cost` of items that were read."""

    id: Count
    amount: Count


class Cancel(_Strict, frozen=True, tag="cancel"):
    """The replica stops the call, and says no more about it."""

    id: Count


class Item(_Strict, frozen=True, tag="item"):
    id: Count
    value: Raw

    @property
    def cost(self) -> int:
        """In credit, so that a stream of large items cannot overrun its reader's connection."""
        return 1 + len(self.value) // _BYTES_PER_CREDIT


class Result(_Strict, frozen=True, tag="result"):
    """It ends the call. A stream's value is null."""

    id: Count
    value: Raw


class Failure(_Strict, frozen=True, tag="failure"):
    """It ends the call. Only one that has not `started` may be sent again."""

    id: Count
    error: Literal["denied", "invalid", "failed", "unavailable"]
    code: Short
    message: Annotated[str, Meta(max_length=MAX_FAILURE_LENGTH)]
    started: bool
    retry_after: _Seconds | None = None
    confirmation_id: Short | None = None


class Ping(_Strict, frozen=True, tag="ping"):
    pass


class Pong(_Strict, frozen=True, tag="pong"):
    pass


class Leaving(_Strict, frozen=True, tag="leaving"):
    """A replica takes no more calls. A caller has gone, and its calls are cancelled."""


CallerFrame = Call | Reserve | Renew | Credit | Cancel
ReplicaFrame = Ready | Item | Result | Failure
Frame = CallerFrame | ReplicaFrame | Ping | Pong | Leaving


def call_subject(to: str, sender: str, tail: str) -> str:
    """Only `sender` may publish to it, and only `to` may subscribe.

    The holder goes by its address. The provider goes by its name, which all its replicas share.
    """
    return f"capneg.v1.call.{to}.{sender}.{tail}"
