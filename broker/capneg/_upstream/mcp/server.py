"""An MCP server that capneg talks to, whether it is a command or a URL."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from capneg._readers import Origin, ServerDescription
from capneg._upstream.errors import for_operator
from capneg._upstream.jsonrpc import Message
from capneg._upstream.mcp.client import McpClient, PendingRequest, Receiver, Transport
from capneg._upstream.mcp.probe import Probe

Question = Callable[[Probe], Awaitable[ServerDescription]]
Connector = Callable[[str, Receiver], Awaitable[Transport]]
"""It opens a transport, given the revision that will be spoken."""


class McpUpstream(ABC):
    """`timeout` bounds the wait for each reply that capneg itself asks for."""

    is_program = False
    """Whether each connection starts a process."""

    def __init__(self, origin: Origin, timeout: float, *, is_local: bool) -> None:
        self.origin = origin
        self.timeout = timeout
        self.is_local = is_local
        """Whether it sees this machine's files."""

    def client(
        self, revision: str, on_message: Callable[[Message, PendingRequest | None], None]
    ) -> McpClient:
        """A connection of its own for one of a gateway's sessions."""
        return McpClient(partial(self._connect, revision), self.timeout, on_message)

    async def survey(
        self, question: Question, client_features: Iterable[str] = ()
    ) -> ServerDescription:
        """Put the question to a probe, which connects as a client with those features."""
        with for_operator(self.origin.source):
            return await self._survey(question, frozenset(client_features))

    async def aclose(self) -> None:  # noqa: B027 - a command has nothing to close
        """Call it once its clients are closed."""

    def _probe(self, connect: Connector, features: frozenset[str]) -> Probe:
        def client(revision: str) -> McpClient:
            return McpClient(partial(connect, revision), self.timeout)

        return Probe(client, self.origin, self.timeout, features, is_program=self.is_program)

    @abstractmethod
    async def _survey(self, question: Question, features: frozenset[str]) -> ServerDescription: ...

    @abstractmethod
    async def _connect(self, revision: str, receiver: Receiver) -> Transport: ...
