"""Call the HTTP server behind a gateway. No redirect is followed, and no cookie is kept.

httpx takes more CPU for a request than all the rest of a call does. aiohttp is leaner, but
nats-py imports it wherever it is installed, which would slow the start of every agent.
"""

import contextlib
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from typing import Final

import httpx

from capneg._gateway.dialer import Connection, Dialer
from capneg._gateway.incoming import Incoming
from capneg._gateway.jsonrpc import MAX_MESSAGE_BYTES, Message, read_leniently
from capneg._live.web import credentials, has_credentials, shown
from capneg._readers.events import read_events
from capneg._urls import check_way_for_credentials, parse_url, proxy_for
from capneg_schemas.errors import Unavailable

_IDLE_SECONDS: Final = 2
_SECRET_HEADERS: Final = ("authorization", "capneg-grant")
_END_OF_EVENT: Final = re.compile(rb"\r\n\r\n|\n\n|\r\r")


class Remote:
    """`headers` are the upstream's credentials. No header of a caller's is passed on unasked."""

    def __init__(self, url: str, headers: Mapping[str, str] | None = None) -> None:
        given = parse_url(url, "the upstream")
        self.url = given.copy_with(userinfo=b"", fragment=None)
        self.name = shown(given)
        """Safe to show to the operator. Callers are not told it."""
        self._headers = {
            "host": given.netloc.decode(),
            "accept": "*/*",
            "accept-encoding": "identity",
            # The same as in a survey, since a server may tell its clients apart by it.
            "user-agent": f"python-httpx/{httpx.__version__}",
            **_lowered(credentials(given, headers or {})),
        }
        self._has_credentials = has_credentials(given, headers or {})
        self._proxy = proxy_for(self.url)
        self._dialer = Dialer(self.url, self._proxy)
        self._busy: set[Connection] = set()
        self._idle: deque[tuple[float, Connection]] = deque()
        """With the time of its last use, the oldest first."""

    @contextlib.asynccontextmanager
    async def open(
        self,
        method: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
        url: httpx.URL | None = None,
    ) -> AsyncIterator[Incoming]:
        """The response, with its body unread. `url` must be at the same origin."""
        if url and (url.scheme, url.netloc) != (self.url.scheme, self.url.netloc):
            raise Unavailable("the upstream names an address at another origin", code="upstream")
        about = {"content-type": "application/json", "content-length": str(len(body or b""))}
        sent = self._headers | (about if body else {}) | _lowered(headers)
        if self._has_credentials or sent.keys() & _SECRET_HEADERS:
            self.check_way_for_credentials()
        request = self._dialer.head(method, url or self.url, sent) + (body or b"")
        connection = self._take_idle() or await self._dialer.dial()
        self._busy.add(connection)
        try:
            response = connection.send(request)
            await response.begun()
            yield response
        finally:
            self._busy.discard(connection)
            if connection.release():
                self._idle.append((time.monotonic(), connection))

    def check_way_for_credentials(self) -> None:
        """Raise `InvalidInput` if a proxy could read what is sent."""
        check_way_for_credentials(self.url, self._proxy)

    async def close(self) -> None:
        for connection in (*self._busy, *(each for _, each in self._idle)):
            connection.close()

    def _take_idle(self) -> Connection | None:
        while self._idle and self._idle[0][0] < time.monotonic() - _IDLE_SECONDS:
            self._idle.popleft()[1].close()
        while self._idle:
            if (connection := self._idle.pop()[1]).is_quiet():
                return connection
            connection.close()
        return None


async def read_all(response: Incoming) -> bytes:
    body = bytearray()
    while chunk := await response.read():
        body += chunk
        _check_size(body)
    return bytes(body)


async def read_messages(response: Incoming) -> AsyncIterator[Message]:
    """The JSON-RPC messages of a reply, which may be one value or a stream of events."""
    if not response.is_event_stream:
        for message in read_leniently(await read_all(response)):
            yield message
        return
    async for name, data in stream_events(response):
        for message in read_leniently(data) if name == "message" else ():
            yield message


async def stream_events(response: Incoming) -> AsyncIterator[tuple[str, str]]:
    unread = bytearray()
    while chunk := await response.read():
        searched = max(0, len(unread) - 3)
        unread += chunk
        while end := _END_OF_EVENT.search(unread, searched):
            text = unread[: end.start()].decode("utf-8-sig", "replace")
            unread, searched = unread[end.end() :], 0
            for event in read_events(re.split("\r\n|[\r\n]", text)):
                yield event.name, event.data
        _check_size(unread)


def _check_size(data: bytearray) -> None:
    if len(data) > MAX_MESSAGE_BYTES:
        problem = f"the upstream's reply is larger than {MAX_MESSAGE_BYTES >> 20} MiB"
        raise Unavailable(problem, code="upstream")


def _lowered(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items()}
