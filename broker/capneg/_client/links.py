"""A holder's sessions with one provider: find its replicas, choose one, and carry a call's frames.

A call's arguments go only to a replica that was heard a moment ago. So a call waits for one that is
blocked or frozen without being sent, and is free to go to another.
"""

import asyncio
import itertools
import math
import random
import time
from collections import deque
from collections.abc import Iterable
from typing import Final

import msgspec
from cachetools import FIFOCache
from msgspec import Raw

from capneg._client.channel import Channel
from capneg._client.grant_monitor import GrantMonitor
from capneg._client.misses import send_miss
from capneg._client.orders import Order, Ticket
from capneg._client.sessions import (
    DEAD_SECONDS,
    TICK_SECONDS,
    KeyExchange,
    Peer,
    Session,
    Switchboard,
    new_id,
)
from capneg._clock import now_millis
from capneg_schemas.encoding import digest
from capneg_schemas.errors import Denied, Unavailable
from capneg_schemas.frames import (
    MAX_OPEN_CALLS,
    MAX_REPLICAS,
    MAX_UNRESERVED_BYTES,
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
    Ready,
    Renew,
    Reserve,
    Result,
    Voucher,
    Welcome,
    call_subject,
)
from capneg_schemas.signing import PublicKey, body_of
from capneg_schemas.wire import VERSION

_VOUCHER_SECONDS: Final = 300
"""How long before a grant was issued the broker may have vouched for its provider's key."""
_HELLO_SECONDS: Final = (0.01, 0.5, 5.0)
"""Between hellos: at first, at most while a call finds no replica, and at most otherwise."""
_OTHER_REPLICAS_SECONDS: Final = 1.0
"""How long a call that each known replica lacks the tool for waits for another to answer."""
_GATHERING_SECONDS: Final = 0.005
RENEWAL_SECONDS: Final = 3.0
_IDLE_SECONDS: Final = 300
_MOST_WAITING: Final = 100_000
_MOST_HELLOS: Final = 16
_MOST_CANCELLED: Final = 8 * MAX_OPEN_CALLS

Answer = Item | Result | Failure


class Search:
    """One call's search for a replica that takes it, until `patience` brings no sign of one."""

    def __init__(self, ticket: Ticket, patience: float) -> None:
        self.ticket = ticket
        self.refused_grants = 0
        self.began = time.monotonic()
        self.until = self.began + patience
        self.passed_over: set[str] = set()
        self.refusal: Failure | None = None
        self._patience = patience

    def follow(self, ticket: Ticket) -> None:
        """What was refused under one of a lease's grants may be taken under the next."""
        if ticket.grant_id != self.ticket.grant_id:
            self.ticket, self.passed_over, self.refusal = ticket, set(), None

    def prolong(self) -> None:
        seconds = _OTHER_REPLICAS_SECONDS if self.refusal else self._patience
        self.until = max(self.until, time.monotonic() + seconds)

    def pass_over(self, session: "_Session", refusal: Failure) -> None:
        self.passed_over.add(session.replica)
        self.until = min(self.until, time.monotonic() + _OTHER_REPLICAS_SECONDS)
        # That one replica lacks a tool does not show that the provider does.
        if self.refusal is None or refusal.code != "not_served":
            self.refusal = refusal


