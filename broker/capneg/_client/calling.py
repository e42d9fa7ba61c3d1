"""A holder's side of a call: find the provider's replicas, choose one, and wait for its answer.

A call is sent again only if NATS bounced it, or the replica said that it did not start.
"""

import asyncio
import contextlib
import itertools
import json
import math
import random
import time
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, Protocol

import msgspec
from cachetools import FIFOCache
from msgspec import Raw

from capneg._client.channel import Channel
from capneg._client.misses import send_miss
from capneg._client.sessions import (
    KeyExchange,
    Peer,
    Session,
    Switchboard,
    json_form,
    new_id,
    to_json,
)
from capneg._client.tracing import Trace
from capneg._clock import now_millis
from capneg_schemas.encoding import UNREADABLE, digest
from capneg_schemas.errors import CallFailed, Denied, Error, InvalidInput, Unavailable
from capneg_schemas.frames import (
    MAX_OPEN_CALLS,
    MAX_REPLICAS,
    STREAM_WINDOW,
    Call,
    Cancel,
    Credit,
    Failure,
    Frame,
    Hello,
    Item,
    Leaving,
    Ping,
    Renew,
    Result,
    Voucher,
    Welcome,
    call_subject,
)
from capneg_schemas.signing import PrivateKey, PublicKey, body_of
from capneg_schemas.wire import MAX_TIMEOUT_SECONDS, VERSION

_VOUCHER_SECONDS: Final = 300
"""How long before a grant was issued the broker may have vouched for its provider's key."""
_HELLO_SECONDS: Final = (0.01, 0.5, 5.0)
"""Between hellos: at first, at most while a call finds no replica, and at most otherwise."""
_OTHER_REPLICAS_SECONDS: Final = 1.0
"""How long a call that each known replica lacks the tool for waits for another to answer."""
_GATHERING_SECONDS: Final = 0.005
_BUSY_SECONDS: Final = 0.2
_RENEWAL_SECONDS: Final = 3.0
_IDLE_SECONDS: Final = 300
_MOST_WAITING: Final = 100_000
_MOST_HELLOS: Final = 16
_LONGEST_TOOL: Final = 1024
_ROOM_FOR_THE_REST: Final = 2048
_LONGEST_SECONDS: Final = 10**9
_AT_THIS_REPLICA: Final = ("tool_changed", "not_served", "unconfirmed", "closed")
_FOR_THIS_GRANT: Final = ("revoked", "expired", "tool_changed")


@dataclass(frozen=True)
class Tool:
    """A granted tool, as a replica serves it. `digest` is of its definition before narrowing."""

    name: str
    description: str
    input_schema: dict[str, Any] = field(repr=False)
    digest: str = field(repr=False)
    streams: bool


class Ticket(NamedTuple):
    """What a call needs of a grant."""

    grant_id: str
    provider: str
    token: str
    issued_at: int
    expires_at: int
    key: PrivateKey


class Renewals(Protocol):
    """The later grants of a lease."""

    def latest(self) -> Ticket | None: ...

    async def after(self, ticket: Ticket) -> Ticket: ...


def dialer_of(channel: Channel | None) -> "Dialer":
    if channel is None:
        problem = "a copy of a grant has no connection: use `await agent.accept(grant.token)`"
        raise InvalidInput(problem, code="not_connected")
    bus = channel.bus_for_calls()
    if not isinstance(dialer := channel.dialer, Dialer):
        raise InvalidInput("the agent is closing", code="not_connected")
    dialer.board = dialer.board or Switchboard(bus, channel.name)
    return dialer


