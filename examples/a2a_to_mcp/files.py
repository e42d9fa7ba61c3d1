"""An MCP server that knows nothing of capneg, and a way to call it under a grant."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import MCPServer

import capneg

server = MCPServer("files", log_level="ERROR")


@server.tool()
def read_file(path: str) -> str:
    return Path(path).read_text()


@server.tool()
def delete_file(path: str) -> None:
    Path(path).unlink()


async def call(url: str, grant: capneg.Grant, tool: str, **arguments: Any) -> str:
    """What the tool says, or why the gateway refuses."""
    refusals = []

    class Proofs(httpx2.Auth):
        def auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, Any, None]:
            request.headers.update(grant.headers(request.method, url))
            yield request

    async def note_refusal(response: httpx2.Response) -> None:
        if response.status_code == httpx2.codes.UNAUTHORIZED:
            await response.aread()
            refusals.append(response.json()["error"]["message"])

    hooks = {"response": [note_refusal]}
    try:
        async with (
            httpx2.AsyncClient(auth=Proofs(), event_hooks=hooks, trust_env=False) as http,
            Client(streamable_http_client(url, http_client=http)) as client,
        ):
            return (await client.call_tool(tool, arguments)).content[0].text
    except* Exception:
        if not refusals:
            raise
    return refusals[0]
