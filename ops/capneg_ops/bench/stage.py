"""A temporary stack for one part of the benchmark, as `capneg up` runs it but for the dashboard."""

import asyncio
import contextlib
import json
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Coroutine, Sequence
from pathlib import Path
from typing import Any, Final, TypeVar

import uvloop
from nats.js.api import StreamInfo

import capneg
from capneg._tasks import end
from capneg_ops import nats_auth
from capneg_ops.bench.workload import Document
from capneg_ops.commands._service import until_stopped
from capneg_ops.enrolment import enrol
from capneg_ops.stack.folder import Folder
from capneg_ops.stack.network import Exposure
from capneg_ops.stack.supervisor import Stack, running_stack
from capneg_schemas.convert import convert
from capneg_schemas.credentials import BusAccess
from capneg_schemas.policy import Policy
from capneg_workers.store import open_store

_STOP_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

T = TypeVar("T")


class Stage:
    def __init__(self, stack: Stack, exits: contextlib.AsyncExitStack) -> None:
        self.stack = stack
        self.folder = stack.folder
        self.exits = exits
        """What is entered here ends before the servers do."""

    @property
    def pids(self) -> dict[str, int]:
        """Of `nats`, `redis`, `worker-1` and so on. One that dies is started again."""
        pids = json.loads(self.folder.running.read_bytes())["pids"]
        workers = enumerate(pids.pop("workers"), start=1)
        return {**pids, **{f"worker-{number}": pid for number, pid in workers}}

    def credentials(self, name: str) -> Path:
        return self.folder.agents / f"{name}.creds"

    async def enrol(self, names: Sequence[str]) -> None:
        async for _ in enrol(self.stack.operator, names, self.folder.agents, labels={}):
            pass

    async def connect(self, name: str, timeout: float = 30) -> capneg.Agent:
        agent = capneg.connect(self.credentials(name), url=self.stack.nats_url, timeout=timeout)
        return await self.exits.enter_async_context(agent)

    def user(self, name: str, publish: list[str], subscribe: list[str]) -> BusAccess:
        """A NATS user that is no agent."""
        permissions = {"pub": {"allow": publish}, "sub": {"allow": subscribe}}
        key = self.stack.operator.account_key
        return nats_auth.new_user(key, name, permissions, self.stack.nats_url, None)

    async def stream(self, name: str) -> StreamInfo:
        async with open_store(self.stack.operator.store, "capneg-bench") as store:
            return await store.jetstream.stream_info(name)


@contextlib.asynccontextmanager
async def staged(
    policy: Document, agents: Sequence[str] = (), *, workers: int = 1
) -> AsyncIterator[Stage]:
    rules = convert(policy, Policy, "the benchmark's policy")
    async with contextlib.AsyncExitStack() as exits:
        path = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="capneg-bench-")))
        running = running_stack(Folder(path), rules, workers, Exposure())
        stage = Stage(await exits.enter_async_context(running), exits)
        exits.push_async_callback(end, asyncio.create_task(stage.stack.supervise()))
        await stage.enrol(agents)
        yield stage


def run(work: Coroutine[Any, Any, T], most_seconds: float | None = None) -> T:
    """On uvloop. A signal to stop lets it clean up, and then raises KeyboardInterrupt."""
    results: list[T] = []

    async def keep() -> None:
        try:
            async with asyncio.timeout(most_seconds) as limit:
                results.append(await work)
        except TimeoutError:
            if limit.expired():
                raise RuntimeError(f"it did not finish within {most_seconds} s") from None
            raise

    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    try:
        if not uvloop.run(until_stopped(keep())):
            raise KeyboardInterrupt
    finally:
        # uvloop leaves its own behind, and the next part could not be interrupted.
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return results[0]


def say(step: str) -> None:
    print(f"  {step}", file=sys.stderr, flush=True)
