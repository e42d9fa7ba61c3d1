"""One connection to an MCP server, over any transport. The probe and the gateways both use it.

Requests go out under numbers of the client's own, so those of a gateway and its caller never clash.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from typing import Any, Final, Protocol, TypeVar

from capneg._readers import describe_error
from capneg._tasks import end
from capneg._upstream.errors import ErrorAnswer, ExchangeFailed, NoReply, Unusable
from capneg._upstream.jsonrpc import (
    MAX_MESSAGE_BYTES,
    METHOD_NOT_FOUND,
    TOO_LARGE,
    Id,
    Message,
    exact_form,
    failure,
    id_text,
    is_id,
    result,
)
from capneg_schemas.errors import Error, Unavailable

MAX_PAGES: Final = 10_000
INITIALIZED: Final = {"jsonrpc": "2.0", "method": "notifications/initialized"}

_ANSWERS_WITHOUT_A_USER: Final[dict[str, Message]] = {
    "roots/list": {"roots": []},
    "elicitation/create": {"action": "cancel"},
}
_MOST_WAITING: Final = 1000
_MOST_PENDING: Final = 1000
_MOST_TIMEOUTS: Final = 10
"""How many timeouts a whole listing may take, or one request to a busy server."""
_MOST_EMPTY_PAGES: Final = 20
_POLL_SECONDS: Final = 0.05
_STRAY_ERROR_SECONDS: Final = 1.0
_FIRST_BACKOFF: Final = 0.5

_T = TypeVar("_T")

_log = logging.getLogger("capneg")


class _CutShort(ExchangeFailed):
    """A list cannot be read to its end."""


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
    """Messages that wait for one reader. If it falls far behind, the least needed are dropped."""

    def __init__(self) -> None:
        self._waiting: deque[Message] = deque()
        self._news = asyncio.Event()

    def put(self, message: Message) -> None:
        self._waiting.append(message)
        if len(self._waiting) > _MOST_WAITING:
            by_need = sorted(enumerate(self._waiting), key=lambda each: _need(each[1]))
            self._waiting = deque(each for _, each in sorted(by_need[_MOST_WAITING // 10 :]))
        self._news.set()

    def drain(self) -> list[Message]:
        waiting, self._waiting = self._waiting, deque()
        return list(waiting)

    async def take(self, may_take: Callable[[], bool]) -> Message:
        """`may_take` is asked throughout the wait, and ends it by raising."""
        while True:
            if may_take() and self._waiting:
                return self._waiting.popleft()
            self._news.clear()
            alarm = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._news.set)
            await self._news.wait()
            alarm.cancel()


def _need(message: Message) -> tuple[bool, ...]:
    """A reply comes first, then a request, then news of a change. Progress and logs come last."""
    method = message.get("method", "")
    is_chatter = method in ("notifications/progress", "notifications/message")
    return not method, "id" in message, method.endswith("/list_changed"), not is_chatter


class PendingRequest(Mailbox):
    """A request that the server has yet to answer. Its last message is the reply."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number
        self.reply: Message | None = None
        self.error: Error | None = None
        """Why it failed, if the reply only stands in for one."""


