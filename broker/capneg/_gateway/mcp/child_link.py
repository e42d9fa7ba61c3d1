"""A link to a server that runs as a child process. Its standard error is ours."""

import asyncio
import contextlib
import os
import signal
from asyncio.subprocess import PIPE, Process
from collections.abc import Mapping, Sequence
from typing import Final, Self, cast

from capneg._environment import child_environment
from capneg._gateway.jsonrpc import MAX_MESSAGE_BYTES, Message, encode, read_leniently
from capneg._gateway.mcp.link import Inbox
from capneg._tasks import end
from capneg_schemas.errors import Unavailable

_GRACE_SECONDS: Final = 0.5
_SENDING_SECONDS: Final = 30


class ChildLink:
    def __init__(self, child: Process, inbox: Inbox) -> None:
        self._child = child
        self._input = cast("asyncio.StreamWriter", child.stdin)
        self._reading = asyncio.create_task(self._read(inbox))

    @classmethod
    async def start(cls, command: Sequence[str], inbox: Inbox) -> Self:
        try:
            child = await asyncio.create_subprocess_exec(
                *command,
                stdin=PIPE,
                stdout=PIPE,
                env=child_environment(),
                start_new_session=True,
                limit=MAX_MESSAGE_BYTES,
            )
        except OSError as error:
            problem = f"the server cannot be started: {error.strerror}"
            raise Unavailable(problem, code="upstream") from None
        return cls(child, inbox)

    async def send(self, message: Message, headers: Mapping[str, str] | None = None) -> None:
        try:
            self._input.write(encode(message) + b"\n")
            await asyncio.wait_for(self._input.drain(), _SENDING_SECONDS)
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

    async def _read(self, inbox: Inbox) -> None:
        problem = "the server has ended"
        try:
            async for line in cast("asyncio.StreamReader", self._child.stdout):
                for message in read_leniently(line):
                    inbox.received(message, None)
        except ValueError:
            problem = f"the server sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB"
        finally:
            inbox.ended(Unavailable(problem, code="upstream"))

    async def _await_exit(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._child.wait(), _GRACE_SECONDS)

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, number)
