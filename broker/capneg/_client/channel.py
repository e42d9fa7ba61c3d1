"""Signed exchanges with the broker, and what it sends unasked."""

import contextlib
import os
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Final, NamedTuple, TypeVar

import msgspec
import nats.errors
from msgspec import Raw
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from capneg._bus import Bus
from capneg._client.bells import Bells
from capneg._client.bundler import LARGEST_REQUEST, Bundler
from capneg._client.retry_budget import RetryBudget
from capneg._clock import now_millis
from capneg._express import Repeats
from capneg_schemas import subjects
from capneg_schemas.credentials import AgentCredentials
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable
from capneg_schemas.messages import CLOCK_SKEW_SECONDS, VERSION, Bundle, Message, Negotiate, kind_of
from capneg_schemas.replies import AnyPush, AnyReply, Bundled, Failed, Reply
from capneg_schemas.signing import PrivateKey, PublicKey, body_of

TOLD_TO_WAIT: Final = ("rate_limited", "overloaded")

_DECODER: Final = msgspec.json.Decoder(AnyReply | AnyPush)

R = TypeVar("R", bound=Reply)


class NoAnswer(Unavailable):
    """No worker was heard from, as opposed to one that said it could not decide."""


class Listening(NamedTuple):
    subscription: Subscription

    async def stop(self) -> None:
        with contextlib.suppress(OSError, nats.errors.Error):
            await self.subscription.unsubscribe()


