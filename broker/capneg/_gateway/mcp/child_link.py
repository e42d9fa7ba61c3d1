"""A link to a server that runs as a child process. Its standard error is ours.

The event loop does not start it: uvloop would leave other descriptors open in it, and give it
sockets for pipes, on which `/dev/stdout` cannot be opened.
"""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from subprocess import PIPE, Popen
from typing import Final, Self

from capneg._environment import child_environment
from capneg._gateway.jsonrpc import MAX_MESSAGE_BYTES, Message, encode, read_leniently
from capneg._gateway.mcp.link import Inbox
from capneg._tasks import end
from capneg_schemas.errors import Unavailable

_GRACE_SECONDS: Final = 0.5
_SENDING_SECONDS: Final = 30
_POLL_SECONDS: Final = 0.005


class ChildLink:
    def __init__(self, command: Sequence[str]) -> None:
        try:
            self._child = Popen(
                command, 0, stdin=PIPE, stdout=PIPE, env=child_environment(), start_new_session=True
            )
        except OSError as error:
            problem = f"the server cannot be started: {error.strerror}"
            raise Unavailable(problem, code="upstream") from None

    @classmethod
    async def start(cls, command: Sequence[str], inbox: Inbox) -> Self:
        link = cls(command)
        try:
            await link._connect(inbox)
        except BaseException:
            link._signal_group(signal.SIGKILL)
            raise
        return link

    async def send(self, message: Message, headers: Mapping[str, str] | None = None) -> None:
        try:
            self._input.write(encode(message) + b"\n")
            if self._input.transport.get_write_buffer_size() or self._input.is_closing():
                async with asyncio.timeout(_SENDING_SECONDS):
                    await self._input.drain()
        except (OSError, RuntimeError):
            raise Unavailable("the server has stopped reading", code="upstream") from None

    async def close(self) -> None:
        try:
            self._input.close()
            await self._await_exit()
            self._signal_group(signal.SIGTERM)
            await self._await_exit()
        finally:
            # Also when the child has ended: a launcher may leave the real server behind.
            self._signal_group(signal.SIGKILL)
            await self._await_exit()
            await end(self._reading)
            self._output.close()

    async def _connect(self, inbox: Inbox) -> None:
        loop, lines = asyncio.get_running_loop(), asyncio.StreamReader(MAX_MESSAGE_BYTES)
        self._output, _ = await loop.connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(lines), self._child.stdout
        )
        pipe, pacing = await loop.connect_write_pipe(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), self._child.stdin
        )
        self._input = asyncio.StreamWriter(pipe, pacing, None, loop)
        self._reading = asyncio.create_task(self._read(lines, inbox))

    async def _read(self, lines: asyncio.StreamReader, inbox: Inbox) -> None:
        problem = "the server has ended"
        try:
            async for line in lines:
                for message in read_leniently(line):
                    inbox.received(message, None)
        except ValueError:
            problem = f"the server sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB"
        finally:
            inbox.ended(Unavailable(problem, code="upstream"))

    async def _await_exit(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_SECONDS):
                # A launcher may end before the server that has its pipes.
                while self._child.poll() is None or not self._reading.done():  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, number)
