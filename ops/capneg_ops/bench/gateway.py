"""The latency that `capneg mcp serve` adds to a call, beside what a FastMCP proxy adds.

One client calls one server directly and through each, one call at a time, in short rounds taken in
turn. What each adds is its median less the direct one. Ours includes making each proof.
"""

import asyncio
import contextlib
import glob
import importlib.util
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Final, NamedTuple

import capneg
from capneg_ops.bench import gateway_server
from capneg_ops.bench.gateway_client import Client, over_http, over_stdio
from capneg_ops.bench.gateway_server import TOOLS
from capneg_ops.bench.rows import Effort, Row, Target
from capneg_ops.bench.stage import Stage, run, say, staged
from capneg_ops.bench.usage import cpu_seconds
from capneg_ops.stack.child import Child
from capneg_ops.stack.network import LOOPBACK, free_ports

_SERVER: Final = (sys.executable, "-I", gateway_server.__file__)
_TRANSPORTS: Final = ("stdio", "HTTP")
_USES: Final = {"one tool": TOOLS[:1], "tools in turn": TOOLS}
_WARMING_CALLS: Final = 2
_FILES: Final = 100
_MOST_SECONDS_A_ROW: Final = 4


class _Way(NamedTuple):
    """To the server, through a process if it has `pid`."""

    client: Client
    pid: int | None = None

    @property
    def cpu_ms(self) -> float:
        return 1000 * cpu_seconds(self.pid) if self.pid else 0


class _Cost(NamedTuple):
    """Of one call, in milliseconds."""

    latency: float
    cpu: float


def measure(effort: Effort) -> list[Row]:
    with tempfile.TemporaryDirectory(prefix="capneg-bench-") as folder:
        return run(_measure(effort, Path(folder).resolve()))


async def _measure(effort: Effort, folder: Path) -> list[Row]:
    transports = _TRANSPORTS[:1] if effort.quick else _TRANSPORTS
    rounds, size = (1, 3) if effort.quick else (30, 20)
    # It takes seconds to start.
    with_peer = not effort.quick and importlib.util.find_spec("fastmcp") is not None
    rows = []
    terms = {"tools": TOOLS, "scope": {"read": [f"{glob.escape(str(folder))}/**"]}}
    policy = {"rules": [{"name": "files", "allow": terms, "deny": {"scope": ["/**/.env"]}}]}
    request = {"agent": "planner", "protocols": [{"name": "mcp"}], "require": terms}
    paths = itertools.cycle(_files_in(folder))
    async with staged(policy, ["coder", "planner"]) as stage:
        negotiate = partial((await stage.connect("planner")).negotiate, "coder", request)
        for transport in transports:
            say(f"calls to a server on {transport}")
            async with contextlib.AsyncExitStack() as exits:
                ways = await _Site(stage, exits).ways(negotiate, transport, with_peer)
                await asyncio.to_thread(_require_denials, ways[1].client, folder)
                for use, tools in _USES.items():
                    costs = await asyncio.to_thread(_in_turn, ways, tools, paths, rounds, size)
                    rows.append(_row(f"mcp serve adds, {transport} server, {use}", *costs))
    return rows


class _Site:
    """The processes of one comparison."""

    def __init__(self, stage: Stage, exits: contextlib.AsyncExitStack) -> None:
        self._stage = stage
        self._exits = exits

    async def ways(
        self, negotiate: Callable[[], Awaitable[capneg.Grant]], transport: str, with_peer: bool
    ) -> list[_Way]:
        """The direct one, ours, and the peer's."""
        own, ours, theirs = free_ports(3)
        if transport == "stdio":
            direct, flag, upstream = over_stdio(_SERVER), "--", list(_SERVER)
        else:
            await self._start("server", own, *_SERVER, own)
            direct, flag, upstream = over_http(own), "--upstream", [_url(own)]
        pid = await self._serve(ours, flag, *upstream)
        proving = partial((await negotiate()).headers, "POST", _url(ours))
        ways = [
            _Way(await self._enter(direct)),
            _Way(await self._enter(over_http(ours, proving)), pid),
        ]
        if with_peer:
            peer = (sys.executable, "-m", "capneg_ops.bench.gateway_peer")
            pid = await self._start("fastmcp", theirs, *peer, theirs, *upstream)
            ways.append(_Way(await self._enter(over_http(theirs)), pid))
        return ways

    async def _serve(self, port: int, *upstream: str) -> int | None:
        paths = self._stage.folder.path / "paths.json"
        paths.write_text(json.dumps({"tools": {t: {"path": {"read": "path"}} for t in TOOLS}}))
        command = (sys.executable, "-m", "capneg_ops", "mcp", "serve", "--paths", paths)
        flags = ("--creds", self._stage.credentials("coder"), "--listen", f"{LOOPBACK}:{port}")
        pid = await self._start("gateway", port, *command, *flags, *upstream)
        # It answers once it is advertised, if only to refuse.
        await self._enter(over_http(port))
        return pid

    async def _enter(self, client: contextlib.AbstractContextManager[Client]) -> Client:
        return await asyncio.to_thread(lambda: self._exits.enter_context(client))

    async def _start(self, name: str, port: int, *command: object) -> int | None:
        child = Child(name, list(map(str, command)), self._stage.folder, port)
        self._exits.push_async_callback(child.stop)
        await child.start()
        return child.pid


def _files_in(folder: Path) -> list[str]:
    files = [folder / f"module_{number}.py" for number in range(_FILES)]
    for file in files:
        file.touch()
    return list(map(str, files))


def _require_denials(ours: Client, folder: Path) -> None:
    if any(ours.echoes(TOOLS[0], f"{folder}/{name}") for name in ("../other", ".env")):
        raise RuntimeError("the gateway lets through a path that is not granted")


def _in_turn(
    ways: Sequence[_Way], tools: Sequence[str], paths: Iterator[str], rounds: int, size: int
) -> list[_Cost]:
    calls = list(itertools.islice(itertools.cycle(tools), _WARMING_CALLS + size))
    times: dict[_Way, list[float]] = {way: [] for way in ways}
    before = {way: way.cpu_ms for way in ways}
    played, deadline = 0, time.monotonic() + _MOST_SECONDS_A_ROW
    while played < rounds and time.monotonic() < deadline:
        played += 1
        for way, taken in times.items():
            taken.extend([_time(way.client, tool, next(paths)) for tool in calls][_WARMING_CALLS:])
    count = played * len(calls)
    return [_Cost(median(times[way]), (way.cpu_ms - before[way]) / count) for way in ways]


def _time(client: Client, tool: str, path: str) -> float:
    started = time.perf_counter()
    if not client.echoes(tool, path):
        raise RuntimeError(f"the call of {tool} does not reach the server")
    return 1000 * (time.perf_counter() - started)


def _row(name: str, direct: _Cost, ours: _Cost, theirs: _Cost | None = None) -> Row:
    details = {"direct_ms": direct.latency, "gateway_cpu_ms": ours.cpu}
    return Row(
        name=name,
        unit="ms",
        value=ours.latency - direct.latency,
        baseline="a FastMCP proxy with a shared client",
        baseline_value=theirs.latency - direct.latency if theirs else None,
        target=Target("at most", 0.5),
        details=details | {"peer_cpu_ms": theirs.cpu} if theirs else details,
    )


def _url(port: int) -> str:
    return f"http://{LOOPBACK}:{port}/mcp"
