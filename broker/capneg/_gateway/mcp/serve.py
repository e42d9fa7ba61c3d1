"""`serve`: Streamable HTTP in front of a server. Each request brings a grant and a proof."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Final

from starlette.requests import Request
from starlette.responses import Response

from capneg._client.agent import Agent
from capneg._gateway import jsonrpc
from capneg._gateway.gate import Gate, turned_away
from capneg._gateway.jsonrpc import Fault, Message, failure, read_message
from capneg._gateway.mcp import headers, revisions
from capneg._gateway.mcp.offer import Tailoring
from capneg._gateway.mcp.refusals import refusal
from capneg._gateway.mcp.session import Replies, Session
from capneg._gateway.mcp.sessions import Sessions
from capneg._gateway.mcp.shopfront import Shopfront
from capneg._gateway.mcp.upstream import Upstream
from capneg._gateway.permit import Permit
from capneg._gateway.web import Answer, EventStream, Listener, json_response, read_body
from capneg._live.web import EVENT_STREAM
from capneg._readers.mcp.server import OLDEST_REVISION, STATELESS_REVISION
from capneg._tasks import end
from capneg_schemas.errors import Denied, Error, Unavailable

PATH: Final = "/mcp"

_HEADER_MISMATCH: Final = -32020
_BAD_REQUESTS: Final = (
    *(jsonrpc.PARSE_ERROR, jsonrpc.INVALID_REQUEST),
    *(revisions.UNSUPPORTED_VERSION, _HEADER_MISMATCH),
)


@contextlib.asynccontextmanager
async def serving(
    agent: Agent,
    listener: Listener,
    upstream: Upstream,
    tailoring: Tailoring,
    *,
    observe: bool,
    refresh: float,
    max_sessions: int,
) -> AsyncIterator[str]:
    """Yields the URL, once the server is advertised. The caller closes the upstream."""
    url = listener.url + PATH
    shopfront = Shopfront(agent, upstream, tailoring, url, refresh)
    gate = Gate(await agent.guard(), listener.url, observe=observe)

    def make(permit: Permit) -> Session:
        revision = _revision_of(permit)
        return Session(upstream, lambda: shopfront.offer, revision, permit, shopfront.doubt)

    sessions = Sessions(make, max_sessions)
    # Callers wait at the bound socket until it is served.
    await shopfront.open()
    keeping = [asyncio.create_task(work) for work in (shopfront.keep_true(), sessions.keep_tidy())]
    async with listener.serving(_Endpoint(gate, sessions).handle):
        try:
            yield url
        finally:
            await end(*keeping)
            await sessions.close()
    await sessions.close()


class _Endpoint:
    def __init__(self, gate: Gate, sessions: Sessions) -> None:
        self._gate = gate
        self._sessions = sessions

    async def handle(self, request: Request) -> Response:
        if request.scope["path"] != PATH:
            return Response(status_code=404)
        try:
            permit = await self._gate.admit(request)
        except Error as error:
            return turned_away(error)
        try:
            return await self._admitted(request, permit)
        except Error as error:
            permit.record([("http", request.method)], Denied(str(error), code=error.code))
            return _refused({"id": getattr(error, "request_id", None)}, error)

    async def _admitted(self, request: Request, permit: Permit) -> Response:
        revision, name = _revision_of(permit), request.headers.get(headers.SESSION)
        session = None
        if name is not None:
            session = self._sessions.find(name, permit)
            if session is None or session.revision != revision:
                lost = Denied("no such session is open: initialize a new one", code="no_session")
                permit.record([("http", request.method)], lost)
                return json_response(failure(None, lost), 404)
        if request.method == "POST":
            return await self._post(request, permit, session)
        if request.method == "GET" and session:
            return EventStream(session.unsolicited(permit))
        if request.method == "DELETE" and name:
            self._sessions.end(name)
            return Response(status_code=204)
        return Response(status_code=405, headers={"allow": "POST"})

    async def _post(self, request: Request, permit: Permit, session: Session | None) -> Response:
        body = await read_body(request)
        message, name = read_message(body), None
        try:
            self._check_headers(request, message, permit, is_in_session=session is not None)
        except Fault as fault:
            permit.record([("method", message.get("method"))], fault)
            return _refused(message, fault)
        try:
            if session is None and message.get("method") == "initialize":
                name, session = self._sessions.begin(permit)
            session = session or self._sessions.of_grant(permit)
            replies = await session.accept(message, len(body), permit)
        except Error as error:
            self._sessions.end(name or "")
            return _refused(message, error)
        if replies is None:
            return Response(status_code=202)
        if name is None and EVENT_STREAM in (accepted := request.headers.get("accept", "")):
            return Answer(replies) if "application/json" in accepted else EventStream(replies)
        return json_response(await _last(replies), 200, {headers.SESSION: name} if name else None)

    def _check_headers(
        self, request: Request, message: Message, permit: Permit, *, is_in_session: bool
    ) -> None:
        revision, stated = _revision_of(permit), request.headers.get(headers.VERSION)
        if "method" in message and "id" in message:
            revisions.check_version(message, revision)
        if message.get("method") == "initialize":
            # Whatever it offers, the reply counters with the grant's.
            return
        silent = revision if is_in_session or revision == STATELESS_REVISION else OLDEST_REVISION
        if (stated or silent) != revision:
            raise revisions.unsupported(message, revision)
        if revision == STATELESS_REVISION and "method" in message:
            for key, value in headers.mirrored(message).items():
                if request.headers.get(key, value) != value:
                    problem = f"the header {key} does not match the body"
                    raise Fault(_HEADER_MISMATCH, problem, code="header_mismatch")


def _revision_of(permit: Permit) -> str:
    if revision := revisions.agreed_revision(permit.agreed):
        return revision
    raise Denied("the grant is for no revision of MCP", code="wrong_version")


def _refused(message: Message, error: Error) -> Response:
    """A request's denial is an answer like any other, so that clients read it."""
    status = 200
    if isinstance(error, Fault) and error.rpc_code in _BAD_REQUESTS:
        status = 400
    elif not ("method" in message and "id" in message):
        status = 503 if isinstance(error, Unavailable) else 403
    return json_response(refusal(message, error), status)


async def _last(replies: Replies) -> Message:
    last = failure(None, Unavailable("the request was cancelled", code="cancelled"))
    async with contextlib.aclosing(replies):
        async for message in replies:
            last = last if "method" in message else message
    return last