class Link(Peer):
    """The sessions with one provider's replicas, under one of the holder's keys."""

    sessions: set["_Session"]  # type: ignore[assignment]

    def __init__(self, board: Switchboard, channel: Channel, ticket: Ticket) -> None:
        self._id = new_id()
        super().__init__(board, ticket.provider, f"welcome.{self._id}")
        self._channel = channel
        self._key = ticket.key
        self.monitor = GrantMonitor(
            channel, lambda: {each.key for each in self.sessions}, self.wake_everyone
        )
        self._last_ticket = ticket
        self._greetings = self._last_bounced = 0
        self._hellos: FIFOCache[str, tuple[KeyExchange, set[str]]] = FIFOCache(_MOST_HELLOS)
        """By digest, each with the keys that have answered it, as none may count twice."""
        self._greeted_at = -math.inf
        self._pause = _HELLO_SECONDS[0]
        self._used_at = time.monotonic()
        self._waiting: dict[asyncio.Future[None], Search] = {}
        self._turns = itertools.count(1)

    async def choose(self, order: Order, search: Search) -> "_Session | None":
        """The replica with the fewest of this caller's calls. None once the search is over.

        A call may have been woken for a free place. Unless it takes that, it wakes the next.
        """
        chosen = None
        try:
            chosen = await self._choose(order, search)
        finally:
            if chosen is None:
                self.wake()
        return chosen

    async def _choose(self, order: Order, search: Search) -> "_Session | None":
        while True:
            if order.renewals:
                search.follow(order.renewals.latest() or await self._wait_out_gap(order))
            ticket = search.ticket
            self._used_at, self._last_ticket = time.monotonic(), ticket
            if self not in self.board.peers:
                raise Unavailable("the agent is closed", code="closed")
            if ending := self.monitor.ending(ticket):
                search.refusal = _refusal(0, ending, started=False)
                return None
            usable = self._usable(ticket, search)
            heard = await self._call_out(usable)
            if free := [each for each in heard if each.has_room]:
                doubted = ticket.grant_id, order.tool
                best = min(free, key=lambda s: (doubted in s.doubts, len(s.calls), s.turn))
                if not self.monitor.is_current(ticket, best.key):
                    self.wake()
                    await self.monitor.wait(ticket, order.left)
                elif doubt := self.monitor.doubt(ticket, best.key, order.tool):
                    search.pass_over(best, _refusal(0, doubt, started=False))
                    self.wake()
                else:
                    best.turn = next(self._turns)
                    return best
            elif heard:
                await self._wait(search, order.left)
            elif not usable and self._is_over(ticket, order, search):
                return None
            else:
                await self._wait_for_replicas(ticket, order, search, len(usable))
            if usable:
                if not order.left:
                    raise timed_out(self.name, "before the call was sent")
                search.prolong()

    async def _wait_out_gap(self, order: Order) -> Ticket:
        """Nothing is sent while a lease has no grant, and calls under other grants go first."""
        assert order.renewals
        self.wake()
        return await order.renewals.current(order)

    async def _wait_for_replicas(
        self, ticket: Ticket, order: Order, search: Search, known: int
    ) -> None:
        if self._used_at > search.began + _HELLO_SECONDS[1] and not search.refusal:
            # It wakes a provider that has left a standing offer.
            send_miss(self._channel, ticket.grant_id, self.name, None, "waiting")
        await self._wait(search, min(order.left, self._pause, TICK_SECONDS))
        # Or every short program would call the replica that answers fastest.
        if known != 1:
            await asyncio.sleep(_GATHERING_SECONDS)

    async def _call_out(self, usable: list["_Session"]) -> list["_Session"]:
        """Ping the quiet ones, and look for more replicas if it is time. Returns those heard."""
        heard = [each for each in usable if not each.is_quiet]
        if len(heard) < len(usable):
            for each in usable:
                await each.rouse()
        _, hurried, relaxed = _HELLO_SECONDS
        is_short = not heard and all(each.is_overdue for each in usable)
        if self._used_at >= self._greeted_at + min(self._pause, hurried if is_short else relaxed):
            self._greeted_at, self._pause = self._used_at, min(2 * self._pause, relaxed)
            await self._greet()
        return heard

    def _is_over(self, ticket: Ticket, order: Order, search: Search) -> bool:
        now = time.monotonic()
        # NATS did not bounce the hello before last: a replica is there, and its loop is blocked.
        is_there = self._last_bounced < self._greetings - 1
        if is_there and not search.refusal and now < search.began + DEAD_SECONDS:
            search.prolong()
        is_expired = self._channel.clock.latest() >= ticket.expires_at
        return now >= search.until or not order.left or is_expired

    async def bounced(self, number: int) -> None:
        self._last_bounced = number

    def wake(self) -> None:
        """The first call that a free place is of use to."""
        if self._waiting and (
            free := {each.replica for each in self.sessions if each.has_room and not each.is_quiet}
        ):
            self._wake_first(w for w, s in self._waiting.items() if not free <= s.passed_over)

    def wake_everyone(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for waiter in waiting:
            waiter.set_result(None)

    def _wake_first(self, waiters: Iterable[asyncio.Future[None]]) -> None:
        if waiter := next(iter(waiters), None):
            del self._waiting[waiter]
            waiter.set_result(None)

    def lost(self) -> None:
        """A replica has gone, and its successor may be there already."""
        self._pause = _HELLO_SECONDS[0]
        self.wake_everyone()

    async def greeted(self, data: bytes) -> None:
        welcome = msgspec.json.decode(body_of(data), type=Welcome)
        if welcome.hello not in self._hellos or len(self.sessions) >= 2 * MAX_REPLICAS:
            return
        exchange, answered = self._hellos[welcome.hello]
        signed = welcome.voucher.encode()
        voucher = msgspec.json.decode(body_of(signed), type=Voucher)
        if (
            (voucher.broker, voucher.agent) == (self._channel.issuer, self.name)
            and not self.monitor.has_ended(voucher.key, voucher.time / 1000)
            and self.handshakes.take()
            and any(key.has_signed("voucher", signed) for key in self._channel.broker_keys)
            and PublicKey(voucher.key).has_signed("welcome", data)
            and welcome.exchange_key not in answered
            and len(answered) < 4 * MAX_REPLICAS
        ):
            answered.add(welcome.exchange_key)
            self.monitor.vouch(voucher.key, voucher.time / 1000)
            known = self._known()
            session = _Session(self, exchange.as_caller(welcome.exchange_key), welcome, voucher)
            await session.open()
            if welcome.replica in known or len(known) >= MAX_REPLICAS:
                await session.leave("it is not needed")
            self.wake_everyone()

    async def tick(self) -> None:
        await super().tick()
        # It looks for more replicas, and has its grant checked.
        self._wake_first(self._waiting)
        # So that the next call need not wait for a worker.
        self.monitor.refresh(self._last_ticket)
        if any(each.is_busy for each in self.sessions):
            self._used_at = time.monotonic()
        elif time.monotonic() > self._used_at + _IDLE_SECONDS:
            await self.close()

    async def close(self) -> None:
        await super().close()
        await self.monitor.close()
        self.wake_everyone()

    def _usable(self, ticket: Ticket, search: Search) -> list["_Session"]:
        for each in self.sessions:
            is_outdated = each.vouched_at < ticket.issued_at - _VOUCHER_SECONDS
            is_outdated |= self.monitor.needs_voucher(ticket, each.key, each.greeted_at)
            if is_outdated or each.may_have_gap or each.key in self.monitor.ended_keys:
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
        self._greetings += 1
        subject = call_subject(self.name, self.board.name, "hello")
        reply = f"{self.board.bounces}.{self.tag}.{self._greetings}"
        if not await self.board.publish(subject, frame, reply):
            self._last_bounced = self._greetings

    async def _wait(self, search: Search, seconds: float) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            raise Unavailable(f"too many calls wait for {self.name}", code="busy")
        waiter = asyncio.get_running_loop().create_future()
        self._waiting[waiter] = search
        try:
            await asyncio.wait([waiter], timeout=None if seconds == math.inf else seconds)
        finally:
            self._waiting.pop(waiter, None)


class _Session(Session):
    def __init__(
        self, link: Link, keys: tuple[bytes, bytes], welcome: Welcome, voucher: Voucher
    ) -> None:
        super().__init__(link, keys, (f"{welcome.session}.caller", f"{welcome.session}.replica"))
        self.link = link
        self.replica = welcome.replica
        self.key = voucher.key
        self.vouched_at = voucher.time / 1000
        self.greeted_at = time.time()
        self.calls: dict[int, OpenCall] = {}
        """By the number of the frame that carried each."""
        self.doubts: FIFOCache[tuple[str, str | None], None] = FIFOCache(64)
        """The grants and tools that it has turned away, for which others are tried first."""
        self.turn = -1 / (1 + welcome.calls + random.random())
        """When it was last chosen. Of those that never were, the least busy comes first."""
        self.is_retired = False
        """It gets no new call."""
        self.is_crowded = False
        """It had no room for a call. Until it has all of this caller's behind it, each reserves."""
        self.cancelled: FIFOCache[int, int] = FIFOCache(_MOST_CANCELLED)
        """How many frames of each cancelled call may still be on their way."""

    @property
    def is_busy(self) -> bool:
        return bool(self.calls)

    @property
    def has_room(self) -> bool:
        return len(self.calls) < MAX_OPEN_CALLS and not self.is_retired

    async def receive(self, frame: Frame, size: int) -> bool:
        if isinstance(frame, Leaving):
            self._retire()
            await self._leave_if_done()
        elif isinstance(frame, (Item, Result, Failure, Ready)):
            if call := self.calls.get(frame.id):
                if await call.go() if isinstance(frame, Ready) else call.take(frame):
                    await self._leave_if_done()
                    return True
                await self.leave("it sent more than it had credit for")
            elif due := self.cancelled.get(frame.id):
                self.cancelled[frame.id] = due - 1
                return True
        return False

    def revived(self) -> None:
        self.link.wake_everyone()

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
        if self.key in self.link.monitor.ended_keys:
            await self.leave("its key is no longer the provider's")
        for call in list(self.calls.values()):
            await call.review()
        await self._leave_if_done()

    async def _leave_if_done(self) -> None:
        if self.is_retired and not self.calls:
            await self.leave("it is not needed")

    def _retire(self) -> None:
        self.is_retired = True
        self.link.lost()

    def _lost(self, call: "OpenCall", cause: str) -> Failure:
        if call.is_reserving:
            return _not_sent(call.id)
        problem = f"the replica of {self.peer.name} was lost, and the call may have run: {cause}"
        return Failure(call.id, "unavailable", "replica_lost", problem, started=True)


class OpenCall:
    """One sending of an order."""

    def __init__(self, session: _Session, ticket: Ticket, order: Order) -> None:
        self.id = session.sent + 1
        self.ticket = ticket
        self._session = session
        self._order = order
        self._answers: deque[Answer] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._credit = STREAM_WINDOW if order.streams else 0
        self._taken = 0
        self._ended_at = math.inf
        """When its grant was first found to have ended."""
        self.has_reserved = self.is_reserving = False

    async def send(self) -> None:
        """A large call first waits for room, as does any to a replica that had none."""
        if not self._order.left:
            raise timed_out(self.ticket.provider, "before the call was sent")
        size = len(self._order.arguments)
        if size > MAX_UNRESERVED_BYTES or self._session.is_crowded:
            self.has_reserved = self.is_reserving = True
            await self._send(Reserve(self.id, size))
        else:
            await self._send(self._frame(None))

    async def go(self) -> bool:
        """The replica has room for it. False if it asked for none."""
        if not self.is_reserving:
            return False
        reservation, self.id, self.is_reserving = self.id, self._session.sent + 1, False
        del self._session.calls[reservation]
        await self._send(self._frame(reservation))
        return True

    async def _send(self, frame: Call | Reserve) -> None:
        if await self._session.send(frame):
            self._session.calls[self.id] = self
        else:
            self.take(_not_sent(self.id))

    def _frame(self, reservation: int | None) -> Call:
        order = self._order
        seconds = order.timeout and order.left
        return Call(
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
            reservation,
        )

    def take(self, answer: Answer) -> bool:
        if isinstance(answer, Item):
            if self._credit <= 0:
                return False
            self._credit -= answer.cost
        else:
            if self._forget() and self.has_reserved and not self._session.calls:
                self._session.is_crowded = False
            if isinstance(answer, Failure) and answer.code == "revoked":
                self._answers.clear()
        self._answers.append(answer)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        return True

    async def next(self) -> Answer:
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
                    is_unsent = self.is_reserving
                    when = "before the call was sent" if is_unsent else "and the call may have run"
                    raise timed_out(self.ticket.provider, when) from None
        if isinstance(answer := self._answers.popleft(), Item):
            self._taken += answer.cost
        return answer

    async def review(self) -> None:
        """Follow its lease, and end it with its grant, in case the replica does not."""
        order, session, monitor = self._order, self._session, self._session.link.monitor
        latest = order.renewals and order.renewals.latest()
        if latest and latest.grant_id != self.ticket.grant_id:
            self.ticket, self._ended_at = latest, math.inf
            if not self.is_reserving:
                await session.send(Renew(self.id, latest.token))
        monitor.refresh(self.ticket)
        denial = monitor.ending(self.ticket) or monitor.doubt(self.ticket, session.key, order.tool)
        is_in_gap = order.renewals and not latest
        if self.is_reserving and (denial or is_in_gap or session.is_overdue or session.is_retired):
            await self._end(_not_sent(self.id))
        elif order.renewals and is_in_gap and (ending := order.renewals.ending()):
            await self._end(_refusal(self.id, ending, started=True))
        elif denial:
            self._ended_at = min(self._ended_at, now := time.monotonic())
            if not order.renewals or now > self._ended_at + RENEWAL_SECONDS:
                await self._end(_refusal(self.id, denial, started=True))

    async def _end(self, failure: Failure) -> None:
        if self.id in self._session.calls:
            await self.cancel()
            self.take(failure)

    async def cancel(self) -> None:
        """It does nothing to one that has ended."""
        if self._forget():
            self._session.cancelled[self.id] = max(0, self._credit) + 1
            await self._session.send(Cancel(self.id))

    def _forget(self) -> bool:
        if self._session.calls.pop(self.id, None) is None:
            return False
        self._session.link.wake()
        return True


def _refusal(number: int, denial: Denied, *, started: bool) -> Failure:
    return Failure(number, "denied", denial.code, str(denial), started)


def _not_sent(number: int) -> Failure:
    return Failure(number, "unavailable", "no_replica", "it did not arrive", started=False)


def timed_out(provider: str, when: str) -> Unavailable:
    return Unavailable(f"the time for {provider}'s answer ran out, {when}", code="timeout")
