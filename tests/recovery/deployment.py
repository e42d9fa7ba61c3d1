"""NATS, and workers in processes of their own, whose clocks a test can set."""

import contextlib
import json
import sys

import capneg
from tests.deployment.servers import HOST
from tests.faults import clocks
from tests.support.stack import OPEN_POLICY
from tests.support.waiting import PATIENCE, until


class Deployment:
    def __init__(self, site, redis_url=None):
        self.site, self.stack, self.workers = site, site.stack, []
        self.nats, redis = site.ports(2)
        self.nats_url = f"nats://{HOST}:{self.nats}"
        if redis_url is None:
            site.redis(redis)
        site.set_up(self.nats_url, redis_url or f"redis://{HOST}:{redis}")
        site.nats(self.nats)
        (site.folder / "policy.json").write_text(json.dumps(OPEN_POLICY))

    def add_worker(self, *flags):
        """Returns its port, once it listens."""
        (port,) = self.site.ports(1)
        words = [sys.executable, "-P", clocks.__file__, "worker", "--dir", self.stack.folder]
        words += ["--policy", self.site.folder / "policy.json", "--http", f"{HOST}:{port}"]
        self.site.start(port, *words, *flags)
        self.workers.append(port)
        return port

    def log(self, port):
        return (self.site.folder / f"{port}.log").read_text()

    @contextlib.contextmanager
    def clocks_wrong_by(self, seconds, *ports):
        for port in ports:
            self.site.processes[port].send_signal(clocks.STEP_SIGNALS[seconds])
        try:
            yield
        finally:
            for port in ports:
                self.site.processes[port].send_signal(clocks.STEP_SIGNALS[-seconds])


async def next_grant(lease, earlier, patience=PATIENCE):
    async def another():
        with contextlib.suppress(capneg.Unavailable):
            return lease.grant.id != earlier.id and lease.grant

    return await until(another, patience)
