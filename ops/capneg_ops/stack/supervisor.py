"""Run NATS, Redis and the workers from a folder, and restart whichever dies."""

import asyncio
import contextlib
import logging
import secrets
import sys
from collections.abc import AsyncIterator, Awaitable
from typing import Final

from msgspec.structs import replace

from capneg._files import write_json, write_private
from capneg._readers.credentials import read_credentials
from capneg_ops.dashboard.service import follow_workers, serving_dashboard, with_token
from capneg_ops.dashboard.traffic import Traffic
from capneg_ops.stack import servers
from capneg_ops.stack.child import Child
from capneg_ops.stack.folder import Folder, Ports, State, new_state
from capneg_ops.stack.network import LOOPBACK, Exposure, free_ports, is_free
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.policy import Policy
from capneg_schemas.stored import FORMAT
from capneg_workers.registry import Registry
from capneg_workers.store import Store, open_store
from capneg_workers.terms import JWKS_PATH, METRICS_PATH, ensure_policy

_WATCH_SECONDS: Final = 0.1
_LONGEST_PAUSE: Final = 5.0

_log = logging.getLogger("capneg.up")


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
        nats = [nats_program, "--config", folder.nats_config.name]
        self._nats = Child("nats", nats, folder, ports.nats, exposure.listen)
        self._redis = Child("redis", [redis_program, folder.redis_config.name], folder, ports.redis)
        # -P: the working directory's own modules must not shadow ours.
        worker = [sys.executable, "-P", "-m", "capneg_ops", "worker", "--dir", str(folder.path)]
        self._workers = [
            Child(f"worker-{number}", [*worker, "--http", f"{LOOPBACK}:{port}"], folder, port)
            for number, port in enumerate(ports.workers[:workers], start=1)
        ]

    @property
    def dashboard_url(self) -> str | None:
        return self.dashboard_address and with_token(self.dashboard_address, self._dashboard_token)

    async def start(self, policy: Policy | None, *, dashboard: bool) -> None:
        await _all_of(self._nats.start(), self._redis.start())
        opening = open_store(self.operator.store, "capneg-up")
        store = await self._in_process.enter_async_context(opening)
        await ensure_policy(Registry(store), policy)
        # The dashboard listens before there is a worker, and loads while the workers do.
        last = [self._serve_dashboard(store, await follow_workers(store))] if dashboard else []
        await _all_of(*(worker.start() for worker in self._workers), *last)
        self._publish()

    async def supervise(self) -> None:
        await asyncio.gather(*map(self._keep_alive, (self._nats, self._redis, *self._workers)))

    async def stop(self) -> None:
        self.folder.running.unlink(missing_ok=True)
        try:
            await _all_of(self._in_process.aclose(), *(worker.stop() for worker in self._workers))
        finally:
            await _all_of(self._nats.stop(), self._redis.stop())

    async def _serve_dashboard(self, store: Store, traffic: Traffic) -> None:
        from capneg._gateway.web import Listener

        listener = Listener((LOOPBACK, self._dashboard_port))
        serving = serving_dashboard(store, traffic, listener, self._dashboard_token)
        await self._in_process.enter_async_context(serving)
        self.dashboard_address = listener.url

    async def _keep_alive(self, child: Child) -> None:
        pause = _WATCH_SECONDS
        while True:
            await asyncio.sleep(pause)
            child.trim_log()
            if child.is_alive:
                continue
            try:
                self._down.add(child.name)
                await child.start()
                self._down.discard(child.name)
                # The file says that the stack is ready, so it waits for the last child.
                if not self._down:
                    self._publish()
            except (Unavailable, OSError) as error:
                _log.error("%s", error)
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                _log.warning("%s had stopped, and runs again as process %s", child.name, child.pid)
                pause = _WATCH_SECONDS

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
    servers.check_fit_for(exposure)
    with folder.locked():
        folder.running.unlink(missing_ok=True)
        stack = Stack(folder, workers, exposure)
        try:
            await stack.start(policy, dashboard=dashboard)
            yield stack
        finally:
            await stack.stop()


def _state_for(folder: Folder, workers: int) -> tuple[State, Ports]:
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
