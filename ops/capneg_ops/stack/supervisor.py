"""Run NATS, Redis, the workers and the archiver from a folder, and restart whichever dies."""

import asyncio
import contextlib
import logging
import math
import secrets
import sys
from collections.abc import AsyncIterator, Awaitable
from typing import Final, NamedTuple

from msgspec.structs import replace

from capneg._files import write_json, write_private
from capneg._nats import first_closed
from capneg._readers import read_credentials
from capneg._tasks import end
from capneg_ops.admin import nats_auth
from capneg_ops.admin.control import Control
from capneg_ops.admin.folder import Folder, FolderState, Ports, new_state
from capneg_ops.admin.policy import seed_policy
from capneg_ops.admin.repair import repair
from capneg_ops.admin.users import note_missed_ends
from capneg_ops.stack import servers
from capneg_ops.stack.children import START_SECONDS, ChildProcess, NatsProcess
from capneg_ops.stack.disk import has_room
from capneg_ops.stack.network import (
    LOOPBACK,
    Exposure,
    free_ports,
    is_free,
    reserve,
    with_token,
)
from capneg_ops.stack.syncer import Syncer
from capneg_schemas.credentials import ControllerCredentials, OperatorCredentials, WorkerCredentials
from capneg_schemas.documents import Policy
from capneg_schemas.encoding import FORMAT
from capneg_schemas.errors import Error, InvalidInput, Unavailable
from capneg_schemas.records import StoredDocument
from capneg_workers import (
    CONFIG,
    JWKS_PATH,
    METRICS_PATH,
    UP_SERVER_NAME,
    Store,
    open_store,
)

_WATCH_SECONDS: Final = 0.1
_ROTATION_SECONDS: Final = 0.5
_DISK_SECONDS: Final = 1.0
_SILENCES_OF_A_HANG: Final = 15
"""Unanswered questions in a row. A count, since a clock also runs while the machine sleeps."""
_LONGEST_PAUSE: Final = 5.0
_CONTROLLER_PAUSE: Final = 2.0

_log = logging.getLogger("capneg.up")


class Archiving(NamedTuple):
    """`location` replaces the one that the folder remembers."""

    is_on: bool = True
    location: str | None = None


