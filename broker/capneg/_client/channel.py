"""An agent's channel to the broker: requests and replies, and what the broker pushes."""

import asyncio
import contextlib
import itertools
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from functools import lru_cache, partial
from typing import Any, Final, TypeVar

import msgspec
import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.js.api import Header
from nats.protocol.parser import AUTHENTICATION_EXPIRED, AUTHORIZATION_VIOLATION

from capneg._client.clock import Clock, Moment, jumps
from capneg._client.identity import Identity
from capneg._client.retry import TOLD_TO_WAIT, NoAnswer, RetryBudget, hedged
from capneg._clock import now_millis
from capneg._nats import Bus, claims_of, may_call
from capneg._tasks import end
from capneg._threads import running_loop
from capneg_schemas import wire
from capneg_schemas.credentials import AgentCredentials
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable
from capneg_schemas.instances import address_of
from capneg_schemas.signing import MacKeys, PrivateKey, PublicKey, body_of
from capneg_schemas.wire import (
    CLOCK_SKEW_SECONDS,
    SIGNED_KINDS,
    VERSION,
    AnyPush,
    AnyReply,
    Failed,
    Message,
    Reply,
    kind_of,
)

_DECODER: Final = msgspec.json.Decoder(AnyReply | AnyPush)
_NO_RESPONDERS: Final = "503"
_NOTIFICATION_KEY_LENGTH: Final = 22
_LONG_BLOCK_SECONDS: Final = 4
"""NATS may drop a connection that has not answered its pings for longer."""
_RECONNECT_SECONDS: Final = 3
_RECONNECT_POLL_SECONDS: Final = 0.05

R = TypeVar("R", bound=Reply)


class _AgentBus(Bus):
    """NATS has only phrases for codes. All but a revocation may pass, as it refuses in the same
    words while it has the wrong accounts, or when it is another deployment's."""

    is_revoked = False

    async def _process_err(self, err_msg: str) -> None:
        self.is_revoked |= "authentication revoked" in err_msg
        if AUTHORIZATION_VIOLATION in err_msg:
            # nats-py would close for good.
            await self._process_op_err(nats.errors.AuthorizationError())
        else:
            await super()._process_err(err_msg)


