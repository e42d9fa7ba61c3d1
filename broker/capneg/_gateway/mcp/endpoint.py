"""Streamable HTTP as `serve` speaks it. Each request brings a grant."""

import contextlib
from typing import Final

from starlette.requests import Request
from starlette.responses import Response

from capneg._gateway.gate import Gate, not_admitted
from capneg._gateway.mcp import protocol
from capneg._gateway.mcp.protocol import refusal
from capneg._gateway.mcp.session import Replies, Session
from capneg._gateway.mcp.session_table import SessionTable
from capneg._gateway.permit import Permit
from capneg._gateway.web import EventStream, JsonOrEventStream, json_response, read_body
from capneg._readers import (
    OLDEST_REVISION,
    STATELESS_REVISION,
)
from capneg._upstream import (
    EVENT_STREAM,
    INVALID_REQUEST,
    PARSE_ERROR,
    SESSION_HEADER,
    VERSION_HEADER,
    Fault,
    Message,
    failure,
    mirrored_headers,
    read_message,
)
from capneg_schemas.errors import Denied, Error, Unavailable

_HEADER_MISMATCH: Final = -32020
_BAD_REQUESTS: Final = (
    *(PARSE_ERROR, INVALID_REQUEST),
    *(protocol.UNSUPPORTED_VERSION, _HEADER_MISMATCH),
)


class Endpoint:
    def __init__(self, gate: Gate, sessions: SessionTable) -> None:
        self._gate = gate
        self._sessions = sessions

    async def handle(self, request: Request) -> Response:
        try:
            permit = await self._gate.admit(request)
        except Error as error:
            return not_admitted(error)
        try:
            return await self._admitted(request, permit)
        except Error as error:
            permit.record([("http", request.method)], Denied(str(error), code=error.code))
            return _refused({"id": getattr(error, "request_id", None)}, error)

    async def _admitted(self, request: Request, permit: Permit) -> Response:
        revision, name = revision_of(permit), request.headers.get(SESSION_HEADER)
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
            return (
                JsonOrEventStream(replies)
                if "application/json" in accepted
                else EventStream(replies)
            )
        return json_response(await _last(replies), 200, {SESSION_HEADER: name} if name else None)

    def _check_headers(
        self, request: Request, message: Message, permit: Permit, *, is_in_session: bool
    ) -> None:
        revision, stated = revision_of(permit), request.headers.get(VERSION_HEADER)
        if "method" in message and "id" in message:
            protocol.check_version(message, revision)
        if message.get("method") == "initialize":
            # Whatever it offers, the reply counters with the grant's.
            return
        assumed = revision if is_in_session or revision == STATELESS_REVISION else OLDEST_REVISION
        if (stated or assumed) != revision:
            raise protocol.unsupported(message, revision)
        if revision == STATELESS_REVISION and "method" in message:
            for key, value in mirrored_headers(message).items():
                if request.headers.get(key, value) != value:
                    problem = f"the header {key} does not match the body"
                    raise Fault(_HEADER_MISMATCH, problem, code="header_mismatch")


def revision_of(permit: Permit) -> str:
    if revision := protocol.agreed_revision(permit.agreed):
        return revision
    raise Denied("the grant is for no revision of MCP", code="wrong_version")


def _refused(message: Message, error: Error) -> Response:
    """A denied request gets HTTP 200, since clients read a JSON-RPC error only then."""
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
