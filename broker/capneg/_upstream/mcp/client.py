"""One connection to an MCP server, over any transport. The probe and the gateways both use it.

Requests go out under numbers of the client's own, so those of a gateway and its caller never clash.
"""

import asyncio
import itertools
import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Final, Protocol

from capneg._readers import describe_error, quoted
from capneg._tasks import end
from capneg._upstream.errors import ErrorAnswer, ExchangeFailed, NoReply, Unusable
from capneg._upstream.jsonrpc import (
    MAX_MESSAGE_BYTES,
    METHOD_NOT_FOUND,
    Id,
    Message,
    encode,
    failure,
    is_id,
    result,
)
from capneg_schemas.errors import Error, Unavailable

MAX_PAGES: Final = 10_000
INITIALIZED: Final = {"jsonrpc": "2.0", "method": "notifications/initialized"}

_MOST_WAITING: Final = 1000
_MOST_PENDING: Final = 1000
_MOST_TIMEOUTS: Final = 10
"""How many timeouts a whole listing may take, or one request to a busy server."""
_POLL_SECONDS: Final = 0.05

_log = logging.getLogger("capneg")


class Receiver(Protocol):
    """What a transport delivers to."""

    def received(self, message: Message, during: Id | None) -> None:
        """`during` is the request on whose stream it came, if the transport can tell."""

    def failed(self, request_id: Id, error: Error) -> None:
        """That request will get no reply."""

    def ended(self, cause: Error) -> None:
        """Nothing more will come."""


class Transport(ABC):
    @abstractmethod
    async def send(self, message: Message, headers: Mapping[str, str] | None = None) -> None:
        """Hand the message over, or raise `Unavailable`. Only HTTP has a use for `headers`."""

    @abstractmethod
    async def aclose(self) -> None: ...

    async def explain(self, error: ExchangeFailed) -> None:  # noqa: B027 - most know nothing more
        """Add what the transport knows of the cause to the error's `detail`."""


class Mailbox:
    """Messages that wait for one reader. If it falls far behind, the oldest is dropped."""

    def __init__(self) -> None:
        self._waiting: deque[Message] = deque(maxlen=_MOST_WAITING)
        self._news = asyncio.Event()

    def put(self, message: Message) -> None:
        self._waiting.append(message)
        self._news.set()

    async def take(self, may_take: Callable[[], bool]) -> Message:
        """`may_take` is asked throughout the wait, and ends it by raising."""
        while True:
            if may_take() and self._waiting:
                return self._waiting.popleft()
            self._news.clear()
            alarm = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._news.set)
            await self._news.wait()
            alarm.cancel()


class PendingRequest(Mailbox):
    """A request that the server has yet to answer. Its last message is the reply."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number
        self.is_own = False
        """Whether it is capneg's own request, and not one that is forwarded."""
        self.error: Error | None = None
        """Why it failed, if the reply only stands in for one."""


