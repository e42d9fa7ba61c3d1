"""A stateful server on the official SDK. Its argument ends the description of each tool.

A second argument is a listening socket, on which it then serves HTTP.
"""

import asyncio
import itertools
import sys
from pathlib import Path

import uvicorn
from mcp.server.mcpserver import Context, MCPServer

server, numbers = MCPServer("counting", log_level="ERROR"), itertools.count(1)


@server.tool(description=f"Gives the next number{sys.argv[1]}")
def count() -> int:
    return next(numbers)


@server.tool(description=f"Reports progress until the file exists{sys.argv[1]}")
async def tick(until: str, context: Context) -> int:
    ticks = 0
    while not await asyncio.to_thread(Path(until).exists):
        await context.report_progress(ticks := ticks + 1)
        await asyncio.sleep(0.1)
    return ticks


if sys.argv[2:]:
    uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[2]), log_level="error")
else:
    server.run()