class Channel:
    """It makes one attempt at each request. Callers add `with_retries`."""

    def __init__(self, credentials: AgentCredentials, key: PrivateKey) -> None:
        self.identity = Identity(credentials)
        self.name = credentials.name
        self.instance = credentials.instance
        self.address = address_of(self.name, self.instance)
        self.issuer = credentials.broker.issuer
        self.key = key
        self.notifications = Notifications()
        self.clock = Clock()
        self.retry_budget = RetryBudget()
        self.dialer: object = None
        """What makes the calls of the grants that came over it."""
        self._hedge_budget = RetryBudget()
        self._mac_keys_with = lru_cache(maxsize=1)(partial(key.mac_keys, "agent"))
        self._inbox = f"{wire.inbox(self.address)}.{secrets.token_urlsafe(16)}"
        self._serials = itertools.count()
        self._awaited: dict[str, asyncio.Queue[Msg | None]] = {}
        """By reply subject. A request's copies share one."""
        self._subscribed: set[wire.Notification] = set()
        self._bus: _AgentBus | None = None
        self._watching: asyncio.Task[None] | None = None
        self._ran = time.monotonic()
        self._unblocked = float("-inf")
        self._pid = 0
        self.loop: asyncio.AbstractEventLoop | None = None
        """The one that it was opened on."""

    @property
    def _credentials(self) -> AgentCredentials:
        return self.identity.credentials

    @property
    def broker_keys(self) -> list[PublicKey]:
        return self.identity.broker_keys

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
            problem = (
                "the agent was connected before this process was forked: "
                "connect after it, or use capneg.connect_sync"
            )
            raise InvalidInput(problem, code="forked")

    def check_loop(self) -> None:
        """Call it before all that needs the connection. On another loop, that would only hang."""
        self.check_process()
        if self._bus and self.loop and running_loop() is not self.loop:
            which = "has since been closed" if self.loop.is_closed() else "is not this one"
            problem = (
                f"the agent was connected on an event loop that {which}: use it on that loop "
                "alone, or use capneg.connect_sync, whose agent serves any thread"
            )
            raise InvalidInput(problem, code="wrong_loop")

    @property
    def blocked_for(self) -> float:
        """About the seconds since its event loop last ran. Any thread may read it."""
        return time.monotonic() - self._ran

    async def recover(self) -> None:
        """After a long block, wait until a connection that NATS dropped meanwhile is back.

        Until the loop has read of its end, it looks connected and loses what is sent.
        """
        self._note_running()
        while (since := time.monotonic() - self._unblocked) < _RECONNECT_SECONDS:
            if self._opened().is_connected and since >= _RECONNECT_POLL_SECONDS:
                return
            await asyncio.sleep(_RECONNECT_POLL_SECONDS)

    def _note_running(self) -> None:
        now = time.monotonic()
        if now - self._ran > _LONG_BLOCK_SECONDS:
            self._unblocked = now
        self._ran = now

    def unopened_copy(self) -> "Channel":
        copy = Channel(self._credentials, self.key)
        copy.identity = self.identity
        return copy

    async def open(self) -> None:
        name, bus = self.address, _AgentBus(on_return=self.notifications.wake_all)
        latest = (lambda: self._credentials.bus) if self._credentials.expires_at else None
        try:
            await bus.open(self._credentials.bus, name=name, inbox=wire.inbox(name), latest=latest)
        except asyncio.CancelledError:
            await bus.shut()
            raise
        self._bus, self._pid, self._subscribed = bus, os.getpid(), set()
        self.loop, self._ran = asyncio.get_running_loop(), time.monotonic()
        self._watching = asyncio.create_task(self._recover_from_jumps(bus))
        await self._subscribe(f"{self._inbox}.*", self._take_reply)
        await self.subscribe_to("bell.handshake")

    async def close(self) -> None:
        bus, self._bus = self._bus, None
        self.notifications.wake_all()
        await end(self._watching)
        if bus:
            await bus.shut()

    async def _recover_from_jumps(self, bus: Bus) -> None:
        """After a sleep, every timer is late, and the connection may be dead."""
        async for has_jumped in jumps():
            self._note_running()
            if has_jumped:
                self.notifications.wake_all()
                await bus.probe()

    async def subscribe_to(self, *topics: wire.Notification) -> None:
        """Pass these to `notifications`, for as long as the channel is open."""
        self.check_loop()
        for topic in set(topics) - self._subscribed:
            self._subscribed.add(topic)
            for address in self._addresses_for(topic):
                await self._subscribe(wire.to_agent(address, topic), partial(self._notify, topic))

    def _addresses_for(self, topic: wire.Notification) -> list[str]:
        """An instance also hears what concerns its whole agent, unless it is only a holder."""
        is_shared = self.instance and _may_hear(self._credentials.bus.jwt, self.name, topic)
        return [self.address, self.name] if is_shared else [self.address]

    async def listen(
        self, topic: wire.Push, kind: type[R], handle: Callable[[R], None], queue: str = ""
    ) -> "PushSubscription":
        """Call `handle` with each push of that kind that the broker has signed."""

        async def receive(message: Msg) -> None:
            with contextlib.suppress(NoAnswer):
                if isinstance(push := self._read_signed(message.data), kind):
                    handle(push)

        subject = wire.to_agent(self.name, topic)
        return PushSubscription(await self._subscribe(subject, receive, queue))

    async def _take_reply(self, message: Msg) -> None:
        if arrivals := self._awaited.get(message.subject):
            arrivals.put_nowait(message)

    async def _notify(self, topic: wire.Notification, message: Msg) -> None:
        self.notifications.wake(topic, message.data.decode("latin-1"))

    async def _subscribe(
        self, subject: str, receive: Callable[[Msg], Awaitable[None]], queue: str = ""
    ) -> Subscription:
        """A subscription outlasts a reconnection, and may be made during one."""
        try:
            return await self._opened().subscribe(subject, queue, receive)
        except (OSError, nats.errors.Error) as error:
            raise NoAnswer(f"NATS is unreachable: {error}", code="bus_unavailable") from None

    async def ask(
        self,
        kind: type[Message],
        answer: type[R] | tuple[type[R], ...],
        timeout: float,
        **fields: Any,
    ) -> R:
        """Send a message with these fields. A `Failed` reply is raised as its error."""
        return await self.send(self.message(kind, timeout, fields), answer, timeout)

    async def send(
        self,
        message: Message,
        answer: type[R] | tuple[type[R], ...],
        timeout: float,
        headers: dict[str, str] | None = None,
    ) -> R:
        sent = Moment()
        reply = await self._exchange(message, self._mac_keys_for(message), timeout, headers)
        if isinstance(reply, Failed):
            raise error_of(reply)
        if not isinstance(reply, answer):
            raise NoAnswer("the reply is of the wrong type", code="bad_reply")
        self.clock.confirm(sent)
        return reply

    def _mac_keys_for(self, message: Message) -> MacKeys | None:
        """None if it is signed. The broker's newest key is the last to be retired."""
        if kind_of(message) in SIGNED_KINDS:
            return None
        return self._mac_keys_with(self.identity.broker_keys[-1])

    def _frame(self, message: Message, keys: MacKeys | None) -> bytes:
        return keys.message.frame(message) if keys else self.key.frame("message", message)

    async def _exchange(
        self, message: Message, keys: MacKeys | None, timeout: float, headers: dict[str, str] | None
    ) -> Reply:
        await self.recover()
        bus, frame, began = self._connected(), self._frame(message, keys), time.monotonic()
        bus.check_size(frame, "the message")
        inbox = f"{self._inbox}.{next(self._serials)}"
        arrivals = self._awaited[inbox] = asyncio.Queue()
        try:
            reply = await hedged(
                partial(bus.publish, self._subject(message), frame, inbox, headers),
                arrivals,
                partial(self._read_reply, keys),
                timeout,
                may_hedge=lambda: bus.is_connected and self._hedge_budget.take(),
                is_refusal=_tells_to_wait,
            )
        except TimeoutError:
            raise NoAnswer("no worker answered in time", code="timeout") from None
        except (OSError, nats.errors.Error) as error:
            raise NoAnswer(f"NATS is unreachable: {error}", code="bus_unavailable") from None
        finally:
            del self._awaited[inbox]
        # With one of two workers frozen, a call takes one hedge on average.
        self._hedge_budget.earn(2)
        if reply.nonce != message.nonce and not _is_flood_notice(reply):
            raise NoAnswer("the reply answers another message", code="bad_reply")
        if keys and isinstance(reply, Failed) and reply.code == "unauthenticated":
            # The worker may lack that key of the broker's, and any worker can check a signature.
            return await self._exchange(message, None, began + timeout - time.monotonic(), headers)
        return reply

    async def tell(self, kind: type[Message], headers: dict[str, str] | None = None) -> None:
        """Send a message that needs no answer and may be lost."""
        with contextlib.suppress(Error, OSError, nats.errors.Error):
            message = self.message(kind, 1, {})
            frame = self._frame(message, self._mac_keys_for(message))
            await self._connected().publish(self._subject(message), frame, headers=headers)

    def bus_for_calls(self) -> Bus:
        """Raises `InvalidInput` if the credentials do not let the agent serve or call."""
        bus = self._opened()
        if not may_call(self._credentials.bus.jwt):
            problem = (
                f"{self.name}'s credentials were issued before calls over the bus, and NATS would "
                f"refuse those. Have the operator run `capneg reissue {self.name} --dir DIR`, "
                "which keeps its key and its grants, and connect with the rewritten file"
            )
            raise InvalidInput(problem, code="old_credentials")
        return bus

    def _opened(self) -> _AgentBus:
        self.check_loop()
        if self._bus is None:
            problem = "the agent is not connected: use it inside `async with capneg.connect(…)`"
            raise InvalidInput(problem, code="not_connected")
        return self._bus

    def _connected(self) -> Bus:
        bus = self._opened()
        if not bus.is_connected:
            raise self.why_disconnected()
        return bus

    def why_disconnected(self) -> Error:
        bus, ended = self._opened(), "it was removed, or its credentials were replaced"
        if bus.is_revoked:
            problem = f"NATS no longer admits {self.address}: {ended}"
            return InvalidInput(problem, code="unauthenticated")
        cause = str(bus.last_error).lower()
        if AUTHORIZATION_VIOLATION not in cause and AUTHENTICATION_EXPIRED not in cause:
            return NoAnswer("the connection to NATS is down", code="bus_unavailable")
        if (expires_at := self._credentials.expires_at) and expires_at <= time.time():
            problem = f"the credentials of {self.address} have expired, and were not renewed"
            return NoAnswer(problem, code="credentials_expired")
        problem = f"NATS refuses {self.address}: {ended}, or this is not its broker's NATS"
        return NoAnswer(problem, code="bus_unavailable")

    def message(self, kind: type[Message], timeout: float, fields: dict[str, Any]) -> Message:
        now = now_millis()
        return kind(
            v=VERSION,
            broker=self.issuer,
            agent=self.name,
            instance=self.instance,
            nonce=secrets.token_urlsafe(16),
            sent=now,
            deadline=now + int(timeout * 1000),
            **fields,
        )

    def _subject(self, message: Message) -> str:
        return wire.from_agent(self.address, kind_of(message))

    def _read_reply(self, keys: MacKeys | None, response: Msg) -> Reply:
        """A worker that has not authenticated the message signs its reply."""
        if keys and keys.reply.has_made(response.data):
            return _decode(response.data)
        if response.headers and response.headers.get(Header.STATUS) == _NO_RESPONDERS:
            raise NoAnswer("no worker is running", code="no_workers")
        return self._read_signed(response.data)

    def _read_signed(self, frame: bytes) -> Reply:
        if not any(key.has_signed("reply", frame) for key in self.broker_keys):
            self.identity.is_doubted = True
            raise NoAnswer("the reply is not signed by the broker", code="bad_reply")
        return _decode(frame)


