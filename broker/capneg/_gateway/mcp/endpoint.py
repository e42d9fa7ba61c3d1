"""The HTTP endpoint of `serve`: admit each request by its grant or token, and find it a session."""

import time
from typing import Final

from starlette.requests import Request
from starlette.responses import Response

from capneg._gateway.gate import Gate, GrantPermit, not_admitted
from capneg._gateway.mcp import protocol, streamable
from capneg._gateway.mcp.bearers import Bearers, bearer_token
from capneg._gateway.mcp.session import Session
from capneg._gateway.mcp.session_table import SessionTable, revision_of
from capneg._gateway.web import (
    EventStream,
    Listener,
    from_web_page,
    json_response,
    read_body,
    stopping,
)
from capneg._readers import OLDEST_REVISION, STATELESS_REVISION
from capneg._upstream import (
    SESSION_HEADER,
    VERSION_HEADER,
    Fault,
    Message,
    failure,
    read_message,
)
from capneg_schemas.errors import Denied, Error

_AROUND_CALLS: Final = (
    *("initialize", "notifications/initialized", "server/discover"),
    *("ping", "tools/list", "notifications/cancelled"),
)
"""What a client needs in order to call a tool, and so may send under a baseline."""


class Endpoint:
    def __init__(
        self, listener: Listener, gate: Gate, sessions: SessionTable, bearers: Bearers
    ) -> None:
        self._listener = listener
        self._gate = gate
        self._sessions = sessions
        self._bearers = bearers

    async def handle(self, request: Request) -> Response:
        if self._listener.has_foreign_origin(request):
            return from_web_page()
        if (token := bearer_token(request)) is not None:
            return await self._with_token(request, token)
        try:
            permit = await self._gate.admit(request, baseline=request.method != "GET")
        except Error as error:
            response = not_admitted(error)
            if "authorization" not in request.headers and await self._bearers.are_admitted():
                challenges = self._bearers.issuers.challenge(), response.headers["www-authenticate"]
                response.headers["www-authenticate"] = ", ".join(challenges)
            return response
        return await self._under(permit, request)

    async def _with_token(self, request: Request, token: str) -> Response:
        """A grant is for one revision, so it is taken once the request has shown which."""
        read = None
        try:
            owner = (await self._bearers.authenticate(token)).owner
            if (name := request.headers.get(SESSION_HEADER)) is not None:
                if (revision := self._sessions.revision_in(name, owner)) is None:
                    self._gate.record_refusal(request, (lost := streamable.no_session()).code)
                    return json_response(failure(None, lost), 404)
                choices: list[tuple[str, ...]] = [(revision,)]
            elif request.method == "POST":
                choices = _choices(request, read_message(read := await read_body(request)))
            else:
                return Response(status_code=405, headers={"allow": "POST"})
            permit = await self._bearers.permit(token, choices, baseline=request.method != "GET")
        except Fault as fault:
            self._gate.record_refusal(request, fault.code)
            return streamable.refused({"id": fault.request_id}, fault)
        except Error as error:
            return await self._bearers.refusal(request, error)
        return await self._under(permit, request, read)

    async def _under(
        self, permit: GrantPermit, request: Request, body: bytes | None = None
    ) -> Response:
        """`body` is given if it has been read."""
        try:
            return await self._admitted(request, permit, body)
        except Error as error:
            permit.record([("http", request.method)], Denied(str(error), code=error.code))
            return streamable.refused({"id": getattr(error, "request_id", None)}, error)

    async def _admitted(
        self, request: Request, permit: GrantPermit, body: bytes | None
    ) -> Response:
        revision, name = revision_of(permit), request.headers.get(SESSION_HEADER)
        session = None
        if name is not None:
            session = self._sessions.find(name, permit)
            if session is None or session.revision != revision:
                permit.record([("http", request.method)], lost := streamable.no_session())
                return json_response(failure(None, lost), 404)
        if request.method == "POST":
            return await self._post(request, body or await read_body(request), permit, session)
        if request.method == "GET" and session:
            return EventStream(session.unsolicited(permit))
        if request.method == "DELETE" and name:
            self._sessions.end(name)
            return Response(status_code=204)
        return Response(status_code=405, headers={"allow": "POST"})

    async def _post(
        self, request: Request, body: bytes, permit: GrantPermit, session: Session | None
    ) -> Response:
        message, name = read_message(body), None
        if message.get("method") not in _AROUND_CALLS:
            permit.tool = _tool_called(message)
        try:
            _check_revision(request, message, revision_of(permit), is_in_session=bool(session))
        except Fault as fault:
            permit.record([("method", message.get("method"))], fault)
            return streamable.refused(message, fault)
        if self._is_too_late(message):
            return stopping()
        if streamable.is_standing(message):
            self._listener.never_wait_for(request.scope)
        try:
            if session is None and message.get("method") == "initialize":
                name, session = self._sessions.begin(permit)
            session = session or await self._sessions.of_lease(permit)
            replies = await session.accept(message, len(body), permit)
        except Error as error:
            self._sessions.end(name or "")
            return streamable.refused(message, error)
        return await streamable.answered(request, message, replies, name)

    def _is_too_late(self, message: Message) -> bool:
        """Whether it would begin work that this replica, which is draining, might cut off."""
        method = message.get("method")
        if method is None or "id" not in message or method.startswith("tasks/"):
            return False
        if method == "initialize":
            return self._listener.is_draining
        return time.monotonic() > self._listener.new_calls_until


def _choices(request: Request, message: Message) -> list[tuple[str, ...]]:
    """The revisions to try for a message outside a session. A handshake's body overrules."""
    stated = request.headers.get(VERSION_HEADER, "")
    if stated in protocol.REVISIONS and message.get("method") != "initialize":
        return [(stated,)]
    return protocol.choices(message) if "method" in message else []


def _tool_called(message: Message) -> str | None:
    """None for a call that asks to be a task, as that is a feature too."""
    if message.get("method") != "tools/call":
        return None
    params = message.get("params", {})
    name = params.get("name")
    return name if isinstance(name, str) and params.get("task") is None else None


def _check_revision(
    request: Request, message: Message, revision: str, *, is_in_session: bool
) -> None:
    is_stateless = revision == STATELESS_REVISION
    if is_stateless:
        streamable.check_envelope(request, message)
    if "method" in message and "id" in message:
        protocol.check_version(message, revision)
    # Whatever `initialize` offers, the reply counters with the grant's revision.
    if message.get("method") != "initialize":
        assumed = revision if is_in_session or is_stateless else OLDEST_REVISION
        streamable.check_header(request, message, revision, assumed=assumed)
