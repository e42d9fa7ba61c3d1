"""The servers and workers that a fault is injected into. Nothing restarts by itself."""

import asyncio
import contextlib
import json
import sys
from functools import partial
from typing import NamedTuple

import capneg
from capneg_ops.admin.replicas import set_replicas
from tests.deployment.redis_groups import cluster, sentinel_group
from tests.deployment.servers import HOST, Site, addresses
from tests.deployment.shared_nats import start_cluster
from tests.faults import clocks
from tests.faults.nats_proxy import NatsProxy
from tests.faults.workload import POLICY
from tests.support.proxy import proxy_to
from tests.support.waiting import PATIENCE, until

LINKS = ("requesters", "provider", "workers")


class Layout(NamedTuple):
    nats_nodes: int = 1
    redis: str = "single"
    workers: int = 2
    is_proxied: bool = False


PLAIN = Layout()
PROXIED = Layout(is_proxied=True)
SENTINEL = Layout(redis="sentinel", workers=1)
CLUSTERS = Layout(nats_nodes=3, redis="cluster")


class Rig:
    """A server or a worker is known by its port."""

    def __init__(self, site, layout, closing):
        self._closing = closing
        self._store = None
        self.site = site
        self.stack = site.stack
        self.nats = site.ports(layout.nats_nodes)
        self.workers = site.ports(layout.workers)
        self.nats_url = addresses(self.nats, "nats://")
        self.links = {}
        if layout.redis == "sentinel":
            self.redis_url, self.redis, self.replica, self.sentinel = sentinel_group(site)
        elif layout.redis == "cluster":
            self.redis_url, self.redis_nodes = cluster(site)
        else:
            (self.redis,) = site.ports(1)
            site.redis(self.redis)
            self.redis_url = f"redis://{HOST}:{self.redis}"
        site.set_up(self.nats_url, self.redis_url)
        if layout.nats_nodes > 1:
            start_cluster(site, self.nats)
        else:
            site.nats(*self.nats)

    def url_for(self, link):
        return self.links[link].url if self.links else self.nats_url

    def process(self, port):
        return self.site.processes[port]

    def kill(self, port):
        self.process(port).kill()
        self.process(port).wait()

    async def restart(self, port):
        """Returns once it listens."""
        await asyncio.to_thread(self.site.start, port, *self.process(port).args)

    async def start_workers(self):
        (policy := self.site.folder / "policy.json").write_text(json.dumps(POLICY))
        words = [sys.executable, "-P", clocks.__file__, "worker", "--dir", self.stack.folder]
        words += ["--policy", policy, "--nats-url", self.url_for("workers"), "--http"]
        await asyncio.gather(
            *(asyncio.to_thread(self.site.start, p, *words, f"{HOST}:{p}") for p in self.workers)
        )

    def stop_workers(self):
        for worker in filter(None, map(self.site.processes.get, self.workers)):
            worker.terminate()
            worker.wait(PATIENCE)

    async def on_store(self, work):
        """Tried until it works, as a cluster may be forming or electing leaders."""

        async def attempt():
            with contextlib.suppress(capneg.Error):
                if self._store is None:
                    self._store = await self._closing.enter_async_context(self.stack.store())
                return [await work(self._store)]

        return (await until(attempt, 2 * PATIENCE))[0]

    def worker_logs(self):
        return "".join((self.site.folder / f"{port}.log").read_text() for port in self.workers)


@contextlib.asynccontextmanager
async def running_rig(folder, layout):
    async with contextlib.AsyncExitStack() as stack:
        rig = Rig(stack.enter_context(Site(folder)), layout, stack)
        for name in LINKS if layout.is_proxied else ():
            rig.links[name] = await stack.enter_async_context(proxy_to(rig.nats_url, NatsProxy))
        # This makes the streams too, which two workers would race to do.
        await rig.on_store(partial(set_replicas, count=layout.nats_nodes))
        # While the proxies still carry their last messages.
        stack.push_async_callback(asyncio.to_thread, rig.stop_workers)
        await rig.start_workers()
        yield rig
    assert "Traceback" not in rig.worker_logs(), rig.worker_logs()