class Channel:
    def __init__(self, credentials: AgentCredentials, key: PrivateKey) -> None:
        self._credentials = credentials
        self.name = credentials.name
        self.issuer = credentials.broker.issuer
        self.key = key
        self.bells = Bells()
        self.retry_budget = RetryBudget()
        self._copies = RetryBudget()
        self._repeats = Repeats(self._copies.take_now, _tells_to_wait)
        self._bundler = Bundler(self._ask_bundled)
        self._negotiating = 0
        self._subscribed: set[subjects.Bell] = set()
        self._bus: Bus | None = None
        self._pid = 0
        self.broker_keys = [PublicKey(text) for text in credentials.broker.keys]

    @property
    def is_open(self) -> bool:
        return self._bus is not None

    @property
    def is_inherited(self) -> bool:
        """Whether it was open when this process was forked. The socket and the tasks are then the
        parent's, and to touch them would hang here or disturb the parent."""
        return self._bus is not None and self._pid != os.getpid()

    def check_process(self) -> None:
        if self.is_inherited:
            problem = "the agent was connected before this process was forked: connect after it"
            raise InvalidInput(problem, code="forked")

    def spare(self) -> "Channel":
        """Another for the same agent, not yet open."""
        return Channel(self._credentials, self.key)

    async def open(self) -> None:
        name, bus = self.name, Bus(on_return=self.bells.ring_all)
        await bus.open(self._credentials.bus, name=name, inbox=subjects.inbox(name))
        self._bus, self._pid, self._subscribed = bus, os.getpid(), set()
        await self.subscribe_to("bell.handshake")

    async def close(self) -> None:
        bus, self._bus = self._bus, None
        self.bells.ring_all()
        await self._bundler.stop()
        if bus:
            await bus.shut()

    async def subscribe_to(self, *bells: subjects.Bell) -> None:
        """For as long as the channel is open."""
        for bell in set(bells) - self._subscribed:
            self._subscribed.add(bell)
            await self._subscribe(bell, partial(self._ring, bell))

    async def listen(
        self, topic: subjects.Push, kind: type[R], hear: Callable[[R], None], queue: str = ""
    ) -> Listening:
        async def receive(message: Msg) -> None:
            with contextlib.suppress(NoAnswer):
                if isinstance(news := self._read(message.data), kind):
                    hear(news)

        return Listening(await self._subscribe(topic, receive, queue))

    async def _ring(self, bell: subjects.Bell, message: Msg) -> None:
        self.bells.ring(bell, message.data.decode("latin-1"))

    async def _subscribe(
        self, topic: subjects.Topic, receive: Callable[[Msg], Awaitable[None]], queue: str = ""
    ) -> Subscription:
        """It outlasts a reconnection, and may be made during one."""
        try:
            return await self._opened().subscribe(
                subjects.to_agent(self.name, topic), queue, receive
            )
        except (OSError, nats.errors.Error) as error:
            raise NoAnswer(f"NATS is unreachable: {error}", code="bus_unavailable") from None

    async def ask(
        self,
        kind: type[Message],
        answer: type[R] | tuple[type[R], ...],
        timeout: float,
        **fields: Any,
    ) -> R:
        return await self.send(self.message(kind, timeout, fields), answer, timeout)

    async def send(
        self,
        message: Message,
        answer: type[R] | tuple[type[R], ...],
        timeout: float,
        headers: dict[str, str] | None = None,
    ) -> R:
        if type(message) is Negotiate:
            reply = await self._negotiate(message, timeout, headers)
        else:
            reply = await self._exchange(message, timeout, headers)
        if isinstance(reply, Failed):
            raise _error_of(reply)
        if not isinstance(reply, answer):
            raise NoAnswer("the reply is of the wrong type", code="bad_reply")
        return reply

    async def _negotiate(
        self, message: Negotiate, timeout: float, headers: dict[str, str] | None
    ) -> Reply:
        self.check_process()
        # A call that has the channel to itself waits for no other.
        may_share = self._negotiating and not headers and len(message.request) <= LARGEST_REQUEST
        self._negotiating += 1
        try:
            if may_share:
                end = time.monotonic() + timeout
                if reply := await self._bundler.ask(message, timeout):
                    return reply
                timeout = end - time.monotonic()
            return await self._exchange(message, timeout, headers)
        finally:
            self._negotiating -= 1

    async def _ask_bundled(self, messages: tuple[Raw, ...], timeout: float) -> Bundled:
        return await self.ask(Bundle, Bundled, timeout, messages=messages)

    async def _exchange(
        self, message: Message, timeout: float, headers: dict[str, str] | None
    ) -> Reply:
        bus, frame = self._connected(), self.key.frame("message", message)
        bus.check_size(frame, "the message")
        try:
            response = await bus.request(
                _subject(message),
                frame,
                timeout,
                headers=headers,
                repeats=self._repeats,
            )
        except nats.errors.NoRespondersError:
            raise NoAnswer("no worker is running", code="no_workers") from None
        except TimeoutError:
            raise NoAnswer("no worker answered in time", code="timeout") from None
        except (OSError, nats.errors.Error) as error:
            raise NoAnswer(f"NATS is unreachable: {error}", code="bus_unavailable") from None
        reply = self._read(response.data)
        # With one of two workers frozen, a call takes one repeat on average.
        self._copies.earn(2)
        if reply.nonce != message.nonce and not _is_flood_notice(reply):
            raise NoAnswer("the reply answers another message", code="bad_reply")
        return reply

    async def tell(self, kind: type[Message], headers: dict[str, str] | None = None) -> None:
        """Send a message that needs no answer and may be lost."""
        with contextlib.suppress(Error, OSError, nats.errors.Error):
            message = self.message(kind, 1, {})
            frame = self.key.frame("message", message)
            await self._connected().publish(_subject(message), frame, headers=headers)

    def _opened(self) -> Bus:
        self.check_process()
        if self._bus is None:
            problem = "the agent is not connected: use it inside `async with capneg.connect(…)`"
            raise InvalidInput(problem, code="not_connected")
        return self._bus

    def _connected(self) -> Bus:
        bus = self._opened()
        # Buffered until a reconnection, the message would only arrive too late.
        if not bus.is_connected:
            raise NoAnswer("the connection to NATS is down", code="bus_unavailable")
        return bus

    def message(self, kind: type[Message], timeout: float, fields: dict[str, Any]) -> Message:
        now = now_millis()
        return kind(
            v=VERSION,
            broker=self.issuer,
            agent=self.name,
            nonce=secrets.token_urlsafe(16),
            sent=now,
            deadline=now + int(timeout * 1000),
            **fields,
        )

    def _read(self, frame: bytes) -> Reply:
        if not any(key.has_signed("reply", frame) for key in self.broker_keys):
            raise NoAnswer("the reply is not signed by the broker", code="bad_reply")
        try:
            reply: Reply = _DECODER.decode(body_of(frame))
        except msgspec.DecodeError as error:
            raise NoAnswer(f"the reply cannot be read: {error}", code="bad_reply") from None
        return reply


def _subject(message: Message) -> str:
    return subjects.from_agent(message.agent, kind_of(message))


def _tells_to_wait(frame: bytes) -> bool:
    """For any negotiation of a bundle too. Inside a JSON string, the quotes would be escaped."""
    return any(f'"code":"{code}"'.encode() in frame for code in TOLD_TO_WAIT)


def _is_flood_notice(reply: Reply) -> bool:
    """A flooded worker sends everyone the same one. All that it can do is to make a caller wait."""
    return (
        isinstance(reply, Failed)
        and (reply.nonce, reply.error) == ("", "unavailable")
        and reply.code in TOLD_TO_WAIT
        and now_millis() <= reply.deadline + CLOCK_SKEW_SECONDS * 1000
    )


def _error_of(reply: Failed) -> Error:
    if reply.error == "unavailable":
        return Unavailable(reply.message, code=reply.code, retry_after=reply.retry_after or 1.0)
    if reply.error == "denied":
        return Denied(reply.message, code=reply.code)
    return InvalidInput(reply.message, code=reply.code, source=reply.source, field=reply.field)
