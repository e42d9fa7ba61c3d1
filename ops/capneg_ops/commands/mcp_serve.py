"""`capneg mcp serve`."""

import asyncio
import contextlib
from argparse import Namespace
from collections.abc import AsyncIterator

import uvloop

from capneg._gateway.mcp.http_upstream import HttpUpstream
from capneg._gateway.mcp.serve import serving
from capneg._gateway.mcp.upstream import Command, Upstream
from capneg_ops.commands import _gateways, _mcp, _upstream
from capneg_ops.commands._service import until_stopped
from capneg_ops.output import Exit
from capneg_schemas.errors import InvalidInput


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
    upstream, agent = _server(arguments), _gateways.agent(arguments)
    tailoring, listener = _mcp.tailoring(arguments, agent.name), _gateways.listener(arguments)
    settings = {key: getattr(arguments, key) for key in ("observe", "refresh", "max_sessions")}
    async with (
        contextlib.aclosing(upstream),
        agent,
        serving(agent, listener, upstream, tailoring, **settings) as url,
    ):
        yield agent.name, url


def _server(arguments: Namespace) -> Upstream:
    if bool(arguments.command) == bool(arguments.upstream):
        raise InvalidInput("give either -- COMMAND or --upstream URL", code="usage")
    timeout, is_local = arguments.timeout, arguments.same_machine
    if arguments.upstream:
        headers = _upstream.headers(path=arguments.headers_file)
        return HttpUpstream(arguments.upstream, headers, timeout, is_local=is_local)
    if arguments.headers_file:
        raise InvalidInput("goes only with --upstream", field="--headers-file", code="usage")
    return Command(arguments.command, timeout, is_local=is_local)
