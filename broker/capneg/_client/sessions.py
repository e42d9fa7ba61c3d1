"""Sealed sessions between a holder and a replica, over NATS. Both ends use the same classes.

Each direction has its own key, and a frame's nonce is its number. So a frame counts once, in its
own session, and in order. NATS may lose a frame: the gap then ends the session, as a stream must
not go on without an item.

Each end subscribes to a subject for the session alone. So NATS itself tells a sender, by "no
responders", that the other end is gone and did not get the frame.
"""

import asyncio
import contextlib
import json
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Final, TypeVar

import msgspec
import nacl.bindings
import nacl.exceptions
import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from capneg._nats import Bus
from capneg._tasks import end
from capneg._token_bucket import TokenBucket
from capneg_schemas import wire
from capneg_schemas.encoding import UNREADABLE
from capneg_schemas.frames import Frame, Leaving, Ping, Pong, call_subject
from capneg_schemas.signing import from_base64, to_base64

TICK_SECONDS: Final = 0.25

# Silence is counted in ticks, so that a stall of this process is not blamed on the other.
_PING_TICKS: Final = 4
_IDLE_PING_TICKS: Final = 60
_DEAD_TICKS: Final = 240
"""A process that has died is noticed at the next ping. This is for one that is frozen."""
DEAD_SECONDS: Final = _DEAD_TICKS * TICK_SECONDS
_MUTED_TICKS: Final = 20
_WASTE_PER_SECOND: Final = 2000
_WASTE_BURST: Final = 10_000
_WASTE_IN_HAND: Final = 6000
"""What the calls that a replica has taken from one holder would cost if all were denied."""
_BYTES_PER_FRAME: Final = 16 << 10
_HANDSHAKES_PER_SECOND: Final = 200
_NUMBER_BYTES: Final = 8
_NONCE_PADDING: Final = bytes(nacl.bindings.crypto_secretbox_NONCEBYTES - _NUMBER_BYTES)
_ROOM_FOR_THE_SEAL: Final = 1024

_encode: Final = msgspec.json.Encoder().encode
_decode: Final = msgspec.json.Decoder(Frame).decode
_log = logging.getLogger("capneg")

T = TypeVar("T")


def new_id() -> str:
    return secrets.token_hex(16)


def json_form(value: object) -> object:
    """For arguments and results of the types that msgspec does not know."""
    if path := getattr(value, "__fspath__", None):
        return path()
    if dump := getattr(value, "model_dump", None):
        return dump(mode="json", by_alias=True)
    raise TypeError(f"a {type(value).__name__} has no JSON form")


to_json: Final = msgspec.json.Encoder(enc_hook=json_form).encode


def to_exact_json(value: object) -> bytes:
    """Raises `NotFinite` for a NaN or an infinity, which `to_json` writes as null."""
    data = to_json(value)
    if value is not None and b"null" in data:
        plain = msgspec.to_builtins(value, str_keys=True, enc_hook=_plain_form)
        try:
            json.dumps(plain, allow_nan=False)
        except ValueError:
            raise NotFinite("JSON has no NaN and no infinity") from None
    return data


class NotFinite(ValueError):
    pass


def _plain_form(value: object) -> object:
    return None if isinstance(value, msgspec.Raw) else json_form(value)


class KeyExchange:
    """One side's X25519 key. The methods give the keys to receive and to send with."""

    def __init__(self) -> None:
        self._pair = nacl.bindings.crypto_kx_keypair()
        self.public = to_base64(self._pair[0])

    def as_caller(self, other: str) -> tuple[bytes, bytes]:
        return nacl.bindings.crypto_kx_client_session_keys(*self._pair, from_base64(other))

    def as_replica(self, other: str) -> tuple[bytes, bytes]:
        return nacl.bindings.crypto_kx_server_session_keys(*self._pair, from_base64(other))


BAD_HANDSHAKE: Final = (*UNREADABLE, ValueError, nacl.exceptions.CryptoError)


