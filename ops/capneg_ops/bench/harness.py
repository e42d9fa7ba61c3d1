"""What every part of the benchmark is built from: a temporary stack, and its measurements.

A part is a function from `quick` to measurements. With `quick` it only shows that it runs.
"""

import argparse
import asyncio
import contextlib
import json
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import uvloop
from msgspec import Struct
from nats.js.api import StreamInfo

import capneg
from capneg._tasks import end
from capneg_ops.admin import nats_auth
from capneg_ops.admin.enrolment import enrol
from capneg_ops.admin.folder import Folder
from capneg_ops.bench.workload import Document
from capneg_ops.output import Exit
from capneg_ops.process import STOP_SIGNALS, until_stopped
from capneg_ops.stack.network import Exposure
from capneg_ops.stack.supervisor import Stack, running_stack
from capneg_schemas.credentials import BusAccess
from capneg_schemas.documents import Policy, convert
from capneg_workers import open_store

T = TypeVar("T")


class Target(Struct, frozen=True):
    """A bound on a measurement's ratio, or on its value if it has no baseline."""

    kind: Literal["at least", "at most"]
    bound: float


class Measurement(Struct, frozen=True, kw_only=True):
    name: str
    unit: str
    value: float
    baseline: str | None = None
    """What it is compared with, in the same run and the same unit."""
    baseline_value: float | None = None
    """Null also if the baseline is a peer that is not installed."""
    target: Target | None = None
    details: dict[str, float] = {}
    """Further figures. Each key names its unit."""

    @property
    def ratio(self) -> float | None:
        theirs = self.baseline_value
        return self.value / theirs if theirs is not None and theirs > 0 else None

    @property
    def is_met(self) -> bool | None:
        judged = self.ratio if self.baseline else self.value
        if self.target is None or judged is None:
            return None
        if self.target.kind == "at least":
            return judged >= self.target.bound
        return judged <= self.target.bound


class Testbed:
    """A temporary stack for one part, as `capneg up` runs it but without the dashboard."""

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
        key, account = self.stack.operator.account_key, self.stack.operator.account
        return nats_auth.new_user(key, name, permissions, self.stack.nats_url, None, account)

    async def stream(self, name: str) -> StreamInfo:
        async with open_store(self.stack.operator.store, "capneg-bench") as store:
            return await store.jetstream.stream_info(name)


@contextlib.asynccontextmanager
async def running_testbed(
    policy: Document, agents: Sequence[str] = (), *, workers: int = 1
) -> AsyncIterator[Testbed]:
    rules = convert(policy, Policy, "the benchmark's policy")
    async with contextlib.AsyncExitStack() as exits:
        path = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="capneg-bench-")))
        running = running_stack(Folder(path), rules, workers, Exposure())
        testbed = Testbed(await exits.enter_async_context(running), exits)
        exits.push_async_callback(end, asyncio.create_task(testbed.stack.supervise()))
        await testbed.enrol(agents)
        yield testbed


def run_on_uvloop(work: Coroutine[Any, Any, T], most_seconds: float | None = None) -> T:
    """A signal to stop lets the work clean up, and then raises KeyboardInterrupt."""
    results: list[T] = []

    async def keep() -> None:
        try:
            async with asyncio.timeout(most_seconds) as limit:
                results.append(await work)
        except TimeoutError:
            if limit.expired():
                raise RuntimeError(f"it did not finish within {most_seconds} s") from None
            raise

    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        if not uvloop.run(until_stopped(keep())):
            raise KeyboardInterrupt
    finally:
        # uvloop leaves its own behind, and the next part could not be interrupted.
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return results[0]


def show_step(step: str) -> None:
    print(f"  {step}", file=sys.stderr, flush=True)


def run_standalone(
    measure: Callable[[int], Coroutine[Any, Any, T]],
    describe: Callable[[T], str],
    counted: str,
    counts: range,
    usual: int,
) -> Exit:
    """The command line of a part that also runs by itself, with `python -m` and a `--count`."""
    main = sys.modules["__main__"]
    name = main.__spec__.name if main.__spec__ else ""
    parser = argparse.ArgumentParser(prog=f"python -m {name}", description=main.__doc__)
    parser.add_argument("--count", type=int, default=usual, help=f"{counted} (default: {usual:,})")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    arguments = parser.parse_args()
    if arguments.count not in counts:
        parser.error(f"--count must be from {counts[0]} to {counts[-1]}")
    try:
        figures = run_on_uvloop(measure(arguments.count))
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except RuntimeError as error:
        raise SystemExit(str(error)) from None
    print(json.dumps(figures) if arguments.json else describe(figures))
    return Exit.SUCCESS