class McpClient:
    """It connects with its first message. `timeout` is the wait for a reply to its own requests.

    `on_message` gets the server's requests and notifications, each with the pending request that it
    came during. Without it, the client has no roots and refuses all else.
    """

    def __init__(
        self,
        connect: Callable[[Receiver], Awaitable[Transport]],
        timeout: float,
        on_message: Callable[[Message, PendingRequest | None], None] | None = None,
    ) -> None:
        self._connect = connect
        self._timeout = timeout
        self._on_message = on_message or self._answer_alone
        self._transport: Transport | None = None
        self._connecting = asyncio.Lock()
        self._numbers = itertools.count(1)
        self._pending: dict[str, PendingRequest] = {}
        self._sending: set[asyncio.Task[None]] = set()
        self._sent = 0
        self._warnings: set[str] = set()
        self.ending: Error | None = None

    @property
    def is_connected(self) -> bool:
        return self._transport is not None and not self.ending

    def pending(self, number: object) -> PendingRequest | None:
        return self._pending.get(id_text(number) or "")

    def new_request(self) -> PendingRequest:
        """The caller sends a request under its number, and abandons it when done."""
        if len(self._pending) >= _MOST_PENDING:
            raise Unavailable("too many requests are waiting for the server", code="busy")
        pending = PendingRequest(next(self._numbers))
        self._pending[str(pending.number)] = pending
        return pending

    def abandon(self, pending: PendingRequest) -> None:
        """Tell the server to stop, unless it has answered."""
        if self._pending.pop(str(pending.number), None) and self._transport:
            params = {"requestId": pending.number}
            self.send_soon(
                {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}
            )

    async def cancel(self, requests: Iterable[PendingRequest], seconds: float) -> None:
        """Fail them, and wait that long at most for the server to be told of all abandoned ones."""
        for pending in requests:
            if self.pending(pending.number):
                self.abandon(pending)
                pending.put(reply_for(pending.number, _session_over()))
        if self._sending:
            await asyncio.wait(self._sending, timeout=seconds)

    async def connect(self) -> Transport:
        async with self._connecting:
            if self.ending:
                raise self.ending
            self._transport = self._transport or await self._connect(self)
            return self._transport

    async def send(self, message: Message, headers: Mapping[str, str] | None = None) -> None:
        transport = await self.connect()
        self._sent += 1
        if message.get("method") == INITIALIZED["method"] and "id" not in message:
            await self._within_rate_limit(lambda: transport.send(message))
        else:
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

    async def request(
        self,
        method: str,
        params: Message,
        timeout: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Message:
        """The result of a request of capneg's own."""
        try:
            reply = await self._within_rate_limit(
                lambda: self._reply_to(method, params, timeout or self._timeout, headers)
            )
        except ExchangeFailed as error:
            if self._transport:
                await self._transport.explain(error)
            raise
        found, problem = reply.get("result"), reply.get("error")
        if problem is None and isinstance(found, dict):
            return found
        answer = "no result" if problem is None else f"the {describe_error(problem)}"
        detail = f"answered {method} with {answer}"
        raise ErrorAnswer(f"the server {detail}", detail, reply=None if problem is None else reply)

    async def list_all(self, kind: str, params: Message, most: int) -> list[Any]:
        """The server's `tools` or `resources`, from every page, and at most `most` of them."""
        return (await self.read_list(kind, params, most))[0]

    async def read_list(
        self,
        kind: str,
        params: Message,
        most: int,
        on_page: Callable[[list[Any]], None] = lambda _: None,
    ) -> tuple[list[Any], bool]:
        """The entries, and whether the list broke off.

        If a later page fails or a limit is reached, it warns and returns what came before.
        `on_page` gets each page's new entries as they come, so also those before an error.
        """
        found: dict[bytes, Any] = {}
        size, problem, broke_off = 0, None, False
        try:
            async with contextlib.aclosing(self._pages(kind, params)) as pages:
                async for page in pages:
                    # A server that ignores the cursor gives the same page again.
                    new = {key: each for each in page if (key := exact_form(each)) not in found}
                    if (size := size + sum(map(len, new))) > MAX_MESSAGE_BYTES and found:
                        problem = f"it is {TOO_LARGE}"
                        break
                    on_page(list(new.values())[: most - len(found)])
                    found |= new
                    if len(found) > most:
                        problem = f"it has more than {most:,} entries"
                    if problem or (page and not new):
                        break
        except _CutShort as cause:
            problem, broke_off = str(cause), True
        if problem and problem not in self._warnings:
            self._warnings.add(problem)
            _log.warning("only the start of the server's list of %s is used: %s", kind, problem)
        return list(found.values())[:most], broke_off

    async def aclose(self) -> None:
        try:
            if self._sending:
                await asyncio.wait(self._sending, timeout=_POLL_SECONDS)
            self.ended(_session_over())
            await end(*self._sending)
            async with self._connecting:
                pass  # A transport that is being opened must be closed too.
        finally:
            transport, self._transport = self._transport, None
            if transport:
                await transport.aclose()

    def received(self, message: Message, during: Id | None) -> None:
        if "method" not in message:
            if message.get("id") is not None:
                self._settle(message["id"], message)
            elif "error" in message and self._sent == 1:
                # A server that could not read a request cannot give its id. After the first
                # message, though, nothing tells which one such an error is about.
                for number in self._pending:
                    loop = asyncio.get_running_loop()
                    loop.call_later(_STRAY_ERROR_SECONDS, self._settle, number, message)
        elif isinstance(message["method"], str) and is_id(message.get("id", 0)):
            if message["method"] == "ping" and "id" in message:
                self.send_soon(result(message["id"], {}))
            else:
                self._on_message(message, self.pending(during))

    def failed(self, request_id: Id, error: Error) -> None:
        if pending := self.pending(request_id):
            pending.error = error
            self._settle(request_id, reply_for(pending.number, error))

    def ended(self, cause: Error) -> None:
        self.ending = self.ending or cause
        for number in list(self._pending):
            self.failed(number, self.ending)

    def _settle(self, number: object, reply: Message) -> None:
        if pending := self._pending.pop(id_text(number) or "", None):
            pending.reply = reply
            pending.put(reply)

    async def _pages(self, kind: str, params: Message) -> AsyncGenerator[list[Any], None]:
        cursors: set[object] = set()
        deadline, empty = time.monotonic() + _MOST_TIMEOUTS * self._timeout, 0
        page = await self._first_page(kind, params)
        while True:
            entries, cursor = page.get(kind), page.get("nextCursor")
            entries = entries if isinstance(entries, list) else []
            yield entries
            empty = 0 if entries else empty + 1
            if not is_id(cursor) or cursor in cursors or empty == _MOST_EMPTY_PAGES:
                return
            cursors.add(cursor)
            if len(cursors) == MAX_PAGES:
                raise _CutShort(f"it has more than {MAX_PAGES:,} pages")
            if time.monotonic() > deadline:
                raise _CutShort(f"it takes more than {_MOST_TIMEOUTS} timeouts")
            page = await self._later_page(kind, params | {"cursor": cursor})

    async def _first_page(self, kind: str, params: Message) -> Message:
        try:
            return await self.request(f"{kind}/list", params)
        except ErrorAnswer as refusal:
            if refusal.rpc_code == METHOD_NOT_FOUND:
                return {}
            raise

    async def _later_page(self, kind: str, params: Message) -> Message:
        """An outage is raised, since a shorter list would pass for tools that were withdrawn."""
        try:
            try:
                return await self.request(f"{kind}/list", params)
            except ErrorAnswer:
                # Some servers mean "no more" by the empty cursor, and some the next page.
                return await self.request(f"{kind}/list", params) if params["cursor"] != "" else {}
        except (ExchangeFailed, Unusable) as error:
            if isinstance(error, ErrorAnswer) and error.is_overload:
                raise
            raise _CutShort(error.detail) from None

    async def _within_rate_limit(self, attempt: Callable[[], Awaitable[_T]]) -> _T:
        """Wait as long as the server asks, and try again, for up to one timeout."""
        deadline, backoff = time.monotonic() + self._timeout, _FIRST_BACKOFF
        while True:
            try:
                return await attempt()
            except ErrorAnswer as refusal:
                wait = max(refusal.asked_wait or 0, backoff)
                if not refusal.is_rate_limit or time.monotonic() + wait > deadline:
                    raise
            await asyncio.sleep(wait)
            backoff *= 2

    async def _reply_to(
        self, method: str, params: Message, timeout: float, headers: Mapping[str, str] | None
    ) -> Message:
        pending = self.new_request()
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
                await self.send(request, headers)
                reply = await pending.take(extend_while_busy)
        except TimeoutError:
            detail = f"no answer to {method} within the timeout of {timeout:.3g} s"
            raise NoReply(f"the server does not answer {method}", detail) from None
        finally:
            self.abandon(pending)
        if pending.error:
            raise pending.error
        return reply

    def _answer_alone(self, message: Message, _during: PendingRequest | None) -> None:
        if "id" not in message:
            return
        if answer := _ANSWERS_WITHOUT_A_USER.get(message["method"]):
            self.send_soon(result(message["id"], answer))
        else:
            error = {"code": METHOD_NOT_FOUND, "message": "Method not found"}
            self.send_soon({"jsonrpc": "2.0", "id": message["id"], "error": error})


def _session_over() -> Unavailable:
    return Unavailable("the session is over", code="upstream")


def reply_for(request_id: Id, error: Error) -> Message:
    """What a caller gets for a failed request: the server's own error, if it sent one."""
    if isinstance(error, ErrorAnswer) and error.reply:
        return error.reply | {"id": request_id}
    return failure(request_id, error)
