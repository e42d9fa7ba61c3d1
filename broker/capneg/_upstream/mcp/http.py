"""MCP's two HTTP transports: Streamable HTTP, and the HTTP+SSE of 2024-11-05."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import Final

import httpx

from capneg._readers import STATELESS_REVISION, Origin, ServerDescription, is_revision
from capneg._tasks import end
from capneg._upstream.errors import ErrorAnswer, ExchangeFailed, NoReply
from capneg._upstream.http import EVENT_STREAM, HttpClient, HttpResponse, parse_location
from capneg._upstream.jsonrpc import Id, Message, encode, read_leniently
from capneg._upstream.mcp.client import INITIALIZED, Receiver, Transport
from capneg._upstream.mcp.messages import (
    SESSION_HEADER,
    VERSION_HEADER,
    mirrored_headers,
    stated_version,
)
from capneg._upstream.mcp.server import McpUpstream, Question
from capneg._urls import is_loopback
from capneg_schemas.errors import Error

Destination = Callable[[str], Awaitable[tuple[HttpClient, Mapping[str, str]]]]
"""For an HTTP method: where to send one request, and with which further credentials."""

_NO_STREAMABLE_HTTP: Final = (400, 404, 405)
_SENDING_SECONDS: Final = 30
_GOODBYE_SECONDS: Final = 1
_LINGER_SECONDS: Final = 0.1
_FIRST_PAUSE: Final = 0.05
_LONGEST_PAUSE: Final = 10.0


class HttpUpstream(McpUpstream):
    """Each survey finds out which transport it speaks. With no `is_local`, the URL tells."""

    def __init__(
        self, url: str, headers: Mapping[str, str], timeout: float, *, is_local: bool | None
    ) -> None:
        self.http = HttpClient(url, headers)
        self._is_streamable = True
        is_local = is_loopback(self.http.url.host) if is_local is None else is_local
        super().__init__(Origin(self.http.name), timeout, is_local=is_local)

    async def aclose(self) -> None:
        await self.http.aclose()

    async def _survey(self, question: Question, features: frozenset[str]) -> ServerDescription:
        try:
            server = await question(self._probe(self._streamable_probe, features))
        except ErrorAnswer as refusal:
            if refusal.status not in _NO_STREAMABLE_HTTP:
                raise
            try:
                server = await question(self._probe(self._sse, features))
            except ErrorAnswer:
                raise refusal from None
            self._is_streamable = False
        else:
            self._is_streamable = True
        return server

    async def _connect(self, revision: str, receiver: Receiver) -> Transport:
        if self._is_streamable:
            return StreamableHttpTransport(self._destination, receiver, revision)
        return await self._sse(revision, receiver)

    async def _streamable_probe(self, revision: str, receiver: Receiver) -> Transport:
        return StreamableHttpTransport(self._destination, receiver, revision, listens=False)

    async def _sse(self, _revision: str, receiver: Receiver) -> Transport:
        return SseTransport(self.http, receiver)

    async def _destination(self, _method: str) -> tuple[HttpClient, Mapping[str, str]]:
        return self.http, {}


class StreamableHttpTransport(Transport):
    """Each request is a POST of its own. A session that the server has lost is opened again.

    `revision` is what its messages state until a handshake tells. With `listens`, it keeps a
    stream open after the handshake, for what the server sends by itself.
    """

    def __init__(
        self, destination: Destination, receiver: Receiver, revision: str, *, listens: bool = True
    ) -> None:
        self._destination = destination
        self._receiver = receiver
        self._revision = revision
        self._listens = listens
        self._session: dict[str, str] = {}
        self._initialize: Message | None = None
        self._reopening = asyncio.Lock()
        self._requests: dict[Id, asyncio.Task[None]] = {}
        """Those that have no reply yet."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._listening: asyncio.Task[None] | None = None

    async def send(self, message: Message, headers: Mapping[str, str] | None = None) -> None:
        method = message.get("method")
        if method and "id" in message:
            task = asyncio.create_task(self._ask(message, headers or {}))
            self._requests[message["id"]] = task
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            return
        is_cancel = method == "notifications/cancelled"
        try:
            # Without a session, closing the stream is the way to cancel.
            if not (is_cancel and self._revision == STATELESS_REVISION):
                await self._post(message)
        finally:
            if is_cancel and isinstance(named := message.get("params", {}).get("requestId"), Id):
                await end(self._requests.get(named))
        if method == INITIALIZED["method"] and self._listens and self._listening is None:
            self._listening = asyncio.create_task(self._listen())

    async def aclose(self) -> None:
        await end(self._listening, *self._tasks)
        if self._session:
            with contextlib.suppress(Error, TimeoutError):
                async with asyncio.timeout(_GOODBYE_SECONDS), self._open("DELETE"):
                    pass

    async def _ask(self, request: Message, headers: Mapping[str, str]) -> None:
        def deliver(reply: Message) -> None:
            replies.append(reply)
            self._requests.pop(request["id"], None)
            self._receiver.received(reply, request["id"])

        replies: list[Message] = []
        try:
            session = self._session
            await self._exchange(request, headers, deliver)
            if not replies and await self._reopen(session):
                await self._exchange(request, headers, deliver)
            if not replies:
                raise ExchangeFailed("the server has lost the session")
        except Error as error:
            if not replies:
                self._receiver.failed(request["id"], error)
        finally:
            if not replies:
                self._requests.pop(request["id"], None)

    async def _exchange(
        self, request: Message, headers: Mapping[str, str], on_reply: Callable[[Message], None]
    ) -> None:
        """It returns with no reply if the server does not know the session."""
        is_initialize = request["method"] == "initialize"
        async with self._open("POST", request, headers) as response:
            if response.status == HTTPStatus.NOT_FOUND and self._session and not is_initialize:
                return
            async for message in (messages := response.messages()):
                if "method" in message:
                    self._receiver.received(message, request["id"])
                elif str(message.get("id")) == str(request["id"]) or "error" in message:
                    reply = message | {"id": request["id"]}
                    # 400 is how MCP sends a JSON-RPC error. Any other status says more than that.
                    if not (response.is_success or response.status == HTTPStatus.BAD_REQUEST):
                        raise response.refusal(reply)
                    if is_initialize and isinstance(reply.get("result"), dict):
                        self._note_session(request, reply["result"], response)
                    on_reply(reply)
                    await _drain(messages)
                    return
        if response.is_success:
            problem = f"the server answered HTTP {response.status}, with no reply"
            raise ExchangeFailed(problem, "its reply holds no JSON-RPC answer")
        raise response.refusal()

    def _note_session(self, request: Message, result: Message, response: HttpResponse) -> None:
        revision = result.get("protocolVersion")
        if self._initialize and revision != self._revision:
            raise ExchangeFailed("the server now speaks another revision")
        if is_revision(revision):
            self._initialize, self._revision = request, str(revision)
        name = response.header(SESSION_HEADER)
        self._session = {SESSION_HEADER: name} if name and name.isascii() else {}

    async def _reopen(self, lost: Mapping[str, str]) -> bool:
        async with self._reopening:
            if self._session is lost and self._initialize:
                replies: list[Message] = []
                await self._exchange(self._initialize, {}, replies.append)
                if not (replies and "result" in replies[0]):
                    return False
                await self._post(INITIALIZED)
        return True

    async def _post(self, message: Message) -> None:
        try:
            async with asyncio.timeout(_SENDING_SECONDS), self._open("POST", message) as response:
                if not response.is_success:
                    raise response.refusal()
        except TimeoutError:
            raise NoReply("the server does not answer") from None

    async def _listen(self) -> None:
        """The stream is opened again whenever it ends, as a gateway's does with each grant."""
        pause, clock = _FIRST_PAUSE, asyncio.get_running_loop().time
        while True:
            with contextlib.suppress(Error):
                async with self._open("GET") as response:
                    if response.status == HTTPStatus.METHOD_NOT_ALLOWED:
                        return
                    opened = clock()
                    if response.is_success and response.is_event_stream:
                        async for message in response.messages():
                            self._receiver.received(message, None)
                    if clock() - opened > 1:
                        pause = _FIRST_PAUSE
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, message: Message | None = None, more: Mapping[str, str] | None = None
    ) -> AsyncIterator[HttpResponse]:
        http, credentials = await self._destination(method)
        headers = {"accept": f"application/json, {EVENT_STREAM}", **credentials, **(more or {})}
        if not (message and message.get("method") == "initialize"):
            headers |= self._session | {VERSION_HEADER: self._revision}
        if message and "method" in message and stated_version(message):
            headers |= mirrored_headers(message)
        body = encode(message) if message else None
        async with http.open(method, headers, body, caller=self) as response:
            yield response