class Dialer:
    """Makes the calls of one connected agent. `patience` is how long it looks for a replica."""

    def __init__(self, channel: Channel, patience: float) -> None:
        self.board: Switchboard | None = None
        self._channel = channel
        self._patience = patience
        self._links: dict[tuple[str, str], _Link] = {}
        channel.dialer = self

    async def close(self) -> None:
        self._channel.dialer = None
        if self.board:
            await self.board.stop()

    async def call(self, ticket: Ticket, order: "Order") -> Any:
        answers = self.answers(ticket, order)
        # To its end, which is cheaper than closing it.
        (result,) = [each async for each in answers]
        return result

    async def tools(self, ticket: Ticket, timeout: float | None) -> list[Tool]:
        order = Order(None, None, self._patience if timeout is None else timeout)
        try:
            return msgspec.convert(await self.call(ticket, order), list[Tool])
        except msgspec.ValidationError as error:
            raise _unreadable(ticket.provider, error) from None

    async def answers(self, ticket: Ticket, order: "Order") -> AsyncGenerator[Any, None]:
        """A stream's items, or else the one result."""
        call = None
        trace = Trace(self._channel.name, ticket.provider)
        try:
            with trace.step(f"call {order.tool}" if order.tool else "tools") as order.trace:
                trace.note({"capneg.grant.id": ticket.grant_id})
                call, answer = await self._start(ticket, order)
                while isinstance(answer, Item):
                    yield _value(ticket.provider, answer)
                    answer = await call.next()
                if isinstance(answer, Failure):
                    raise _error_of(answer)
                if not order.streams:
                    yield _value(ticket.provider, answer)
        except Error as error:
            self._failed(call.ticket if call else ticket, order, error)
            raise
        finally:
            if call:
                await call.cancel()

    def _failed(self, ticket: Ticket, order: "Order", error: Error) -> None:
        """Every call that fails passes here, once."""
        about = self._channel, ticket.grant_id, ticket.provider
        if order.tool and error.code == "not_served":
            send_miss(*about, f"tool:{order.tool}", "not_served")
        elif order.tool and error.code == "no_replica":
            # A caller's own hurry says nothing about the provider.
            has_waited = (order.timeout or math.inf) >= self._patience
            send_miss(*about, f"tool:{order.tool}", "unreachable" if has_waited else "waiting")

    async def _start(self, ticket: Ticket, order: "Order") -> tuple["_Call", "_Answer"]:
        """Send it until a replica takes it. Returns the first answer."""
        await self._channel.recover()
        link = await self._link(ticket)
        order.check_size(link.board.largest_frame - len(ticket.token) - _ROOM_FOR_THE_REST)
        patience = min(order.timeout or self._patience, MAX_TIMEOUT_SECONDS)
        search, resent = _Search(time.monotonic() + patience), 0
        while True:
            session = await link.choose(ticket, order, search)
            if session is None:
                later = await self._later_ticket(ticket, order, search.refusal)
                if later is None:
                    raise self._nobody(ticket, search.refusal)
                ticket, search = later, _Search(time.monotonic() + patience)
                continue
            call = _Call(session, ticket, order)
            try:
                await call.send()
                answer = await call.next()
            except BaseException:
                await call.cancel()
                raise
            if not isinstance(answer, Failure) or answer.started:
                return call, answer
            if answer.code == "busy":
                search.refusal = answer
                await asyncio.sleep(random.uniform(0, _BUSY_SECONDS))
            elif answer.code in _AT_THIS_REPLICA:
                search.pass_over(session, answer)
                session.doubts[ticket.grant_id, order.tool] = None
            elif answer.code in ("no_replica", "closing") and resent < 2 * MAX_REPLICAS:
                resent, search.until = resent + 1, time.monotonic() + patience
            elif later := await self._later_ticket(ticket, order, answer):
                ticket = later
            else:
                return call, answer

    async def _later_ticket(
        self, ticket: Ticket, order: "Order", refusal: Failure | None
    ) -> Ticket | None:
        """A provider can hear of a change before the lease does, which then renews at once."""
        if order.renewals and refusal and refusal.code in _FOR_THIS_GRANT and order.may_renew:
            order.may_renew = False
            with contextlib.suppress(Error, TimeoutError):
                async with asyncio.timeout(min(_RENEWAL_SECONDS, order.left)):
                    return await order.renewals.after(ticket)
        return None

    def _nobody(self, ticket: Ticket, refusal: Failure | None) -> Error:
        if refusal:
            return _error_of(refusal)
        if self._channel.clock.latest() >= ticket.expires_at:
            return Denied("the grant has expired", code="expired")
        if not (self.board and self.board.bus.is_connected):
            return Unavailable("the connection to NATS is down", code="bus_unavailable")
        problem = f"no replica of {ticket.provider} answers calls: it must run `agent.serve(…)`"
        return Unavailable(problem, code="no_replica")

    async def _link(self, ticket: Ticket) -> "_Link":
        assert self.board
        key = ticket.provider, ticket.key.public.text
        if (link := self._links.get(key)) is None or link not in self.board.peers:
            self._links = {k: each for k, each in self._links.items() if each in self.board.peers}
            link = self._links[key] = _Link(self.board, self._channel, ticket)
            await self.board.start()
            await link.open()
        return link


