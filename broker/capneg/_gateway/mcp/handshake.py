"""How `wrap` opens its one connection: with the client's own first request, as narrowed.

A client's capabilities must reach the server before anything is known of it. So they are narrowed
by a forecast: the decision if the server has all that the request asks for.
"""

import contextlib
import copy
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from http import HTTPStatus
from typing import Final, NamedTuple

import msgspec

from capneg._gateway.mcp import protocol
from capneg._gateway.mcp.checks import narrow
from capneg._gateway.mcp.local import LocalBroker, LocalGrant, empty_agreement
from capneg._gateway.mcp.offer import ServerSettings, usable_tools
from capneg._gateway.mcp.protocol import CLIENT_FEATURES, REVISIONS, agreed_revision
from capneg._gateway.mcp.session import Greeted
from capneg._readers import (
    HANDSHAKE_REVISIONS,
    META,
    OLDEST_REVISION,
    STATELESS_REVISION,
    ServerDescription,
    quoted,
)
from capneg._upstream import (
    CAPABILITIES_KEY,
    MADE_UP_REVISION,
    VERSION_KEY,
    ErrorAnswer,
    ExchangeFailed,
    McpClient,
    McpUpstream,
    Message,
    PendingRequest,
    meta_of,
    patience_after,
)
from capneg_schemas.decision import Agreement, Decision, Rejected
from capneg_schemas.errors import Error

_MOST_EARLY: Final = 100
_MOST_CLIENT_FEATURES: Final = 64
_ENVELOPE: Final = (VERSION_KEY, CAPABILITIES_KEY, f"{META}clientInfo")

_Handler = Callable[[Message, PendingRequest | None], None]


class Opened(NamedTuple):
    revision: str
    server: ServerDescription
    """Its features under that revision, with those that the client brings."""
    greeted: Greeted
    assumed_tools: list[str] | None
    """What the provisional terms take it to have, if not all that the request requires."""


class Connection:
    """The server as `wrap` runs it. A program is started again only if it cannot go on."""

    def __init__(self, upstream: McpUpstream) -> None:
        self._upstream = upstream
        self._server: McpClient | None = None
        self._handler: _Handler | None = None
        self._early: deque[Message] = deque(maxlen=_MOST_EARLY)
        self._is_asked = self._is_greeted = False

    @property
    def has_failed_to_start(self) -> bool:
        return bool(self._server and self._server.ending and not self._is_asked)

    async def start(self) -> None:
        """A program starts at once, as it would without the gateway."""
        if self._upstream.is_program:
            await (await self._reconnect(HANDSHAKE_REVISIONS[0])).connect()

    async def greet(self, revision: str, params: Message, timeout: float | None = None) -> Message:
        """The result of `initialize`, or of `server/discover` for the stateless revision."""
        self._handler, server = None, self._server
        is_program, is_stateless = self._upstream.is_program, revision == STATELESS_REVISION
        if not (server and is_program) or (server.ending and self._is_asked):
            server = await self._reconnect(revision)
        was_asked, was_greeted = self._is_asked, self._is_greeted
        # One whose answer is not awaited to the end may have taken it, too.
        self._is_asked = self._is_greeted = True
        try:
            method = "server/discover" if is_stateless else "initialize"
            return await server.request(method, params, timeout)
        except ExchangeFailed as failure:
            self._is_greeted = was_greeted or not isinstance(failure, ErrorAnswer)
            if is_stateless or not (was_asked and self._is_greeted):
                raise
        await self.close()
        return await self.greet(revision, params, timeout)

    def attach(self, handler: _Handler) -> McpClient:
        self._handler = handler
        if self._server is None:
            raise ExchangeFailed("the session is over")
        return self._server

    def deliver_early(self) -> None:
        """What the server has sent before it had a session."""
        while self._handler and self._early:
            self._handler(self._early.popleft(), None)

    async def close(self) -> None:
        server, self._server = self._server, None
        if server:
            await server.aclose()

    async def _reconnect(self, revision: str) -> McpClient:
        await self.close()
        self._early.clear()
        self._is_asked = self._is_greeted = False
        self._server = self._upstream.client(revision, self._on_message)
        return self._server

    def _on_message(self, message: Message, during: PendingRequest | None) -> None:
        if self._handler:
            self._handler(message, during)
        else:
            self._early.append(message)


