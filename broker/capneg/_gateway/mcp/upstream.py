"""The server behind a gateway: how to ask it what it offers, and how to open a link to it."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from typing import Final

from capneg._gateway.mcp.child_link import ChildLink
from capneg._gateway.mcp.features import as_capabilities
from capneg._gateway.mcp.link import Inbox, Link
from capneg._live.probe import Probe
from capneg._live.rpc import Transport
from capneg._live.stdio import StdioTransport
from capneg._messages import printable
from capneg._readers.foreign import Origin
from capneg._readers.mcp.server import Server
from capneg_schemas.errors import Unavailable

Question = Callable[[Probe], Server]

_LAUNCHERS: Final = ("doas", "env", "nice", "nohup", "sudo", "timeout")
_RUN_ELSEWHERE: Final = ("docker", "kubectl", "nerdctl", "podman", "ssh")


class Upstream(ABC):
    """`timeout` bounds the wait for each reply that the gateway itself asks for."""

    def __init__(self, origin: Origin, timeout: float, *, is_local: bool) -> None:
        self.origin = origin
        self.timeout = timeout
        self.is_local = is_local
        """Whether it sees this machine's files."""
        self._is_closed = threading.Event()

    @abstractmethod
    async def link(self, inbox: Inbox, revision: str) -> Link: ...

    @abstractmethod
    def _survey(self, ask: Callable[[Callable[[], Transport]], Server]) -> Server: ...

    async def survey(self, question: Question, client_features: Iterable[str] = ()) -> Server:
        """Put the question on connections of its own, as a client with those features."""
        capabilities = as_capabilities(client_features)

        def ask(connect: Callable[[], Transport]) -> Server:
            def connect_unless_closed() -> Transport:
                if self._is_closed.is_set():
                    raise Unavailable("the gateway is closing")
                return connect()

            return question(Probe(connect_unless_closed, self.origin, self.timeout, capabilities))

        return await asyncio.to_thread(self._survey, ask)

    async def aclose(self) -> None:
        self._is_closed.set()


class Command(Upstream):
    def __init__(self, words: Sequence[str], timeout: float, *, is_local: bool | None) -> None:
        # Only the program is named in messages: its arguments may hold secrets.
        program = PurePath(words[0]).name
        if is_local is None:
            started = words if program in _LAUNCHERS else [program]
            is_local = all(word not in _RUN_ELSEWHERE for word in started)
        super().__init__(Origin(printable(program)), timeout, is_local=is_local)
        self.words = words
        self._surveyed: StdioTransport | None = None

    async def link(self, inbox: Inbox, revision: str) -> Link:
        return await ChildLink.start(self.words, inbox)

    async def aclose(self) -> None:
        await super().aclose()
        if self._surveyed:
            self._surveyed.interrupt()

    def _survey(self, ask: Callable[[Callable[[], Transport]], Server]) -> Server:
        def connect() -> Transport:
            self._surveyed = StdioTransport(self.words, self.origin)
            return self._surveyed

        return ask(connect)