class Order:
    """What the program asked for, checked. With no `tool`, that is the list of tools."""

    def __init__(
        self,
        tool: str | None,
        arguments: Mapping[str, Any] | None,
        timeout: float | None,
        wait: float = 0,
        *,
        streams: bool = False,
        renewals: Renewals | None = None,
    ) -> None:
        if timeout is not None and not (_is_seconds(timeout) and timeout > 0):
            raise InvalidInput("must be a number of seconds above 0", field="timeout")
        if not _is_seconds(wait):
            raise InvalidInput("must be a number of seconds from 0 up", field="wait")
        if not (arguments is None or isinstance(arguments, (dict, Mapping))):
            raise InvalidInput("expected a mapping of names to values", field="arguments")
        try:
            self.arguments = to_json(given := dict(arguments or {}))
            if b"null" in self.arguments:
                # msgspec writes null for an infinity or a NaN, and null often means "no limit".
                json.dumps(
                    msgspec.to_builtins(given, enc_hook=json_form), allow_nan=False, default=str
                )
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InvalidInput(f"cannot be sent as JSON: {error}", field="arguments") from None
        self.tool = tool
        self.timeout = timeout and min(timeout, _LONGEST_SECONDS)
        self.wait = min(wait, _LONGEST_SECONDS)
        self.streams = streams
        self.renewals = renewals
        self.may_renew = True
        self.trace: dict[str, str] = {}
        self._deadline = time.monotonic() + (self.timeout or math.inf)

    @property
    def left(self) -> float:
        return max(0, self._deadline - time.monotonic())

    def check_size(self, most: int) -> None:
        if (size := len(self.arguments) + len(to_json(self.tool))) > most:
            problem = f"they take {size:,} bytes, but NATS has room for {most:,}"
            raise InvalidInput(problem, field="arguments", code="too_large")


def tool_name(tool: object) -> str:
    if not (isinstance(tool, str) and 0 < len(tool) <= _LONGEST_TOOL and tool.isprintable()):
        raise InvalidInput("expected the name of a tool", field="tool")
    return str.__str__(tool)


def _is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value >= 0


_Answer = Item | Result | Failure


@dataclass
class _Search:
    """One call's search for a replica that takes it."""

    until: float
    began: float = field(default_factory=time.monotonic)
    passed_over: set[str] = field(default_factory=set)
    refusal: Failure | None = None

    def pass_over(self, session: "_Session", refusal: Failure) -> None:
        self.passed_over.add(session.replica)
        self.until = min(self.until, time.monotonic() + _OTHER_REPLICAS_SECONDS)
        # That one replica lacks a tool does not show that the provider does.
        if self.refusal is None or refusal.code != "not_served":
            self.refusal = refusal


