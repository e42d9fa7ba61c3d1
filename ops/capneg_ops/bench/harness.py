"""What every part of the benchmark is built from: a temporary stack, and its measurements.

A part is a function from a workload and `quick` to measurements. With `quick` it only shows that
it runs.
"""

import argparse
import asyncio
import contextlib
import json
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Final, Literal, TypeVar, cast

import uvloop
from msgspec import Struct

import capneg
from capneg._files import write_json
from capneg._readers import read_credentials
from capneg_ops.admin import nats_auth
from capneg_ops.admin.enrolment import enrol
from capneg_ops.admin.folder import Folder
from capneg_ops.bench.load import Series
from capneg_ops.bench.workload import Document
from capneg_ops.output import Exit
from capneg_ops.process import STOP_SIGNALS, until_stopped
from capneg_ops.stack.children import ChildProcess
from capneg_schemas.credentials import BusAccess, OperatorCredentials
from capneg_workers import Store, open_store

CAPNEG: Final = (sys.executable, "-P", "-m", "capneg_ops")
PATIENCE_SECONDS: Final = 30

T = TypeVar("T")


class Target(Struct, frozen=True):
    """A bound on a measurement's ratio, or on its value if it has no baseline."""

    kind: Literal["at least", "at most"]
    bound: float


class Measurement(Struct, frozen=True):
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


MEMORY_TARGET: Final = Target("at most", 150)


def compared(
    name: str, ours: Series, baseline: str, theirs: Series, bound: float, rank: int = 0
) -> Measurement:
    """Of their rates, or with a `rank`, of that percentile of their latencies."""
    return Measurement(
        name=f"{name}, p{rank}" if rank else name,
        unit="ms" if rank else "/s",
        value=ours.latency(rank) if rank else ours.rate,
        baseline=baseline,
        baseline_value=theirs.latency(rank) if rank else theirs.rate,
        target=Target("at most" if rank else "at least", bound),
        details=ours.details() | theirs.details("baseline_"),
    )


class Testbed:
    """A broker that runs from a temporary folder, and the ids of its processes."""

    def __init__(self, folder: Folder, exits: contextlib.AsyncExitStack) -> None:
        self.folder = folder
        self.exits = exits
        """What is entered here ends before the servers do."""
        self.pids: dict[str, int] = {}
        """Of `nats`, `redis`, `worker-1` and so on."""

    @cached_property
    def operator(self) -> OperatorCredentials:
        return read_credentials(self.folder.operator_credentials, OperatorCredentials)

    @property
    def published(self) -> Any:
        """What `capneg up` says about itself."""
        return json.loads(self.folder.running.read_bytes())

    def credentials(self, name: str) -> Path:
        return self.folder.agents / f"{name}.creds"

    async def start(self, name: str, *command: object, port: int = 0) -> ChildProcess:
        child = ChildProcess(name, list(map(str, command)), self.folder, port)
        self.exits.push_async_callback(child.stop)
        await child.start()
        self.pids[name] = cast("int", child.pid)
        return child

    async def enrol(self, names: Sequence[str]) -> None:
        async for _ in enrol(self.operator, names, self.folder.agents, labels={}):
            pass

    async def connect(self, name: str) -> capneg.Agent:
        agent = capneg.connect(self.credentials(name), timeout=PATIENCE_SECONDS)
        return await self.exits.enter_async_context(agent)

    async def provide(self, descriptor: Document) -> capneg.Agent:
        await self.enrol([descriptor["agent"]])
        await (provider := await self.connect(descriptor["agent"])).advertise(descriptor)
        return provider

    def user(self, name: str, publish: list[str], subscribe: list[str]) -> BusAccess:
        """A NATS user that is no agent."""
        permissions = {"pub": {"allow": publish}, "sub": {"allow": subscribe}}
        key, url = self.operator.account_key, self.operator.store.url
        return nats_auth.new_user(key, name, permissions, url, None, self.operator.account)

    def store(self) -> contextlib.AbstractAsyncContextManager[Store]:
        return open_store(self.operator.store, "capneg-bench")


@contextlib.asynccontextmanager
async def empty_testbed(policy: Document) -> AsyncIterator[Testbed]:
    """Nothing runs yet. Its folder has the policy, as `policy.json`."""
    async with contextlib.AsyncExitStack() as exits:
        made = exits.enter_context(tempfile.TemporaryDirectory(prefix="capneg-bench-"))
        folder = Folder(await asyncio.to_thread(Path(made).resolve))
        folder.logs.mkdir()
        write_json(folder.path / "policy.json", policy)
        yield Testbed(folder, exits)


@contextlib.asynccontextmanager
async def running_testbed(
    policy: Document, agents: Sequence[str] = (), *, workers: int = 1
) -> AsyncIterator[Testbed]:
    """`capneg up`, with no other flag than its policy and its number of workers."""
    async with empty_testbed(policy) as testbed:
        flags = ("--dir", ".", "--policy", "policy.json", "--workers", workers)
        up = await testbed.start("up", *CAPNEG, "up", *flags)
        while not testbed.folder.running.exists():
            if not up.is_alive:
                raise RuntimeError(up.log.read_text()[-2000:].strip())
            await asyncio.sleep(0.05)
        pids = testbed.published["pids"]
        testbed.pids |= {f"worker-{n}": pid for n, pid in enumerate(pids.pop("workers"), start=1)}
        testbed.pids |= pids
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
