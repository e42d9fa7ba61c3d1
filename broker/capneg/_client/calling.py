"""A holder's side of a call: send it until one replica takes it, and wait for the answer.

A call is sent again only if NATS bounced it, or the replica said that it did not start.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Final

import msgspec

from capneg._client.channel import Channel
from capneg._client.links import (
    RENEWAL_SECONDS,
    Answer,
    Link,
    OpenCall,
    Search,
)
from capneg._client.misses import send_miss
from capneg._client.orders import Order, Renewals, Ticket, tool_name
from capneg._client.sessions import Switchboard
from capneg._client.tracing import Trace
from capneg_schemas.encoding import UNREADABLE
from capneg_schemas.errors import CallFailed, Denied, Error, InvalidInput, Unavailable
from capneg_schemas.frames import (
    MAX_REPLICAS,
    Failure,
    Item,
    Result,
)
from capneg_schemas.wire import MAX_TIMEOUT_SECONDS

__all__ = ["Dialer", "Order", "Ticket", "Tool", "dialer_of", "tool_name"]

_ROOM_FOR_THE_REST: Final = 2048
_AT_THIS_REPLICA: Final = ("tool_changed", "not_served", "unconfirmed", "closed")
_FOR_THIS_GRANT: Final = ("revoked", "expired", "tool_changed")
_MOST_REFUSED_GRANTS: Final = 3
"""A lease never runs out of grants, and a replica may refuse each for the same reason."""


@dataclass(frozen=True)
class Tool:
    """A granted tool, as a replica serves it. `digest` is of its definition before narrowing."""

    name: str
    description: str
    input_schema: dict[str, Any] = field(repr=False)
    digest: str = field(repr=False)
    streams: bool


def dialer_of(channel: Channel | None) -> "Dialer":
    if channel is None:
        problem = "a copy of a grant has no connection: use `await agent.accept(grant.token)`"
        raise InvalidInput(problem, code="not_connected")
    bus = channel.bus_for_calls()
    if not isinstance(dialer := channel.dialer, Dialer):
        raise InvalidInput("the agent is closing", code="not_connected")
    dialer.board = dialer.board or Switchboard(bus, channel.address)
    return dialer


class Dialer:
    """Makes the calls of one connected agent. `patience` is how long it looks for a replica."""

    def __init__(self, channel: Channel, patience: float) -> None:
        self.board: Switchboard | None = None
        self._channel = channel
        self._patience = patience
        self._links: dict[tuple[str, str], Link] = {}
        channel.dialer = self

    async def close(self) -> None:
        self._channel.dialer = None
        if self.board:
            await self.board.stop()

    async def call(self, ticket: Ticket, order: Order) -> Any:
        answers = self.answers(ticket, order)
        # To its end, which is cheaper than closing it.
        (result,) = [each async for each in answers]
        return result

    async def tools(
        self, ticket: Ticket, timeout: float | None, renewals: Renewals | None = None
    ) -> list[Tool]:
        order = Order(None, None, self._patience if timeout is None else timeout, renewals=renewals)
        try:
            return msgspec.convert(await self.call(ticket, order), list[Tool])
        except msgspec.ValidationError as error:
            raise _unreadable(ticket.provider, error) from None

    async def answers(self, ticket: Ticket, order: Order) -> AsyncGenerator[Any, None]:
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
            latest = order.renewals and order.renewals.latest()
            self._failed(call.ticket if call else latest or ticket, order, error)
            raise
        finally:
            if call:
                await call.cancel()

    def _failed(self, ticket: Ticket, order: Order, error: Error) -> None:
        """Every call that fails passes here, once."""
        about = self._channel, ticket.grant_id, ticket.provider
        if order.tool and error.code == "not_served":
            send_miss(*about, f"tool:{order.tool}", "not_served")
        elif order.tool and error.code == "no_replica":
            # A caller's own hurry says nothing about the provider.
            has_waited = (order.timeout or math.inf) >= self._patience
            send_miss(*about, f"tool:{order.tool}", "unreachable" if has_waited else "waiting")

    async def _start(self, ticket: Ticket, order: Order) -> tuple[OpenCall, Answer]:
        """Send it until a replica takes it. Returns the first answer."""
        await self._channel.recover()
        link = await self._link(ticket)
        order.check_size(link.board.largest_frame - len(ticket.token) - _ROOM_FOR_THE_REST)
        patience = min(order.timeout or self._patience, MAX_TIMEOUT_SECONDS)
        search, resent = Search(ticket, patience), 0
        while True:
            session = await link.choose(order, search)
            if session is None:
                if not await self._renew(order, search, search.refusal):
                    raise self._nobody(search.ticket, search.refusal)
                continue
            call = OpenCall(session, search.ticket, order)
            try:
                await call.send()
                answer = await call.next()
            except BaseException:
                await call.cancel()
                raise
            ticket = search.ticket = call.ticket
            if not isinstance(answer, Failure) or answer.started:
                return call, answer
            if answer.code == "busy" and not call.has_reserved:
                session.is_crowded = True
            elif answer.code in _AT_THIS_REPLICA:
                search.pass_over(session, answer)
                session.doubts[ticket.grant_id, order.tool] = None
            elif answer.code in ("no_replica", "closing") and resent < 2 * MAX_REPLICAS:
                resent += 1
                search.prolong()
            elif not await self._renew(order, search, answer):
                return call, answer

    async def _renew(self, order: Order, search: Search, refusal: Failure | None) -> bool:
        """A provider can hear of a change before the lease does, which then renews at once."""
        if not (order.renewals and refusal and refusal.code in _FOR_THIS_GRANT):
            return False
        search.refused_grants += 1
        if search.refused_grants < _MOST_REFUSED_GRANTS:
            with contextlib.suppress(Error, TimeoutError):
                async with asyncio.timeout(min(RENEWAL_SECONDS, order.left)):
                    search.follow(await order.renewals.after(search.ticket))
                search.prolong()
                return True
        return False

    def _nobody(self, ticket: Ticket, refusal: Failure | None) -> Error:
        if refusal:
            return _error_of(refusal)
        if self._channel.clock.latest() >= ticket.expires_at:
            return Denied("the grant has expired", code="expired")
        if self._channel.is_open and not self._channel.bus_for_calls().is_connected:
            return self._channel.why_disconnected()
        if not (self.board and self.board.bus.is_connected):
            return Unavailable("the connection to NATS is down", code="bus_unavailable")
        problem = f"no replica of {ticket.provider} answers calls: it must run `agent.serve(…)`"
        return Unavailable(problem, code="no_replica")

    async def _link(self, ticket: Ticket) -> Link:
        assert self.board
        key = ticket.provider, ticket.key.public.text
        if (link := self._links.get(key)) is None or link not in self.board.peers:
            self._links = {k: each for k, each in self._links.items() if each in self.board.peers}
            link = self._links[key] = Link(self.board, self._channel, ticket)
            await self.board.start()
            await link.open()
        return link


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
