"""MCP over HTTP, as one conversation that outlives the sessions under it.

A request is sent again only when it is known not to have run: the server could not be connected to,
refused the credentials, or had lost the session.
"""

import asyncio
import contextlib
import itertools
import json
import re
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from capneg._readers import STATELESS_REVISION, Origin, ServerDescription, features_of
from capneg._tasks import end
from capneg._upstream.errors import ErrorAnswer, ExchangeFailed, NoReply, Unreachable
from capneg._upstream.http import HttpClient
from capneg._upstream.jsonrpc import Id, Message, is_id
from capneg._upstream.mcp.client import INITIALIZED, Receiver, Transport
from capneg._upstream.mcp.http_session import (
    SENDING_SECONDS,
    Destination,
    HttpSession,
    NotRun,
    retrying,
)
from capneg._upstream.mcp.server import McpUpstream, Question
from capneg._upstream.mcp.task_routes import TaskRoutes
from capneg._urls import is_loopback
from capneg_schemas.errors import Error

_CANCELLED: Final = "notifications/cancelled"
_TOOLS_CHANGED: Final = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
_ALIAS: Final = re.compile(r'capneg-(\d{1,9})-(-?\d{1,99}|".*")')
_MOST_SETTINGS: Final = 1000


class HttpUpstream(McpUpstream, Destination):
    """It may speak either transport. With no `is_local`, the URL tells."""

    def __init__(
        self, url: str, headers: Mapping[str, str], timeout: float, *, is_local: bool | None
    ) -> None:
        self.http = HttpClient(url, headers)
        is_local = is_loopback(self.http.url.host) if is_local is None else is_local
        super().__init__(Origin(self.http.name), timeout, is_local=is_local)

    async def server(self) -> HttpClient:
        return self.http

    async def aclose(self) -> None:
        await self.http.aclose()

    async def _survey(self, question: Question, features: frozenset[str]) -> ServerDescription:
        return await question(self._probe(self._connect, features))

    async def _connect(self, revision: str, receiver: Receiver) -> Transport:
        return StreamableHttpTransport(self, receiver, revision, may_be_sse=True)


@dataclass(eq=False)
class _Call:
    """A request that has no reply yet."""

    request: Message
    headers: Mapping[str, str] | None
    session: HttpSession | None = None
    has_met_lost_session: bool = False
    task: asyncio.Task[None] = field(init=False)


