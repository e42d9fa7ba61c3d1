"""MCP's Streamable HTTP transport. Every message is a POST of its own.

A request is sent again only when it is known not to have run: the server could not be connected to,
refused the credentials, or has lost the session.
"""

import asyncio
import contextlib
import itertools
import json
import random
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Final

from capneg._readers import STATELESS_REVISION, is_revision
from capneg._tasks import end
from capneg._upstream.errors import ErrorAnswer, ExchangeFailed, NoReply, Unreachable
from capneg._upstream.http import EVENT_STREAM, HttpClient, HttpResponse
from capneg._upstream.jsonrpc import Id, Message, encode, is_id
from capneg._upstream.mcp.client import INITIALIZED, Receiver, Transport
from capneg._upstream.mcp.messages import (
    SESSION_HEADER,
    VERSION_HEADER,
    mirrored_headers,
    stated_version,
)
from capneg_schemas.errors import Error

_CANCELLED: Final = "notifications/cancelled"
_ALIAS: Final = re.compile(r'capneg-(\d{1,9})-(-?\d{1,99}|".*")')
_MOST_TRIES: Final = 8
_SENDING_SECONDS: Final = 30
_GOODBYE_SECONDS: Final = 1
_LINGER_SECONDS: Final = 0.1
_FIRST_PAUSE: Final = 0.05
_LONGEST_PAUSE: Final = 10.0


