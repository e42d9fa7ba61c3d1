"""`capneg mcp serve`: Streamable HTTP in front of a server. Each request brings a grant."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Final, NamedTuple, Self

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from capneg._client import Agent
from capneg._gateway.advertiser import keep_advertised, keep_trying
from capneg._gateway.gate import Gate, not_admitted
from capneg._gateway.mcp import protocol
from capneg._gateway.mcp.offer import ServerOffer, ServerSettings
from capneg._gateway.mcp.protocol import CLIENT_FEATURES, STREAMABLE_HTTP, refusal
from capneg._gateway.mcp.session import Replies, Session
from capneg._gateway.permit import Permit
from capneg._gateway.web import EventStream, JsonOrEventStream, Listener, json_response, read_body
from capneg._readers import (
    HANDSHAKE_REVISIONS,
    OLDEST_REVISION,
    STATELESS_REVISION,
    ServerDescription,
)
from capneg._tasks import end
from capneg._upstream import (
    EVENT_STREAM,
    INVALID_REQUEST,
    PARSE_ERROR,
    SESSION_HEADER,
    VERSION_HEADER,
    Fault,
    McpUpstream,
    Message,
    failure,
    mirrored_headers,
    read_message,
)
from capneg_schemas.encoding import plain
from capneg_schemas.errors import Denied, Error, Unavailable

PATH: Final = "/mcp"

_HEADER_MISMATCH: Final = -32020
_BAD_REQUESTS: Final = (
    *(PARSE_ERROR, INVALID_REQUEST),
    *(protocol.UNSUPPORTED_VERSION, _HEADER_MISMATCH),
)

_IDLE_SECONDS: Final = 900
_RENEWAL_SECONDS: Final = 60
"""How long a session that has a name waits for its holder's next grant."""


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
    gate = Gate(await agent.guard(), listener.url, observe=observe)
    source = _OfferSource(upstream, settings, url)

    def new_session(permit: Permit) -> Session:
        revision = _revision_of(permit)
        return Session(upstream, lambda: source.offer, revision, permit, source.is_suspect.set)

    sessions = _SessionTable(new_session, max_sessions)
    route = Route(PATH, _Endpoint(gate, sessions).handle, methods=["GET", "POST", "DELETE"])
    # Early callers wait at the bound socket until it is served.
    descriptor = await keep_trying(source.describe, Unavailable)
    await keep_trying(partial(agent.advertise, descriptor), Unavailable)
    advertising = keep_advertised(agent, descriptor, source.describe, refresh, source.is_suspect)
    background = [asyncio.create_task(work) for work in (advertising, sessions.close_idle())]
    async with listener.routing([route], Response(status_code=404)):
        try:
            yield url
        finally:
            await end(*background)
            await sessions.close()
    # A request that was under way may have opened another.
    await sessions.close()


class _Endpoint:
    def __init__(self, gate: Gate, sessions: "_SessionTable") -> None:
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
        revision, name = _revision_of(permit), request.headers.get(SESSION_HEADER)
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
        revision, stated = _revision_of(permit), request.headers.get(VERSION_HEADER)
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


def _revision_of(permit: Permit) -> str:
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


class _SessionTable:
    """The open sessions, each with one holder and a connection of its own to the server.

    One that began with `initialize` has a random name. A client that names none gets the session
    of its grant, which is kept under the grant's id.
    """

    def __init__(self, make: Callable[[Permit], Session], most_per_holder: int) -> None:
        self._make = make
        self._most = most_per_holder
        self._open: dict[str, Session] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def begin(self, permit: Permit) -> tuple[str, Session]:
        name = f"s-{secrets.token_urlsafe(24)}"
        return name, self._add(name, permit)

    def of_grant(self, permit: Permit) -> Session:
        return self._live(permit.grant_id) or self._add(permit.grant_id, permit)

    def find(self, name: str, permit: Permit) -> Session | None:
        session = self._live(name) if name.startswith("s-") else None
        return session if session and session.permit.holder == permit.holder else None

    def end(self, name: str) -> None:
        if session := self._open.pop(name, None):
            task = asyncio.create_task(session.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)

    async def close_idle(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            for name, session in list(self._open.items()):
                if session.ending or session.idle_seconds > _idle_limit(name, session):
                    self.end(name)

    async def close(self) -> None:
        for name in list(self._open):
            self.end(name)
        await asyncio.gather(*self._closing)

    def _live(self, name: str) -> Session | None:
        if (session := self._open.get(name)) and session.ending:
            self.end(name)
        return self._open.get(name)

    def _add(self, name: str, permit: Permit) -> Session:
        idle = {
            k: s.idle_seconds for k, s in self._open.items() if s.permit.holder == permit.holder
        }
        if len(idle) >= self._most:
            if not any(idle.values()):
                problem = f"{permit.holder} has {self._most} sessions in use, which is the most"
                raise Unavailable(problem, code="busy")
            self.end(max(idle, key=idle.__getitem__))
        self._open[name] = session = self._make(permit)
        return session


def _idle_limit(name: str, session: Session) -> float:
    try:
        session.permit.confirm()
    except Denied:
        return _RENEWAL_SECONDS if name.startswith("s-") else 0
    return _IDLE_SECONDS


class _OfferSource:
    """Surveys the server, and keeps the offer that the last survey gave."""

    offer: ServerOffer

    def __init__(self, upstream: McpUpstream, settings: ServerSettings, url: str) -> None:
        self._upstream = upstream
        self._settings = settings
        self._url = url
        self._sample: _Sample | None = None
        self.is_suspect = asyncio.Event()
        """Set by a session that finds a tool changed."""

    async def describe(self) -> Message:
        """The descriptor. After the first survey, one connection shows if another is needed."""
        if self._sample is None or await self._has_changed(self._sample):
            await self._survey()
        descriptor: Message = plain(self.offer.descriptor)
        return descriptor

    async def _has_changed(self, sample: "_Sample") -> bool:
        try:
            server = await self._try_revision(sample.revision, sample.client_features)
        except Unavailable:
            return True
        return _Sample.of(server, sample.revision, sample.client_features) != sample

    async def _survey(self) -> None:
        server = await self._upstream.survey(lambda probe: probe.run(listing_each=True))
        listings = list(server.listings.values())
        sample = _Sample.of(server, max(server.features), ())
        # Under a handshake, a server may list more tools for a client that has more features.
        if spoken := [each for each in HANDSHAKE_REVISIONS if each in server.features]:
            newest, *older = spoken
            fuller = await self._try_revision(newest, CLIENT_FEATURES)
            listings.append(fuller.tools)
            if fuller.tools != server.listings.get(newest):
                listings += [(await self._try_revision(r, CLIENT_FEATURES)).tools for r in older]
            sample = _Sample.of(fuller, newest, CLIENT_FEATURES)
        # A map that does not fit stops the start. Later, it only denies that tool.
        if self._sample is None:
            self._settings.check_fit(listings)
        self.offer = ServerOffer(server, listings, self._settings, STREAMABLE_HTTP, self._url)
        self._sample = sample
        self.offer.report_unmapped(self.offer.descriptor.tools)

    async def _try_revision(self, revision: str, features: tuple[str, ...]) -> ServerDescription:
        return await self._upstream.survey(lambda probe: probe.try_revision(revision), features)


class _Sample(NamedTuple):
    """What the server showed one client, under one revision."""

    revision: str
    client_features: tuple[str, ...]
    shown: object

    @classmethod
    def of(cls, server: ServerDescription, revision: str, client_features: tuple[str, ...]) -> Self:
        shown = server.info.get("version"), server.features.get(revision), server.tools
        return cls(revision, client_features, shown)
