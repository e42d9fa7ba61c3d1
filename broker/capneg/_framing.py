"""Cut what NATS sends into messages, by the server's own rules.

A sender chooses its subjects and headers. nats-py's parser splits a line at characters that the
server allows in a subject, and reads on past the line's end into the headers. So a sender could
have its payload taken for the server's word.
"""

from collections.abc import Callable
from typing import Final

from nats.aio.client import Client
from nats.errors import ProtocolError
from nats.protocol.parser import Parser

MAX_HEADER_BYTES: Final = 8 << 10
"""Larger headers are left out: they are costly to read, and no queue counts their size."""


class Framing(Parser):
    def __init__(self, client: Client, on_unreadable: Callable[[], None]) -> None:
        super().__init__(client)
        self._commands = Parser(client)
        self._on_unreadable = on_unreadable

    async def parse(self, data: bytes = b"") -> None:
        self.buf += data
        while (line_end := self.buf.find(b"\r\n")) >= 0:
            line, start = bytes(self.buf[:line_end]), line_end + 2
            if not line.startswith((b"MSG ", b"HMSG ")):
                del self.buf[:start]
                self._commands.reset()
                await self._commands.parse(line + b"\r\n")
                continue
            subject, sid, reply, header_size, size = _fields(line)
            body, end = start + header_size, start + size
            if len(self.buf) < end + 2:
                return
            if header_size > MAX_HEADER_BYTES:
                self._on_unreadable()
                start = body
            headers, payload = bytes(self.buf[start:body]), bytes(self.buf[body:end])
            del self.buf[: end + 2]
            await self.nc._process_msg(sid, subject, reply, payload, headers)


def _fields(line: bytes) -> tuple[bytes, int, bytes, int, int]:
    """From `[H]MSG subject sid [reply] [header size] size`."""
    try:
        command, subject, sid, *rest, size = filter(None, line.split(b" "))
        header_size = int(rest.pop()) if command == b"HMSG" else 0
        (reply,) = rest or [b""]
        return subject, int(sid), reply, header_size, int(size)
    except (ValueError, IndexError):
        raise ProtocolError from None
