"""An MCP server at a URL, and the HTTP+SSE transport of 2024-11-05 for one that needs it."""

import asyncio
from collections.abc import Mapping
from typing import Final

import httpx

from capneg._readers import Origin, ServerDescription
from capneg._tasks import end
from capneg._upstream.errors import ErrorAnswer, ExchangeFailed, NoReply
from capneg._upstream.http import EVENT_STREAM, HttpClient, parse_location
from capneg._upstream.jsonrpc import Message, encode, read_leniently
from capneg._upstream.mcp.client import Receiver, Transport
from capneg._upstream.mcp.server import McpUpstream, Question
from capneg._upstream.mcp.streamable import Destination, StreamableHttpTransport
from capneg._urls import is_loopback
from capneg_schemas.errors import Error

_NO_STREAMABLE_HTTP: Final = (400, 404, 405)
_SENDING_SECONDS: Final = 30


class HttpUpstream(McpUpstream, Destination):
    """Each survey finds out which transport it speaks. With no `is_local`, the URL tells."""

    def __init__(
        self, url: str, headers: Mapping[str, str], timeout: float, *, is_local: bool | None
    ) -> None:
        self.http = HttpClient(url, headers)
        self._is_streamable = True
        is_local = is_loopback(self.http.url.host) if is_local is None else is_local
        super().__init__(Origin(self.http.name), timeout, is_local=is_local)

    async def server(self) -> HttpClient:
        return self.http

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
            return StreamableHttpTransport(self, receiver, revision)
        return await self._sse(revision, receiver)

    async def _streamable_probe(self, revision: str, receiver: Receiver) -> Transport:
        return StreamableHttpTransport(self, receiver, revision, listens=False)

    async def _sse(self, _revision: str, receiver: Receiver) -> Transport:
        return SseTransport(self.http, receiver)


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