class Switchboard:
    """The peers and sessions of one side of an agent: their clock, and what NATS bounces."""

    def __init__(self, bus: Bus, name: str, address: str | None = None) -> None:
        """An instance serves under its agent's `name`, but has its inbox at its `address`."""
        self.bus = bus
        self.name = name
        self.peers: set[Peer] = set()
        self.sessions: dict[str, Session] = {}
        # No agent can publish to an inbox, so none can forge a bounce.
        self.bounces = f"{wire.inbox(address or name)}.{secrets.token_hex(6)}"
        self._subscription: Subscription | None = None
        self._ticking: asyncio.Task[None] | None = None

    @property
    def largest_frame(self) -> int:
        return self.bus.max_payload - _ROOM_FOR_THE_SEAL

    async def start(self) -> None:
        if self._ticking is None:
            self._ticking = asyncio.create_task(self._tick())
            self._subscription = await self.bus.subscribe(f"{self.bounces}.*.*", cb=self._bounced)

    async def stop(self) -> None:
        await end(self._ticking)
        for peer in list(self.peers):
            await peer.close()
        await unsubscribe(self._subscription)

    async def publish(self, subject: str, data: bytes, reply: str = "") -> bool:
        try:
            await self.bus.publish(subject, data, reply)
        except (OSError, nats.errors.Error):
            return False
        return True

    async def _bounced(self, message: Msg) -> None:
        *_, tag, number = message.subject.split(".")
        if session := self.sessions.get(tag):
            await session.bounced(int(number))
        elif peer := next((each for each in self.peers if each.tag == tag), None):
            await peer.bounced(int(number))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for session in list(self.sessions.values()):
                await session.tick()
            for peer in list(self.peers):
                await peer.tick()


