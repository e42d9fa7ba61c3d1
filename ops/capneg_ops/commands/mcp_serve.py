"""`capneg mcp serve`."""

import asyncio
import contextlib
from argparse import Namespace
from collections.abc import AsyncIterator

import uvloop

from capneg._gateway.mcp.serve import serving
from capneg._paths.registry import registered
from capneg_ops.commands import _gateways, _mcp
from capneg_ops.commands._service import until_stopped
from capneg_ops.output import Exit


def run(arguments: Namespace) -> Exit:
    async def serve() -> None:
        async with served(arguments) as (_, url):
            print(url)
            await asyncio.Event().wait()

    _gateways.start(arguments)
    uvloop.run(until_stopped(serve()))
    return Exit.SUCCESS


@contextlib.asynccontextmanager
async def served(arguments: Namespace) -> AsyncIterator[tuple[str, str]]:
    upstream, agent = _mcp.server(arguments), _gateways.agent(arguments)
    secret = arguments.creds, arguments.key, arguments.tls_key, arguments.headers_file
    tailoring = _mcp.tailoring(arguments, agent.name, [arguments.tls_cert], secret)
    listener = _gateways.listener(arguments)
    settings = {key: getattr(arguments, key) for key in ("observe", "refresh", "max_sessions")}
    with registered(tailoring.protected.own):
        async with (
            contextlib.aclosing(upstream),
            agent,
            serving(agent, listener, upstream, tailoring, **settings) as url,
        ):
            yield agent.name, url
