"""An MCP server that capneg talks to, whether it is a command or a URL.

Some servers allow one process or session at a time. So until a survey has worked beside a session,
the two keep out of each other's way.
"""

import asyncio
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Final

from capneg._readers import Origin, ServerDescription
from capneg._upstream.errors import ErrorAnswer, ExchangeFailed, for_operator
from capneg._upstream.jsonrpc import Message
from capneg._upstream.mcp.client import McpClient, PendingRequest, Receiver, Transport
from capneg._upstream.mcp.probe import Probe

Question = Callable[[Probe], Awaitable[ServerDescription]]
Connector = Callable[[str, Receiver], Awaitable[Transport]]
"""It opens a transport, given the revision that will be spoken."""

_SESSION_WAITS_SECONDS: Final = 5
_SURVEY_WAITS_SECONDS: Final = 60
_LONGEST_RETRY_AFTER: Final = 900
_POLL_SECONDS: Final = 0.05


class McpUpstream(ABC):
    """`timeout` bounds the wait for each reply that capneg itself asks for."""

    is_program = False
    """Whether each connection starts a process."""

    def __init__(self, origin: Origin, timeout: float, *, is_local: bool) -> None:
        self.origin = origin
        self.timeout = timeout
        self.is_local = is_local
        """Whether it sees this machine's files."""
        self._clients: weakref.WeakSet[McpClient] = weakref.WeakSet()
        self._surveys = 0
        self._allows_several: bool | None = None
        self._next_survey = 0.0
        """The earliest time for one, after the server has asked to be left alone."""

    def client(
        self, revision: str, on_message: Callable[[Message, PendingRequest | None], None]
    ) -> McpClient:
        """A connection of its own for one of a gateway's sessions."""

        async def connect(receiver: Receiver) -> Transport:
            if not self._allows_several:
                await _wait_while(lambda: self._surveys > 0, _SESSION_WAITS_SECONDS)
            return await self._connect(revision, receiver)

        client = McpClient(connect, self.timeout, on_message)
        self._clients.add(client)
        return client

    async def survey(
        self, question: Question, client_features: Iterable[str] = ()
    ) -> ServerDescription:
        """Put the question to a probe, which connects as a client with those features."""
        if (wait := self._next_survey - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        if self._allows_several is False:
            await _wait_while(lambda: bool(self._connected()), _SURVEY_WAITS_SECONDS)
        beside = self._connected()
        self._surveys += 1
        with for_operator(self.origin.source):
            try:
                server = await self._survey(question, frozenset(client_features))
            except ExchangeFailed as failure:
                self._note_failure(failure, is_beside_session=bool(beside & self._connected()))
                raise
            finally:
                self._surveys -= 1
        if beside & self._connected():
            self._allows_several = True
        return server

    async def aclose(self) -> None:  # noqa: B027 - a command has nothing to close
        """Call it once its clients are closed."""

    def _connected(self) -> set[McpClient]:
        return {client for client in self._clients if client.is_connected}

    def _note_failure(self, failure: ExchangeFailed, *, is_beside_session: bool) -> None:
        if isinstance(failure, ErrorAnswer) and failure.is_overload:
            wait = min(failure.retry_after or 0, _LONGEST_RETRY_AFTER)
            self._next_survey = time.monotonic() + wait
        elif is_beside_session and self._allows_several is None:
            self._allows_several = False

    def _probe(self, connect: Connector, features: frozenset[str]) -> Probe:
        def client(revision: str) -> McpClient:
            return McpClient(partial(connect, revision), self.timeout)

        return Probe(client, self.origin, self.timeout, features, is_program=self.is_program)

    @abstractmethod
    async def _survey(self, question: Question, features: frozenset[str]) -> ServerDescription: ...

    @abstractmethod
    async def _connect(self, revision: str, receiver: Receiver) -> Transport: ...


async def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while condition() and time.monotonic() < deadline:  # noqa: ASYNC110 - no event tells of it
        await asyncio.sleep(_POLL_SECONDS)
