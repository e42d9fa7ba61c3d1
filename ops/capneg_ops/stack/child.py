"""One supervised process, which is ready once its port is open."""

import asyncio
import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Final

from capneg._environment import child_environment
from capneg_ops.stack.folder import Folder
from capneg_ops.stack.network import LOOPBACK, is_free
from capneg_schemas.errors import Unavailable
from capneg_workers.terms import DRAIN_SECONDS

_START_SECONDS: Final = 60
_POLL_SECONDS: Final = 0.02
_MAX_LOG_BYTES: Final = 32 << 20
_PR_SET_PDEATHSIG: Final = 1
_LOOPBACK_FOR: Final = {"0.0.0.0": LOOPBACK, "::": "::1"}


class Child:
    def __init__(
        self, name: str, command: Sequence[str], folder: Folder, port: int, host: str = LOOPBACK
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
        if not is_free(self._host, self._port):
            raise Unavailable(
                f"{self.name} needs port {self._port}, which another process holds; "
                f"end that process, or change the port in {self._folder.state}",
                code="port_in_use",
            )
        self._spawn()
        try:
            async with asyncio.timeout(_START_SECONDS):
                while self.is_alive:
                    if await self._answers():
                        return
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            await self.stop()
        last_words = self.log.read_bytes()[-2000:].decode(errors="replace").strip().splitlines()
        cause = last_words[-1] if last_words else "it wrote nothing"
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

    def _spawn(self) -> None:
        # The stack's settings are in its folder; the caller's may be meant for another broker.
        environment = child_environment()
        for tuning in ("CAPNEG_LOG_LEVEL", "CAPNEG_CONCURRENCY", "CAPNEG_BACKLOG"):
            environment[tuning] = os.environ.get(tuning, "")
        with self.log.open("ab") as log:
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

    async def _answers(self) -> bool:
        try:
            host = _LOOPBACK_FOR.get(self._host, self._host)
            _, writer = await asyncio.open_connection(host, self._port)
        except OSError:
            return False
        writer.close()
        return True


def _ending_with_parent() -> Callable[[], object] | None:
    """Even a supervisor that is killed outright leaves nothing behind, where the system allows."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
