"""`capneg a2a`: each gateway prints its URL when it is ready, and runs until a signal."""

import asyncio
import sys
from argparse import Namespace

from capneg._gateway.a2a.connect import connecting
from capneg._gateway.a2a.serve import serving
from capneg._gateway.asking import read_request
from capneg_ops.commands import _gateways, _upstream
from capneg_ops.commands._service import start_logging, until_stopped
from capneg_ops.output import Exit, describe_decision
from capneg_schemas.errors import Rejected


def serve(arguments: Namespace) -> Exit:
    _gateways.start(arguments)
    headers = _upstream.headers(path=arguments.headers_file)
    agent, listener = _gateways.agent(arguments), _gateways.listener(arguments)
    options = {
        "observe": arguments.observe,
        "agent_checks_skills": arguments.agent_checks_skills,
        "output_types": arguments.output_type,
    }

    async def work() -> None:
        async with agent, serving(agent, listener, arguments.upstream, headers, **options) as url:
            print(url)
            await asyncio.Event().wait()

    asyncio.run(until_stopped(work()))
    return Exit.SUCCESS


def connect(arguments: Namespace) -> Exit:
    start_logging()
    agent = _gateways.agent(arguments)
    request = read_request(arguments.request, agent.name)

    async def work() -> None:
        async with agent, connecting(agent, arguments.provider, request, arguments.listen) as url:
            print(url)
            await asyncio.Event().wait()

    try:
        asyncio.run(until_stopped(work()))
    except Rejected as refusal:
        print("\n".join(describe_decision(refusal.decision)), file=sys.stderr)
        raise
    return Exit.SUCCESS