class StreamableHttpTransport(Transport):
    """The session is opened again when the server has lost it, or the destination has moved.

    `revision` is what its messages state until a handshake tells. With `may_be_sse`, it falls back
    to HTTP+SSE. With `routes`, a task's requests go to the server that has it, while that lives.
    """

    def __init__(
        self,
        destination: Destination,
        receiver: Receiver,
        revision: str,
        *,
        may_be_sse: bool = False,
        routes: TaskRoutes | None = None,
    ) -> None:
        self._routes = routes
        self._destination = destination
        self._receiver = receiver
        self._revision = revision
        self._may_be_sse = may_be_sse
        self._initialize: Message | None = None
        self._settings: dict[str, Message] = {}
        """The log level and the subscriptions, as the requests that set them."""
        self._opening = asyncio.Lock()
        self._numbers = itertools.count()
        self._session: HttpSession | None = None
        self._sessions: dict[int, HttpSession] = {}
        """The current one, and former ones that still have calls."""
        self._calls: dict[Id, _Call] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def servers(self) -> set[HttpClient]:
        """Those at which it has a session."""
        return {session.server for session in self._sessions.values()}

    async def send(self, message: Message, headers: Mapping[str, str] | None = None) -> None:
        method = message.get("method")
        if method is None:
            await self._answer(message)
        elif "id" in message:
            call = self._calls[message["id"]] = _Call(message, headers)
            call.task = self._start(self._ask(call))
        elif method == _CANCELLED:
            await self._cancel(message)
        else:
            await retrying(lambda: self._notify(message))

    async def aclose(self) -> None:
        await end(*self._tasks)
        await asyncio.gather(*(session.aclose() for session in self._sessions.values()))
        # A session's stream may have begun another task on its way out.
        await end(*self._tasks)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _notify(self, notice: Message) -> None:
        session = await self._current()
        await session.post(notice)
        if notice["method"] == INITIALIZED["method"]:
            session.listen()

    async def _answer(self, reply: Message) -> None:
        """Only the session that asked is answered: another may have a question of the same id."""
        number, request_id = 0, reply.get("id")
        if isinstance(request_id, str) and (alias := _ALIAS.fullmatch(request_id)):
            with contextlib.suppress(ValueError):
                number, request_id = int(alias[1]), json.loads(alias[2])
        if session := self._sessions.get(number):
            await retrying(lambda: session.post(reply | {"id": request_id}))

    async def _cancel(self, notice: Message) -> None:
        named = notice.get("params", {}).get("requestId")
        if not (is_id(named) and (call := self._calls.pop(named, None))):
            return
        try:
            # Without a handshake, closing the stream is the way to cancel.
            if (session := call.session) and self._revision != STATELESS_REVISION:
                await retrying(lambda: session.post(notice))
        finally:
            await end(call.task)

    async def _ask(self, call: _Call) -> None:
        request_id = call.request["id"]
        outcome: Message | Error
        try:
            outcome = await retrying(lambda: self._attempt(call))
        except Error as error:
            outcome = error
        finally:
            if self._calls.get(request_id) is call:
                del self._calls[request_id]
        if isinstance(outcome, Error):
            self._receiver.failed(request_id, outcome)
        else:
            self._note_setting(call.request, outcome)
            if self._routes and call.session:
                self._routes.note(outcome, call.session.server)
            self._receiver.received(outcome, request_id)

    async def _attempt(self, call: _Call) -> Message:
        if call.request["method"] == "initialize":
            return await self._begin(call)
        call.session = session = self._session_of_task(call.request) or await self._current()
        try:
            return await session.ask(call.request, call.headers)
        except NotRun as setback:
            if self._routes and isinstance(setback.failure, Unreachable):
                self._routes.forget(session.server)
            raise
        except ErrorAnswer as refusal:
            if not await session.was_lost_before(refusal) or call.has_met_lost_session:
                raise
            # A server that refuses every ping alike has shown nothing, and the call may have run.
            if await (await self._current()).refusal_of_ping(like=refusal):
                raise
            call.has_met_lost_session = True
            raise NotRun(refusal) from None

    def _session_of_task(self, request: Message) -> HttpSession | None:
        if not (self._routes and (server := self._routes.server_for(request))):
            return None
        for session in self._sessions.values():
            if session.server is server and not session.is_lost:
                return session
        return self._new_session(server) if self._revision == STATELESS_REVISION else None

    async def _begin(self, call: _Call) -> Message:
        is_again, self._initialize, self._settings = bool(self._initialize), None, {}
        call.session = session = await self._current(anew=is_again)
        reply = await session.initialize(call.request, may_be_sse=self._may_be_sse)
        if isinstance(reply.get("result"), dict):
            self._initialize, self._revision = call.request, session.revision
        return reply

    def _note_setting(self, request: Message, reply: Message) -> None:
        method, uri = request["method"], request.get("params", {}).get("uri")
        if method == "resources/unsubscribe":
            self._settings.pop(f"resources/subscribe {uri}", None)
        elif method in ("resources/subscribe", "logging/setLevel") and "error" not in reply:
            self._settings[f"{method} {uri}"] = request
            if len(self._settings) > _MOST_SETTINGS:
                del self._settings[next(iter(self._settings))]

    async def _current(self, *, anew: bool = False) -> HttpSession:
        async with self._opening:
            server, former = await self._destination.server(), self._session
            if former and former.server is server and not (former.is_lost or anew):
                return former
            session = self._new_session(server)
            try:
                if self._initialize:
                    await self._restore(session, self._initialize)
            except BaseException:
                self._start(self._retire(session))
                raise
            self._session = session
            if former:
                self._start(self._retire(former))
            return session

    def _new_session(self, server: HttpClient) -> HttpSession:
        def on_message(message: Message, during: Id | None) -> None:
            self._receiver.received(_aliased(message, number), during)

        async def follow_destination() -> None:
            if session is self._session and await self._destination.server() is not server:
                await self._current()
            if self._routes and self._session and self._session.server is not server:
                self._routes.forget(server)

        number = next(self._numbers)
        session = self._sessions[number] = HttpSession(
            self._destination, server, self._revision, on_message, follow_destination
        )
        return session

    async def _restore(self, session: HttpSession, initialize: Message) -> None:
        """Bring a new session to where the client left the last, as far as that can be done."""
        try:
            async with asyncio.timeout(SENDING_SECONDS):
                reply = await session.initialize(initialize, may_be_sse=self._may_be_sse)
                if not isinstance(greeting := reply.get("result"), dict):
                    raise ExchangeFailed("the server refuses to open the session again")
                if greeting.get("protocolVersion") != self._revision:
                    raise ExchangeFailed("the server now speaks another revision")
                await session.post(INITIALIZED)
                session.listen()
                for request in list(self._settings.values()):
                    with contextlib.suppress(ErrorAnswer):
                        await session.ask(request)
        except TimeoutError:
            raise NoReply("the server does not answer a new handshake") from None
        if "tools.listChanged" in features_of(greeting):
            self._receiver.received(dict(_TOOLS_CHANGED), None)

    async def _retire(self, session: HttpSession) -> None:
        def has_tasks() -> bool:
            has_moved = self._session and self._session.server is not session.server
            return bool(has_moved and self._routes and session.server in self._routes.servers)

        while True:
            if tasks := [call.task for call in self._calls.values() if call.session is session]:
                await asyncio.wait(tasks, timeout=1)
            elif has_tasks() and not session.is_lost:
                await asyncio.sleep(1)
            else:
                break
        await session.aclose()
        self._sessions = {n: each for n, each in self._sessions.items() if each is not session}


def _aliased(message: Message, session_number: int) -> Message:
    """Each session numbers its requests anew, so those of a later one say which it is."""

    def alias(request_id: object) -> str:
        return f"capneg-{session_number}-{json.dumps(request_id)}"

    if not session_number:
        return message
    if is_id(message.get("id")):
        return message | {"id": alias(message["id"])}
    if message["method"] == _CANCELLED and isinstance(params := message.get("params"), dict):
        return message | {"params": params | {"requestId": alias(params.get("requestId"))}}
    return message
