"""Call one tool as an MCP client would: start the server that a configuration names, and ask it.

pip install mcp
python examples/mcp_call.py CONFIG SERVER TOOL '{"ARGUMENT": "VALUE"}'
"""

import asyncio
import json
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters


async def call(server: StdioServerParameters, tool: str, arguments: str = "{}") -> None:
    async with Client(server) as client:
        result = await client.call_tool(tool, json.loads(arguments))
    print(*(part.text for part in result.content), sep="\n")


configuration, name, *words = sys.argv[1:]
entry = json.loads(Path(configuration).read_text())["mcpServers"][name]
asyncio.run(call(StdioServerParameters(**entry), *words))
