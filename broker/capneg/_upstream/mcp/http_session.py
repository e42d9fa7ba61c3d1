"""One MCP session with one HTTP server: its requests, their streams, and its cookies.

Every message is a POST of its own. Under Streamable HTTP a reply usually comes in the response.
Under the HTTP+SSE of 2024-11-05 it comes on one long stream, whose first event says where to post.
"""

import asyncio
import contextlib
import itertools
import logging
import random
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Final, TypeVar

import httpx

from capneg._readers import is_revision
from capneg._tasks import end
from capneg._upstream.errors import ErrorAnswer, ExchangeFailed, NoReply, Unreachable, Unusable
from capneg._upstream.http import EVENT_STREAM, HttpClient, HttpResponse, parse_location
from capneg._upstream.jsonrpc import (
    METHOD_NOT_FOUND,
    Id,
    Message,
    encode,
    id_text,
    read_leniently,
)
from capneg._upstream.mcp.messages import (
    SESSION_HEADER,
    VERSION_HEADER,
    mirrored_headers,
    stated_version,
)
from capneg_schemas.errors import Error

SENDING_SECONDS: Final = 30

_REPEATABLE: Final = frozenset(
    [
        *("initialize", "notifications/initialized", "notifications/cancelled", "ping"),
        *("server/discover", "tools/list", "prompts/list", "resources/list"),
        "resources/templates/list",
    ]
)
_MAY_BE_LOST: Final = (400, 404, 410)
_NOT_OFFERED: Final = (400, 404, 405, 406, 410, 501)
_MOST_TRIES: Final = 8
_MOST_FAILED_RESUMPTIONS: Final = 3
_PROMPT_SECONDS: Final = 10
"""The wait for what a server sends at once: an endpoint, or the body of a refusal."""
_GOODBYE_SECONDS: Final = 2
_LINGER_SECONDS: Final = 0.1
_FIRST_PAUSE: Final = 0.05
_RESUMING_PAUSE: Final = 0.5
_LONGEST_PAUSE: Final = 10.0

_T = TypeVar("_T")
_log = logging.getLogger("capneg")


class Destination(ABC):
    """Where a transport's messages go, and with which credentials."""

    refusing_statuses: Collection[int] = (HTTPStatus.UNAUTHORIZED,)
    """Those that `recover` is asked about."""

    @abstractmethod
    async def server(self) -> HttpClient:
        """Where new requests go. When it is another one, the session is opened again there."""

    async def credentials(self, server: HttpClient, method: str) -> Mapping[str, str]:
        """The headers for one HTTP request. A former server still gets those of its open calls."""
        return {}

    async def recover(
        self, server: HttpClient, credentials: Mapping[str, str], failure: Error
    ) -> bool:
        """Whether there is something new to try, after a request that did not run.

        `failure` is an `ErrorAnswer` with such a status, or else no connection was made.
        """
        return False


class NotRun(ExchangeFailed):
    """The message is known not to have run, and another try may work."""

    def __init__(self, failure: Error) -> None:
        super().__init__(str(failure))
        self.failure = failure


async def retrying(attempt: Callable[[], Awaitable[_T]]) -> _T:
    for _ in range(_MOST_TRIES):
        try:
            return await attempt()
        except NotRun as setback:
            failure = setback.failure
    raise failure


@dataclass
class _Position:
    """Where a stream broke off, and how many seconds the server wants before it is resumed."""

    event_id: str = ""
    retry: float | None = None

    def headers(self) -> dict[str, str]:
        return {"last-event-id": self.event_id} if self.event_id else {}

    def advance(self, response: HttpResponse) -> None:
        self.event_id = response.last_event_id or self.event_id
        if response.retry_seconds is not None:
            self.retry = max(response.retry_seconds, _FIRST_PAUSE)


