"""A link over Streamable HTTP. A session that the server has lost is opened again."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import Final

from capneg._gateway.incoming import Incoming
from capneg._gateway.jsonrpc import Id, Message, encode, failure
from capneg._gateway.mcp import headers as mcp_headers
from capneg._gateway.mcp.link import Inbox
from capneg._gateway.mcp.revisions import stated_version
from capneg._gateway.remote import Remote, read_messages
from capneg._live.web import EVENT_STREAM
from capneg._readers.formats import is_revision
from capneg._readers.mcp.server import STATELESS_REVISION
from capneg._tasks import end
from capneg_schemas.errors import Error, Unavailable

Route = Callable[[str], Awaitable[tuple[Remote, Mapping[str, str]]]]
"""For an HTTP method: where to send one request, and with which credentials."""

_INITIALIZED: Final = {"jsonrpc": "2.0", "method": "notifications/initialized"}
_BRIEF_SECONDS: Final = 30
_GOODBYE_SECONDS: Final = 1
_LINGER_SECONDS: Final = 0.1
_PAUSES: Final = (0.05, 10.0)


class HttpLink:
    """`revision` is what its messages state until a handshake tells."""

    def __init__(self, route: Route, inbox: Inbox, revision: str) -> None:
        self._route = route
        self._inbox = inbox
        self._revision = revision
        self._session: dict[str, str] = {}
        self._greeting: Message | None = None
        self._reopening = asyncio.Lock()
        self._requests: dict[Id, asyncio.Task[None]] = {}
        self._listening: asyncio.Task[None] | None = None

    async def send(self, message: Message, headers: Mapping[str, str] | None = None) -> None:
        method = message.get("method")
        if method and "id" in message:
            self._requests[message["id"]] = asyncio.create_task(self._ask(message, headers or {}))
            return
        is_cancel = method == "notifications/cancelled"
        try:
            # Without a session, closing the stream is the way to cancel.
            if not (is_cancel and self._revision == STATELESS_REVISION):
                await self._post(message)
        finally:
            if is_cancel and isinstance(named := message.get("params", {}).get("requestId"), Id):
                await end(self._requests.get(named))
        if method == _INITIALIZED["method"] and self._listening is None:
            self._listening = asyncio.create_task(self._listen())

    async def close(self) -> None:
        await end(self._listening, *self._requests.values())
        if self._session:
            with contextlib.suppress(Error, TimeoutError):
                async with asyncio.timeout(_GOODBYE_SECONDS), self._open("DELETE"):
                    pass

    async def _ask(self, request: Message, headers: Mapping[str, str]) -> None:
        def pass_on(reply: Message) -> None:
            self._requests.pop(request["id"], None)
            answered.append(reply)
            self._inbox.received(reply, request["id"])

        answered: list[Message] = []
        try:
            session = self._session
            await self._exchange(request, headers, pass_on)
            if not answered and await self._reopen(session):
                await self._exchange(request, headers, pass_on)
            if not answered:
                raise Unavailable("the server has lost the session", code="upstream")
        except Error as error:
            if not answered:
                pass_on(failure(request["id"], error))
        finally:
            if not answered:
                self._requests.pop(request["id"], None)

    async def _exchange(
        self, request: Message, headers: Mapping[str, str], on_reply: Callable[[Message], None]
    ) -> None:
        """There is no reply if the server does not know the session."""
        is_greeting = request["method"] == "initialize"
        async with self._open("POST", request, headers) as response:
            if response.status == HTTPStatus.NOT_FOUND and self._session and not is_greeting:
                return
            async for message in (messages := read_messages(response)):
                if "method" in message:
                    self._inbox.received(message, request["id"])
                elif message.get("id") == request["id"] or "error" in message:
                    if is_greeting and isinstance(message.get("result"), dict):
                        self._greeted(request, message["result"], response)
                    on_reply(message | {"id": request["id"]})
                    await _read_out(messages)
                    return
        raise _refusal(response)

    def _greeted(self, request: Message, result: Message, response: Incoming) -> None:
        revision = result.get("protocolVersion")
        if not is_revision(revision) or (self._greeting and revision != self._revision):
            raise Unavailable("the server now speaks another revision", code="upstream")
        self._greeting, self._revision = request, str(revision)
        name = response.header(mcp_headers.SESSION)
        self._session = {mcp_headers.SESSION: name} if name and name.isascii() else {}

    async def _reopen(self, lost: Mapping[str, str]) -> bool:
        async with self._reopening:
            if self._session is lost and self._greeting:
                replies: list[Message] = []
                await self._exchange(self._greeting, {}, replies.append)
                if not (replies and "result" in replies[0]):
                    return False
                await self._post(_INITIALIZED)
        return True

    async def _post(self, message: Message) -> None:
        try:
            async with asyncio.timeout(_BRIEF_SECONDS), self._open("POST", message) as response:
                if not response.is_success:
                    raise _refusal(response)
        except TimeoutError:
            raise Unavailable("the server does not answer", code="upstream") from None

    async def _listen(self) -> None:
        """For what the server sends by itself. The stream ends with each grant."""
        pause, longest = _PAUSES
        while True:
            with contextlib.suppress(Error):
                async with self._open("GET") as response:
                    if response.status == HTTPStatus.METHOD_NOT_ALLOWED:
                        return
                    opened = asyncio.get_running_loop().time()
                    if response.is_success and response.is_event_stream:
                        async for message in read_messages(response):
                            self._inbox.received(message, None)
                    if asyncio.get_running_loop().time() - opened > 1:
                        pause = _PAUSES[0]
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, longest)

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, message: Message | None = None, more: Mapping[str, str] | None = None
    ) -> AsyncIterator[Incoming]:
        remote, credentials = await self._route(method)
        headers = {"accept": f"application/json, {EVENT_STREAM}", **credentials, **(more or {})}
        if not (message and message.get("method") == "initialize"):
            headers |= self._session | {mcp_headers.VERSION: self._revision}
        if message and "method" in message and stated_version(message):
            headers |= mcp_headers.mirrored(message)
        async with remote.open(method, headers, encode(message) if message else None) as response:
            yield response


async def _read_out(messages: AsyncIterator[Message]) -> None:
    """A stream that is left before its end takes its connection with it."""
    with contextlib.suppress(TimeoutError, Unavailable):
        async with asyncio.timeout(_LINGER_SECONDS):
            async for _ in messages:
                pass


def _refusal(response: Incoming) -> Unavailable:
    problem = f"the server answered HTTP {response.status}, with no reply"
    return Unavailable(problem, code="upstream")
