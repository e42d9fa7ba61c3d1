"""The latency that `capneg mcp serve` adds to a call, beside what a FastMCP proxy adds.

One client calls one server directly and through each, one call at a time, in short rounds taken in
turn. What each adds is its median less the direct one. Ours includes making each proof.
"""

import asyncio
import contextlib
import glob
import http.client
import importlib.util
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import IO, Any, Final, cast

from capneg._files import write_json
from capneg_ops.bench import echo_server
from capneg_ops.bench.echo_server import REVISION, TOOLS
from capneg_ops.bench.harness import (
    CAPNEG,
    Measurement,
    Target,
    Testbed,
    running_testbed,
    show_step,
)
from capneg_ops.bench.workload import Workload
from capneg_ops.stack.network import LOOPBACK, free_ports

_Exchange = Callable[[bytes, bool], bytes]
"""Sends a message, and returns the reply if told that one is due."""

_PATIENCE_SECONDS: Final = 60

_SERVER: Final = (sys.executable, "-I", echo_server.__file__)
_TRANSPORTS: Final = ("stdio", "HTTP")
_WARMING_CALLS: Final = 2
_FILES: Final = 100


class _McpClient:
    """Lean and blocking, so that a call's time is mostly that of what it passes through."""

    def __init__(self, exchange: _Exchange) -> None:
        self._exchange = exchange
        self._ids = itertools.count(1)
        identity = {"name": "bench", "version": "1.0"}
        self._ask("initialize", protocolVersion=REVISION, capabilities={}, clientInfo=identity)
        exchange(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}', False)

    def echoes(self, tool: str, path: str) -> bool:
        """Whether the server's own answer to the call comes back."""
        result = self._ask("tools/call", name=tool, arguments={"path": path}).get("result", {})
        return [part["text"] for part in result.get("content", ())] == [path]

    def _ask(self, method: str, **params: object) -> Any:
        request = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        return json.loads(self._exchange(json.dumps(request).encode(), True))


@contextlib.contextmanager
def _over_stdio(command: Sequence[str]) -> Iterator[_McpClient]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        ours, theirs = cast("IO[bytes]", server.stdin), cast("IO[bytes]", server.stdout)

        def exchange(message: bytes, is_request: bool) -> bytes:
            ours.write(message + b"\n")
            ours.flush()
            return theirs.readline() if is_request else b""

        yield _McpClient(exchange)


@contextlib.contextmanager
def _over_http(port: int, credentials: Callable[[], dict[str, str]] = dict) -> Iterator[_McpClient]:
    """On one connection. `credentials` makes the further headers of each request."""
    connection = http.client.HTTPConnection(LOOPBACK, port, timeout=_PATIENCE_SECONDS)
    headers = {
        "accept": "application/json, text/event-stream",
        "content-type": "application/json",
        "mcp-protocol-version": REVISION,
    }

    def exchange(message: bytes, _is_request: bool) -> bytes:
        connection.request("POST", "/mcp", message, headers | credentials())
        response = connection.getresponse()
        if session := response.getheader("mcp-session-id"):
            headers["mcp-session-id"] = session
        return response.read().removeprefix(b"data: ")

    with contextlib.closing(connection):
        yield _McpClient(exchange)


async def measure(_: Workload, quick: bool) -> list[Measurement]:
    transports = _TRANSPORTS[:1] if quick else _TRANSPORTS
    rounds, size = (1, 3) if quick else (30, 20)
    # It takes seconds to start.
    with_peer = not quick and importlib.util.find_spec("fastmcp") is not None
    rows = []
    allowed = {"tools": TOOLS, "scope": {"read": ["/**"]}}
    policy = {"rules": [{"name": "files", "allow": allowed, "deny": {"scope": ["/**/.env"]}}]}
    for transport in transports:
        show_step(f"calls to a server on {transport}")
        async with running_testbed(policy, ["coder", "planner"]) as testbed:
            made = testbed.exits.enter_context(tempfile.TemporaryDirectory(prefix="capneg-bench-"))
            folder = await asyncio.to_thread(Path(made).resolve)
            routes = await _routes(testbed, folder, transport, with_peer)
            await asyncio.to_thread(_require_denials, routes[1], folder)
            paths = itertools.cycle(_files_in(folder))
            costs = await asyncio.to_thread(_time_interleaved, routes, paths, rounds, size)
            rows.append(_row(f"mcp serve adds, {transport} server, ten tools in turn", *costs))
    return rows