class HttpSession:
    """`on_message` gets the server's requests and notifications, with the request that they came
    during. `on_break` is awaited whenever the stream for the others has to be opened again.
    """

    def __init__(
        self,
        destination: Destination,
        server: HttpClient,
        revision: str,
        on_message: Callable[[Message, Id | None], None],
        on_break: Callable[[], Awaitable[None]],
    ) -> None:
        self._destination = destination
        self.server = server
        self.revision = revision
        self._on_message = on_message
        self._on_break = on_break
        self.is_lost = False
        self._name = ""
        self._endpoint: httpx.URL | None = None
        """Where to post under HTTP+SSE."""
        self._cookies = httpx.Cookies()
        self._pings = itertools.count()
        self._waiting: dict[str | None, asyncio.Future[Message]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._listening: asyncio.Task[None] | None = None
        self._has_no_stream = asyncio.Event()

    async def initialize(self, request: Message, *, may_be_sse: bool) -> Message:
        """The reply. With `may_be_sse`, a server that refuses the POST is tried over HTTP+SSE."""
        offer, self.revision = self.revision, ""
        try:
            try:
                reply = await self.ask(request)
            except ErrorAnswer as refusal:
                if not (may_be_sse and _suggests_sse(refusal) and await self._open_sse()):
                    raise
                reply = await self.ask(request)
        finally:
            self.revision = offer
        greeting = reply.get("result")
        if isinstance(greeting, dict) and is_revision(greeting.get("protocolVersion")):
            self.revision = greeting["protocolVersion"]
        return reply

    async def ask(self, request: Message, headers: Mapping[str, str] | None = None) -> Message:
        """The reply, on whichever stream it comes. The wait has no limit."""

        async def exchange() -> None:
            try:
                await self._exchange(request, headers or {}, reply)
            except Exception as error:  # noqa: BLE001 - it is raised where the reply is awaited
                if not reply.done():
                    reply.set_exception(error)

        key = id_text(request["id"])
        reply = self._waiting[key] = asyncio.get_running_loop().create_future()
        reading, linger = self._start(exchange()), 0.0
        try:
            message: Message = await reply
            # Leaving a stream before its end closes its connection.
            linger = _LINGER_SECONDS
            return message | {"id": request["id"]}
        finally:
            if self._waiting.get(key) is reply:
                del self._waiting[key]
            if not reading.done():
                self._start(_end_within(linger, reading))

    async def post(self, message: Message) -> None:
        """Send a notification or a reply. Some servers refuse each, and work all the same."""
        try:
            async with asyncio.timeout(SENDING_SECONDS), self._open("POST", message) as response:
                refusal = response.refusal()
        except TimeoutError:
            raise NoReply("the server does not answer") from None
        if refusal.is_overload or response.status == HTTPStatus.FORBIDDEN:
            raise refusal
        if not response.is_success:
            _log.debug("a message to the server is lost: %s", refusal)

    def listen(self) -> None:
        """Keep a stream open for what the server sends by itself, if it offers one."""
        self._listening = self._listening or self._start(self._listen())

    async def was_lost_before(self, refusal: ErrorAnswer) -> bool:
        """Whether a request was refused, and did not run, because the server has lost the session.

        The same statuses also carry the errors of calls that ran. So a ping must fare alike.
        """
        may_be_lost = refusal.status in _MAY_BE_LOST and refusal.rpc_code != METHOD_NOT_FOUND
        if not (may_be_lost and (self._name or self._endpoint)):
            return False
        if (second := await self.refusal_of_ping(like=refusal)) is None:
            return False
        self.is_lost = True
        return second.rpc_error.get("message") == refusal.rpc_error.get("message")

    async def refusal_of_ping(self, *, like: ErrorAnswer) -> ErrorAnswer | None:
        """None unless it has the same status and code."""
        ping = {"jsonrpc": "2.0", "id": f"capneg-ping-{next(self._pings)}", "method": "ping"}
        try:
            async with asyncio.timeout(SENDING_SECONDS):
                await retrying(lambda: self.ask(ping))
        except ErrorAnswer as refusal:
            if (refusal.status, refusal.rpc_code) == (like.status, like.rpc_code):
                return refusal
        except (Error, TimeoutError):
            pass
        return None

    async def aclose(self) -> None:
        await end(*self._tasks)
        name = "" if self.is_lost else self._name
        with contextlib.suppress(Error, TimeoutError):
            if name:
                async with asyncio.timeout(_GOODBYE_SECONDS), self._open("DELETE"):
                    pass
        self.is_lost = True

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _exchange(
        self, request: Message, headers: Mapping[str, str], reply: asyncio.Future[Message]
    ) -> None:
        position = _Position()
        async with self._open("POST", request, headers) as response:
            if not response.is_success:
                raise await _refusal(response)
            name = response.header(SESSION_HEADER)
            if request["method"] == "initialize" and name.isascii():
                self._name = name
            stray = await self._read_replies(response, request["id"], position)
        if reply.done():
            return
        if stray:
            reply.set_result(stray)
        elif position.event_id:
            await self._resume(request["id"], position, reply)
        else:
            if self._endpoint or response.status == HTTPStatus.ACCEPTED:
                self.listen()
                await self._has_no_stream.wait()
            problem = f"the server answered HTTP {response.status}, with no reply"
            raise ExchangeFailed(problem, "its reply holds no JSON-RPC answer")

    async def _read_replies(
        self, response: HttpResponse, request_id: Id, position: _Position
    ) -> Message | None:
        """Read one request's response. Returns an error in it that names no open request."""
        stray = None
        try:
            async for message in response.messages():
                if not self._dispatch(message, request_id) and "error" in message:
                    stray = message
        except ExchangeFailed:
            if not (response.last_event_id or position.event_id):
                raise
        position.advance(response)
        return stray

    async def _resume(
        self, request_id: Id, position: _Position, reply: asyncio.Future[Message]
    ) -> None:
        """The request is running, so no failure here may pass for one of a request that did not."""
        failures = 0
        while not reply.done():
            await asyncio.sleep((position.retry or _RESUMING_PAUSE) + failures * _RESUMING_PAUSE)
            try:
                async with self._open("GET", None, position.headers()) as response:
                    if not (response.is_success and response.is_event_stream):
                        raise response.refusal()
                    stray = await self._read_replies(response, request_id, position)
            except (ExchangeFailed, Unreachable) as error:
                if (failures := failures + 1) == _MOST_FAILED_RESUMPTIONS:
                    problem = f"the call's stream broke off and cannot be resumed: {error}"
                    raise ExchangeFailed(problem) from None
            else:
                failures = 0
                if stray and not reply.done():
                    reply.set_result(stray)

    def _dispatch(self, message: Message, during: Id | None) -> bool:
        """False for a reply that no request waits for."""
        if "method" in message:
            self._on_message(message, during)
            return True
        reply = self._waiting.get(id_text(message.get("id")))
        if reply is None or reply.done():
            return False
        reply.set_result(message)
        return True

    async def _listen(self) -> None:
        position, pause, clock = _Position(), _FIRST_PAUSE, asyncio.get_running_loop().time
        while not self.is_lost:
            opened, is_open = clock(), False
            with contextlib.suppress(Error):
                async with self._open("GET", None, position.headers()) as response:
                    if is_open := response.is_success and response.is_event_stream:
                        await self._read_shared(response, position)
                    elif response.is_success or response.status in _NOT_OFFERED:
                        if not position.event_id:
                            break
                        position.event_id = ""
                    else:
                        pause = max(pause, 2 * (response.refusal().asked_wait or 0))
            if not is_open:
                self._has_no_stream.set()
            elif clock() - opened > 1:
                pause = _FIRST_PAUSE
            await asyncio.sleep((is_open and position.retry) or pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)
            with contextlib.suppress(Error):
                await self._on_break()
        self._has_no_stream.set()

    async def _read_shared(self, response: HttpResponse, position: _Position) -> None:
        self._has_no_stream.clear()
        try:
            async for message in response.messages(is_shared=True):
                self._dispatch(message, None)
        finally:
            position.advance(response)

    async def _open_sse(self) -> bool:
        """Whether the server speaks HTTP+SSE. The session then lasts as long as the stream."""

        async def listen() -> None:
            with contextlib.suppress(Error):
                async with self._open("GET", None, {"accept": EVENT_STREAM}) as response:
                    if response.is_success and response.is_event_stream:
                        await self._read_sse(response, is_settled)
            if self._endpoint:
                self.is_lost = True
                self._has_no_stream.set()
            is_settled.set()

        is_settled = asyncio.Event()
        listening = self._start(listen())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(is_settled.wait(), _PROMPT_SECONDS)
        if self._endpoint is None:
            await end(listening)
            return False
        if not self.server.is_same_origin(self._endpoint):
            raise Unusable("the server's stream names an endpoint at another origin")
        self._listening = listening
        return True

    async def _read_sse(self, response: HttpResponse, has_endpoint: asyncio.Event) -> None:
        async for name, data in response.events(is_shared=True):
            if name == "endpoint":
                self._endpoint = parse_location(response.url, data)
                has_endpoint.set()
            for message in read_leniently(data) if name == "message" else ():
                self._dispatch(message, None)

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, message: Message | None = None, more: Mapping[str, str] | None = None
    ) -> AsyncIterator[HttpResponse]:
        credentials = await self._destination.credentials(self.server, method)
        failure: Error
        try:
            async with self.server.open(
                method,
                self._headers(message or {}) | dict(credentials) | dict(more or {}),
                encode(message) if message else None,
                self._endpoint,
                caller=self,
                cookies=self._cookies,
                is_repeatable=message is None or message.get("method") in _REPEATABLE,
            ) as response:
                if response.status not in self._destination.refusing_statuses:
                    yield response
                    return
                failure = await _refusal(response)
        except Unreachable as error:
            failure = error
        if await self._destination.recover(self.server, credentials, failure):
            raise NotRun(failure)
        raise failure

    def _headers(self, message: Message) -> dict[str, str]:
        stated = stated_version(message)
        headers = {
            "accept": f"application/json, {EVENT_STREAM}",
            VERSION_HEADER: stated if is_revision(stated) else self.revision,
            SESSION_HEADER: self._name,
        }
        mirrored = mirrored_headers(message) if stated and "method" in message else {}
        return {name: value for name, value in headers.items() if value} | mirrored


def _suggests_sse(refusal: ErrorAnswer) -> bool:
    """A server that objects to the revision has understood the POST."""
    return refusal.status in _NOT_OFFERED and "version" not in str(refusal.rpc_error).lower()


async def _refusal(response: HttpResponse) -> ErrorAnswer:
    """With the JSON-RPC error that its body holds, if any."""
    with contextlib.suppress(Error, TimeoutError):
        async with asyncio.timeout(_PROMPT_SECONDS):
            async for message in response.messages():
                if "error" in message:
                    return response.refusal(message)
    return response.refusal()


async def _end_within(seconds: float, task: asyncio.Task[None]) -> None:
    await asyncio.wait([task], timeout=seconds)
    if not task.done():
        await end(task)
