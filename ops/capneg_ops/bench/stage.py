"""A temporary stack for one part of the benchmark, as `capneg up` runs it but for the dashboard."""

import asyncio
import contextlib
import json
import tempfile
from collections.abc import AsyncIterator, Coroutine, Sequence
from pathlib import Path
from typing import Any, TypeVar

import uvloop

import capneg
from capneg._tasks import end
from capneg_ops.bench.workload import Document
from capneg_ops.commands._service import until_stopped
from capneg_ops.enrolment import enrol
from capneg_ops.stack.folder import Folder
from capneg_ops.stack.network import Exposure
from capneg_ops.stack.supervisor import Stack, running_stack
from capneg_schemas.convert import convert
from capneg_schemas.policy import Policy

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


def run(work: Coroutine[Any, Any, T]) -> T:
    """On uvloop. A signal to stop lets it clean up, and then raises KeyboardInterrupt."""
    results: list[T] = []

    async def keep() -> None:
        results.append(await work)

    if not uvloop.run(until_stopped(keep())):
        raise KeyboardInterrupt
    return results[0]
