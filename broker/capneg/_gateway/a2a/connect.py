"""`capneg a2a connect`: stand in for a provider, and add a grant and a proof to each call.

It enforces nothing. Calls go on as they came, so that the provider's gateway records its denials.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Sequence
from typing import Final, Self

from msgspec import UNSET
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from capneg._client import Agent, Grant, Lease
from capneg._gateway.a2a import media, protocol
from capneg._gateway.a2a.cards import Card, card_in, fetch_card
from capneg._gateway.a2a.protocol import BINDING, PROTOCOL, VERSIONS, agreed_dialect
from capneg._gateway.a2a.relay import Relay, Replies, not_served
from capneg._gateway.requests import restrict_protocol
from capneg._gateway.web import Handler, Listener, json_response, read_body
from capneg._messages import printable
from capneg._readers import Origin
from capneg._tasks import end
from capneg._upstream import (
    CARD_PATHS,
    HttpClient,
    Id,
    Message,
    Unusable,
    failure,
    is_id,
    read_leniently,
)
from capneg._urls import is_loopback
from capneg.engine import speaks
from capneg_schemas import documents
from capneg_schemas.decision import Rejected
from capneg_schemas.documents import Capabilities, Requirements
from capneg_schemas.encoding import plain
from capneg_schemas.errors import Denied, Error, InvalidInput, Unavailable

Grants = dict[str | None, Grant]
"""By their version of A2A."""

_CARD_SECONDS: Final = 10
_SECONDS_BETWEEN_TRIES: Final = 30

_log = logging.getLogger("capneg")


class VersionLeases:
    """A lease for each version of A2A, since a grant names only one. Revoking one ends all."""

    def __init__(self, agent: Agent, provider: str, request: documents.Request) -> None:
        self._agent = agent
        self._provider = provider
        self._request = _with_plain_text(request)
        self._stack = contextlib.AsyncExitStack()
        self._leases: list[Lease] = []
        self._revocation: Error | None = None

    def accepts(self, version: str) -> bool:
        later = (tier.protocols for tier in self._request.fallback if tier.protocols is not UNSET)
        stated = (self._request.protocols, *later)
        return any(not each or speaks(each, PROTOCOL, version) for each in stated)

    async def add(self, versions: Sequence[str]) -> Grant:
        """Lease the best of the versions."""
        others = [each for each in VERSIONS if each not in versions]
        request = restrict_protocol(self._request, PROTOCOL, versions, BINDING, others=others)
        lease = self._agent.lease(self._provider, plain(request))
        self._leases.append(await self._stack.enter_async_context(lease))
        self._stack.push_async_callback(end, asyncio.create_task(self._watch(lease)))
        return await lease.current()

    async def grants(self) -> Grants:
        """The current grants. With none left, or one revoked, it raises what ended them."""
        found: Grants = {}
        errors = []
        for lease in self._leases:
            try:
                grant = await lease.current()
            except Error as error:
                errors.append(error)
            else:
                found.setdefault(version_of(grant), grant)
        revocations = (error for error in errors if error.code == "revoked")
        if ending := next(revocations, None if found else errors[0]):
            # It is raised for every call, and would gather their tracebacks.
            raise ending.with_traceback(None)
        return found

    async def _watch(self, lease: Lease) -> None:
        ending = await lease.wait()
        if ending.code == "closed" or self._revocation:
            return
        _log.error("a lease of %s has ended, and is not taken again: %s", self._provider, ending)
        if ending.code == "revoked":
            self._revocation = ending
            for other in self._leases:
                with contextlib.suppress(Error):
                    reason = "the grant for the other version of A2A is revoked"
                    await self._agent.revoke(await other.current(), reason)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()


def version_of(grant: Grant) -> str | None:
    agreed = grant.decision.agreed
    return agreed_dialect(agreed) if agreed else None


def _with_plain_text(request: documents.Request) -> documents.Request:
    """A tier that names no input type wants plain text, and likewise for output."""

    def wishes(require: Requirements, want: Capabilities) -> Capabilities:
        named = {feature.partition(":")[0] for feature in (*require.features, *want.features)}
        added = (f"{way}:{media.TEXT}" for way in ("input", "output") if way not in named)
        return replace(want, features=(*want.features, *added))

    if request.profile:
        return request  # It may name types, which only the broker knows.
    fallback = tuple(
        replace(tier, want=wishes(tier.require or request.require, tier.want or request.want))
        for tier in request.fallback
    )
    return replace(request, want=wishes(request.require, request.want), fallback=fallback)


@contextlib.asynccontextmanager
async def connect_a2a(
    agent: Agent, provider: str, request: documents.Request, address: tuple[str, int]
) -> AsyncIterator[str]:
    """Yields the URL to give a client. Raises `Rejected` if no version can be agreed."""
    if not is_loopback(address[0]):
        problem = "must be a loopback address: whoever reaches it uses the grant"
        raise InvalidInput(problem, field="--listen", code="usage")
    listener = Listener(address)
    async with (
        VersionLeases(agent, provider, request) as leases,
        contextlib.aclosing(_Connector(leases, listener)) as connector,
    ):
        first = await leases.add(VERSIONS)
        for finding in first.decision.findings:
            if finding.severity == "warn":
                _log.warning("%s", printable(f"{finding.item}: {finding.message}"))
        card = await connector.lease_other_versions()
        _warn_of_missing_skills(card, await leases.grants())
        async with listener.routing(connector.routes, not_served()):
            yield connector.url


class _Connector:
    def __init__(self, leases: VersionLeases, listener: Listener) -> None:
        self.url = f"{listener.url}/"
        self._leases = leases
        own = listener.url.removeprefix("http://")
        self._hosts = {own, f"localhost:{listener.port}"}
        self._http_clients: dict[str, HttpClient] = {}
        self._lock = asyncio.Lock()
        self._next_try = 0.0
        self.routes = [
            Route("/", self._local_only(self._forward), methods=["POST"]),
            *(Route(path, self._local_only(self._get_card)) for path in CARD_PATHS),
        ]

    def _local_only(self, handler: Handler) -> Handler:
        async def guarded(request: Request) -> Response:
            if self._is_local(request):
                return await handler(request)
            denial = Denied("a web page may not use this grant", code="foreign_origin")
            return json_response(failure(None, denial), 403)

        return guarded

    async def _get_card(self, _request: Request) -> Response:
        try:
            grants = await self._leases.grants()
            card = await self._card(grants)
            return json_response(self._shown(card, grants))
        except Error as error:
            status = 503 if isinstance(error, Unavailable) else 403
            return json_response(failure(None, error), status)

    async def lease_other_versions(self) -> Card:
        """Add a lease for each further version on the provider's card, and return that card."""
        grants = await self._leases.grants()
        card = await self._card(grants)
        # To ask for a version that is not offered would only put a rejection in the audit.
        offered = card.fields["protocols"][0]["versions"]
        for version in VERSIONS:
            if version not in grants and version in offered and self._leases.accepts(version):
                try:
                    await self._leases.add([version])
                except Rejected as refusal:
                    _log.info("clients cannot use A2A %s: %s", version, printable(str(refusal)))
        return card

    async def _grants_for(self, version: str) -> Grants:
        """The provider or the policy may have changed since that version was last asked for."""
        if version in (grants := await self._leases.grants()):
            return grants
        async with self._lock:
            if time.monotonic() >= self._next_try:
                self._next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES
                await self.lease_other_versions()
        return await self._leases.grants()

    async def _card(self, grants: Grants) -> Card:
        grant = next(iter(grants.values()))
        http = self._http(grant)
        url = http.url.copy_with(path=http.url.path.rstrip("/") + CARD_PATHS[0])
        with contextlib.suppress(TimeoutError, InvalidInput, Unusable):
            async with asyncio.timeout(_CARD_SECONDS):
                if data := await fetch_card(http, url):
                    return Card.read(data, Origin(http.name, quiet=True))
        problem = f"{grant.provider} shows no card at {http.name}; is it `capneg a2a serve`?"
        raise Unavailable(problem, code="upstream")

    async def aclose(self) -> None:
        for http in self._http_clients.values():
            await http.aclose()

    def _is_local(self, request: Request) -> bool:
        """A web page shows itself by its Origin, or after DNS rebinding by its Host."""
        headers = request.headers
        return (
            headers.get("host", "").lower() in self._hosts
            and all(
                each.removeprefix("http://") in self._hosts for each in headers.getlist("origin")
            )
            and headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        )

    async def _forward(self, request: Request) -> Response:
        """Every error goes with HTTP 200, since clients show a JSON-RPC error's text only then."""
        request_id: Id | None = None
        try:
            body = await read_body(request)
            message = next(iter(read_leniently(body)), {})
            if is_id(message.get("id")) and not body.lstrip().startswith(b"["):
                request_id = message["id"]
            version = protocol.read_version(request)
            method = protocol.METHODS[version].get(str(message.get("method")))
            streams = method is not None and method.feature == protocol.STREAMING
            extensions = protocol.read_extensions(request.headers)
            grants = await self._grants_for(version)
            grant = grants.get(version) or next(iter(grants.values()))
            http = self._http(grant)
            headers = protocol.headers_for(version, extensions, streams=streams)
            relay = Relay(http, http.url, headers | grant.headers("POST", _endpoint(grant)))
            replies = relay.replies(body)
            if method and method.action == "card":
                replies = self._with_own_card(replies, grants)
            return await relay.respond(replies, request_id, streams=streams)
        except Error as error:
            return json_response(failure(request_id, error))

    async def _with_own_card(self, replies: Replies, grants: Grants) -> Replies:
        async with contextlib.aclosing(replies):
            async for reply in replies:
                if "result" in reply:
                    reply["result"] = self._shown(card_in(reply), grants)
                yield reply

    def _shown(self, card: Card, grants: Grants) -> Message:
        def keeps(kind: str, name: str) -> bool:
            return all(grant.decision.allows(**{kind: name}) for grant in grants.values())

        return card.shown(self.url, [v for v in VERSIONS if v in grants], keeps, guarded=False)

    def _http(self, grant: Grant) -> HttpClient:
        """A renewed grant names another endpoint if the provider has moved."""
        url = _endpoint(grant)
        if url not in self._http_clients:
            self._http_clients[url] = HttpClient(url)
        return self._http_clients[url]


def _warn_of_missing_skills(card: Card, grants: Grants) -> None:
    decisions = [grant.decision for grant in grants.values()]
    if missing := [s for s in card.skills if not all(each.allows(skill=s) for each in decisions)]:
        _log.warning(
            "the grant lacks some of the agent's skills (%s): calls will fail with "
            "skills_unchecked, unless it is served with --agent-checks-skills",
            printable(", ".join(missing)[:500]),
        )


def _endpoint(grant: Grant) -> str:
    agreed = grant.decision.agreed
    if not (agreed and agreed.endpoints and version_of(grant)):
        problem = f"{grant.provider} has no endpoint for A2A 0.3 or 1.0 over JSON-RPC"
        raise Denied(problem, code="no_endpoint")
    return agreed.endpoints[0]