class _Link(Peer):
    """The sessions with one provider's replicas, under one of the holder's keys."""

    sessions: set["_Session"]  # type: ignore[assignment]

    def __init__(self, board: Switchboard, channel: Channel, ticket: Ticket) -> None:
        self._id = new_id()
        super().__init__(board, ticket.provider, f"welcome.{self._id}")
        self._channel = channel
        self._key = ticket.key
        self._hellos: FIFOCache[str, tuple[KeyExchange, set[str]]] = FIFOCache(_MOST_HELLOS)
        """By digest, each with the keys that have answered it, as none may count twice."""
        self._greeted_at = -math.inf
        self._pause = _HELLO_SECONDS[0]
        self._used_at = time.monotonic()
        self._waiting: dict[asyncio.Future[None], None] = {}
        self._turns = itertools.count(1)

    async def choose(self, ticket: Ticket, order: Order, search: _Search) -> "_Session | None":
        """The replica with the fewest of this caller's calls. None once the search is over."""
        while True:
            self._used_at = now = time.monotonic()
            if self not in self.board.peers:
                raise Unavailable("the agent is closed", code="closed")
            usable = self._usable(ticket, search)
            _, hurried, relaxed = _HELLO_SECONDS
            if now >= self._greeted_at + min(self._pause, relaxed if usable else hurried):
                self._greeted_at, self._pause = now, min(2 * self._pause, relaxed)
                await self._greet()
            if free := [each for each in usable if len(each.calls) < MAX_OPEN_CALLS]:
                if search.refusal and search.refusal.code == "busy" and now >= search.until:
                    return None
                doubted = ticket.grant_id, order.tool
                best = min(
                    free, key=lambda s: (s.is_overdue, doubted in s.doubts, len(s.calls), s.turn)
                )
                best.turn = next(self._turns)
                return best
            if usable:
                if not order.left:
                    raise _timed_out(self.name, "before the call was sent")
                search.until = max(search.until, now + _OTHER_REPLICAS_SECONDS)
                await self._wait(order.left)
            elif (
                now >= search.until
                or not order.left
                or self._channel.clock.latest() >= ticket.expires_at
            ):
                return None
            else:
                if now > search.began + hurried and not search.refusal:
                    send_miss(self._channel, ticket.grant_id, self.name, None, "waiting")
                await self._wait(min(search.until - now, order.left, self._pause, hurried))
                # Or every short program would call the replica that answers hellos fastest.
                await asyncio.sleep(_GATHERING_SECONDS)

    def wake(self, *, everyone: bool = False) -> None:
        for waiter in list(self._waiting) if everyone else itertools.islice(self._waiting, 1):
            del self._waiting[waiter]
            if not waiter.done():
                waiter.set_result(None)
            if not everyone:
                return

    def lost(self) -> None:
        """A replica has gone, and its successor may be there already."""
        self._pause = _HELLO_SECONDS[0]
        self.wake(everyone=True)

    async def greeted(self, data: bytes) -> None:
        welcome = msgspec.json.decode(body_of(data), type=Welcome)
        if welcome.hello not in self._hellos or len(self.sessions) >= 2 * MAX_REPLICAS:
            return
        exchange, answered = self._hellos[welcome.hello]
        signed = welcome.voucher.encode()
        voucher = msgspec.json.decode(body_of(signed), type=Voucher)
        if (
            (voucher.broker, voucher.agent) == (self._channel.issuer, self.name)
            and self.handshakes.take()
            and any(key.has_signed("voucher", signed) for key in self._channel.broker_keys)
            and PublicKey(voucher.key).has_signed("welcome", data)
            and welcome.exchange_key not in answered
            and len(answered) < 4 * MAX_REPLICAS
        ):
            answered.add(welcome.exchange_key)
            known = self._known()
            session = _Session(self, exchange.as_caller(welcome.exchange_key), welcome, voucher)
            await session.open()
            if welcome.replica in known or len(known) >= MAX_REPLICAS:
                await session.leave("it is not needed")
            self.wake(everyone=True)

    async def tick(self) -> None:
        await super().tick()
        self.wake()  # In case the call that was woken last had been cancelled.
        if any(each.is_busy for each in self.sessions):
            self._used_at = time.monotonic()
        elif time.monotonic() > self._used_at + _IDLE_SECONDS:
            await self.close()

    async def close(self) -> None:
        await super().close()
        self.wake(everyone=True)

    def _usable(self, ticket: Ticket, search: _Search) -> list["_Session"]:
        for each in self.sessions:
            if each.vouched_at < ticket.issued_at - _VOUCHER_SECONDS or each.may_have_gap:
                each.is_retired = True
        return [s for s in self.sessions if not (s.is_retired or s.replica in search.passed_over)]

    def _known(self) -> set[str]:
        return {each.replica for each in self.sessions if not each.is_retired}

    async def _greet(self) -> None:
        if len(known := self._known()) >= MAX_REPLICAS:
            return
        exchange = KeyExchange()
        hello = Hello(
            v=VERSION,
            broker=self._channel.issuer,
            holder=self.board.name,
            provider=self.name,
            key=self._key.public.text,
            exchange_key=exchange.public,
            link=self._id,
            known=tuple(known),
        )
        frame = self._key.frame("hello", hello)
        self._hellos[digest(frame)] = exchange, set()
        await self.board.publish(call_subject(self.name, self.board.name, "hello"), frame)

    async def _wait(self, seconds: float) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            raise Unavailable(f"too many calls wait for {self.name}", code="busy")
        waiter = asyncio.get_running_loop().create_future()
        self._waiting[waiter] = None
        try:
            await asyncio.wait([waiter], timeout=None if seconds == math.inf else seconds)
        finally:
            self._waiting.pop(waiter, None)


