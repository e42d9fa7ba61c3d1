"""Parse requests with httptools, which is fast, and add the checks that it leaves out."""

from typing import Final

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MAX_UNFINISHED_BYTES: Final = 16 << 10
MAX_PIPELINED: Final = 100


class StrictProtocol(HttpToolsProtocol):
    _unfinished = 0
    """The bytes that have come since a head, a piece of a body or a request was last complete."""
    _running: RequestResponseCycle | None = None
    """The request being answered. uvicorn's `cycle` is the last one read, which may be waiting."""
    _is_refused = False

    def connection_lost(self, exc: Exception | None) -> None:
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._unset_keepalive_if_required()
        self._unfinished += len(data)
        try:
            while data:
                data = self._parse(data)
            is_valid = self._unfinished <= MAX_UNFINISHED_BYTES
        except httptools.HttpParserError:
            is_valid = False
        if not is_valid:
            self._is_refused = True
            if self.pipeline and self.cycle.more_body:
                self.pipeline.popleft()
            self._refuse_in_turn()

    def on_headers_complete(self) -> None:
        """What it raises comes out of the parser as an `HttpParserError`."""
        self._unfinished = 0
        hosts = [name for name, _ in self.headers].count(b"host")
        if hosts > 1 or (not hosts and self.parser.get_http_version() == "1.1"):
            raise ValueError("a request must name one host")
        codings = [value.lower() for name, value in self.headers if name == b"transfer-encoding"]
        if codings not in ([], [b"chunked"]):
            raise ValueError("no other coding would be undone")
        if self.parser.get_method() == b"CONNECT":
            raise ValueError("this is no proxy")
        if len(self.pipeline) >= MAX_PIPELINED:
            raise ValueError("too many requests wait on this connection")
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            if not self.pipeline:
                self._running = self.cycle
            # Trailers would join the request's headers.
            self.headers = []

    def on_body(self, body: bytes) -> None:
        self._unfinished = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unfinished = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._running = self.pipeline[-1][0] if self.pipeline else None
        super().on_response_complete()
        if self._is_refused:
            self._refuse_in_turn()

    def _refuse_in_turn(self) -> None:
        """Sent sooner, it would pass for the answer to an earlier call, which goes ahead."""
        is_due = self._running is None or self._running.more_body
        if is_due and not self.transport.is_closing():
            self.send_400_response("Invalid HTTP request received.")

    def _parse(self, data: bytes) -> bytes:
        """Returns what must be parsed anew: a request that offered an upgrade, less the offer.

        Java's client offers HTTP/2 with each request, and httptools then skips the body.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            lines = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            head = b"%s %s HTTP/%s\r\n%s\r\n" % (method, self.url, version, b"".join(lines))
            return head + data[upgrade.args[0] :]
        return b""
