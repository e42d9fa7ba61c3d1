"""`capneg a2a connect`: stand in for a provider, and add a grant and a proof to each call.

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
from starlette.routing import Route

from capneg._client import Agent
from capneg._gateway.a2a import protocol
from capneg._gateway.a2a.cards import Card, card_in
from capneg._gateway.a2a.leases import Grants, VersionLeases
from capneg._gateway.a2a.protocol import VERSIONS
from capneg._gateway.a2a.relay import Replies, card_response, not_served
from capneg._gateway.a2a.replicas import NEXT_GRANT_SECONDS, ProviderRelay, Replicas
from capneg._gateway.a2a.resumption import resuming
from capneg._gateway.web import LocalListener, json_response, read_body
from capneg._messages import printable
from capneg._upstream import CARD_PATHS, Id, Message, Unreachable, failure, is_id, read_leniently
from capneg_schemas import documents
from capneg_schemas.decision import Rejected, holds
from capneg_schemas.errors import Error, Unavailable

_SECONDS_BETWEEN_TRIES: Final = 30

_log = logging.getLogger("capneg")


@contextlib.asynccontextmanager
async def connect_a2a(
    agent: Agent, provider: str, request: documents.Request, address: tuple[str, int]
) -> AsyncIterator[str]:
    """Yields the URL to give a client. Raises `Rejected` if no version can be agreed."""
    listener = LocalListener(address)
    async with (
        VersionLeases(agent, provider, request) as leases,
        contextlib.aclosing(_Connector(leases, listener)) as connector,
    ):
        first = await leases.add(VERSIONS)
        for finding in first.decision.findings:
            if finding.severity == "warn":
                _log.warning("%s", printable(f"{finding.item}: {finding.message}"))
        agreed = first.decision.agreed
        if agreed and (agreed.arguments or agreed.budgets or agreed.confirm):
            _log.warning(
                "the grant's arguments, budgets and confirm do NOT hold for messages: only for "
                "the tools that %s gets by exchanging it",
                provider,
            )
        card = await connector.lease_other_versions()
        _warn_of_missing_skills(card, await leases.grants())
        async with listener.routing(connector.routes, not_served()):
            yield connector.url


class _Connector:
    def __init__(self, leases: VersionLeases, listener: LocalListener) -> None:
        self.url = f"{listener.url}/"
        self._leases = leases
        self._replicas = Replicas()
        self._lock = asyncio.Lock()
        self._next_try = 0.0
        self.routes = [
            Route("/", self._forward, methods=["POST"]),
            *(Route(path, self._get_card) for path in CARD_PATHS),
        ]

    async def aclose(self) -> None:
        await self._replicas.aclose()

    async def lease_other_versions(self) -> Card:
        """Add a lease for each further version on the provider's card, and return that card."""
        card = await self._card()
        # To ask for a version that is not offered would only put a rejection in the audit.
        for version in _versions_on(card):
            if self._leases.lacks(version):
                try:
                    await self._leases.add([version])
                except Rejected as refusal:
                    _log.info("clients cannot use A2A %s: %s", version, printable(str(refusal)))
        return card

    async def _lease_if_lacking(self, version: str) -> None:
        """The provider or the policy may have changed since that version was last asked for."""
        if not self._leases.lacks(version):
            return
        async with self._lock:
            if time.monotonic() >= self._next_try:
                self._next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES
                try:
                    await self.lease_other_versions()
                except Rejected:
                    # No lease has an agreement, so there is no card to go by.
                    await self._leases.add([version])

    async def _card(self) -> Card:
        grant = next(iter((await self._leases.grants()).values()))
        try:
            return await self._replicas.card(grant)
        except Unreachable:
            if later := await self._leases.after(grant, NEXT_GRANT_SECONDS, renews=True):
                return await self._replicas.card(later)
            raise

    async def _get_card(self, request: Request) -> Response:
        try:
            card = await self._card()
            for version in _versions_on(card):
                await self._lease_if_lacking(version)
            return card_response(request, self._shown(card, await self._leases.grants()))
        except Error as error:
            status = 503 if isinstance(error, Unavailable) else 403
            return json_response(failure(None, error), status)

    async def _forward(self, request: Request) -> Response:
        """Every error goes with HTTP 200, since clients show a JSON-RPC error's text only then."""
        request_id: Id | None = None
        try:
            body = await read_body(request)
            message = next(iter(read_leniently(body)), {})
            if is_id(message.get("id")) and not body.lstrip().startswith(b"["):
                request_id = message["id"]
            version = protocol.read_version(request)
            method = protocol.METHODS[version].get(name := str(message.get("method")))
            streams = method is not None and method.feature == protocol.STREAMING
            extensions = protocol.read_extensions(request.headers)
            await self._lease_if_lacking(version)
            relay = ProviderRelay(self._replicas, self._leases, version, extensions)
            relay.is_repeatable = name in protocol.READING_METHODS
            replies = resuming(relay, body) if streams else relay.replies(body)
            if method and method.action == "card":
                replies = self._with_own_card(replies)
            return await relay.respond(replies, request_id, streams=streams)
        except Error as error:
            version = protocol.version_for_errors(request)
            return json_response(protocol.error_reply(request_id, error, version))

    async def _with_own_card(self, replies: Replies) -> Replies:
        async with contextlib.aclosing(replies):
            async for reply in replies:
                if "result" in reply:
                    reply["result"] = self._shown(card_in(reply), await self._leases.grants())
                yield reply

    def _shown(self, card: Card, grants: Grants) -> Message:
        def keeps(kind: str, name: str) -> bool:
            agreements = (grant.decision.agreed for grant in grants.values())
            return all(agreed and holds(agreed, kind, name) for agreed in agreements)

        return card.shown(self.url, [v for v in VERSIONS if v in grants], keeps, guarded=False)


def _versions_on(card: Card) -> list[str]:
    return [version for version in VERSIONS if version in card.fields["protocols"][0]["versions"]]


def _warn_of_missing_skills(card: Card, grants: Grants) -> None:
    decisions = [grant.decision for grant in grants.values()]
    if missing := [s for s in card.skills if not all(each.allows(skill=s) for each in decisions)]:
        _log.warning(
            "the grant lacks some of the agent's skills (%s): calls will fail with "
            "skills_unchecked, unless it is served with --agent-checks-skills",
            printable(", ".join(missing)[:500]),
        )
