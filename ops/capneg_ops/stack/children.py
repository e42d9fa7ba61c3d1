"""The processes of a local stack: start one, stop it, and keep its log."""

import asyncio
import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import IO, Final

from capneg._environment import child_environment
from capneg_ops.admin.folder import Folder
from capneg_ops.stack.disk import has_room
from capneg_ops.stack.network import (
    LOOPBACK,
    LOOPBACK_FOR,
    is_free,
)
from capneg_schemas.errors import Unavailable
from capneg_workers import (
    DRAIN_SECONDS,
)

START_SECONDS: Final = 60

_POLL_SECONDS: Final = 0.02
_MAX_LOG_BYTES: Final = 32 << 20
_LAST_WORDS_SECONDS: Final = 5
_PR_SET_PDEATHSIG: Final = 1

# From the line's start, since other lines quote what a client has sent.
_OUT_OF_SPACE: Final = re.compile(
    rb"\[\d+] \S+ \S+ \[(ERR|WRN)] (JetStream|Filestore) "
    rb"(out of .*resources|.*(no space left on device|disk quota exceeded))"
)


class ChildProcess:
    """A supervised process, which is ready once its port is open, or at once if it has none."""

    def __init__(
        self, name: str, command: Sequence[str], folder: Folder, port: int = 0, host: str = LOOPBACK
    ) -> None:
        self.name = name
        self.log = folder.logs / f"{name}.log"
        self._command = command
        self._folder = folder
        self._host, self._port = host, port
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    async def start(self) -> None:
        if not self._port:
            self._spawn()
            return
        if not is_free(self._host, self._port):
            raise Unavailable(
                f"{self.name} needs port {self._port}, which another process holds; "
                f"end that process, or change the port in {self._folder.state}",
                code="port_in_use",
            )
        self._spawn()
        try:
            async with asyncio.timeout(START_SECONDS):
                while self.is_alive:
                    if await self._is_listening():
                        return
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            await self.stop()
        last_lines = (await self._last_words()).decode(errors="replace").strip().splitlines()
        cause = last_lines[-1] if last_lines else "it wrote nothing"
        raise Unavailable(f"{self.name} did not start: {cause} (see {self.log})")

    async def stop(self) -> None:
        process = self._process
        if process is None or not self.is_alive:
            return
        process.terminate()
        process.send_signal(signal.SIGCONT)
        deadline = asyncio.get_running_loop().time() + DRAIN_SECONDS + 5
        while process.poll() is None:
            if asyncio.get_running_loop().time() > deadline:
                process.kill()
            await asyncio.sleep(_POLL_SECONDS)

    def trim_log(self) -> None:
        """The logs share a disk with JetStream. The child appends, so it goes on at the start."""
        with contextlib.suppress(OSError):
            if self.log.stat().st_size > _MAX_LOG_BYTES:
                try:
                    shutil.copyfile(self.log, self.log.with_suffix(".old.log"))
                finally:
                    os.truncate(self.log, 0)

    async def _last_words(self) -> bytes:
        return self.log.read_bytes()[-2000:]

    def _spawn(self) -> None:
        # The stack's settings are in its folder; the caller's may be meant for another broker.
        environment = child_environment()
        for tuning in ("CAPNEG_LOG_LEVEL", "CAPNEG_CONCURRENCY", "CAPNEG_BACKLOG"):
            environment[tuning] = os.environ.get(tuning, "")
        with self._output() as log:
            self._process = subprocess.Popen(
                self._command,
                cwd=self._folder.path,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Out of reach of Ctrl-C, so that the workers can finish before the servers stop.
                start_new_session=True,
                preexec_fn=_ending_with_parent(),  # noqa: PLW1509 - one system call, and no lock
            )

    def _output(self) -> IO[bytes]:
        return self.log.open("ab")

    async def _is_listening(self) -> bool:
        try:
            host = LOOPBACK_FOR.get(self._host, self._host)
            _, writer = await asyncio.open_connection(host, self._port)
        except OSError:
            return False
        writer.close()
        return True


class NatsProcess(ChildProcess):
    """After one write to a full disk, NATS fails until it is restarted.

    A recent one says so only in its log, which shares the disk and so passes through a pipe.
    NATS 2.9 deadlocks without a word.
    """

    is_out_of_space = False
    is_hung = False

    def disk_trouble(self) -> str:
        disk = f"the disk that holds {self._folder.data}"
        if not has_room(self._folder.data):
            return f"{disk} is full"
        if self.is_out_of_space:
            return f"{disk} was full, so NATS is restarted"
        return f"NATS hangs and is restarted; {disk} may have been full" if self.is_hung else ""

    async def start(self) -> None:
        if not has_room(self._folder.data):
            raise Unavailable(f"NATS cannot start: the disk that holds {self._folder.data} is full")
        self.is_out_of_space = self.is_hung = False
        await super().start()

    async def stop(self) -> None:
        # A deadlocked one would never finish stopping.
        if (self.is_out_of_space or self.is_hung) and self._process:
            self._process.kill()
        await super().stop()

    async def _last_words(self) -> bytes:
        await asyncio.to_thread(self._copier.join, _LAST_WORDS_SECONDS)
        return await super()._last_words()

    def _output(self) -> IO[bytes]:
        reading, writing = os.pipe()
        self._copier = threading.Thread(target=self._copy_log, args=(reading,), daemon=True)
        self._copier.start()
        return os.fdopen(writing, "wb")

    def _copy_log(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb") as lines:
            for line in lines:
                if _OUT_OF_SPACE.match(line):
                    self.is_out_of_space = True
                with contextlib.suppress(OSError), self.log.open("ab") as log:
                    log.write(line)


def _ending_with_parent() -> Callable[[], object] | None:
    """Even a supervisor that is killed outright leaves nothing behind, where the system allows."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
