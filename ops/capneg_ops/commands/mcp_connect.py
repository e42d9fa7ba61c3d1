"""`capneg mcp connect`."""

import asyncio
import logging
from argparse import Namespace

from capneg._gateway.asking import read_request
from capneg._gateway.mcp.connect import Connect
from capneg._gateway.mcp.stdio import Client, standard_client
from capneg._paths.protected import Protected
from capneg._paths.registry import registered
from capneg_ops.commands import _gateways, _mcp
from capneg_ops.commands._service import start_logging, until_stopped
from capneg_ops.output import Exit
from capneg_schemas.errors import InvalidInput


def run(arguments: Namespace) -> Exit:
    start_logging()
    if arguments.observe:
        logging.getLogger("capneg").warning(
            "--observe HAS NO EFFECT here: connect blocks nothing, and the provider's gateway "
            "goes on enforcing. Give it to `capneg mcp serve`."
        )
    if arguments.request == "-":
        raise InvalidInput("standard input carries MCP, so name a file", code="usage")
    asyncio.run(until_stopped(connect(arguments)))
    return Exit.SUCCESS


async def connect(arguments: Namespace, client: Client | None = None) -> None:
    client, agent = client or standard_client(), _gateways.agent(arguments)
    request = read_request(arguments.request, agent.name)
    secret = filter(None, (arguments.creds, arguments.key))
    with registered(Protected([arguments.request], secret, None).own):
        async with agent, Connect(client, agent, arguments.provider, request, _mcp.report) as front:
            await client.talk_to(front)
