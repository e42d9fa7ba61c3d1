"""One HTTP/1.1 response as it arrives. httptools parses it, through the `on_` methods."""

import asyncio
import zlib
from typing import Final

import httptools

from capneg._live.web import EVENT_STREAM
from capneg_schemas.errors import Unavailable

MAX_HEAD_BYTES: Final = 100 << 10

_PIECE_BYTES: Final = 64 << 10
_GZIP_OR_ZLIB: Final = 32 + zlib.MAX_WBITS


def broken(cause: str) -> Unavailable:
    """An error's own text is never given, since it could quote a header."""
    return Unavailable(f"the upstream cannot be reached, or broke off ({cause})", code="upstream")


def _unpacker_for(start: bytes) -> "zlib._Decompress":
    """Some servers leave zlib's wrapping off what they call `deflate`."""
    is_wrapped = start.startswith(b"\x1f") or start[0] & 0x0F == zlib.DEFLATED
    return zlib.decompressobj(_GZIP_OR_ZLIB if is_wrapped else -zlib.MAX_WBITS)


class Incoming:
    def __init__(self, transport: asyncio.Transport) -> None:
        self.status = 0
        self.is_complete = False
        self.keeps_alive = False
        self._transport = transport
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)
        self._headers: dict[str, list[str]] = {}
        self._body = bytearray()
        self._overhead = 0
        """The bytes that have come since the last piece of the body."""
        self._is_packed = False
        self._unpacker: zlib._Decompress | None = None
        self._failure: str | None = None
        self._news = asyncio.Event()

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_event_stream(self) -> bool:
        return self.header("content-type").lower().startswith(EVENT_STREAM)

    def header(self, name: str) -> str:
        return ", ".join(self._headers.get(name.lower(), ()))

    async def begun(self) -> None:
        """Wait for the status and the headers."""
        while not self.status:
            await self._await_news()

    async def read(self) -> bytes:
        """The next piece of the body, or nothing at its end. What came before a break counts."""
        while not (piece := self._take()):
            if self._body:
                continue
            if self.is_complete:
                break
            await self._await_news()
        return piece

    def feed(self, data: bytes) -> None:
        self._overhead += len(data)
        try:
            self._parser.feed_data(data)
            is_valid = self._overhead <= MAX_HEAD_BYTES
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            is_valid = False
        if not is_valid:
            self._failure = "RemoteProtocolError"
            self._transport.abort()
        elif len(self._body) > _PIECE_BYTES and not self.is_complete:
            self._transport.pause_reading()
        self._news.set()

    def end(self, error: Exception | None) -> None:
        """The connection is gone, which is how a body of no stated length ends."""
        is_framed = "content-length" in self._headers or "transfer-encoding" in self._headers
        if self.status and not (is_framed or error or self._failure):
            self.is_complete = True
        self._failure = self._failure or ("ReadError" if error else "RemoteProtocolError")
        self._news.set()

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise ValueError("a second response would be taken for the next request's")
        self._headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            values = self._headers.setdefault(name.decode("latin-1").lower(), [])
            values.append(value.decode("latin-1").strip(" \t"))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._overhead = status, 0
            # It is asked not to pack the body, but may all the same.
            self._is_packed = self.header("content-encoding").lower() in ("gzip", "deflate")

    def on_body(self, body: bytes) -> None:
        if self._is_packed and body and not self._unpacker:
            self._unpacker = _unpacker_for(body)
        self._body += body
        self._overhead = 0

    def on_message_complete(self) -> None:
        if self.status:
            self.is_complete, self.keeps_alive = True, self._parser.should_keep_alive()

    def _take(self) -> bytes:
        unpacker = self._unpacker
        if not (piece := unpacker.unconsumed_tail if unpacker and not unpacker.eof else b""):
            piece = bytes(self._body)
            self._body.clear()
        if unpacker is None:
            return piece
        try:
            return b"" if unpacker.eof else unpacker.decompress(piece, _PIECE_BYTES)
        except zlib.error:
            raise broken("DecodingError") from None

    async def _await_news(self) -> None:
        if self._failure:
            raise broken(self._failure)
        self._transport.resume_reading()
        self._news.clear()
        await self._news.wait()
