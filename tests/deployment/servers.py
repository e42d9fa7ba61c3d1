"""Servers of the operator's own, on free loopback ports, and workers against them."""

import asyncio
import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import redis

from capneg._readers.credentials import read_credentials
from capneg_ops.bench.servers import Servers
from capneg_ops.cli.worker import _prepare_store
from capneg_ops.stack.network import is_free
from capneg_ops.stack.servers import find_programs
from capneg_schemas.credentials import WorkerCredentials
from capneg_schemas.documents import Policy, convert
from capneg_workers import WorkerSettings
from capneg_workers.worker import run_worker
from tests.support.commands import command
from tests.support.documents import needing, offering
from tests.support.processes import background
from tests.support.stack import OPEN_POLICY, Stack
from tests.support.waiting import wait_for

HOST = "127.0.0.1"
NATS, REDIS = find_programs()
KNOWS_SYNC_INTERVAL = b"v2.9." not in subprocess.check_output([NATS, "--version"])


def holds(condition):
    """False while a server does not answer."""
    with contextlib.suppress(redis.RedisError):
        return condition()
    return False


class Site(Servers):
    def __init__(self, folder):
        super().__init__(folder)
        self.stack = Stack(folder / "keys", None, None)

    def spawn(self, words, log, cwd):
        return self.enter_context(background(words, log, cwd=cwd))

    def set_up(self, nats_url, redis_url, *flags):
        return self.stack.command("setup", "--nats-url", nats_url, "--redis-url", redis_url, *flags)

    def worker(self):
        """In a thread, which spares it the imports of a process. Returns what stops it."""
        (port,) = self.ports(1)
        found = read_credentials(self.stack.folder / "worker.creds", WorkerCredentials)
        policy = convert(OPEN_POLICY, Policy, "policy")
        root = self.stack.operator
        with ThreadPoolExecutor(1) as preparing:
            preparing.submit(asyncio.run, _prepare_store(root, policy)).result()
        settings = WorkerSettings(found, lambda: found, policy, 128, 512, HOST, port)
        runner, stopping = asyncio.Runner(loop_factory=asyncio.new_event_loop), asyncio.Event()
        loop, thread = runner.get_loop(), self.enter_context(ThreadPoolExecutor(1))
        ending = self.enter_context(contextlib.ExitStack())
        serving = thread.submit(runner.run, run_worker(settings, stopping))
        ending.callback(lambda: thread.submit(runner.close).result())
        ending.callback(serving.result)
        ending.callback(loop.call_soon_threadsafe, stopping.set)
        wait_for(lambda: serving.done() or not is_free(HOST, port))
        assert not serving.done(), serving.exception()
        return ending.close

    def json(self, *arguments):
        return json.loads(command(*arguments, "--dir", self.stack.folder, "--json").stdout)

    @contextlib.asynccontextmanager
    async def pair(self):
        """A requester, and a provider that has advertised."""
        names = await self.stack.enrol("planner", "coder")
        async with (
            self.stack.connect(names[0], timeout=30) as planner,
            self.stack.connect(names[1], timeout=30) as coder,
        ):
            await coder.advertise(offering(coder, "read_file", "search", "bash"))
            yield planner, coder


async def agree(planner, coder):
    grant = await planner.negotiate(coder.name, needing(planner))
    assert grant.decision.outcome == "agreed"
    return grant


def stop(process):
    process.terminate()
    process.wait()