class Handshake:
    """Agrees a revision for one first request, and leaves the grant with provisional terms."""

    def __init__(
        self,
        upstream: McpUpstream,
        connection: Connection,
        broker: LocalBroker,
        settings: ServerSettings,
        grant: LocalGrant,
    ) -> None:
        self._upstream = upstream
        self._connection = connection
        self._broker = broker
        self._settings = settings
        self._grant = grant
        parts = [part for tier in broker.tiers for part in (tier.require, tier.want)]
        self._ideal = self._server_with(name for part in parts for name in part.features)
        self._possible = list(REVISIONS)
        self._must_test = self._terms_vary_by_revision()
        self._seen: ServerDescription | None = None
        self._failure: Error | None = None

    def check_request(self) -> None:
        """Raise `Rejected` if no server could meet it."""
        if self._best(REVISIONS) is None:
            raise Rejected(self._foresee(self._ideal, REVISIONS), "local")

    async def open(self, request: Message, size: int) -> Opened:
        """Raises `Denied` if another first request may fare better. Any other error is final."""
        started, choices = time.monotonic(), protocol.choices(request)
        if choices == [(STATELESS_REVISION,)]:
            protocol.check_version(request, STATELESS_REVISION)
        for choice in choices:
            while revision := self._best(choice):
                if opened := await self._try(request, size, revision):
                    return opened
        if request["method"] != "initialize" and (other := self._best(HANDSHAKE_REVISIONS)):
            raise protocol.unsupported(request, other, str(self._failure or ""))
        if self._best([STATELESS_REVISION]):
            failure, patience = self._failure, patience_after(time.monotonic() - started)
            timeout = min(patience, self._upstream.timeout) if failure or self._seen else None
            if await self._try(own_request(STATELESS_REVISION), 0, STATELESS_REVISION, timeout):
                raise protocol.unsupported(request, STATELESS_REVISION)
            self._failure = failure or self._failure
        if self._seen:
            raise Rejected(self._foresee(self._seen, REVISIONS), "local")
        older = {each: self._ideal.features[each] for each in HANDSHAKE_REVISIONS}
        decision = self._foresee(replace(self._ideal, features=older), REVISIONS)
        if decision.agreed is None and isinstance(self._failure, ErrorAnswer):
            # It lacks the one revision that would do.
            raise Rejected(decision, "local")
        raise self._failure or ExchangeFailed("the server speaks no revision that is agreed")

    def _best(self, choice: Sequence[str]) -> str | None:
        if not (revisions := [each for each in choice if each in self._possible]):
            return None
        agreed = self._foresee(self._ideal, revisions).agreed
        return (agreed and agreed_revision(agreed)) or (
            revisions[0] if self._grant.observe else None
        )

    async def _try(
        self, request: Message, size: int, offer: str, timeout: float | None = None
    ) -> Opened | None:
        """If it fails, the offer is no longer possible."""
        brought = self._upstream.origin.names(
            protocol.client_features(request)[:_MOST_CLIENT_FEATURES], "client's feature"
        )
        assumed, tools = await self._assumed(offer, brought)
        params = self._narrowed(request, size, offer, assumed, tools, brought)
        self._possible.remove(offer)
        try:
            if offer == STATELESS_REVISION:
                revision, greeting = offer, await self._discover(params, timeout)
            else:
                revision, greeting = await self._initialize(params, offer)
        except ExchangeFailed as failure:
            if offer != STATELESS_REVISION and not _may_be_about_the_revision(failure):
                raise
            self._failure = failure
            return None
        self._seen = server = ServerDescription(self._upstream.origin)
        server.greeted(greeting, [revision])
        server.features[revision] += brought
        is_counter_offer = revision != offer
        if is_counter_offer and not (request["method"] == "initialize" and self._best([revision])):
            return None
        agreed = self._foresee(server, [revision], tools).agreed
        if agreed is None and not self._grant.observe:
            return None
        self._grant.hold_provisionally(agreed or empty_agreement(revision))
        envelope = params if revision == STATELESS_REVISION else {}
        return Opened(revision, server, Greeted(self._connection.attach, greeting, envelope), tools)

    def _narrowed(
        self,
        request: Message,
        size: int,
        offer: str,
        assumed: ServerDescription,
        tools: list[str] | None,
        brought: list[str],
    ) -> Message:
        """The params of the first exchange."""
        agreed = self._foresee(assumed, [offer], tools).agreed or empty_agreement(offer)
        granted = tuple(name for name in agreed.features if name in brought)
        self._grant.hold_provisionally(msgspec.structs.replace(agreed, features=granted))
        if offer != STATELESS_REVISION and request["method"] != "initialize":
            return protocol.own_greeting()
        permit, first = self._grant.permit(), copy.deepcopy(request)
        params: Message = first.setdefault("params", {})
        if not permit.observe:
            permit.require_size(size)
        narrow(first, permit)
        if offer != STATELESS_REVISION:
            return params
        return {"_meta": {key: value for key, value in meta_of(first).items() if key in _ENVELOPE}}

    async def _discover(self, params: Message, timeout: float | None) -> Message:
        greeting = await self._connection.greet(STATELESS_REVISION, params, timeout)
        listed = greeting.get("supportedVersions")
        if not (isinstance(listed, list) and STATELESS_REVISION in listed):
            raise ErrorAnswer(f"the server does not list {STATELESS_REVISION}")
        return greeting

    async def _initialize(self, params: Message, offer: str) -> tuple[str, Message]:
        async def offered(revision: str) -> Message:
            return await self._connection.greet(offer, params | {"protocolVersion": revision})

        if offer != OLDEST_REVISION and self._must_test:
            # A server that agrees to whatever it is offered must not get past a minimum.
            self._must_test, greeting = False, {}
            with contextlib.suppress(ExchangeFailed):
                greeting = await offered(MADE_UP_REVISION)
            answer = greeting.get("protocolVersion")
            if answer in HANDSHAKE_REVISIONS and OLDEST_REVISION < answer <= offer:
                return answer, greeting
            if answer == MADE_UP_REVISION:
                offer = self._assume_oldest()
                if not self._best([offer]):
                    return offer, greeting
        greeting = await offered(offer)
        if (answer := greeting.get("protocolVersion")) not in HANDSHAKE_REVISIONS:
            problem = f"answered initialize with the version {quoted(answer)}"
            raise ErrorAnswer(f"the server {problem}", f"{problem}, which capneg does not know")
        return answer, greeting

    def _assume_oldest(self) -> str:
        self._upstream.origin.warn(
            f"accepted the made-up revision {MADE_UP_REVISION}, so its handshake proves "
            f"nothing; assuming the oldest, {OLDEST_REVISION}"
        )
        later = set(HANDSHAKE_REVISIONS) - {OLDEST_REVISION}
        self._possible = [each for each in self._possible if each not in later]
        return OLDEST_REVISION

    def _terms_vary_by_revision(self) -> bool:
        terms = [self._foresee(self._ideal, [each]).agreed for each in HANDSHAKE_REVISIONS]
        first, *others = (each and msgspec.structs.replace(each, protocol=None) for each in terms)
        return any(each != first for each in others)

    async def _assumed(
        self, revision: str, brought: list[str]
    ) -> tuple[ServerDescription, list[str] | None]:
        """The server and the tools to go by. Where the request's tiers differ in what either side
        is shown, the one that wins must be known, and that takes a connection of its own."""
        tiers, unused = self._broker.tiers, set(CLIENT_FEATURES).difference(brought)

        def features(server: ServerDescription, tools: Iterable[str]) -> set[frozenset[str]]:
            agreed: Agreement | None = self._foresee(server, [revision], tools).agreed
            return {frozenset(agreed.features) - unused} if agreed else set()

        shown, told = set(), set()
        for tier in tiers:
            shown |= features(self._ideal, tier.require.tools)
            least = self._server_with((*tier.require.features, *brought))
            told |= {each & set(brought) for each in features(least, tier.require.tools) | shown}
        if len(shown) > 1 or len(told) > 1:
            with contextlib.suppress(Error):
                server = await self._upstream.survey(
                    lambda probe: probe.try_revision(revision), frozenset.intersection(*told)
                )
                tools = list(usable_tools(server.tools, server.origin))
                assumed = self._server_with((*next(iter(server.features.values())), *brought))
                if features(assumed, tools):
                    return assumed, tools
        return self._ideal, None

    def _server_with(self, features: Iterable[str]) -> ServerDescription:
        names = list(features)
        spoken = dict.fromkeys(REVISIONS, names)
        return ServerDescription(self._upstream.origin, features=spoken)

    def _foresee(
        self,
        server: ServerDescription,
        revisions: Sequence[str],
        tools: Iterable[str] | None = None,
    ) -> Decision:
        return self._broker.foresee(server, self._settings, revisions, tools)


def _may_be_about_the_revision(failure: ExchangeFailed) -> bool:
    return isinstance(failure, ErrorAnswer) and not (
        failure.is_overload or failure.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
    )


def own_request(revision: str) -> Message:
    """The first request of a client that has no capabilities."""
    if revision != STATELESS_REVISION:
        params = protocol.own_greeting() | {"protocolVersion": revision}
        return {"id": 0, "method": "initialize", "params": params}
    meta = {VERSION_KEY: revision, CAPABILITIES_KEY: {}}
    return {"id": 0, "method": "server/discover", "params": {"_meta": meta}}
