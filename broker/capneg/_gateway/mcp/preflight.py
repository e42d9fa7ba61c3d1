"""What `connect` finds out before it takes a client: whether its request fits the server."""

import asyncio
import contextlib
import logging
from typing import Final

from capneg._gateway.mcp.handshake import own_request
from capneg._gateway.mcp.leases import LeasedServer, RevisionLeases
from capneg._gateway.mcp.protocol import withheld_in
from capneg._gateway.mcp.remote import RemoteSession
from capneg._gateway.requests import named_tools, refuse_qualifiers
from capneg._messages import printable
from capneg._readers import MAX_TOOLS, STATELESS_REVISION
from capneg._tools import has_terms, misfits, own_schema
from capneg._upstream import INITIALIZED, Message
from capneg_schemas.errors import Error, Unavailable

_SECONDS: Final = 10

_log = logging.getLogger("capneg")


async def check_fit(leases: RevisionLeases, source: str) -> None:
    """Raises `InvalidInput`. If the provider is away, that leaves it to withhold such a tool."""
    request, agreed = leases.request, leases.first_server.agreed
    refuse_qualifiers(named_tools(request), agreed.tools, agreed.tool_digests, source)
    if not has_terms(request):
        return
    try:
        async with asyncio.timeout(_SECONDS):
            shown, withheld = await _schemas(leases.first_server)
    except (Error, TimeoutError) as error:
        cause = printable(str(error)) or "it takes too long"
        _log.warning("the tools are not listed, so the request is not held against them: %s", cause)
        return
    for misfit in misfits(request, shown | withheld):
        # A pattern may also match tools that are not granted, which only the provider sees.
        is_sure = "*" not in misfit.pattern or not withheld.keys().isdisjoint(misfit.tools)
        if misfit.is_error and is_sure:
            raise misfit.as_error(source)


async def _schemas(server: LeasedServer) -> tuple[Message, Message]:
    """Of the tools that are shown, and of those that are withheld."""
    session, greeting = RemoteSession(server), own_request(server.revision)
    shown: Message = {}
    withheld: Message = {}
    try:
        params = envelope = greeting["params"]
        if server.revision != STATELESS_REVISION:
            await _ask(session, "initialize", params)
            await session.accept(dict(INITIALIZED))
            params = envelope = {}
        while len(shown) < MAX_TOOLS:
            page = await _ask(session, "tools/list", params)
            tools = found if isinstance(found := page.get("tools"), list) else []
            shown |= {str(t.get("name")): own_schema(t) for t in tools if isinstance(t, dict)}
            withheld |= {name: note.get("inputSchema") for name, note in withheld_in(page).items()}
            if page.get("nextCursor") is None:
                break
            params = envelope | {"cursor": page["nextCursor"]}
    finally:
        await session.close()
    return shown, withheld


async def _ask(session: RemoteSession, method: str, params: Message) -> Message:
    request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
    reply: Message = {}
    async with contextlib.aclosing(await session.ask(request)) as replies:
        async for message in replies:
            reply = message
    if isinstance(found := reply.get("result"), dict):
        return found
    raise Unavailable(f"{method} fails: {str(reply.get('error'))[:300]}", code="upstream")
