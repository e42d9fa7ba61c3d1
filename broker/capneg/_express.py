"""nats-py's requests and subscriptions, without the queues and tasks that it spends on a message.

On the wire nothing differs. Connecting and reconnecting remain its own.
"""

import asyncio
import contextlib
import itertools
import random
import re
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any, Final

import nats.errors
from msgspec import Struct
from nats.aio.client import NO_RESPONDERS_STATUS, Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.js.api import Header

from capneg._framing import Framing

MAX_HEADERS: Final = 16

_SUBJECT: Final = re.compile(r"\S+")
_HEADER: Final = re.compile(r"[!-9;-~]+: [^\r\n]*")
_SHORTEST_SILENCE: Final = 0.25
_REPEATS: Final = 8
_TICK_SECONDS: Final = 0.025


class Repeats(Struct, frozen=True):
    may_repeat: Callable[[], bool]
    is_refusal: Callable[[bytes], bool]


class _Awaited(Struct):
    answer: asyncio.Future[Msg]
    subject: str
    payload: bytes
    headers: Mapping[str, str] | None
    repeats: Repeats | None
    silence: float
    due: float
    end: float
    is_repeated: bool = False
    refusal: Msg | None = None


class Express(Client):
    def __init__(self, on_unreadable: Callable[[], None]) -> None:
        super().__init__()
        self._ps = Framing(self, on_unreadable)
        self._on_unreadable = on_unreadable
        self._hearers: dict[int, Callable[[Msg], None]] = {}
        self._awaited: dict[str, _Awaited] = {}
        self._is_watching = False
        self._replies_to = ""
        self._serials = itertools.count()
        self._will_write = False

    async def hear(self, subject: str, queue: str, hearer: Callable[[Msg], None]) -> Subscription:
        """`hearer` runs in the connection's reader, so it must be quick and must not raise."""

        async def heard_early(message: Msg) -> None:
            hearer(message)

        subscription = await self.subscribe(subject, queue, heard_early)
        self._hearers[subscription._id] = hearer
        return subscription

    def post(
        self, subject: str, data: bytes, reply: str = "", headers: Mapping[str, str] | None = None
    ) -> None:
        """All that is posted in one pass of the event loop is written at once. Nothing is kept
        for a reconnection, after which it would only arrive too late."""
        if not self.is_connected:
            raise nats.errors.ConnectionReconnectingError
        if not _SUBJECT.fullmatch(subject + reply):
            raise nats.errors.BadSubjectError
        block = _header_block(headers) if headers else b""
        size = len(block) + len(data)
        # Past this the server closes the connection for good.
        if size > self._max_payload:
            raise nats.errors.MaxPayloadError
        if block:
            line = f"HPUB {subject} {reply} {len(block)} {size}\r\n"
        else:
            line = f"PUB {subject} {reply} {size}\r\n"
        self._pending += (line.encode(), block, data, b"\r\n")
        self._pending_data_size += size + len(line)
        if not self._will_write:
            self._will_write = True
            asyncio.get_running_loop().call_soon(self.write_posted)

    async def request(
        self,
        subject: str,
        payload: bytes = b"",
        timeout: float = 0.5,
        old_style: bool = False,
        headers: dict[str, Any] | None = None,
        repeats: Repeats | None = None,
        meanwhile: Callable[[], object] | None = None,
    ) -> Msg:
        """With `repeats`, it is sent again and again in the second half of the time, and the
        first reply to any copy counts: NATS goes on giving a frozen worker its share.

        `meanwhile` is called once it is written."""
        if not self._replies_to:
            await self._hear_replies()
        loop, reply = asyncio.get_running_loop(), f"{self._replies_to}{next(self._serials)}"
        self.post(subject, payload, reply, headers)
        now, answer = time.monotonic(), loop.create_future()
        silence = min(max(timeout / 2, _SHORTEST_SILENCE), timeout) if repeats else timeout
        self._awaited[reply] = _Awaited(
            answer, subject, payload, headers, repeats, silence, now + silence, now + timeout
        )
        if not self._is_watching:
            self._is_watching = True
            loop.call_later(_TICK_SECONDS, self._watch)
        try:
            if meanwhile:
                self.write_posted()
                meanwhile()
            message: Msg = await answer
        finally:
            del self._awaited[reply]
        if message.headers and message.headers.get(Header.STATUS) == NO_RESPONDERS_STATUS:
            raise nats.errors.NoRespondersError
        return message

    def _watch(self) -> None:
        """One timer for all requests."""
        now = time.monotonic()
        for reply, each in self._awaited.items():
            if now < each.due or each.answer.done():
                continue
            if now >= each.end:
                if each.refusal:
                    each.answer.set_result(each.refusal)
                else:
                    each.answer.set_exception(nats.errors.TimeoutError())
                continue
            each.due = min(each.end, now + each.silence / _REPEATS * random.uniform(0.7, 1.1))
            with contextlib.suppress(nats.errors.Error):
                if each.repeats and not each.refusal and each.repeats.may_repeat():
                    each.is_repeated = True
                    self.post(each.subject, each.payload, reply, each.headers)
        self._is_watching = bool(self._awaited)
        if self._is_watching:
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._watch)

    async def _hear_replies(self) -> None:
        self._replies_to = f"{self._inbox_prefix.decode()}.{secrets.token_hex(8)}."
        try:
            await self.hear(f"{self._replies_to}*", "", self._take_reply)
        except BaseException:
            self._replies_to = ""
            raise

    def _take_reply(self, message: Msg) -> None:
        awaited = self._awaited.get(message.subject)
        if awaited is None or awaited.answer.done():
            return
        if awaited.is_repeated and awaited.repeats and awaited.repeats.is_refusal(message.data):
            # It may answer a copy, while another worker is serving the first.
            awaited.refusal = message
        else:
            awaited.answer.set_result(message)

    def write_posted(self) -> None:
        self._will_write = False
        if self._pending and self._transport and self.is_connected:
            data, self._pending, self._pending_data_size = b"".join(self._pending), [], 0
            # The reader notices a broken connection. uvloop raises RuntimeError for a closed one.
            with contextlib.suppress(OSError, RuntimeError):
                self._transport.write(data)

    async def _process_msg(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes
    ) -> None:
        # In nats-py, one malformed subject or header ends the reader and leaves it "connected".
        try:
            if hearer := self._hearers.get(sid):
                fields = await self._process_headers(_first_few(headers)) if headers else None
                hearer(Msg(self, subject.decode(), reply.decode(), data, fields))
            else:
                await super()._process_msg(sid, subject, reply, data, headers)
        except (ValueError, LookupError):
            self._on_unreadable()


def _first_few(headers: bytes) -> bytes:
    """Each takes some microseconds to read."""
    lines = headers.split(b"\r\n", MAX_HEADERS + 2)
    if len(lines) <= MAX_HEADERS + 2:
        return headers
    return b"\r\n".join([*lines[: MAX_HEADERS + 1], b"", b""])


def _header_block(headers: Mapping[str, str]) -> bytes:
    block = "NATS/1.0\r\n"
    for name, value in headers.items():
        line = name + ": " + value
        if not _HEADER.fullmatch(line):
            raise nats.errors.BadHeaderError(name)
        block += line + "\r\n"
    return (block + "\r\n").encode()