async def _routes(
    testbed: Testbed, folder: Path, transport: str, with_peer: bool
) -> list[_McpClient]:
    """The direct one, ours, and the peer's."""

    async def enter(client: contextlib.AbstractContextManager[_McpClient]) -> _McpClient:
        return await asyncio.to_thread(lambda: testbed.exits.enter_context(client))

    own, ours, theirs = free_ports(3)
    if transport == "stdio":
        direct, flag, upstream = _over_stdio(_SERVER), "--", list(_SERVER)
    else:
        await testbed.start("server", *_SERVER, own, port=own)
        direct, flag, upstream = _over_http(own), "--upstream", [_url(own)]
    paths = testbed.folder.path / "paths.json"
    write_json(paths, {"tools": {tool: {"path": {"read": "path"}} for tool in TOOLS}})
    flags = ("--paths", paths, "--creds", testbed.credentials("coder"))
    command = (*CAPNEG, "mcp", "serve", *flags, "--listen", f"{LOOPBACK}:{ours}", flag, *upstream)
    await testbed.start("gateway", *command, port=ours)
    # It answers once it is advertised, if only to refuse.
    await enter(_over_http(ours))
    terms = {"tools": TOOLS, "scope": {"read": [f"{glob.escape(str(folder))}/**"]}}
    request = {"protocols": [{"name": "mcp"}], "require": terms}
    grant = await (await testbed.connect("planner")).negotiate("coder", request)
    proving = partial(grant.headers, "POST", _url(ours))
    clients = [direct, _over_http(ours, proving)]
    if with_peer:
        peer = (sys.executable, "-m", "capneg_ops.bench.fastmcp_proxy", theirs, *upstream)
        await testbed.start("peer", *peer, port=theirs)
        clients.append(_over_http(theirs))
    return [await enter(client) for client in clients]


def _files_in(folder: Path) -> list[str]:
    files = [folder / f"module_{number}.py" for number in range(_FILES)]
    for file in files:
        file.touch()
    return list(map(str, files))


def _require_denials(ours: _McpClient, folder: Path) -> None:
    if any(ours.echoes(TOOLS[0], f"{folder}/{name}") for name in ("../other", ".env")):
        raise RuntimeError("the gateway lets through a path that is not granted")


def _time_interleaved(
    routes: Sequence[_McpClient], paths: Iterator[str], rounds: int, size: int
) -> list[float]:
    """The median milliseconds of a call by each."""
    tools = list(itertools.islice(itertools.cycle(TOOLS), _WARMING_CALLS + size))
    times: list[list[float]] = [[] for _ in routes]
    for _ in range(rounds):
        for route, taken in zip(routes, times, strict=True):
            taken.extend([_time(route, tool, next(paths)) for tool in tools][_WARMING_CALLS:])
    return list(map(median, times))


def _time(client: _McpClient, tool: str, path: str) -> float:
    started = time.perf_counter()
    if not client.echoes(tool, path):
        raise RuntimeError(f"the call of {tool} does not reach the server")
    return 1000 * (time.perf_counter() - started)


def _row(name: str, direct: float, ours: float, theirs: float | None = None) -> Measurement:
    peer = "a FastMCP proxy with a shared client", theirs and theirs - direct
    return Measurement(
        name, "ms", ours - direct, *peer, Target("at most", 0.5), {"direct_ms": direct}
    )


def _url(port: int) -> str:
    return f"http://{LOOPBACK}:{port}/mcp"
