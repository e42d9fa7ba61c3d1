"""`capneg mcp connect --listen`: stand in for a served provider, over Streamable HTTP."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from typing import Final

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from capneg._gateway.mcp import streamable
from capneg._gateway.mcp.leases import LeasedServer, RevisionLeases
from capneg._gateway.mcp.protocol import Replies
from capneg._gateway.mcp.remote import RemoteSession
from capneg._gateway.web import EventStream, LocalListener, json_response, read_body
from capneg._upstream import (
    INVALID_REQUEST,
    SESSION_HEADER,
    Fault,
    Message,
    failure,
    read_message,
    stated_version,
)
from capneg_schemas.errors import Error

_MOST_SESSIONS: Final = 16
"""Half of what `serve` allows a holder by default. Many clients never end theirs."""


@contextlib.asynccontextmanager
async def listen_mcp(listener: LocalListener, leases: RevisionLeases) -> AsyncIterator[str]:
    """Yields the URL to give a client."""
    clients = _HttpClients(leases)
    route = Route(streamable.PATH, clients.handle, methods=streamable.METHODS)
    async with listener.routing([route], Response(status_code=404)):
        try:
            yield listener.url + streamable.PATH
        finally:
            await clients.close()


class _HttpClients:
    """Each `initialize` gets a session at the provider. Stateless clients share the lease's."""

    def __init__(self, leases: RevisionLeases) -> None:
        self._leases = leases
        self._named: dict[str, RemoteSession] = {}
        """The one that was used longest ago comes first."""
        self._closing: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        for session in self._named.values():
            self._end(session)
        await asyncio.gather(*self._closing)

    async def handle(self, request: Request) -> Response:
        session = None
        if (name := request.headers.get(SESSION_HEADER)) is not None:
            if (session := self._named.pop(name, None)) is None:
                return json_response(failure(None, streamable.no_session()), 404)
            if request.method == "DELETE":
                self._end(session)
                return Response(status_code=204)
            self._named[name] = session
            if request.method == "GET":
                return EventStream(session.unsolicited())
        if request.method != "POST":
            return Response(status_code=405, headers={"allow": "POST"})
        try:
            message = read_message(await read_body(request))
        except Fault as fault:
            return streamable.refused({"id": fault.request_id}, fault)
        try:
            return await self._post(request, message, session)
        except Error as error:
            return streamable.refused(message, error)

    async def _post(
        self, request: Request, message: Message, session: RemoteSession | None
    ) -> Response:
        streamable.check_envelope(request, message)
        if session:
            streamable.check_header(request, message, session.server.revision)
            return await streamable.answered(request, message, await session.accept(message))
        is_request = "method" in message and "id" in message
        if is_request and stated_version(message) is not None:
            replies = self._once(await self._leases.opened_by(message), message)
            return await streamable.answered(request, message, replies)
        if not is_request or message["method"] != "initialize":
            problem = f"it has no {SESSION_HEADER}: begin with initialize"
            raise Fault(INVALID_REQUEST, problem, code="no_session")
        name = secrets.token_urlsafe(24)
        session = self._named[name] = RemoteSession(await self._leases.opened_by(message))
        if len(self._named) > _MOST_SESSIONS:
            unheard = (key for key, each in self._named.items() if not each.is_read and key != name)
            self._end(self._named.pop(next(unheard, next(iter(self._named)))))
        return await streamable.answered(request, message, await session.accept(message), name)

    async def _once(self, server: LeasedServer, request: Message) -> Replies:
        """Apart from all others, since stateless clients choose their ids independently."""
        session = RemoteSession(server)
        try:
            async with contextlib.aclosing(await session.ask(request)) as replies:
                async for reply in replies:
                    yield reply
        finally:
            self._end(session)

    def _end(self, session: RemoteSession) -> None:
        task = asyncio.create_task(session.close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
