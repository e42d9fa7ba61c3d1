"""`capneg mcp connect`: stand in for a served provider, on standard input and output."""

import asyncio
import contextlib
import logging
from typing import Self

from capneg._gateway.mcp import protocol
from capneg._gateway.mcp.leases import RevisionLeases
from capneg._gateway.mcp.protocol import Replies
from capneg._gateway.mcp.remote import RemoteSession
from capneg._gateway.mcp.stdio import StdioEndpoint
from capneg._tasks import end
from capneg._upstream import Fault, Message, result

_log = logging.getLogger("capneg")


class ConnectGateway:
    def __init__(self, client: StdioEndpoint, leases: RevisionLeases) -> None:
        self._client = client
        self._leases = leases
        self._lock = asyncio.Lock()
        self._session: RemoteSession | None = None
        self._relaying: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close_session()

    def malformed(self, fault: Fault) -> None:
        _log.warning("refused: %s", fault)

    async def handle(self, message: Message, size: int) -> None:
        if "method" not in message:
            # It skips the lock, since the server may answer nothing until it has this.
            if self._session:
                await self._session.accept(message)
            return
        async with self._lock:
            if (session := await self._session_for(message)) is None:
                if "id" in message:
                    # Only a ping comes before a session.
                    self._client.tell(result(message["id"], {}))
                return
            replies = await session.accept(message)
            if replies and message["method"] == "initialize":
                await self._relay(replies)
                return
        if replies:
            await self._relay(replies)

    async def _session_for(self, message: Message) -> RemoteSession | None:
        session = self._session
        spoken = session.server.revision if session else None
        if protocol.needs_agreement(message, spoken, bool(session and session.is_initialized)):
            server = await self._leases.opened_by(message)
            await self._close_session()
            await self._leases.keep_only(server)
            self._session = RemoteSession(server)
            self._relaying = asyncio.create_task(self._relay(self._session.unsolicited()))
        return self._session

    async def _relay(self, messages: Replies) -> None:
        async with contextlib.aclosing(messages):
            async for message in messages:
                self._client.tell(message)

    async def _close_session(self) -> None:
        session, self._session = self._session, None
        await end(self._relaying)
        if session:
            await session.close()