class SseTransport(Transport):
    """Replies come on one long stream, whose first event says where to post."""

    def __init__(self, http: HttpClient, receiver: Receiver) -> None:
        self._http = http
        self._endpoint: httpx.URL | None = None
        self._ending: Error = ExchangeFailed("the server's stream has ended")
        self._is_settled = asyncio.Event()
        self._listening = asyncio.create_task(self._listen(receiver))

    async def send(self, message: Message, headers: Mapping[str, str] | None = None) -> None:
        try:
            async with asyncio.timeout(_SENDING_SECONDS):
                await self._is_settled.wait()
                if self._endpoint is None:
                    raise self._ending
                async with self._http.open(
                    "POST", {}, encode(message), self._endpoint, caller=self
                ) as response:
                    if not response.is_success:
                        raise response.refusal()
        except TimeoutError:
            raise NoReply("the server does not take messages") from None

    async def aclose(self) -> None:
        await end(self._listening)

    async def _listen(self, receiver: Receiver) -> None:
        try:
            async with self._http.open("GET", {"accept": EVENT_STREAM}, caller=self) as response:
                if not (response.is_success and response.is_event_stream):
                    raise response.refusal()
                events = response.events()
                name, data = await anext(events, ("", ""))
                endpoint = parse_location(response.url, data) if name == "endpoint" else None
                if endpoint is None or not self._http.is_same_origin(endpoint):
                    raise ExchangeFailed("the server's stream names no endpoint at that origin")
                self._endpoint = endpoint
                self._is_settled.set()
                async for name, data in events:
                    for message in read_leniently(data) if name == "message" else ():
                        receiver.received(message, None)
        except Error as error:
            self._ending = error
        self._endpoint = None
        self._is_settled.set()
        receiver.ended(self._ending)


async def _drain(messages: AsyncIterator[Message]) -> None:
    """Wait briefly for the end of a stream, since leaving it earlier closes its connection."""
    with contextlib.suppress(TimeoutError, Error):
        async with asyncio.timeout(_LINGER_SECONDS):
            async for _ in messages:
                pass
