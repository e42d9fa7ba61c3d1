"""The server's side of a session. Requests go up under numbers of ours, so that none can clash."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Final

from capneg._gateway.jsonrpc import Id, Message, failure, is_id
from capneg._gateway.mcp.link import Link
from capneg._gateway.mcp.upstream import Upstream
from capneg._live.probe import MAX_PAGES
from capneg._readers.mcp.server import describe_error
from capneg._tasks import end
from capneg_schemas.errors import Error, Unavailable

_MOST_WAITING: Final = 1000
_MOST_IN_FLIGHT: Final = 1000
_TIMEOUTS_WHILE_BUSY: Final = 10
_WATCH_SECONDS: Final = 0.05

_log = logging.getLogger("capneg")


class Mailbox:
    """What waits for one stream to the client. If nobody reads it, the oldest is dropped."""

    def __init__(self) -> None:
        self._waiting: deque[Message] = deque(maxlen=_MOST_WAITING)
        self._news = asyncio.Event()

    def put(self, message: Message) -> None:
        self._waiting.append(message)
        self._news.set()

    async def take(self, confirm: Callable[[], None]) -> Message:
        """`confirm` is called throughout the wait, and ends it by raising."""
        while True:
            confirm()
            if self._waiting:
                return self._waiting.popleft()
            self._news.clear()
            alarm = asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._news.set)
            await self._news.wait()
            alarm.cancel()


class Flight(Mailbox):
    """A request that the server has yet to answer. Its last message is the reply."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


class Peer:
    """`on_message` gets all that is not a reply, with the flight that it came during."""

    def __init__(
        self,
        upstream: Upstream,
        revision: str,
        on_message: Callable[[Message, Flight | None], None],
    ) -> None:
        self._upstream = upstream
        self._revision = revision
        self._on_message = on_message
        self._link: Link | None = None
        self._opening = asyncio.Lock()
        self._numbers = itertools.count(1)
        self._flights: dict[int, Flight] = {}
        self._asides: set[asyncio.Task[None]] = set()
        self.ending: Error | None = None

    def flight(self, number: object) -> Flight | None:
        """A careless server turns a number into text."""
        if isinstance(number, str) and number.isdecimal() and len(number) < 20:
            number = int(number)
        return self._flights.get(number) if isinstance(number, int) else None

    def prepare(self) -> Flight:
        if len(self._flights) >= _MOST_IN_FLIGHT:
            raise Unavailable("too many requests are waiting for the server", code="busy")
        flight = Flight(next(self._numbers))
        self._flights[flight.number] = flight
        return flight

    async def send(self, message: Message, headers: Mapping[str, str] | None = None) -> None:
        async with self._opening:
            if self.ending:
                raise self.ending
            self._link = link = self._link or await self._upstream.link(self, self._revision)
        await link.send(message, headers)

    def send_aside(self, message: Message) -> None:
        """For a message whose loss does no harm."""

        async def send() -> None:
            try:
                await self.send(message)
            except Error as error:
                _log.debug("a message to the server is lost: %s", error)

        if not self.ending and len(self._asides) < _MOST_WAITING:
            task = asyncio.create_task(send())
            self._asides.add(task)
            task.add_done_callback(self._asides.discard)

    async def list_all(self, kind: str, params: Message, most: int) -> list[Any]:
        """Every page of its `tools` or its `resources`."""
        found: list[Any] = []
        cursors: list[object] = []
        while len(cursors) < MAX_PAGES and len(found) <= most:
            page = await self.ask(f"{kind}/list", params)
            cursor = page.get("nextCursor")
            if not isinstance(page.get(kind), list) or cursor in cursors:
                break
            found += page[kind]
            if cursor is None:
                return found
            cursors.append(cursor)
            params = params | {"cursor": cursor}
        raise Unavailable(f"the server's list of {kind} is malformed or endless", code="upstream")

    async def ask(self, method: str, params: Message) -> Message:
        """The result of a request of the gateway's own."""
        flight = self.prepare()
        request = {"jsonrpc": "2.0", "id": flight.number, "method": method, "params": params}
        asked = free_since = time.monotonic()

        def confirm() -> None:
            # A server that does one thing at a time cannot answer while it is at a call.
            nonlocal free_since
            now, timeout = time.monotonic(), self._upstream.timeout
            free_since = now if len(self._flights) > 1 else free_since
            if now > min(free_since + timeout, asked + _TIMEOUTS_WHILE_BUSY * timeout):
                raise Unavailable(f"the server does not answer {method}", code="upstream")

        try:
            await self.send(request)
            reply = await flight.take(confirm)
        finally:
            self.abandon(flight)
        if isinstance(found := reply.get("result"), dict):
            return found
        problem = f"the server answered {method} with the {describe_error(reply.get('error'))}"
        raise Unavailable(problem, code="upstream")

    def abandon(self, flight: Flight) -> None:
        """Tell the server to stop, unless it has answered."""
        if self._flights.pop(flight.number, None) and self._link:
            params = {"requestId": flight.number}
            self.send_aside(
                {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}
            )

    def received(self, message: Message, during: Id | None) -> None:
        if "method" not in message:
            if flight := self.flight(message.get("id")):
                del self._flights[flight.number]
                flight.put(message)
        elif isinstance(message["method"], str) and is_id(message.get("id", 0)):
            self._on_message(message, self.flight(during))

    def ended(self, cause: Error) -> None:
        self.ending = self.ending or cause
        while self._flights:
            number, flight = self._flights.popitem()
            flight.put(failure(number, self.ending))

    async def close(self) -> None:
        if self._asides:
            await asyncio.wait(self._asides, timeout=_WATCH_SECONDS)
        self.ended(Unavailable("the session is over", code="upstream"))
        await end(*self._asides)
        async with self._opening:
            link, self._link = self._link, None
        if link:
            await link.close()
