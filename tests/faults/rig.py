"""The servers, workers and archiver that a fault is injected into."""

import asyncio
import contextlib
import itertools
import json
import sys
from functools import partial
from typing import NamedTuple

import capneg
from capneg_ops.admin.replicas import set_replicas
from capneg_ops.bench.servers import addresses, nats_cluster, redis_cluster
from tests.deployment.redis_groups import sentinel_group
from tests.deployment.servers import HOST, Site
from tests.faults import clocks, eager_archiver
from tests.faults.nats_proxy import NatsProxy
from tests.faults.workload import POLICY
from tests.support.processes import background
from tests.support.proxy import proxy_to
from tests.support.waiting import PATIENCE, eventually, until

LINKS = ("requesters", "provider", "workers")
_RECORD_BYTES = 660


class Rig:
    """What every layout has. `stack` is the deployment's folder.

    Its archiver moves decisions out once their stream holds about `records` of them.
    """

    def __init__(self, folder, closing, layout, records):
        self.folder = folder
        self._layout = layout
        self._records = records
        self._closing = closing
        self._store = None
        self.recorded = set()
        """The time of each record that the audit held after the last fault."""

    async def on_store(self, work):
        """Tried until it works, as a cluster may be forming or electing leaders."""
        failures = []

        async def attempt():
            try:
                if self._store is None:
                    self._store = await self._closing.enter_async_context(self.stack.store())
                return [await work(self._store)]
            except capneg.Error as error:
                failures[:] = [error]

        try:
            return (await until(attempt, 2 * PATIENCE))[0]
        except TimeoutError as error:
            raise AssertionError(f"the store never served: {failures}") from error

    def witnessed(self):
        """By stream, the last sequence that the archiver has seen and saved."""
        path = self.stack.folder / "archive" / "witness.json"
        marks = json.loads(path.read_text())["marks"] if path.exists() else {}
        return {name: mark["sequence"] for name, mark in marks.get("streams", {}).items()}