class Peer(ABC):
    """Another agent, as this one hears it. One that floods is not heard for a while.

    That takes unsubscribing, so that NATS drops the flood before it delays anyone else's frames.
    """

    def __init__(self, board: Switchboard, name: str, tail: str) -> None:
        self.board = board
        self.name = name
        self.tag = secrets.token_hex(6)
        self.sessions: set[Session] = set()
        self.handshakes = TokenBucket(_HANDSHAKES_PER_SECOND, _HANDSHAKES_PER_SECOND)
        """Those past this rate are left for a later hello, as each takes signatures."""
        self._tail = tail
        self._waste = TokenBucket(_WASTE_PER_SECOND, _WASTE_BURST)
        self._subscription: Subscription | None = None
        self._muted_ticks = 0

    @abstractmethod
    async def greeted(self, data: bytes) -> None:
        """Take its half of a handshake."""

    async def bounced(self, number: int) -> None:  # noqa: B027
        """Nobody got the hello of that number."""

    async def open(self) -> None:
        self.board.peers.add(self)
        self._subscription = await self.listen(self._tail, self._greeted)

    async def close(self) -> None:
        self.board.peers.discard(self)
        await self._hang_up("the agent is closing")

    async def listen(self, tail: str, receive: Callable[[Msg], Awaitable[None]]) -> Subscription:
        subject = call_subject(self.board.name, self.name, tail)
        return await self.board.bus.subscribe(subject, cb=receive)

    async def charge(self, size: int) -> None:
        """For what it sent that did no work."""
        if not (self._waste.take(1 + size // _BYTES_PER_FRAME) or self._muted_ticks):
            self._muted_ticks = _MUTED_TICKS
            _log.warning("%s floods %s, and is not heard for a while", self.name, self.board.name)
            await self._hang_up("it sent too much that was of no use")

    @property
    def is_wasteful(self) -> bool:
        """Whether it must be slowed, lest calls that are denied have it taken for a flooder."""
        return self._waste.wait(_WASTE_IN_HAND) > 0

    @property
    def is_muted(self) -> bool:
        return self._muted_ticks > 0

    async def tick(self) -> None:
        if self._muted_ticks:
            self._muted_ticks -= 1
            if not self._muted_ticks and self in self.board.peers:
                await self.open()

    async def _greeted(self, message: Msg) -> None:
        await self.charge(len(message.data))
        if not self.is_muted:
            with contextlib.suppress(*BAD_HANDSHAKE):
                await self.greeted(message.data)

    async def _hang_up(self, cause: str) -> None:
        subscription, self._subscription = self._subscription, None
        await unsubscribe(subscription)
        for session in list(self.sessions):
            await session.leave(cause)


class Session(ABC):
    """`keys` are those to receive and to send with. `tails` end the subjects, in the same order."""

    def __init__(self, peer: Peer, keys: tuple[bytes, bytes], tails: tuple[str, str]) -> None:
        self.peer = peer
        self.board = board = peer.board
        self.sent = 0
        """The number of the last frame."""
        self.is_open = True
        self._received = 0
        self._reconnects = board.bus.stats["reconnects"]
        self._silent_ticks = 0
        self._pinged_at: int | None = None
        """The silence at its first ping that has no answer yet."""
        self._receiving_key, self._sending_key = keys
        self._tail, self._subject = tails[0], call_subject(peer.name, board.name, tails[1])
        self._tag = secrets.token_hex(6)
        self._reply = f"{board.bounces}.{self._tag}."
        self._subscription: Subscription | None = None

    @property
    @abstractmethod
    def is_busy(self) -> bool: ...

    @property
    def is_quiet(self) -> bool:
        """Whether it has not been heard for a while, be it idle or frozen."""
        return self._silent_ticks > _PING_TICKS

    @property
    def is_overdue(self) -> bool:
        """Whether a ping has gone unanswered."""
        return self._pinged_at is not None and self._silent_ticks > self._pinged_at + 1

    @property
    def may_have_gap(self) -> bool:
        """After a reconnection. A new call would then fail although nothing is wrong any more."""
        return bool(self._reconnects != self.board.bus.stats["reconnects"])

    @abstractmethod
    async def receive(self, frame: Frame, size: int) -> bool:
        """Returns whether the frame was of use."""

    @abstractmethod
    def ended(self, cause: str) -> None: ...

    def revived(self) -> None:  # noqa: B027
        """It was quiet, and has been heard."""

    async def open(self) -> None:
        self.peer.sessions.add(self)
        self.board.sessions[self._tag] = self
        self._subscription = await self.peer.listen(self._tail, self._receive)

    async def close(self, cause: str) -> None:
        if self.is_open:
            self.is_open = False
            self.peer.sessions.discard(self)
            del self.board.sessions[self._tag]
            self.ended(cause)
            await unsubscribe(self._subscription)

    async def leave(self, cause: str) -> None:
        await self.send(Leaving())
        await self.close(cause)

    async def send(self, frame: Frame) -> bool:
        """False if it surely did not leave. It never yields, so frames leave in order."""
        if not self.is_open:
            return False
        self.sent += 1
        number = self.sent.to_bytes(_NUMBER_BYTES)
        sealed = nacl.bindings.crypto_secretbox_easy(
            _encode(frame), number + _NONCE_PADDING, self._sending_key
        )
        if await self.board.publish(self._subject, number + sealed, f"{self._reply}{self.sent}"):
            return True
        await self.close("the connection to NATS was lost")
        return False

    async def bounced(self, number: int) -> None:
        await self.close("it has gone")

    async def tick(self) -> None:
        self._silent_ticks += 1
        is_awaited = self.is_busy or self._pinged_at is not None
        interval = _PING_TICKS if is_awaited else _IDLE_PING_TICKS
        if self._silent_ticks > _DEAD_TICKS:
            await self.leave(f"it was silent for {DEAD_SECONDS:.0f} s")
        elif self.may_have_gap and not self.is_busy:
            await self.leave("the connection to NATS was lost")
        elif not self._silent_ticks % interval:
            await self._ping()

    async def rouse(self) -> None:
        """If it is quiet, find out why."""
        if self.is_quiet and self._pinged_at is None:
            await self._ping()

    async def _ping(self) -> None:
        self._pinged_at = self._pinged_at or self._silent_ticks
        await self.send(Ping())

    async def _receive(self, message: Msg) -> None:
        if self.peer.is_muted or not self.is_open:
            return None
        data = message.data
        head = data[:_NUMBER_BYTES]
        try:
            plain = nacl.bindings.crypto_secretbox_open_easy(
                data[_NUMBER_BYTES:], head + _NONCE_PADDING, self._receiving_key
            )
        except nacl.exceptions.CryptoError:
            return await self.peer.charge(len(data))
        if (number := int.from_bytes(head)) <= self._received:
            return await self.peer.charge(len(data))
        if number > self._received + 1:
            return await self.leave("NATS lost a message")
        if self.is_quiet:
            self.revived()
        was_pinged = self._pinged_at is not None
        self._received, self._silent_ticks, self._pinged_at = number, 0, None
        try:
            frame = _decode(plain)
        except UNREADABLE:
            return await self.leave("it sent what this version of capneg cannot read")
        if isinstance(frame, Ping):
            await self.send(Pong())
        is_of_use = await self.receive(frame, len(data)) or (was_pinged and type(frame) is Pong)
        return None if is_of_use else await self.peer.charge(len(data))


async def unsubscribe(subscription: Subscription | None) -> None:
    """nats-py cancels the subscription's task, which may be the one that is running."""
    if subscription:
        with contextlib.suppress(OSError, nats.errors.Error):
            await subscription.unsubscribe()
