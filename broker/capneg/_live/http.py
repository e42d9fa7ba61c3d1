"""MCP's two HTTP transports: Streamable HTTP, and the HTTP+SSE of 2024-11-05."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Final

import httpx

from capneg._live.rpc import Failed, Message, Refused, Transport
from capneg._live.web import EVENT_STREAM, Site, is_event_stream
from capneg._readers.events import Event, read_events
from capneg._readers.files import decode
from capneg._readers.json_text import parse_json_file
from capneg._readers.mcp.server import STATELESS_REVISION, Server
from capneg_schemas.errors import Error, InvalidInput

_NO_STREAMABLE_HTTP: Final = (400, 404, 405)
_SESSION: Final = "mcp-session-id"
_GOODBYE_SECONDS: Final = 2


def over_either_transport(
    site: Site, ask: Callable[[Callable[[], Transport]], Server]
) -> tuple[Server, bool]:
    """What `ask` finds out, and whether that was over Streamable HTTP."""
    try:
        return ask(lambda: StreamableHttpTransport(site)), True
    except Refused as refusal:
        if refusal.status not in _NO_STREAMABLE_HTTP:
            raise
        try:
            return ask(lambda: EventStreamTransport(site)), False
        except Refused:
            raise refusal from None


class _Http:
    def __init__(self, site: Site) -> None:
        self.revision: str | None = None
        self.received = 0
        self._site = site
        self._source = f"{site.origin.source}: a reply"
        self._deadline = 0.0
        self._responses = contextlib.ExitStack()
        self._inbox: Iterator[object] = iter(())

    def receive(self, deadline: float) -> object:
        self._deadline = deadline
        for message in self._inbox:
            return message
        raise Failed(f"{self._site.origin.source}: its reply holds no JSON-RPC answer")

    def close(self) -> None:
        self._responses.close()

    def last_words(self) -> str:
        return ""

    def _chunks(self, response: httpx.Response) -> Iterator[bytes]:
        for chunk in self._site.chunks(response, None):
            self.received += len(chunk)
            # The deadline is that of the current request, as one stream may serve several.
            if time.monotonic() > self._deadline:
                raise TimeoutError
            yield chunk

    def _lines(self, response: httpx.Response) -> Iterator[str]:
        # httpx's own lines also end at U+2028, which JSON may hold.
        unfinished: list[bytes] = []
        for chunk in self._chunks(response):
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                line = b"".join((*unfinished, end))
                unfinished.clear()
                yield line.decode(errors="replace").strip("\ufeff\r")
            unfinished.append(rest)
        yield b"".join(unfinished).decode(errors="replace")

    def _messages(self, events: Iterator[Event]) -> Iterator[object]:
        for event in events:
            if event.name == "message" and event.data.lstrip().startswith(("{", "[")):
                yield parse_json_file(event.data, self._source)


class StreamableHttpTransport(_Http):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._session: dict[str, str] = {}

    def send(self, message: Message, deadline: float) -> None:
        headers = {"accept": f"application/json, {EVENT_STREAM}", **self._headers()}
        if "method" in message and (self.revision or "") >= STATELESS_REVISION:
            headers["mcp-method"] = message["method"]
        response = self._site.open("POST", self._site.url, headers, deadline, message)
        if not ("method" in message and "id" in message):
            response.close()
            return
        self._responses.close()
        self._responses.callback(response.close)
        self._deadline = deadline
        if message["method"] == "initialize" and _SESSION in response.headers:
            self._session = {_SESSION: response.headers[_SESSION]}
        if not response.is_success:
            self._inbox = iter([self._error_in(response)])
        elif is_event_stream(response):
            self._inbox = self._messages(read_events(self._lines(response)))
        else:
            text = decode(b"".join(self._chunks(response)), self._source)
            is_json = text.lstrip().startswith(("{", "["))
            self._inbox = iter([parse_json_file(text, self._source)] if is_json else [])

    def close(self) -> None:
        super().close()
        if self._session:
            deadline = time.monotonic() + _GOODBYE_SECONDS
            with contextlib.suppress(Error, TimeoutError):
                self._site.open("DELETE", self._site.url, self._headers(), deadline).close()

    def _headers(self) -> dict[str, str]:
        return self._session | ({"mcp-protocol-version": self.revision} if self.revision else {})

    def _error_in(self, response: httpx.Response) -> Message:
        """The JSON-RPC error that explains a bad request. Any other refusal is HTTP's own."""
        if response.status_code == httpx.codes.BAD_REQUEST:
            with contextlib.suppress(InvalidInput):
                text = decode(b"".join(self._chunks(response)), self._source)
                body = parse_json_file(text, self._source)
                if isinstance(body, dict) and "jsonrpc" in body and body.get("error"):
                    return {"jsonrpc": "2.0", "error": body["error"]}
        raise self._site.refusal(response)


class EventStreamTransport(_Http):
    """Replies come on one long stream, whose first event says where to post."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._mailbox: httpx.URL | None = None

    def send(self, message: Message, deadline: float) -> None:
        self._mailbox = self._mailbox or self._listen(deadline)
        response = self._site.open("POST", self._mailbox, {}, deadline, message)
        response.close()
        if not response.is_success:
            raise self._site.refusal(response)

    def _listen(self, deadline: float) -> httpx.URL:
        self._deadline = deadline
        response = self._site.open("GET", self._site.url, {"accept": EVENT_STREAM}, deadline)
        self._responses.callback(response.close)
        if not (response.is_success and is_event_stream(response)):
            raise self._site.refusal(response)
        events = read_events(self._lines(response))
        self._inbox = self._messages(events)
        first = next(events, None)
        if first and first.name == "endpoint":
            with contextlib.suppress(httpx.InvalidURL, ValueError):
                mailbox = response.url.join(first.data.strip())
                if self._site.is_home(mailbox):
                    return mailbox
        raise Failed(f"{self._site.origin.source}: its stream names no endpoint at that origin")
