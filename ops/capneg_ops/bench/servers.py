"""NATS and Redis servers on free loopback ports, alone or as clusters. The tests use them too."""

import contextlib
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Final

import redis

from capneg._environment import child_environment
from capneg_ops.stack.children import START_SECONDS
from capneg_ops.stack.network import LOOPBACK, free_ports, is_free
from capneg_ops.stack.servers import find_programs

_SLOTS: Final = ((0, 5460), (5461, 10922), (10923, 16383))

Process = subprocess.Popen[bytes]


class Servers(contextlib.ExitStack):
    """Each is known by its port, and ends with this stack. Starting one blocks until it listens."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.processes: dict[int, Process] = {}

    def ports(self, count: int) -> list[int]:
        return free_ports(count)

    def start(self, port: int, *words: object) -> Process:
        log = self.folder / f"{port}.log"
        (own := self.folder / f"cwd-{port}").mkdir(exist_ok=True)
        process = self.processes[port] = self.spawn(words, log, own)
        _wait_for(lambda: process.poll() is not None or not is_free(LOOPBACK, port))
        if process.poll() is not None:
            raise RuntimeError(f"{words[0]} did not start: {log.read_text()[-2000:]}")
        return process

    def spawn(self, words: Sequence[object], log: Path, cwd: Path) -> Process:
        with log.open("ab") as output:
            options: Any = {"cwd": cwd, "env": child_environment(), "start_new_session": True}
            process = subprocess.Popen([*map(str, words)], stdout=output, stderr=output, **options)
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def redis(self, port: int, *settings: str, flags: Sequence[str] = ()) -> Process:
        (folder := self.folder / f"redis-{port}").mkdir()
        lines = [f"bind {LOOPBACK}", f"port {port}", f'dir "{folder}"', 'save ""', *settings, ""]
        (folder / "redis.conf").write_text("\n".join(lines))
        return self.start(port, find_programs()[1], folder / "redis.conf", *flags)

    def redis_client(self, port: int, password: str | None = None) -> Any:
        return self.enter_context(redis.Redis(LOOPBACK, port, password=password))

    def nats(
        self,
        port: int,
        *settings: str,
        data: str = "data",
        accounts: str = "keys/nats-accounts.conf",
        jetstream: str = "",
    ) -> Process:
        store = self.folder / f"{data}-{port}"
        lines = [
            f'listen: "{LOOPBACK}:{port}"',
            f"server_name: n{port}",
            f'include "{accounts}"',
            f'jetstream {{ store_dir: "{store}", max_file: 16GB, {jetstream} }}',
            *settings,
        ]
        (config := self.folder / f"nats-{port}.conf").write_text("\n".join(lines))
        return self.start(port, find_programs()[0], "--config", config)


def addresses(ports: Iterable[int], scheme: str = "") -> str:
    return ",".join(f"{scheme}{LOOPBACK}:{port}" for port in ports)


def nats_cluster(servers: Servers, ports: Sequence[int], *settings: str, **options: str) -> None:
    routes = servers.ports(len(ports))
    peers = f"routes: {addresses(routes, 'nats://').split(',')}"
    for port, route in zip(ports, routes, strict=True):
        cluster = f'cluster {{ name: c, listen: "{LOOPBACK}:{route}", {peers} }}'
        servers.nats(port, *settings, cluster, **options)
    logs = [servers.folder / f"{port}.log" for port in ports]
    _wait_for(lambda: any("new metadata leader" in log.read_text() for log in logs))


def redis_cluster(servers: Servers) -> tuple[str, list[Any]]:
    """Its URL, in which nothing listens at the first address, and a client of each shard."""
    ports, buses = servers.ports(len(_SLOTS)), servers.ports(len(_SLOTS))
    for port, bus in zip(ports, buses, strict=True):
        servers.redis(port, "cluster-enabled yes", f"cluster-port {bus}", "requirepass secret")
    nodes = [servers.redis_client(port, "secret") for port in ports]
    for node, slots in zip(nodes, _SLOTS, strict=True):
        node.execute_command("CLUSTER ADDSLOTSRANGE", *slots)
        for port, bus in zip(ports, buses, strict=True):
            node.execute_command("CLUSTER MEET", LOOPBACK, port, bus)
    _wait_for(lambda: all(node.cluster("INFO")["cluster_state"] == "ok" for node in nodes))
    return f"redis+cluster://:secret@{addresses([*servers.ports(1), ports[0]])}", nodes


def _wait_for(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the servers were not ready within {START_SECONDS} s")
        time.sleep(0.02)