class Destination(ABC):
    """Where a transport's messages go, and with which credentials."""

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

        `failure` is an `ErrorAnswer` for HTTP 401. Any other means that no connection was made.
        """
        return False


class _NotRun(ExchangeFailed):
    """Another try may work. `failure` is what to report if there is none."""

    def __init__(self, failure: Error) -> None:
        super().__init__(str(failure))
        self.failure = failure


@dataclass(eq=False)
class _Session:
    """What one server knows of this client. A stateless server gives it no `name`."""

    server: HttpClient
    number: int
    name: str = ""
    is_lost: bool = False
    listening: asyncio.Task[None] | None = None


@dataclass(eq=False)
class _Call:
    """A request that has no reply yet."""

    request: Message
    headers: Mapping[str, str]
    on_reply: Callable[[Message], None]
    session: _Session | None = None
    task: asyncio.Task[None] = field(init=False)


class StreamableHttpTransport(Transport):
    """The session is opened again when the server has lost it, or the destination has moved.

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
        self._initialize: Message | None = None
        self._opening = asyncio.Lock()
        self._numbers = itertools.count()
        self._session: _Session | None = None
        self._sessions: dict[int, _Session] = {}
        """The current one, and former ones that still have calls."""
        self._calls: dict[Id, _Call] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def send(self, message: Message, headers: Mapping[str, str] | None = None) -> None:
        method = message.get("method")
        if method is None:
            await self._answer(message)
        elif "id" in message:
            request_id = message["id"]
            call = _Call(message, headers or {}, lambda m: self._receiver.received(m, request_id))
            self._calls[request_id] = call
            call.task = self._start(self._ask(call))
        elif method == _CANCELLED:
            await self._cancel(message)
        else:
            await _retrying(lambda: self._post(message))
            if method == INITIALIZED["method"] and self._listens:
                self._listens = False
                self._start(self._listen())

    async def aclose(self) -> None:
        await end(*self._tasks)
        await asyncio.gather(*map(self._close, list(self._sessions.values())))

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _answer(self, reply: Message) -> None:
        """Only the session that asked is answered: another may have a question of the same id."""
        number, request_id = 0, reply.get("id")
        if isinstance(request_id, str) and (alias := _ALIAS.fullmatch(request_id)):
            with contextlib.suppress(ValueError):
                number, request_id = int(alias[1]), json.loads(alias[2])
        if session := self._sessions.get(number):
            await _retrying(lambda: self._post(reply | {"id": request_id}, session))

    async def _cancel(self, notice: Message) -> None:
        named = notice.get("params", {}).get("requestId")
        call = self._calls.get(named) if is_id(named) else None
        try:
            # Without a session, closing the stream is the way to cancel.
            if self._revision != STATELESS_REVISION:
                await _retrying(lambda: self._post(notice, call.session if call else None))
        finally:
            await end(call.task if call else None)

    async def _ask(self, call: _Call) -> None:
        async def attempt() -> None:
            call.session = await self._current()
            await self._exchange(call, call.session)

        try:
            await _retrying(attempt)
        except Error as error:
            if self._forget(call):
                self._receiver.failed(call.request["id"], error)
        finally:
            self._forget(call)

    def _forget(self, call: _Call) -> bool:
        """Whether it was still waiting."""
        is_waiting = self._calls.get(call.request["id"]) is call
        if is_waiting:
            del self._calls[call.request["id"]]
        return is_waiting

    async def _exchange(self, call: _Call, session: _Session) -> None:
        request = call.request
        is_initialize = request["method"] == "initialize"
        async with self._open(session, "POST", request, call.headers) as response:
            if response.status == HTTPStatus.NOT_FOUND and session.name and not is_initialize:
                session.is_lost = True
                raise _NotRun(ExchangeFailed("the server has lost the session"))
            async for message in (messages := response.messages()):
                if "method" in message:
                    self._receiver.received(_aliased(message, session), request["id"])
                elif str(message.get("id")) == str(request["id"]) or "error" in message:
                    reply = message | {"id": request["id"]}
                    # 400 is how MCP sends a JSON-RPC error. Any other status says more than that.
                    if not (response.is_success or response.status == HTTPStatus.BAD_REQUEST):
                        raise response.refusal(reply)
                    if is_initialize and isinstance(reply.get("result"), dict):
                        self._note_handshake(request, reply["result"])
                        name = response.header(SESSION_HEADER)
                        session.name = name if name.isascii() else ""
                    self._forget(call)
                    call.on_reply(reply)
                    await _drain(messages)
                    return
        if response.is_success:
            problem = f"the server answered HTTP {response.status}, with no reply"
            raise ExchangeFailed(problem, "its reply holds no JSON-RPC answer")
        raise response.refusal()

    def _note_handshake(self, request: Message, result: Message) -> None:
        revision = result.get("protocolVersion")
        if self._initialize and revision != self._revision:
            raise ExchangeFailed("the server now speaks another revision")
        if is_revision(revision):
            self._initialize, self._revision = request, str(revision)

    async def _current(self) -> _Session:
        async with self._opening:
            server, former = await self._destination.server(), self._session
            if former and former.server is server and not former.is_lost:
                return former
            session = _Session(server, next(self._numbers))
            self._sessions[session.number] = session
            try:
                await self._repeat_handshake(session)
            except BaseException:
                self._start(self._close(session))
                raise
            self._session = session
            if former:
                self._start(self._retire(former))
            return session

    async def _repeat_handshake(self, session: _Session) -> None:
        if self._initialize:
            replies: list[Message] = []
            await self._exchange(_Call(self._initialize, {}, replies.append), session)
            if "result" not in replies[0]:
                raise ExchangeFailed("the server refuses to open the session again")
            await self._post(INITIALIZED, session)

    async def _retire(self, session: _Session) -> None:
        await end(session.listening)
        if tasks := [call.task for call in self._calls.values() if call.session is session]:
            await asyncio.wait(tasks)
        await self._close(session)

    async def _close(self, session: _Session) -> None:
        if session.name and not session.is_lost:
            with contextlib.suppress(Error, TimeoutError):
                async with asyncio.timeout(_GOODBYE_SECONDS), self._open(session, "DELETE"):
                    pass
        self._sessions.pop(session.number, None)

    async def _post(self, message: Message, session: _Session | None = None) -> None:
        try:
            async with asyncio.timeout(_SENDING_SECONDS):
                session = session or await self._current()
                async with self._open(session, "POST", message) as response:
                    if not response.is_success:
                        raise response.refusal()
        except TimeoutError:
            raise NoReply("the server does not answer") from None

    async def _listen(self) -> None:
        """The stream is opened again whenever it ends, on the session of that moment."""
        pause, clock = _FIRST_PAUSE, asyncio.get_running_loop().time
        while True:
            opened = clock()
            with contextlib.suppress(Error):
                session = await self._current()
                session.listening = self._start(self._read_stream(session))
                await asyncio.wait([session.listening])
                if not session.listening.cancelled():
                    session.listening.result()
            if clock() - opened > 1:
                pause = _FIRST_PAUSE
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _read_stream(self, session: _Session) -> None:
        async with self._open(session, "GET") as response:
            if response.is_success and response.is_event_stream:
                async for message in response.messages():
                    self._receiver.received(_aliased(message, session), None)
        if response.status == HTTPStatus.METHOD_NOT_ALLOWED:
            await asyncio.Event().wait()

    @contextlib.asynccontextmanager
    async def _open(
        self,
        session: _Session,
        method: str,
        message: Message | None = None,
        more: Mapping[str, str] | None = None,
    ) -> AsyncIterator[HttpResponse]:
        server = session.server
        credentials = await self._destination.credentials(server, method)
        headers = {"accept": f"application/json, {EVENT_STREAM}", **credentials, **(more or {})}
        if not (message and message.get("method") == "initialize"):
            headers[VERSION_HEADER] = self._revision
            if session.name:
                headers[SESSION_HEADER] = session.name
        if message and "method" in message and stated_version(message):
            headers |= mirrored_headers(message)
        body = encode(message) if message else None
        failure: Error
        try:
            async with server.open(method, headers, body, caller=self) as response:
                if response.status != HTTPStatus.UNAUTHORIZED:
                    yield response
                    return
                failure = await _refusal(response)
        except Unreachable as error:
            failure = error
        if await self._destination.recover(server, credentials, failure):
            raise _NotRun(failure)
        raise failure


async def _retrying(attempt: Callable[[], Awaitable[None]]) -> None:
    for tries in itertools.count(1):
        try:
            await attempt()
        except _NotRun as setback:
            if tries == _MOST_TRIES:
                raise setback.failure from None
        else:
            return


async def _refusal(response: HttpResponse) -> ErrorAnswer:
    """With the JSON-RPC error that its body holds, if any."""
    async for message in response.messages():
        if "error" in message:
            return response.refusal(message)
    return response.refusal()


def _aliased(message: Message, session: _Session) -> Message:
    """Each session numbers its requests anew, so those of a later one say which it is."""

    def alias(request_id: object) -> str:
        return f"capneg-{session.number}-{json.dumps(request_id)}"

    if not session.number or "method" not in message:
        return message
    if is_id(message.get("id")):
        return message | {"id": alias(message["id"])}
    if message["method"] == _CANCELLED and isinstance(params := message.get("params"), dict):
        return message | {"params": params | {"requestId": alias(params.get("requestId"))}}
    return message


async def _drain(messages: AsyncIterator[Message]) -> None:
    """Wait briefly for the end of a stream, since leaving it earlier closes its connection."""
    with contextlib.suppress(TimeoutError, Error):
        async with asyncio.timeout(_LINGER_SECONDS):
            async for _ in messages:
                pass