class Stack:
    def __init__(
        self, folder: Folder, workers: int, exposure: Exposure, archiving: Archiving
    ) -> None:
        self._arguments = folder, workers, exposure, archiving
        self._set_up(*self._arguments)

    def _set_up(
        self, folder: Folder, workers: int, exposure: Exposure, archiving: Archiving
    ) -> None:
        nats_program, redis_program = servers.find_programs()
        state, ports = _state_for(folder, workers)
        state = replace(state, archive=archiving.location or state.archive)
        self._state = state = _ending_earlier_workers(folder, state)
        self.folder = folder
        self.archive = state.archive or str(folder.archive)
        self.nats_url = exposure.url(ports.nats)
        self.redis_url = f"redis://:{state.redis_password}@{LOOPBACK}:{ports.redis}/0"
        self.worker_urls = [f"http://{LOOPBACK}:{port}" for port in ports.workers[:workers]]
        self.dashboard_address: str | None = None
        """Without the token. Null unless the dashboard is served."""
        self._join_port = ports.join or 0
        self.join_url = exposure.url(self._join_port, "http", "https")
        self._exposure = exposure
        self._controller: asyncio.Task[None] | None = None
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
        self._syncer = Syncer(folder, state.issuer, self._nats.disk_trouble)
        self._syncing = contextlib.AsyncExitStack()
        self._redis = ChildProcess(
            "redis", [redis_program, folder.redis_config.name], folder, ports.redis
        )
        # -P: the working directory's own modules must not shadow ours.
        capneg, here = [sys.executable, "-P", "-m", "capneg_ops"], ["--dir", str(folder.path)]
        worker = [*capneg, "worker", *here]
        archiver = [*capneg, "archiver", *here, "--archive", self.archive, f"--watch={folder.data}"]
        self._archivers = [ChildProcess("archiver", archiver, folder)] if archiving.is_on else []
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
        syncing = self._syncer.serving(self.operator.store, self._repair)
        await self._syncing.enter_async_context(syncing)
        opening = open_store(self.operator.store, "capneg-up")
        store = await self._in_process.enter_async_context(opening)
        if self._state.ended_users:
            await note_missed_ends(store, self._state.ended_users)
        if not await _is_policy_damaged(store):
            await seed_policy(Control(store, self.operator), policy)
        # The dashboard loads while the workers do.
        last = [self._serve_dashboard(store)] if dashboard else []
        await _all_of(
            *(worker.start() for worker in self._workers), self._start_controller(), *last
        )
        # Last, and nothing waits for it: its readers do.
        await _all_of(*(archiver.start() for archiver in self._archivers))
        self._publish()

    async def _repair(self, store: Store) -> None:
        try:
            for finding in await repair(store, self.operator, self._state.history, is_quick=True):
                _log.warning("%s; run `capneg rotate worker`, unless you know the cause", finding)
        except Error as error:
            _log.error("cannot repair the store: %s", error)

    async def supervise(self) -> None:
        while True:
            children = self._nats, self._redis, *self._workers, *self._archivers
            watchers = self._watch_disk(), self._keep_controller_alive(), self._until_rotated()
            tasks = list(map(asyncio.create_task, (*watchers, *map(self._keep_alive, children))))
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            finally:
                await end(*tasks)
            _log.warning("credentials were replaced, so the stack restarts")
            has_dashboard = self.dashboard_address is not None
            await self.stop()
            self._set_up(*self._arguments)
            await self.start(None, dashboard=has_dashboard)

    async def _until_rotated(self) -> None:
        while True:
            await asyncio.sleep(_ROTATION_SECONDS)
            with contextlib.suppress(InvalidInput, OSError):
                if self.folder.keys().rotation_id != self._state.rotation_id:
                    return

    async def stop(self) -> None:
        self.folder.running.unlink(missing_ok=True)
        try:
            clients = *self._workers, *self._archivers
            await _all_of(
                end(self._controller), self._in_process.aclose(), *(each.stop() for each in clients)
            )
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
            elif silences > 1 and clock() - last_full < START_SECONDS:
                nats.is_out_of_space = True
            if (trouble := nats.disk_trouble()) != told:
                _log.warning("%s", trouble or f"the disk that holds {data} has room")
                told = trouble
            if (nats.is_out_of_space or nats.is_hung) and has_room(data):
                await nats.stop()
                silences, last_full = 0, -math.inf

    async def _start_controller(self) -> None:
        ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._controller = asyncio.create_task(self._run_controller(ready))
        await asyncio.wait([ready, self._controller], return_when=asyncio.FIRST_COMPLETED)
        if not ready.done():
            self._controller.result()

    async def _run_controller(self, ready: asyncio.Future[None]) -> None:
        """It ends only by an error. It reads its credentials anew, as they may be replaced."""
        from capneg._gateway import Listener
        from capneg_ops.controller.serving import serving_controller

        exposure, port = self._exposure, self._join_port
        credentials = read_credentials(self.folder.controller_credentials, ControllerCredentials)
        if not is_free(exposure.listen, port):
            raise Unavailable(
                f"the join route needs port {port}, which another process holds; "
                f"end that process, or change the port in {self.folder.state}",
                code="port_in_use",
            )
        listener = Listener((exposure.listen, port), public_url=self.join_url, tls=exposure.tls)
        with contextlib.closing(listener):
            async with serving_controller(credentials, listener) as buses:
                ready.set_result(None)
                raise await first_closed(buses)

    async def _keep_controller_alive(self) -> None:
        while self._controller:
            await asyncio.wait([self._controller])
            (cause,) = await asyncio.gather(self._controller, return_exceptions=True)
            trace = None if isinstance(cause, Error) else cause
            _log.error("the controller has stopped: %s", cause, exc_info=trace)
            await asyncio.sleep(_CONTROLLER_PAUSE)
            with contextlib.suppress(Exception):
                await self._start_controller()
                _log.warning("the controller runs again")

    async def _serve_dashboard(self, store: Store) -> None:
        # Imported only now, so that the children start while the web server loads.
        from capneg._gateway import Listener
        from capneg_ops.dashboard.app import serving_dashboard

        listener = Listener((LOOPBACK, self._dashboard_port))
        serving = serving_dashboard(
            Control(store, self.operator), listener, self._dashboard_token, self.folder.path
        )
        await self._in_process.enter_async_context(serving)
        self.dashboard_address = listener.url

    async def _keep_alive(self, child: ChildProcess) -> None:
        """A child that keeps failing is started less and less often."""
        clock = asyncio.get_running_loop().time
        pause, started = 0.0, -math.inf
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            child.trim_log()
            if child.is_alive:
                self._publish_if_stale()
                continue
            has_lasted = clock() - started > 2 * _LONGEST_PAUSE
            pause = 0 if has_lasted else min(2 * pause + _WATCH_SECONDS, _LONGEST_PAUSE)
            await asyncio.sleep(pause)
            started = clock()
            try:
                self._down.add(child.name)
                await child.start()
                self._down.discard(child.name)
                self._is_stale = True
                self._publish_if_stale()
            except (Unavailable, OSError) as error:
                _log.error("%s", error)
            else:
                again = f"runs again as process {child.pid}"
                _log.warning("%s had stopped, and %s (see %s)", child.name, again, child.log)

    def _publish_if_stale(self) -> None:
        """The file says that the stack is ready, so it waits for the last child, and for room."""
        if self._is_stale and not self._down:
            with contextlib.suppress(OSError):
                self._publish()
                self._is_stale = False

    def _publish(self) -> None:
        pids = {"nats": self._nats.pid, "redis": self._redis.pid}
        for archiver in self._archivers:
            pids["archiver"] = archiver.pid
        description = {
            "format": FORMAT,
            "nats_url": self.nats_url,
            "redis_url": self.redis_url,
            "dashboard_url": self.dashboard_url,
            "join_url": self.join_url,
            "metrics_urls": [url + METRICS_PATH for url in self.worker_urls],
            "jwks_url": self.worker_urls[0] + JWKS_PATH,
            "rotation_id": self._state.rotation_id,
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
    archiving: Archiving = Archiving(),  # noqa: B008 - it cannot be changed
) -> AsyncIterator[Stack]:
    servers.check_nats_is_safe(exposure)
    with folder.locked():
        folder.running.unlink(missing_ok=True)
        stack = Stack(folder, workers, exposure, archiving)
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
    for port in filter(
        None, (ports.nats, ports.redis, *ports.workers, ports.dashboard, ports.join)
    ):
        reserve(port)
    spare, *more = free_ports(1 + max(0, workers - len(ports.workers)))
    dashboard = ports.dashboard or spare
    if not is_free(LOOPBACK, dashboard):
        # No credentials name this port, so it is no reason to keep the broker down.
        _log.warning("another process holds port %d; the dashboard moves to %d", dashboard, spare)
        dashboard = spare
    join = ports.join or free_ports(1)[0]
    ports = replace(ports, workers=(*ports.workers, *more), dashboard=dashboard, join=join)
    token = state.dashboard_token or secrets.token_urlsafe(32)
    return replace(state, ports=ports, dashboard_token=token), ports


def _ending_earlier_workers(folder: Folder, state: FolderState) -> FolderState:
    """An earlier release gave its workers wider rights, and new NATS users at each start."""
    if state.nats_signing_key:
        return state
    _log.warning(
        "this folder is from an earlier release, whose workers could write the policy; copies of "
        "worker.creds from before its last start can do so until you run `capneg rotate operator`"
    )
    with contextlib.suppress(InvalidInput):
        last = read_credentials(folder.worker_credentials, WorkerCredentials)
        users = {nats_auth.public_key(each.seed) for each in (last.bus, last.store)}
        ended = sorted(users.union(state.ended_users).difference(state.users_of("worker")))
        return replace(state, ended_users=tuple(ended))
    return state


async def _is_policy_damaged(store: Store) -> bool:
    """The stack starts all the same, as `capneg policy set` needs it."""
    try:
        await store.load(CONFIG, "policy", StoredDocument)
    except InvalidInput as error:
        if error.field == "format":
            raise
        return True
    return False


async def _all_of(*steps: Awaitable[object]) -> None:
    """They begin in this order, and each runs to its end before a failure is raised."""
    for result in await asyncio.gather(*steps, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
