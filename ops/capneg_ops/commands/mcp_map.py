"""`capneg mcp map`."""

import asyncio
import contextlib
from argparse import Namespace

from capneg._gateway.mcp.features import CLIENT_FEATURES
from capneg._paths.draft import draft
from capneg._paths.free_text import schemas_of
from capneg._paths.maps import shipped_map
from capneg._readers.mcp.server import Server
from capneg_ops.commands import _mcp
from capneg_ops.output import Exit


def run(arguments: Namespace) -> Exit:
    server = asyncio.run(_survey(arguments))
    schemas = {tool: forms[0] for tool, forms in schemas_of([server.tools]).items()}
    print(draft(schemas, shipped_map(server.info.get("name"), schemas)), end="")
    return Exit.SUCCESS


async def _survey(arguments: Namespace) -> Server:
    async with contextlib.aclosing(_mcp.server(arguments)) as upstream:
        return await upstream.survey(lambda probe: probe.run(briefly=True), CLIENT_FEATURES)