class PushSubscription:
    def __init__(self, subscription: Subscription) -> None:
        self._subscription = subscription

    async def stop(self) -> None:
        with contextlib.suppress(OSError, nats.errors.Error):
            await self._subscription.unsubscribe()


class Notifications:
    """Wakes the tasks that wait for news from the broker.

    A notification is unsigned and may be lost. It only ends a wait early: each task also polls.
    """

    def __init__(self) -> None:
        self._waiting: dict[tuple[wire.Notification | None, str], set[asyncio.Event]] = defaultdict(
            set
        )

    @contextlib.contextmanager
    def watch(self, *topics: wire.Notification, about: str = "") -> Iterator[asyncio.Event]:
        """Yields an event that these topics set, as do reconnecting, a clock's jump and closing."""
        wake = asyncio.Event()
        keys = [(topic, about[:_NOTIFICATION_KEY_LENGTH]) for topic in topics or [None]]
        for key in keys:
            self._waiting[key].add(wake)
        try:
            yield wake
        finally:
            for key in keys:
                self._waiting[key].discard(wake)
                if not self._waiting[key]:
                    del self._waiting[key]

    def wake(self, topic: wire.Notification, about: str) -> None:
        for event in self._waiting.get((topic, about[:_NOTIFICATION_KEY_LENGTH]), ()):
            event.set()

    def wake_all(self) -> None:
        for events in self._waiting.values():
            for event in events:
                event.set()