class McpClient:
    """It connects with its first message. `timeout` is the wait for a reply to its own requests.

    `on_message` gets the server's requests and notifications, each with the pending request that it
    came during. Without it, the server's requests are refused.
    """

    def __init__(
        self,
        connect: Callable[[Receiver], Awaitable[Transport]],
        timeout: float,
        on_message: Callable[[Message, PendingRequest | None], None] | None = None,
    ) -> None:
        self._connect = connect
        self._timeout = timeout
        self._on_message = on_message or self._refuse
        self._transport: Transport | None = None
        self._connecting = asyncio.Lock()
        self._numbers = itertools.count(1)
        self._pending: dict[int, PendingRequest] = {}
        self._sending: set[asyncio.Task[None]] = set()
        self.ending: Error | None = None

    def pending(self, number: object) -> PendingRequest | None:
        """By its number, which a careless server turns into text."""
        if isinstance(number, str) and number.isdecimal() and len(number) < 20:
            number = int(number)
        return self._pending.get(number) if isinstance(number, int) else None

    def new_request(self) -> PendingRequest:
        """The caller sends a request under its number, and abandons it when done."""
        if len(self._pending) >= _MOST_PENDING:
            raise Unavailable("too many requests are waiting for the server", code="busy")
        pending = PendingRequest(next(self._numbers))
        self._pending[pending.number] = pending
        return pending

    def abandon(self, pending: PendingRequest) -> None:
        """Tell the server to stop, unless it has answered."""
        if self._pending.pop(pending.number, None) and self._transport:
            params = {"requestId": pending.number}
            self.send_soon(
                {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}
            )

    async def send(self, message: Message, headers: Mapping[str, str] | None = None) -> None:
        async with self._connecting:
            if self.ending:
                raise self.ending
            self._transport = transport = self._transport or await self._connect(self)
        await transport.send(message, headers)

    def send_soon(self, message: Message) -> None:
        """Send in the background a message whose loss does no harm."""

        async def send() -> None:
            try:
                await self.send(message)
            except Error as error:
                _log.debug("a message to the server is lost: %s", error)

        if not self.ending and len(self._sending) < _MOST_WAITING:
            task = asyncio.create_task(send())
            self._sending.add(task)
            task.add_done_callback(self._sending.discard)

    async def request(self, method: str, params: Message, timeout: float | None = None) -> Message:
        """The result of a request of capneg's own."""
        try:
            reply = await self._reply_to(method, params, timeout or self._timeout)
        except ExchangeFailed as error:
            if self._transport:
                await self._transport.explain(error)
            raise
        found, problem = reply.get("result"), reply.get("error")
        if problem is None and isinstance(found, dict):
            return found
        answer = "no result" if problem is None else f"the {describe_error(problem)}"
        detail = f"answered {method} with {answer}"
        code = problem.get("code") if isinstance(problem, dict) else None
        raise ErrorAnswer(f"the server {detail}", detail, rpc_code=code)

    async def list_all(self, kind: str, params: Message, most: int) -> list[Any]:
        """Every page of the server's `tools` or `resources`, of which there may be `most`."""
        problem = f"the server's list of {kind} is malformed or endless"
        found: list[Any] = []
        cursors: set[object] = set()
        size, allowed = 0, _MOST_TIMEOUTS * self._timeout
        deadline = time.monotonic() + allowed
        while len(cursors) < MAX_PAGES:
            page = await self.request(f"{kind}/list", params)
            cursor = page.get("nextCursor")
            if not (isinstance(page.get(kind), list) and isinstance(cursor, str | int | None)):
                detail = f"answered {kind}/list with no list, or with a bad cursor"
                raise Unusable(problem, detail)
            found += page[kind]
            if len(found) > most:
                raise Unusable(problem, f"{kind}: has more than {most:,} entries")
            if (size := size + len(encode(page))) > MAX_MESSAGE_BYTES:
                detail = f"its list of {kind} is larger than {MAX_MESSAGE_BYTES >> 20} MiB"
                raise Unusable(problem, detail)
            if cursor is None:
                return found
            if cursor in cursors:
                detail = f"its pages loop: the cursor {quoted(cursor)} came twice"
                raise Unusable(problem, detail)
            if time.monotonic() > deadline:
                detail = f"lists its {kind} for over {allowed:g} s ({_MOST_TIMEOUTS} timeouts)"
                raise NoReply(problem, detail)
            cursors.add(cursor)
            params = params | {"cursor": cursor}
        raise Unusable(problem, f"has more than {MAX_PAGES:,} pages of {kind}")

    async def aclose(self) -> None:
        try:
            if self._sending:
                await asyncio.wait(self._sending, timeout=_POLL_SECONDS)
            self.ended(Unavailable("the session is over", code="upstream"))
            await end(*self._sending)
            async with self._connecting:
                pass  # A transport that is being opened must be closed too.
        finally:
            transport, self._transport = self._transport, None
            if transport:
                await transport.aclose()

    def received(self, message: Message, during: Id | None) -> None:
        if "method" not in message:
            if pending := self._answered_by(message):
                del self._pending[pending.number]
                pending.put(message)
        elif isinstance(message["method"], str) and is_id(message.get("id", 0)):
            if message["method"] == "ping" and "id" in message:
                self.send_soon(result(message["id"], {}))
            else:
                self._on_message(message, self.pending(during))

    def failed(self, request_id: Id, error: Error) -> None:
        if pending := self.pending(request_id):
            del self._pending[pending.number]
            pending.error = error
            pending.put(reply_for(request_id, error))

    def ended(self, cause: Error) -> None:
        self.ending = self.ending or cause
        for number in list(self._pending):
            self.failed(number, self.ending)

    async def _reply_to(self, method: str, params: Message, timeout: float) -> Message:
        pending = self.new_request()
        pending.is_own = True
        request = {"jsonrpc": "2.0", "id": pending.number, "method": method, "params": params}
        latest = time.monotonic() + _MOST_TIMEOUTS * timeout

        def extend_while_busy() -> bool:
            # A server that does one thing at a time cannot answer while it is at a call.
            if len(self._pending) > 1 and not limit.expired():
                left = min(timeout, latest - time.monotonic())
                limit.reschedule(asyncio.get_running_loop().time() + left)
            return True

        try:
            async with asyncio.timeout(timeout) as limit:
                await self.send(request)
                reply = await pending.take(extend_while_busy)
        except TimeoutError:
            detail = f"no answer to {method} within the timeout of {timeout:.3g} s"
            raise NoReply(f"the server does not answer {method}", detail) from None
        finally:
            self.abandon(pending)
        if pending.error:
            raise pending.error
        return reply

    def _answered_by(self, reply: Message) -> PendingRequest | None:
        if reply.get("id") is None and "error" in reply and len(self._pending) == 1:
            # A server that could not read a request cannot give its id either.
            return next((each for each in self._pending.values() if each.is_own), None)
        return self.pending(reply.get("id"))

    def _refuse(self, message: Message, _during: PendingRequest | None) -> None:
        if "id" in message:
            error = {"code": METHOD_NOT_FOUND, "message": "Method not found"}
            self.send_soon({"jsonrpc": "2.0", "id": message["id"], "error": error})


def reply_for(request_id: Id, error: Error) -> Message:
    """What a caller gets for a failed request: the server's own error, if it sent one."""
    if isinstance(error, ErrorAnswer) and error.reply:
        return error.reply | {"id": request_id}
    return failure(request_id, error)
