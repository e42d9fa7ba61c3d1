"""A lean, blocking MCP client, so that a call's time is mostly that of what it passes through."""

import contextlib
import http.client
import itertools
import json
import subprocess
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, Final, cast

from capneg_ops.bench.gateway_server import REVISION
from capneg_ops.stack.network import LOOPBACK

Exchange = Callable[[bytes, bool], bytes]
"""Sends a message, and returns the reply if told that one is due."""

_PATIENCE_SECONDS: Final = 60


class Client:
    def __init__(self, exchange: Exchange) -> None:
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
def over_stdio(command: Sequence[str]) -> Iterator[Client]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        ours, theirs = cast("IO[bytes]", server.stdin), cast("IO[bytes]", server.stdout)

        def exchange(message: bytes, is_request: bool) -> bytes:
            ours.write(message + b"\n")
            ours.flush()
            return theirs.readline() if is_request else b""

        yield Client(exchange)


@contextlib.contextmanager
def over_http(port: int, credentials: Callable[[], dict[str, str]] = dict) -> Iterator[Client]:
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
        yield Client(exchange)