def _decode(frame: bytes) -> Reply:
    try:
        reply: Reply = _DECODER.decode(body_of(frame))
    except msgspec.DecodeError as error:
        raise NoAnswer(f"the reply cannot be read: {error}", code="bad_reply") from None
    return reply


def _may_hear(jwt: str, agent: str, topic: wire.Topic) -> bool:
    allowed = claims_of(jwt)["nats"]["sub"]["allow"]
    return f"capneg.*.to.{agent}.{topic}" in allowed


def _tells_to_wait(reply: Reply) -> bool:
    return isinstance(reply, Failed) and reply.code in TOLD_TO_WAIT


def _is_flood_notice(reply: Reply) -> bool:
    """A flooded worker sends every caller the same signed refusal, with no nonce.

    That is safe to accept, as it can only make a caller wait.
    """
    return (
        isinstance(reply, Failed)
        and (reply.nonce, reply.error) == ("", "unavailable")
        and reply.code in TOLD_TO_WAIT
        and now_millis() <= reply.deadline + CLOCK_SKEW_SECONDS * 1000
    )


def error_of(reply: Failed) -> Error:
    if reply.error == "unavailable":
        return Unavailable(reply.message, code=reply.code, retry_after=reply.retry_after or 1.0)
    if reply.error == "denied":
        return Denied(
            reply.message, code=reply.code, id=reply.confirmation_id, retry_after=reply.retry_after
        )
    return InvalidInput(reply.message, code=reply.code, source=reply.source, field=reply.field)
