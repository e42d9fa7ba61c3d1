"""Stand in for a provider on the loopback, and add a grant and a proof to a client's every call.

It enforces nothing. Calls go on as they came, so that the provider's gateway records its denials.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from typing import Final

from starlette.requests import Request
from starlette.responses import Response

from capneg._client.agent import Agent
from capneg._client.grant import Grant
from capneg._gateway.a2a import dialects
from capneg._gateway.a2a.cards import CARD_PATHS, Card, card_in, fetch_card
from capneg._gateway.a2a.dialects import VERSIONS
from capneg._gateway.a2a.leases import Grants, Leases, version_of
from capneg._gateway.a2a.proxy import not_served
from capneg._gateway.a2a.relay import Relay, Replies
from capneg._gateway.jsonrpc import Id, Message, failure, is_id, read_leniently
from capneg._gateway.remote import Remote
from capneg._gateway.web import Listener, json_response, read_body
from capneg._messages import printable
from capneg._readers.foreign import Origin
from capneg._urls import is_loopback
from capneg_schemas import documents
from capneg_schemas.errors import Denied, Error, InvalidInput, Rejected, Unavailable

_CARD_SECONDS: Final = 10
_SECONDS_BETWEEN_TRIES: Final = 30

_log = logging.getLogger("capneg")


@contextlib.asynccontextmanager
async def connecting(
    agent: Agent, provider: str, request: documents.Request, address: tuple[str, int]
) -> AsyncIterator[str]:
    """Yields the URL to give a client. Raises `Rejected` if no version can be agreed."""
    if not is_loopback(address[0]):
        problem = "must be a loopback address: whoever reaches it uses the grant"
        raise InvalidInput(problem, field="--listen", code="usage")
    listener = Listener(address)
    async with (
        Leases(agent, provider, request) as leases,
        contextlib.aclosing(_Front(leases, listener)) as front,
    ):
        first = await leases.add(VERSIONS)
        for finding in first.decision.findings:
            if finding.severity == "warn":
                _log.warning("%s", printable(f"{finding.item}: {finding.message}"))
        card = await front.lease_other_versions()
        _warn_of_missing_skills(card, await leases.grants())
        async with listener.serving(front.handle):
            yield front.url


class _Front:
    def __init__(self, leases: Leases, listener: Listener) -> None:
        self.url = f"{listener.url}/"
        self._leases = leases
        own = listener.url.removeprefix("http://")
        self._hosts = {own, f"localhost:{listener.port}"}
        self._remotes: dict[str, Remote] = {}
        self._turn = asyncio.Lock()
        self._next_try = 0.0

    async def handle(self, request: Request) -> Response:
        if not self._is_local(request):
            denial = Denied("a web page may not use this grant", code="foreign_origin")
            return json_response(failure(None, denial), 403)
        path = request.scope["path"]
        if (request.method, path) == ("POST", "/"):
            return await self._forward(request)
        if request.method not in ("GET", "HEAD") or path not in CARD_PATHS:
            return not_served()
        try:
            grants = await self._leases.grants()
            card = await self._card(grants)
            return json_response(self._shown(card, grants))
        except Error as error:
            status = 503 if isinstance(error, Unavailable) else 403
            return json_response(failure(None, error), status)

    async def lease_other_versions(self) -> Card:
        """Returns the provider's card, which tells of them."""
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
        async with self._turn:
            if time.monotonic() >= self._next_try:
                self._next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES
                await self.lease_other_versions()
        return await self._leases.grants()

    async def _card(self, grants: Grants) -> Card:
        grant = next(iter(grants.values()))
        remote = self._remote(grant)
        url = remote.url.copy_with(path=remote.url.path.rstrip("/") + CARD_PATHS[0])
        with contextlib.suppress(TimeoutError, InvalidInput):
            async with asyncio.timeout(_CARD_SECONDS):
                if data := await fetch_card(remote, url):
                    return Card.read(data, Origin(remote.name, quiet=True))
        problem = f"{grant.provider} shows no card at {remote.name}; is it `capneg a2a serve`?"
        raise Unavailable(problem, code="upstream")

    async def aclose(self) -> None:
        for remote in self._remotes.values():
            await remote.close()

    def _is_local(self, request: Request) -> bool:
        """A page sends its Origin, or else its own Host if it made that resolve to the loopback."""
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
            version = dialects.read_version(request)
            method = dialects.METHODS[version].get(str(message.get("method")))
            streams = method is not None and method.feature == dialects.STREAMING
            extensions = dialects.read_extensions(request.headers)
            grants = await self._grants_for(version)
            grant = grants.get(version) or next(iter(grants.values()))
            remote = self._remote(grant)
            headers = dialects.headers_for(version, extensions, streams=streams)
            relay = Relay(remote, remote.url, headers | grant.headers("POST", _endpoint(grant)))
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

    def _remote(self, grant: Grant) -> Remote:
        """A renewed grant names another endpoint if the provider has moved."""
        url = _endpoint(grant)
        if url not in self._remotes:
            self._remotes[url] = Remote(url)
        return self._remotes[url]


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
