"""Run NATS, Redis and the workers from a folder, and restart whichever dies."""

import asyncio
import contextlib
import logging
import sys
from collections.abc import AsyncIterator
from typing import Final

from msgspec.structs import replace

from capneg._files import write_json, write_private
from capneg._readers.credentials import read_credentials
from capneg_ops.stack import servers
from capneg_ops.stack.child import Child
from capneg_ops.stack.folder import Folder, Ports, State, new_state
from capneg_ops.stack.network import LOOPBACK, Exposure, free_ports
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.policy import Policy
from capneg_schemas.stored import FORMAT
from capneg_workers.registry import Registry
from capneg_workers.store import open_store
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

    async def start(self, policy: Policy | None) -> None:
        await _start_all([self._nats, self._redis])
        async with open_store(self.operator.store, "capneg-up") as store:
            await ensure_policy(Registry(store), policy)
        await _start_all(self._workers)
        self._publish()

    async def supervise(self) -> None:
        await asyncio.gather(*map(self._keep_alive, (self._nats, self._redis, *self._workers)))

    async def stop(self) -> None:
        self.folder.running.unlink(missing_ok=True)
        for group in (self._workers, (self._nats, self._redis)):
            await asyncio.gather(*(child.stop() for child in group))

    async def _keep_alive(self, child: Child) -> None:
        pause = _WATCH_SECONDS
        while True:
            await asyncio.sleep(pause)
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
            "dashboard_url": None,
            "metrics_urls": [url + METRICS_PATH for url in self.worker_urls],
            "jwks_url": self.worker_urls[0] + JWKS_PATH,
            "pids": pids | {"workers": [worker.pid for worker in self._workers]},
        }
        write_json(self.folder.running, description)


@contextlib.asynccontextmanager
async def running_stack(
    folder: Folder, policy: Policy | None, workers: int, exposure: Exposure
) -> AsyncIterator[Stack]:
    with folder.locked():
        folder.running.unlink(missing_ok=True)
        stack = Stack(folder, workers, exposure)
        try:
            await stack.start(policy)
            yield stack
        finally:
            await stack.stop()


def _state_for(folder: Folder, workers: int) -> tuple[State, Ports]:
    """The folder's state, with a port for each worker."""
    state = folder.read_state()
    if state is None:
        nats, redis = free_ports(2)
        state = new_state(Ports(nats, redis, ()))
    ports = state.ports
    if ports is None:
        problem = "was made by `capneg setup` for servers of your own; use `capneg worker` with it"
        raise InvalidInput(problem, source=str(folder.path))
    more = free_ports(
        max(0, workers - len(ports.workers)), (ports.nats, ports.redis, *ports.workers)
    )
    ports = replace(ports, workers=(*ports.workers, *more))
    return replace(state, ports=ports), ports


async def _start_all(children: list[Child]) -> None:
    for result in await asyncio.gather(*(c.start() for c in children), return_exceptions=True):
        if result is not None:
            raise result
