"""The client's side of a gateway on standard input and output: one message to a line."""

import asyncio
import contextlib
import os
import select
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Final, Protocol

from capneg._gateway.mcp.protocol import refusal
from capneg._tasks import end
from capneg._upstream import (
    INVALID_REQUEST,
    MAX_MESSAGE_BYTES,
    Fault,
    Id,
    Message,
    encode,
    failure,
    is_id,
    read_message,
)
from capneg_schemas.errors import Error

_LAST_REPLIES_SECONDS: Final = 30


class MessageHandler(Protocol):
    async def handle(self, message: Message, size: int) -> None:
        """Calls start in the order of the messages. An `Error` becomes a request's reply."""

    def malformed(self, fault: Fault) -> None: ...


class StdioEndpoint:
    """Reads the client's messages, hands them to a gateway, and writes what that tells it."""

    def __init__(self, lines: AsyncIterator[bytes], write: Callable[[bytes], None]) -> None:
        self._lines = lines
        self._write = write
        self._unanswered: set[Id] = set()
        self._is_settled = asyncio.Event()
        self._ending: asyncio.Future[BaseException | None] = asyncio.Future()
        self._handling: set[asyncio.Task[None]] = set()

    def tell(self, message: Message) -> None:
        try:
            self._write(encode(message) + b"\n")
        except OSError:
            self.stop()
        if "method" not in message:
            self._settle(message.get("id"))

    def stop(self, cause: BaseException | None = None) -> None:
        """End `talk_to`, which raises the cause."""
        if not self._ending.done():
            self._ending.set_result(cause)

    async def talk_to(self, handler: MessageHandler) -> None:
        """Run until the input has ended and its requests are answered."""
        self._start(self._read(handler))
        try:
            if cause := await self._ending:
                raise cause
        finally:
            await end(*self._handling)

    async def _read(self, handler: MessageHandler) -> None:
        async for line in self._lines:
            if not line.strip():
                continue
            try:
                if len(line) > MAX_MESSAGE_BYTES:
                    raise Fault(INVALID_REQUEST, "the message is too large", code="too_large")
                message = read_message(line)
            except Fault as fault:
                handler.malformed(fault)
                self.tell(failure(fault.request_id, fault))
                continue
            if message.get("method") == "notifications/cancelled":
                self._settle(message.get("params", {}).get("requestId"))
            elif "id" in message and message.get("method") not in (None, "subscriptions/listen"):
                self._unanswered.add(message["id"])
                self._is_settled.clear()
            self._start(self._handle(handler, message, len(line)))
        if self._unanswered:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_settled.wait(), _LAST_REPLIES_SECONDS)
        self.stop()

    async def _handle(self, handler: MessageHandler, message: Message, size: int) -> None:
        try:
            await handler.handle(message, size)
        except Error as error:
            if "id" in message and "method" in message:
                self.tell(refusal(message, error))

    def _settle(self, request_id: object) -> None:
        self._unanswered -= {request_id} if is_id(request_id) else set()
        if not self._unanswered:
            self._is_settled.set()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._handling.discard(task)
            if not task.cancelled() and task.exception():
                self.stop(task.exception())

        task = asyncio.create_task(work)
        self._handling.add(task)
        task.add_done_callback(done)


def standard_endpoint() -> StdioEndpoint:
    return StdioEndpoint(_standard_input(), _write_standard_output)


async def _standard_input() -> AsyncIterator[bytes]:
    """Read in a thread: the event loop cannot watch a file, and it blocks while it writes."""
    loop = asyncio.get_running_loop()
    queue: asyncio.Queue[bytes | None] = asyncio.Queue()

    def read() -> None:
        with contextlib.suppress(RuntimeError):
            with contextlib.suppress(OSError):
                for line in _lines():
                    loop.call_soon_threadsafe(queue.put_nowait, line)
            loop.call_soon_threadsafe(queue.put_nowait, None)

    threading.Thread(target=read, daemon=True).start()
    while (line := await queue.get()) is not None:
        yield line


def _lines() -> Iterator[bytes]:
    """A line that is too long is cut short, just past the limit."""
    line = bytearray()
    while chunk := os.read(0, 1 << 16):
        *ends, rest = chunk.split(b"\n")
        for last_part in ends:
            yield bytes(line + last_part)
            line.clear()
        if len(line) <= MAX_MESSAGE_BYTES:
            line += rest
    yield bytes(line)


def _write_standard_output(data: bytes) -> None:
    unsent = memoryview(data)
    while unsent:
        try:
            unsent = unsent[os.write(1, unsent) :]
        except BlockingIOError:
            select.select([], [1], [])
