"""A FastMCP proxy at its fastest: one connected client for all calls, plain JSON, and uvloop.

Its arguments are a port, and the upstream's URL or command.
"""

import sys

import uvloop
from fastmcp import Client
from fastmcp.client.transports import StdioTransport, StreamableHttpTransport
from fastmcp.server import create_proxy


async def _serve(port: str, first: str, *rest: str) -> None:
    transport = StdioTransport(first, list(rest)) if rest else StreamableHttpTransport(first)
    async with Client(transport) as shared:
        await create_proxy(shared).run_http_async(
            port=int(port),
            show_banner=False,
            log_level="error",
            json_response=True,
            uvicorn_config={"timeout_keep_alive": 60},
        )


if __name__ == "__main__":
    uvloop.run(_serve(*sys.argv[1:]))
