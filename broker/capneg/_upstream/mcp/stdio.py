"""MCP's stdio transport: a child process, and one message to a line.

The event loop does not start the child: uvloop would leave other descriptors open in it, and give
it sockets for pipes, on which `/dev/stdout` cannot be opened.
"""

import asyncio
import contextlib
import os
import re
import signal
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from subprocess import PIPE, Popen
from typing import Final, Self

from capneg._environment import child_environment
from capneg._messages import printable
from capneg._readers import Origin, ServerDescription
from capneg._upstream.errors import ExchangeFailed, NoReply, Unusable
from capneg._upstream.jsonrpc import Frame, Framer, Message, encode, read_leniently
from capneg._upstream.mcp.client import Receiver, Transport
from capneg._upstream.mcp.server import McpUpstream, Question

_LAUNCHERS: Final = ("doas", "env", "nice", "nohup", "sudo", "timeout")
_RUN_ELSEWHERE: Final = ("docker", "kubectl", "nerdctl", "podman", "ssh")

_END_OF_LINE: Final = re.compile(b"\n")
_CHUNK_BYTES: Final = 1 << 18
_GRACE_SECONDS: Final = 1.5
"""For the server to end by itself, and again after SIGTERM. It may have a lock to release."""
_SENDING_SECONDS: Final = 30
_POLL_SECONDS: Final = 0.005
_TAIL_BYTES: Final = 2000
_TAIL_LINES: Final = 10


class CommandUpstream(McpUpstream):
    """With no `is_local`, the command tells whether the server runs on this machine."""

    is_program = True

    def __init__(self, words: Sequence[str], timeout: float, *, is_local: bool | None) -> None:
        # Only the program is named in messages: its arguments may hold secrets.
        program = PurePath(words[0]).name
        if is_local is None:
            started = words if program in _LAUNCHERS else [program]
            is_local = all(word not in _RUN_ELSEWHERE for word in started)
        super().__init__(Origin(printable(program)), timeout, is_local=is_local)
        self.words = words

    async def _survey(self, question: Question, features: frozenset[str]) -> ServerDescription:
        async def connect(_revision: str, receiver: Receiver) -> Transport:
            return await StdioTransport.start(self.words, receiver, captures_errors=True)

        return await question(self._probe(connect, features))

    async def _connect(self, revision: str, receiver: Receiver) -> Transport:
        return await StdioTransport.start(self.words, receiver)


class StdioTransport(Transport):
    """The child's standard error is ours, unless it is captured to explain a failure."""

    def __init__(self, command: Sequence[str], *, captures_errors: bool) -> None:
        errors = PIPE if captures_errors else None
        try:
            self._child = Popen(
                command,
                0,
                None,
                PIPE,
                PIPE,
                errors,
                env=child_environment(),
                start_new_session=True,
            )
        except OSError as error:
            problem = f"cannot be started: {error.strerror}"
            hint = "; give the program and its arguments as separate words" * (" " in command[0])
            raise Unusable(f"the server {problem}", problem + hint) from None
        self._pipes: list[asyncio.BaseTransport] = []
        self._readers: list[asyncio.Task[None]] = []
        self._error_tail = b""

    @classmethod
    async def start(
        cls, command: Sequence[str], receiver: Receiver, *, captures_errors: bool = False
    ) -> Self:
        transport = cls(command, captures_errors=captures_errors)
        try:
            await transport._open_pipes(receiver)
        except BaseException:
            transport._signal_group(signal.SIGKILL)
            raise
        return transport

    async def send(self, message: Message, headers: Mapping[str, str] | None = None) -> None:
        try:
            self._input.write(encode(message) + b"\n")
            if self._input.transport.get_write_buffer_size() or self._input.is_closing():
                async with asyncio.timeout(_SENDING_SECONDS):
                    await self._input.drain()
        except (OSError, RuntimeError):
            raise ExchangeFailed("the server has stopped reading") from None

    async def aclose(self) -> None:
        try:
            self._input.close()
            await self._await_exit()
            self._signal_group(signal.SIGTERM)
            await self._await_exit()
        finally:
            # Also when the child has ended: a launcher may leave the real server behind.
            self._signal_group(signal.SIGKILL)
            for pipe in self._pipes:
                pipe.close()
            await self._await_exit()

    async def explain(self, error: ExchangeFailed) -> None:
        if not isinstance(error, NoReply):
            await self._await_exit()
            status = self._child.returncode
            how = "closed a pipe" if status is None else f"ended with status {status}"
            error.detail = f"{how} before it answered"
        if lines := self._error_tail.decode(errors="replace").strip().splitlines()[-_TAIL_LINES:]:
            tail = "".join(f"\n  {printable(line)}" for line in lines)
            error.detail += f"; its standard error ends:{tail}"

    async def _open_pipes(self, receiver: Receiver) -> None:
        loop = asyncio.get_running_loop()
        pipe, pacing = await loop.connect_write_pipe(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), self._child.stdin
        )
        self._input = asyncio.StreamWriter(pipe, pacing, None, loop)
        output = await self._reader_of(self._child.stdout)
        self._readers.append(asyncio.create_task(self._read_messages(output, receiver)))
        if self._child.stderr:
            errors = await self._reader_of(self._child.stderr)
            self._readers.append(asyncio.create_task(self._read_errors(errors)))

    async def _reader_of(self, file: object) -> asyncio.StreamReader:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(_CHUNK_BYTES)
        pipe, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), file)
        self._pipes.append(pipe)
        return reader

    async def _read_messages(self, output: asyncio.StreamReader, receiver: Receiver) -> None:
        def deliver(line: Frame) -> None:
            for message in read_leniently(line.data, is_clipped=line.is_clipped):
                receiver.received(message, None)

        lines = Framer(_END_OF_LINE)
        try:
            while chunk := await output.read(_CHUNK_BYTES):
                for line in lines.feed(chunk):
                    deliver(line)
            deliver(lines.rest())
        finally:
            receiver.ended(ExchangeFailed("the server has ended"))

    async def _read_errors(self, errors: asyncio.StreamReader) -> None:
        while chunk := await errors.read(_CHUNK_BYTES):
            self._error_tail = (self._error_tail + chunk)[-_TAIL_BYTES:]

    async def _await_exit(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_SECONDS):
                while not self._has_exited():  # noqa: ASYNC110 - the loop does not watch the child
                    await asyncio.sleep(_POLL_SECONDS)

    def _has_exited(self) -> bool:
        # A launcher may end before the server that has its pipes.
        return self._child.poll() is not None and all(task.done() for task in self._readers)

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, number)
