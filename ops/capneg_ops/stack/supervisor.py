"""Run NATS, Redis and the workers from a folder, and restart whichever dies."""

import asyncio
import contextlib
import ctypes
import logging
import math
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import IO, Final

from msgspec.structs import replace

from capneg._environment import child_environment
from capneg._files import write_json, write_private
from capneg._readers import read_credentials
from capneg_ops.admin.folder import Folder, FolderState, Ports, new_state
from capneg_ops.dashboard.traffic import Traffic, follow_workers
from capneg_ops.stack import servers
from capneg_ops.stack.disk import has_room
from capneg_ops.stack.network import (
    LOOPBACK,
    LOOPBACK_FOR,
    Exposure,
    free_ports,
    is_free,
    with_token,
)
from capneg_ops.stack.syncer import Syncer
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.documents import Policy
from capneg_schemas.encoding import FORMAT
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_workers import (
    DRAIN_SECONDS,
    JWKS_PATH,
    METRICS_PATH,
    UP_SERVER_NAME,
    Registry,
    Store,
    ensure_policy,
    open_store,
)

_START_SECONDS: Final = 60
_POLL_SECONDS: Final = 0.02
_MAX_LOG_BYTES: Final = 32 << 20
_PR_SET_PDEATHSIG: Final = 1

_WATCH_SECONDS: Final = 0.1
_DISK_SECONDS: Final = 1.0
_SILENCES_OF_A_HANG: Final = 15
"""Unanswered questions in a row. A count, since a clock also runs while the machine sleeps."""
_LONGEST_PAUSE: Final = 5.0

# From the line's start, since other lines quote what a client has sent.
_OUT_OF_SPACE: Final = re.compile(
    rb"\[\d+] \S+ \S+ \[(ERR|WRN)] (JetStream|Filestore) "
    rb"(out of .*resources|.*(no space left on device|disk quota exceeded))"
)

_log = logging.getLogger("capneg.up")


class ChildProcess:
    """A supervised process, which is ready once its port is open."""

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
        await asyncio.to_thread(self._copier.join, _LONGEST_PAUSE)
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


