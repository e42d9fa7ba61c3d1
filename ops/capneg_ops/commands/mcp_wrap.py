"""`capneg mcp wrap`."""

import asyncio
import contextlib
from argparse import Namespace

from capneg._gateway.mcp.approvals import ApprovalFile
from capneg._gateway.mcp.journal import Journal
from capneg._gateway.mcp.local import LocalBroker
from capneg._gateway.mcp.stdio import Client, standard_client
from capneg._gateway.mcp.upstream import Command
from capneg._gateway.mcp.wrap import Wrap
from capneg._paths.registry import registered
from capneg_ops.commands import _gateways, _mcp
from capneg_ops.commands._service import until_stopped
from capneg_ops.output import Exit
from capneg_schemas.errors import Rejected
from capneg_schemas.fields import agent_name


def run(arguments: Namespace) -> Exit:
    _gateways.start(arguments)
    try:
        asyncio.run(until_stopped(wrap(arguments)))
    except Rejected:
        return Exit.REFUSED
    return Exit.SUCCESS


async def wrap(arguments: Namespace, client: Client | None = None) -> None:
    client, words = client or standard_client(), arguments.command
    path = arguments.approvals
    approvals = ApprovalFile(path) if path else ApprovalFile.for_command(words)
    name = arguments.agent and agent_name(arguments.agent, "--agent")
    own = arguments.request, arguments.policy, arguments.log, approvals.path
    tailoring = _mcp.tailoring(arguments, name, own)
    broker = LocalBroker(
        arguments.request, arguments.policy, approvals, is_named=bool(tailoring.agent)
    )
    journal = Journal(arguments.log)
    upstream = Command(words, arguments.timeout, is_local=arguments.same_machine)
    front = Wrap(
        client, upstream, broker, tailoring, journal, _mcp.report, observe=arguments.observe
    )
    with registered(tailoring.protected.own):
        async with contextlib.aclosing(upstream), front:
            await client.talk_to(front)
