"""MCP's stdio transport: a child process, and one message to a line."""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import IO, Final, cast

from capneg._environment import child_environment
from capneg._live.rpc import Failed, Message
from capneg._messages import printable
from capneg._readers.files import check_size
from capneg._readers.foreign import Origin
from capneg._readers.json_text import parse_json_file
from capneg_schemas.errors import InvalidInput

_GRACE: Final = 0.5
_CHUNK: Final = 1 << 16
_TAIL_BYTES: Final = 2000
_TAIL_LINES: Final = 10


class StdioTransport:
    def __init__(self, command: Sequence[str], origin: Origin) -> None:
        self.revision: str | None = None
        self.received = 0
        self._origin = origin
        self._unsent, self._unread, self._complaints = bytearray(), bytearray(), b""
        self._has_ended = False
        pipe = subprocess.PIPE
        try:
            self._child = subprocess.Popen(
                command, 0, None, pipe, pipe, pipe, env=child_environment(), start_new_session=True
            )
        except OSError as error:
            hint = "; give the program and its arguments as separate words" * (" " in command[0])
            raise origin.error(f"cannot be started: {error.strerror}{hint}") from None
        pipes = self._child.stdin, self._child.stdout, self._child.stderr
        self._input, self._output, self._errors = cast("tuple[IO[bytes], ...]", pipes)
        os.set_blocking(self._input.fileno(), False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._output, selectors.EVENT_READ, self._read_output)
        self._selector.register(self._errors, selectors.EVENT_READ, self._read_errors)

    def send(self, message: Message, deadline: float) -> None:
        self._unsent += json.dumps(message).encode() + b"\n"
        self._selector.register(self._input, selectors.EVENT_WRITE, self._write)
        try:
            while self._unsent:
                self._wait(deadline)
        finally:
            self._selector.unregister(self._input)

    def receive(self, deadline: float) -> object:
        while True:
            line = self._line(deadline).decode(errors="replace").strip("\ufeff \t\r\n")
            if not line.startswith(("{", "[")):
                continue  # Many servers log to their standard output.
            try:
                return parse_json_file(line, f"{self._origin.source}: a reply")
            except InvalidInput:
                if line[0] == "{" and '"jsonrpc"' in line and '"result"' in line:
                    raise

    def close(self) -> None:
        try:
            self._input.close()
            self._await_exit()
            self._signal_group(signal.SIGTERM)
            self._await_exit()
        finally:
            # Also when the child has ended: a launcher may leave the real server behind.
            self._signal_group(signal.SIGKILL)
            self._child.wait()
            for resource in (self._selector, self._output, self._errors):
                resource.close()

    def interrupt(self) -> None:
        """From another thread: end the child, so that the wait for it ends."""
        if self._child.returncode is None:
            self._signal_group(signal.SIGKILL)

    def last_words(self) -> str:
        lines = self._complaints.decode(errors="replace").strip().splitlines()[-_TAIL_LINES:]
        tail = "".join(f"\n  {printable(line)}" for line in lines)
        return f"; its standard error ends:{tail}" if tail else ""

    def _line(self, deadline: float) -> bytearray:
        searched = 0
        while (end := self._unread.find(b"\n", searched)) < 0:
            if self._has_ended:
                raise self._ended()
            searched = len(self._unread)
            self._wait(deadline)
        line = self._unread[:end]
        del self._unread[: end + 1]
        return line

    def _wait(self, deadline: float) -> None:
        left = deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        for key, _ in self._selector.select(left):
            key.data()

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._input.fileno(), self._unsent)]
        except BrokenPipeError:
            self._unsent.clear()  # What it wrote before it ended is still to be read.

    def _read_output(self) -> None:
        chunk = os.read(self._output.fileno(), _CHUNK)
        self.received += len(chunk)
        self._unread += chunk or b"\n"
        check_size(len(self._unread), f"{self._origin.source}: a reply")
        if not chunk:
            self._has_ended = True
            self._selector.unregister(self._output)

    def _read_errors(self) -> None:
        chunk = os.read(self._errors.fileno(), _CHUNK)
        self._complaints = (self._complaints + chunk)[-_TAIL_BYTES:]
        if not chunk:
            self._selector.unregister(self._errors)

    def _ended(self) -> Failed:
        deadline = time.monotonic() + _GRACE
        with contextlib.suppress(TimeoutError):
            while self._selector.get_map():
                self._wait(deadline)
        self._await_exit()
        status = self._child.returncode
        how = "closed its output" if status is None else f"ended with status {status}"
        return Failed(f"{self._origin.source}: {how} before it answered{self.last_words()}")

    def _await_exit(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_GRACE)

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, number)