class Stack:
    def __init__(self, folder: Folder, workers: int, exposure: Exposure) -> None:
        nats_program, redis_program = servers.find_programs()
        state, ports = _state_for(folder, workers)
        self.folder = folder
        self.nats_url = exposure.url(ports.nats)
        self.redis_url = f"redis://:{state.redis_password}@{LOOPBACK}:{ports.redis}/0"
        self.worker_urls = [f"http://{LOOPBACK}:{port}" for port in ports.workers[:workers]]
        self.dashboard_address: str | None = None
        """Without the token. Null unless the dashboard is served."""
        self._dashboard_port = ports.dashboard or 0
        self._dashboard_token = state.dashboard_token or ""
        self._in_process = contextlib.AsyncExitStack()

        folder.write(state, self.nats_url, self.redis_url, exposure.authority())
        for private in (folder.logs, folder.data):
            private.mkdir(mode=0o700, exist_ok=True)
        nats_config = servers.nats_config(folder, exposure, ports.nats)
        write_private(folder.nats_config, nats_config.encode())
        redis_config = servers.redis_config(ports.redis, state.redis_password)
        write_private(folder.redis_config, redis_config.encode())
        self.operator = read_credentials(folder.operator_credentials, OperatorCredentials)

        self._down: set[str] = set()
        self._is_stale = False
        nats = [nats_program, "--config", folder.nats_config.name, "--name", UP_SERVER_NAME]
        self._nats = NatsProcess("nats", nats, folder, ports.nats, exposure.listen)
        self._syncer = Syncer(folder, self._nats.disk_trouble)
        self._syncing = contextlib.AsyncExitStack()
        self._redis = ChildProcess(
            "redis", [redis_program, folder.redis_config.name], folder, ports.redis
        )
        # -P: the working directory's own modules must not shadow ours.
        worker = [sys.executable, "-P", "-m", "capneg_ops", "worker", "--dir", str(folder.path)]
        self._workers = [
            ChildProcess(
                f"worker-{number}", [*worker, "--http", f"{LOOPBACK}:{port}"], folder, port
            )
            for number, port in enumerate(ports.workers[:workers], start=1)
        ]

    @property
    def dashboard_url(self) -> str | None:
        return self.dashboard_address and with_token(self.dashboard_address, self._dashboard_token)

    async def start(self, policy: Policy | None, *, dashboard: bool) -> None:
        await _all_of(self._nats.start(), self._redis.start())
        await self._syncing.enter_async_context(self._syncer.serving(self.operator.store))
        opening = open_store(self.operator.store, "capneg-up")
        store = await self._in_process.enter_async_context(opening)
        await ensure_policy(Registry(store), policy)
        # The dashboard listens before there is a worker, and loads while the workers do.
        last = [self._serve_dashboard(store, await follow_workers(store))] if dashboard else []
        await _all_of(*(worker.start() for worker in self._workers), *last)
        self._publish()

    async def supervise(self) -> None:
        children = self._nats, self._redis, *self._workers
        await asyncio.gather(self._watch_disk(), *map(self._keep_alive, children))

    async def stop(self) -> None:
        self.folder.running.unlink(missing_ok=True)
        try:
            await _all_of(self._in_process.aclose(), *(worker.stop() for worker in self._workers))
        finally:
            # Only now, as a worker that is finishing may still revoke.
            await self._syncing.aclose()
            await _all_of(self._nats.stop(), self._redis.stop())
            await self._syncer.note_clean_end()

    async def _watch_disk(self) -> None:
        """Stop a NATS that has failed to write, once there is room to start it again."""
        nats, data, clock = self._nats, self.folder.data, asyncio.get_running_loop().time
        told, silences, last_full = "", 0, -math.inf
        while True:
            await asyncio.sleep(_DISK_SECONDS)
            last_full = last_full if has_room(data) else clock()
            if not nats.is_alive or "nats" in self._down or await self._syncer.jetstream_answers():
                silences = 0
            elif (silences := silences + 1) >= _SILENCES_OF_A_HANG:
                nats.is_hung = True
            elif silences > 1 and clock() - last_full < _START_SECONDS:
                nats.is_out_of_space = True
            if (trouble := nats.disk_trouble()) != told:
                _log.warning("%s", trouble or f"the disk that holds {data} has room")
                told = trouble
            if (nats.is_out_of_space or nats.is_hung) and has_room(data):
                await nats.stop()
                silences, last_full = 0, -math.inf

    async def _serve_dashboard(self, store: Store, traffic: Traffic) -> None:
        # Imported only now, so that the children start while the web server loads.
        from capneg._gateway import Listener
        from capneg_ops.dashboard.app import serving_dashboard

        listener = Listener((LOOPBACK, self._dashboard_port))
        serving = serving_dashboard(store, traffic, listener, self._dashboard_token)
        await self._in_process.enter_async_context(serving)
        self.dashboard_address = listener.url

    async def _keep_alive(self, child: ChildProcess) -> None:
        pause = _WATCH_SECONDS
        while True:
            await asyncio.sleep(pause)
            child.trim_log()
            if child.is_alive:
                self._publish_if_stale()
                continue
            try:
                self._down.add(child.name)
                await child.start()
                self._down.discard(child.name)
                self._is_stale = True
                self._publish_if_stale()
            except (Unavailable, OSError) as error:
                _log.error("%s", error)
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                _log.warning("%s had stopped, and runs again as process %s", child.name, child.pid)
                pause = _WATCH_SECONDS

    def _publish_if_stale(self) -> None:
        """The file says that the stack is ready, so it waits for the last child, and for room."""
        if self._is_stale and not self._down:
            with contextlib.suppress(OSError):
                self._publish()
                self._is_stale = False

    def _publish(self) -> None:
        pids = {"nats": self._nats.pid, "redis": self._redis.pid}
        description = {
            "format": FORMAT,
            "nats_url": self.nats_url,
            "redis_url": self.redis_url,
            "dashboard_url": self.dashboard_url,
            "metrics_urls": [url + METRICS_PATH for url in self.worker_urls],
            "jwks_url": self.worker_urls[0] + JWKS_PATH,
            "pids": pids | {"workers": [worker.pid for worker in self._workers]},
        }
        write_json(self.folder.running, description)


@contextlib.asynccontextmanager
async def running_stack(
    folder: Folder,
    policy: Policy | None,
    workers: int,
    exposure: Exposure,
    *,
    dashboard: bool = False,
) -> AsyncIterator[Stack]:
    servers.check_nats_is_safe(exposure)
    with folder.locked():
        folder.running.unlink(missing_ok=True)
        stack = Stack(folder, workers, exposure)
        try:
            await stack.start(policy, dashboard=dashboard)
            yield stack
        finally:
            await stack.stop()


def _state_for(folder: Folder, workers: int) -> tuple[FolderState, Ports]:
    """The folder's state, with a port for each worker, and the dashboard's port and token."""
    state = folder.read_state()
    if state is None:
        nats, redis = free_ports(2)
        state = new_state(Ports(nats, redis, ()))
    ports = state.ports
    if ports is None:
        problem = "was made by `capneg setup` for servers of your own; use `capneg worker` with it"
        raise InvalidInput(problem, source=str(folder.path))
    taken = (ports.nats, ports.redis, *ports.workers, ports.dashboard or 0)
    spare, *more = free_ports(1 + max(0, workers - len(ports.workers)), taken)
    dashboard = ports.dashboard or spare
    if not is_free(LOOPBACK, dashboard):
        # No credentials name this port, so it is no reason to keep the broker down.
        _log.warning("another process holds port %d; the dashboard moves to %d", dashboard, spare)
        dashboard = spare
    ports = replace(ports, workers=(*ports.workers, *more), dashboard=dashboard)
    token = state.dashboard_token or secrets.token_urlsafe(32)
    return replace(state, ports=ports, dashboard_token=token), ports


async def _all_of(*steps: Awaitable[object]) -> None:
    """They begin in this order, and each runs to its end before a failure is raised."""
    for result in await asyncio.gather(*steps, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