class _Session(Session):
    def __init__(
        self, link: _Link, keys: tuple[bytes, bytes], welcome: Welcome, voucher: Voucher
    ) -> None:
        super().__init__(link, keys, (f"{welcome.session}.caller", f"{welcome.session}.replica"))
        self.link = link
        self.replica = welcome.replica
        self.vouched_at = voucher.time / 1000
        self.calls: dict[int, _Call] = {}
        """By the number of the frame that carried each."""
        self.doubts: FIFOCache[tuple[str, str | None], None] = FIFOCache(64)
        """The grants and tools that it has turned away, for which others are tried first."""
        self.turn = -1 / (1 + welcome.calls + random.random())
        """When it was last chosen. Of those that never were, the least busy comes first."""
        self.is_retired = False
        """It gets no new call."""

    @property
    def is_busy(self) -> bool:
        return bool(self.calls)

    async def receive(self, frame: Frame, size: int) -> bool:
        if isinstance(frame, (Item, Result, Failure)) and (call := self.calls.get(frame.id)):
            if call.take(frame):
                await self._leave_if_done()
                return True
            await self.leave("it sent more than it had credit for")
        elif isinstance(frame, Leaving):
            self._retire()
            await self._leave_if_done()
        return False

    async def bounced(self, number: int) -> None:
        """Bounces come in order. So once a later ping's is here, the calls that remain arrived."""
        self._retire()
        if call := self.calls.get(number):
            call.take(_not_sent(number))
            if self.calls and not any(later > number for later in self.calls):
                await self.send(Ping())
            return
        for earlier in [each for sent, each in self.calls.items() if sent < number]:
            earlier.take(self._lost(earlier, "it has gone"))

    def ended(self, cause: str) -> None:
        if not self.is_retired:
            self._retire()
        for call in list(self.calls.values()):
            call.take(self._lost(call, cause))

    async def tick(self) -> None:
        await super().tick()
        for call in list(self.calls.values()):
            await call.renew()
        await self._leave_if_done()

    async def _leave_if_done(self) -> None:
        if self.is_retired and not self.calls:
            await self.leave("it is not needed")

    def _retire(self) -> None:
        self.is_retired = True
        self.link.lost()

    def _lost(self, call: "_Call", cause: str) -> Failure:
        problem = f"the replica of {self.peer.name} was lost, and the call may have run: {cause}"
        return Failure(call.id, "unavailable", "replica_lost", problem, started=True)


