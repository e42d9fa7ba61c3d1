"""`capneg mcp serve`: advertise a server, and serve it to those with a grant or a token."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial

from starlette.responses import Response
from starlette.routing import Route

from capneg._client import Agent
from capneg._gateway.advertiser import keep_trying
from capneg._gateway.gate import Gate
from capneg._gateway.mcp.bearers import Bearers
from capneg._gateway.mcp.endpoint import Endpoint
from capneg._gateway.mcp.offer import ServerSettings
from capneg._gateway.mcp.session import Session
from capneg._gateway.mcp.session_table import SessionTable, revision_of
from capneg._gateway.mcp.source import OfferSource
from capneg._gateway.mcp.streamable import METHODS, PATH
from capneg._gateway.ownership import owner_route
from capneg._gateway.permit import Permit
from capneg._gateway.renewals import Renewals
from capneg._gateway.web import Listener
from capneg._tasks import end
from capneg._upstream import (
    McpUpstream,
)
from capneg_schemas.errors import Unavailable


@contextlib.asynccontextmanager
async def serve_mcp(
    agent: Agent,
    listener: Listener,
    upstream: McpUpstream,
    settings: ServerSettings,
    *,
    observe: bool,
    refresh: float,
    max_sessions: int,
) -> AsyncIterator[str]:
    """Yields the URL, once the server is advertised. The caller closes the upstream."""
    url = listener.url + PATH
    renewals = Renewals(agent)
    gate = Gate(await agent.guard(), renewals, listener.url, observe=observe)
    source = OfferSource(upstream, settings, url)

    def new_session(permit: Permit) -> Session:
        return Session(upstream, source, revision_of(permit), permit)

    sessions = SessionTable(new_session, max_sessions)
    listener.has_tasks = sessions.has_tasks
    bearers = Bearers(agent, url, gate, sessions, lambda: source.offer.descriptor.features)
    routes = [
        Route(PATH, Endpoint(listener, gate, sessions, bearers).handle, methods=METHODS),
        owner_route(agent, PATH),
        *bearers.issuers.routes,
    ]
    async with renewals, bearers:
        # Early callers wait at the bound socket until it is served.
        descriptor = await keep_trying(source.describe, Unavailable)
        await keep_trying(partial(agent.advertise, descriptor), Unavailable)
        keeping = source.keep_advertised(agent, descriptor, refresh)
        background = [asyncio.create_task(work) for work in (keeping, sessions.close_lapsed())]
        async with listener.routing(routes, Response(status_code=404)):
            try:
                yield url
            finally:
                await end(*background)
                await sessions.close()
    # A request that was under way may have opened another.
    await sessions.close()
