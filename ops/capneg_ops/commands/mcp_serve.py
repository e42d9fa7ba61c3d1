"""`capneg mcp serve`."""

import asyncio
import contextlib
import os
from argparse import Namespace
from collections.abc import AsyncIterator
from pathlib import Path

import uvloop

from capneg._gateway.mcp.serve import serving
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
    tailoring = _mcp.tailoring(arguments, agent.name, [arguments.tls_cert], _secrets(arguments))
    listener = _gateways.listener(arguments)
    settings = {key: getattr(arguments, key) for key in ("observe", "refresh", "max_sessions")}
    async with (
        contextlib.aclosing(upstream),
        agent,
        serving(agent, listener, upstream, tailoring, **settings) as url,
    ):
        yield agent.name, url


def _secrets(arguments: Namespace) -> list[str | Path | None]:
    creds = arguments.creds or os.environ.get("CAPNEG_CREDS")
    # The variable may hold the credentials themselves.
    creds_file = creds if creds and os.path.lexists(creds) else None
    return [creds_file, arguments.key, arguments.tls_key, arguments.headers_file]