class _Call:
    """One sending of an order."""

    def __init__(self, session: _Session, ticket: Ticket, order: Order) -> None:
        self.id = session.sent + 1
        self.ticket = ticket
        self._session = session
        self._order = order
        self._answers: deque[_Answer] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._credit = STREAM_WINDOW if order.streams else 0
        self._taken = 0

    async def send(self) -> None:
        order, session = self._order, self._session
        seconds = order.timeout and order.left
        if seconds == 0:
            raise _timed_out(self.ticket.provider, "before the call was sent")
        call = Call(
            self.id,
            self.ticket.token,
            order.tool,
            Raw(order.arguments),
            order.streams,
            order.renewals is not None,
            order.wait,
            seconds,
            now_millis() + int(seconds * 1000) if seconds else None,
            order.trace,
        )
        session.expect_answer()
        if await session.send(call):
            session.calls[self.id] = self
        else:
            self._answers.append(_not_sent(self.id))

    def take(self, answer: _Answer) -> bool:
        if isinstance(answer, Item):
            if self._credit <= 0:
                return False
            self._credit -= answer.cost
        else:
            self._forget()
            if isinstance(answer, Failure) and answer.code == "revoked":
                self._answers.clear()
        self._answers.append(answer)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        return True

    async def next(self) -> _Answer:
        if self._taken >= STREAM_WINDOW // 2 and self.id in self._session.calls:
            amount, self._taken = self._taken, 0
            self._credit += amount
            await self._session.send(Credit(self.id, amount))
        if not self._answers:
            self._waiter = asyncio.get_running_loop().create_future()
            try:
                async with asyncio.timeout(self._order.timeout and self._order.left):
                    await self._waiter
            except TimeoutError:
                if not self._answers:
                    raise _timed_out(self.ticket.provider, "and the call may have run") from None
        if isinstance(answer := self._answers.popleft(), Item):
            self._taken += answer.cost
        return answer

    async def renew(self) -> None:
        latest = self._order.renewals and self._order.renewals.latest()
        if latest and latest.grant_id != self.ticket.grant_id:
            self.ticket = latest
            await self._session.send(Renew(self.id, latest.token))

    async def cancel(self) -> None:
        """It does nothing to one that has ended."""
        if self._forget():
            await self._session.send(Cancel(self.id))

    def _forget(self) -> bool:
        if self._session.calls.pop(self.id, None) is None:
            return False
        self._session.link.wake()
        return True


def _not_sent(number: int) -> Failure:
    return Failure(number, "unavailable", "no_replica", "it did not arrive", started=False)


def _timed_out(provider: str, when: str) -> Unavailable:
    return Unavailable(f"the time for {provider}'s answer ran out, {when}", code="timeout")


def _unreadable(provider: str, error: Exception) -> Unavailable:
    return Unavailable(f"{provider}'s answer cannot be read: {error}", code="bad_reply")


def _value(provider: str, answer: Item | Result) -> Any:
    try:
        return msgspec.json.decode(answer.value)
    except UNREADABLE as error:
        raise _unreadable(provider, error) from None


def _error_of(failure: Failure) -> Error:
    message, code, retry_after = failure.message, failure.code, failure.retry_after
    match failure.error:
        case "denied":
            return Denied(message, code=code, id=failure.confirmation_id, retry_after=retry_after)
        case "invalid":
            return InvalidInput(message, code=code)
        case "failed":
            return CallFailed(message, code=code)
        case "unavailable":
            return Unavailable(message, code=code, retry_after=retry_after or 1.0)
