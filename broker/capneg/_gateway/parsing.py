"""Parse requests with httptools, which is fast, and add the checks that it leaves out."""

from typing import Final

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_UNFINISHED_BYTES: Final = 16 << 10
MAX_PIPELINED: Final = 100


class StrictProtocol(HttpToolsProtocol):
    _unfinished = 0
    """The bytes that have come since a head, a piece of a body or a request was last complete."""

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._unfinished += len(data)
        try:
            while data:
                data = self._parse(data)
            is_valid = self._unfinished <= MAX_UNFINISHED_BYTES
        except httptools.HttpParserError:
            is_valid = False
        if not is_valid:
            self.send_400_response("Invalid HTTP request received.")

    def on_headers_complete(self) -> None:
        """What it raises comes out of the parser as an `HttpParserError`."""
        self._unfinished = 0
        hosts = [name for name, _ in self.headers].count(b"host")
        if hosts > 1 or (not hosts and self.parser.get_http_version() == "1.1"):
            raise ValueError("a request must name one host")
        if self.parser.get_method() == b"CONNECT":
            raise ValueError("this is no proxy")
        if len(self.pipeline) >= MAX_PIPELINED:
            raise ValueError("too many requests wait on this connection")
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            # Trailers would join the request's headers.
            self.headers = []

    def on_body(self, body: bytes) -> None:
        self._unfinished = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unfinished = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()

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