class OwnRig(Rig):
    """Servers of the operator's own. Each is known by its port, and none restarts by itself."""

    def __init__(self, folder, closing, layout, records):
        super().__init__(folder, closing, layout, records)
        self.site = site = closing.enter_context(Site(folder))
        self.stack = site.stack
        self.nats = site.ports(layout.nats_nodes)
        self.workers = site.ports(layout.workers)
        self.nats_url = addresses(self.nats, "nats://")
        self.data = folder / f"data-{self.nats[0]}"
        self.links = {}
        self.routes = {}
        """The relay between two nodes, by their ports."""
        self.archiver = None
        if layout.redis == "sentinel":
            self.redis_url, self.redis, self.replica, self.sentinel = sentinel_group(site)
        elif layout.redis == "cluster":
            self.redis_url, self.redis_nodes = redis_cluster(site)
        else:
            (self.redis,) = site.ports(1)
            site.redis(self.redis)
            self.redis_url = f"redis://{HOST}:{self.redis}"

    async def start(self):
        layout, closing = self._layout, self._closing
        is_relayed = layout.is_relayed
        self.site.set_up(self.url_of(self.nats[0]) if is_relayed else self.nats_url, self.redis_url)
        if is_relayed:
            await self._start_relayed_cluster()
        elif layout.nats_nodes > 1:
            nats_cluster(self.site, self.nats)
        else:
            self.site.nats(*self.nats)
        for name in LINKS if layout.is_proxied else ():
            self.links[name] = await closing.enter_async_context(proxy_to(self.nats_url, NatsProxy))
        # This makes the streams too, which two workers would race to do.
        await self.on_store(partial(set_replicas, count=layout.nats_nodes))
        # While the proxies still carry their last messages.
        closing.push_async_callback(asyncio.to_thread, self._stop_clients)
        await asyncio.gather(self._start_workers(), self.start_archiver())

    def url_of(self, node):
        return addresses([node], "nats://")

    def url_for(self, link, number=0):
        """Where the routes are relayed, the parties of a link take turns at the first two nodes."""
        if self.routes:
            return self.url_of(self.nats[number % 2])
        return self.links[link].url if self.links else self.nats_url

    def process(self, port):
        return self.site.processes[port]

    @property
    def nats_pid(self):
        return self.process(self.nats[0]).pid

    def kill(self, port):
        self.process(port).kill()
        self.process(port).wait()

    async def restart(self, port):
        """Returns once it listens."""
        await asyncio.to_thread(self.site.start, port, *self.process(port).args)

    async def kill_all(self):
        self.archiver.kill()
        for port in (*self.nats, self.redis, *self.workers):
            self.kill(port)
        self.archiver.wait()

    async def restart_all(self):
        """The archiver comes before the workers, which would serve until it has seen a loss."""
        await asyncio.gather(*map(self.restart, (*self.nats, self.redis)))
        await self.start_archiver()
        await asyncio.gather(*map(self.restart, self.workers))

    async def start_archiver(self):
        """Returns once it is ready. One that finds no NATS exits, and is started again."""
        (log := self.folder / "archiver.log").touch()
        words = [sys.executable, "-P", eager_archiver.__file__, self._records * _RECORD_BYTES]
        words += ["archiver", "--dir", self.stack.folder]
        before = log.read_text().count("ready; ")

        def is_ready():
            return log.read_text().count("ready; ") > before

        async def starts():
            self.archiver = self.site.enter_context(background(words, log))
            await eventually(lambda: is_ready() or self.archiver.poll() is not None)
            return is_ready()

        await until(starts, 2 * PATIENCE)

    def logs(self):
        return "".join(
            (self.folder / f"{name}.log").read_text() for name in (*self.workers, "archiver")
        )

    async def _start_relayed_cluster(self):
        """Each node advertises a route where none listens, so that only the relays join them."""
        site = self.site
        *ports, nowhere = site.ports(len(self.nats) + 1)
        listens = dict(zip(self.nats, ports, strict=True))
        for pair in itertools.permutations(self.nats, 2):
            relay = proxy_to(self.url_of(listens[pair[1]]))
            self.routes[pair] = await self._closing.enter_async_context(relay)
        for node, port in listens.items():
            peers = [relay.url for (source, _), relay in self.routes.items() if source == node]
            place = f'listen: "{HOST}:{port}", advertise: "{HOST}:{nowhere}", no_advertise: true'
            site.nats(node, f"cluster {{ name: c, {place}, routes: {peers} }}")
        logs = [self.folder / f"{node}.log" for node in self.nats]
        await eventually(lambda: any("new metadata leader" in log.read_text() for log in logs))

    async def _start_workers(self):
        (policy := self.folder / "policy.json").write_text(json.dumps(POLICY))
        words = [sys.executable, "-P", clocks.__file__, "worker", "--dir", self.stack.folder]

        def start(number, port):
            places = ["--nats-url", self.url_for("workers", number), "--http", f"{HOST}:{port}"]
            self.site.start(port, *words, "--policy", policy, *places)

        await asyncio.gather(*(asyncio.to_thread(start, *each) for each in enumerate(self.workers)))

    def _stop_clients(self):
        clients = list(filter(None, [self.archiver, *map(self.site.processes.get, self.workers)]))
        for client in clients:
            client.terminate()
        for client in clients:
            client.wait(PATIENCE)


class Layout(NamedTuple):
    nats_nodes: int = 1
    redis: str = "single"
    workers: int = 2
    is_proxied: bool = False
    is_relayed: bool = False
    has_small_disk: bool = False
    rig: type = OwnRig


PLAIN = Layout()
PROXIED = Layout(is_proxied=True)
SENTINEL = Layout(redis="sentinel", workers=1)
CLUSTERS = Layout(nats_nodes=3, redis="cluster")
RELAYED = Layout(nats_nodes=3, is_relayed=True)


class CannotRun(Exception):
    """This machine cannot make the layout."""


@contextlib.asynccontextmanager
async def running_rig(folder, layout, pace):
    async with contextlib.AsyncExitStack() as closing:
        rig = layout.rig(folder, closing, layout, pace.stream_records)
        await rig.start()
        yield rig
        # A small disk goes with its stack.
        logs = rig.logs()
    logs += rig.logs()
    assert "Traceback" not in logs, logs
