"""`capneg mcp wrap`: stand between one client and one server, and decide in this process."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, Self

from capneg._gateway.mcp import protocol
from capneg._gateway.mcp.local import LocalBroker, LocalLog, LocalPermit, empty_agreement
from capneg._gateway.mcp.offer import ServerOffer, ServerSettings
from capneg._gateway.mcp.protocol import STDIO, TOOLS_CHANGED, agreed_revision, client_features
from capneg._gateway.mcp.session import Replies, Session
from capneg._gateway.mcp.stdio import StdioEndpoint
from capneg._gateway.permit import same_terms
from capneg._readers import HANDSHAKE_REVISIONS, STATELESS_REVISION, ServerDescription
from capneg._tasks import end
from capneg._upstream import (
    CAPABILITIES_KEY,
    ErrorAnswer,
    ExchangeFailed,
    Fault,
    McpUpstream,
    Message,
    meta_of,
    patience_after,
    result,
)
from capneg_schemas.decision import Decision, Rejected
from capneg_schemas.errors import Denied, Error

_LEAD_SECONDS: Final = 5.0
"""How long before expiry it decides again, so that unchanged terms leave no gap."""
_RETRY_SECONDS: Final = 1.0


_log = logging.getLogger("capneg")


class SessionTerms(NamedTuple):
    decision: Decision
    offer: ServerOffer
    server: ServerDescription
    revision: str | None
    """None if no revision can be spoken, even under `--observe`."""


class RevisionNegotiator:
    """Agrees a revision for a wrapped server, while starting it as seldom as possible.

    The first connection shows its newest revision. Another is tried only when a provisional
    decision has chosen it, and the decision that counts is made on what that connection shows.
    """

    def __init__(
        self, upstream: McpUpstream, broker: LocalBroker, settings: ServerSettings
    ) -> None:
        self._upstream = upstream
        self._broker = broker
        self._settings = settings
        self._seen: dict[tuple[str, frozenset[str]], ServerDescription] = {}

    async def survey_server(self) -> None:
        started, features = time.monotonic(), self._broker.client_features
        self._first = await self._upstream.survey(lambda probe: probe.run(briefly=True), features)
        self._settings.check_fit([self._first.tools])
        self._patience = patience_after(time.monotonic() - started)
        newest = max(self._first.features)
        self._seen[newest, features] = self._first
        older = [each for each in HANDSHAKE_REVISIONS if each <= newest < STATELESS_REVISION]
        self._possible = [STATELESS_REVISION, *older]

    async def negotiate(
        self, revisions: Sequence[str], client_features: frozenset[str], *, observe: bool
    ) -> SessionTerms:
        """The terms for a client with those features, at the best of the revisions."""
        while True:
            guess = self._guess(revisions)
            offer = self._offer(guess, guess.tools)
            decision = self._broker.decide(offer.descriptor, revisions)
            revision = agreed_revision(decision.agreed) if decision.agreed else None
            if revision is None and observe:
                revision = next((each for each in revisions if each in self._possible), None)
            if revision is None:
                return SessionTerms(decision, offer, guess, None)
            granted = decision.agreed.features if decision.agreed else ()
            if server := await self._try_revision(revision, client_features.intersection(granted)):
                return self.renewed(server, server.tools, revision)
            self._possible.remove(revision)

    def renewed(self, server: ServerDescription, listing: list[Any], revision: str) -> SessionTerms:
        offer = self._offer(server, listing)
        decision = self._broker.decide(offer.descriptor, [revision], listing)
        return SessionTerms(decision, offer, server, revision)

    def _guess(self, revisions: Sequence[str]) -> ServerDescription:
        """The server as first seen, under every revision that is not yet ruled out."""
        first = self._first
        features = first.features[max(first.features)]
        untried = [r for r in self._possible if r != STATELESS_REVISION or r in revisions]
        spoken = dict.fromkeys(untried, features) or first.features
        return ServerDescription(first.origin, first.tools, first.info, spoken)

    async def _try_revision(
        self, revision: str, features: frozenset[str]
    ) -> ServerDescription | None:
        if (revision, features) not in self._seen:
            # A server that knows nothing of the stateless revision may be silent, or crash.
            is_stateless = revision == STATELESS_REVISION
            patience = self._patience if is_stateless else None
            try:
                server = await self._upstream.survey(
                    lambda probe: probe.try_revision(revision, patience), features
                )
            except ExchangeFailed as failure:
                if is_stateless or isinstance(failure, ErrorAnswer):
                    return None
                raise
            if revision not in server.features:
                return None
            self._seen[revision, features] = server
        return self._seen[revision, features]

    def _offer(self, server: ServerDescription, listing: list[Any]) -> ServerOffer:
        return ServerOffer(server, [listing], self._settings, STDIO)


class WrapGateway:
    """Entering it raises `Rejected` if no client could get a grant. `report` gets new terms."""

    def __init__(
        self,
        client: StdioEndpoint,
        upstream: McpUpstream,
        broker: LocalBroker,
        settings: ServerSettings,
        call_log: LocalLog,
        report: Callable[[str, Decision], None],
        *,
        observe: bool,
    ) -> None:
        self._client = client
        self._upstream = upstream
        self._broker = broker
        self._negotiator = RevisionNegotiator(upstream, broker, settings)
        self._call_log = call_log
        self._report = report
        self._observe = observe
        self._lock = asyncio.Lock()
        self._session: Session | None = None
        self._is_initialized = False
        self._permit: LocalPermit | None = None
        self._refusal = Denied("nothing is agreed yet")
        self._decided_at = 0.0
        self._background: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        await self._negotiator.survey_server()
        eras = [HANDSHAKE_REVISIONS, (STATELESS_REVISION,)]
        terms = await self._best(eras, self._broker.client_features)
        if terms.revision is None or not (terms.decision.agreed or self._observe):
            self._publish(terms, None)
            raise Rejected(terms.decision, "local")
        self._usual_revision = terms.revision
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close_session()

    def malformed(self, fault: Fault) -> None:
        _log.warning("refused: %s", fault)
        self._call_log.call(_id(self._permit), [("message", "malformed")], fault, False)

    async def handle(self, message: Message, size: int) -> None:
        if replies := await self._accept(message, size):
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    self._client.tell(reply)

    async def _accept(self, message: Message, size: int) -> Replies | None:
        session, permit = self._session, self._session.permit if self._session else None
        if "method" in message:
            async with self._lock:
                permit, session = await self._permit_for(message), self._session
                if session and permit and message["method"] == "initialize":
                    replies = await session.accept(message, size, permit)
                    self._is_initialized = True
                    return replies
        if session and permit:
            return await session.accept(message, size, permit)
        if "method" in message and "id" in message:
            # Only a ping comes before a session.
            self._client.tell(result(message["id"], {}))
        return None

    async def _permit_for(self, message: Message) -> LocalPermit | None:
        revision = self._session.revision if self._session else None
        try:
            if protocol.needs_agreement(message, revision, self._is_initialized):
                await self._open_session(message)
            return await self._current_permit(self._session) if self._session else None
        except Denied as denial:
            self._call_log.call(None, [("method", message["method"])], denial, False)
            raise

    async def _open_session(self, request: Message) -> None:
        capabilities = meta_of(request).get(CAPABILITIES_KEY)
        features = client_features(capabilities or request.get("params", {}).get("capabilities"))
        choices = protocol.choices(request)
        terms = await self._best(choices, features) if choices else None
        if terms is None or terms.revision is None:
            raise protocol.unsupported(request, self._usual_revision)
        await self._close_session()
        if (permit := self._adopt(terms)) is None:
            raise self._refusal
        self._session = Session(self._upstream, lambda: self._terms.offer, terms.revision, permit)
        self._start_background(self._session, permit)

    async def _best(self, choices: list[tuple[str, ...]], features: frozenset[str]) -> SessionTerms:
        """The terms for the first choice that is agreed, or else the first refusal."""
        refused = []
        for choice in choices:
            terms = await self._negotiator.negotiate(choice, features, observe=self._observe)
            if terms.revision and (terms.decision.agreed or self._observe):
                return terms
            refused.append(terms)
        return refused[0]

    async def _current_permit(self, session: Session) -> LocalPermit:
        if self._permit:
            if self._permit.seconds_left <= 0:
                await self._decide_again(session)
        elif time.monotonic() > self._decided_at + _RETRY_SECONDS:
            await self._decide_again(session)
        if self._permit is None:
            raise self._refusal
        return self._permit

    async def _decide_again(self, session: Session) -> None:
        earlier, server = self._permit, self._terms.server
        left = earlier.seconds_left if earlier else 0
        # If it cannot list them in time, its tools stay pinned as they were.
        with contextlib.suppress(Error, TimeoutError):
            async with asyncio.timeout(left / 2 if left > 0 else _LEAD_SECONDS):
                server.tools = await session.list_tools()
        try:
            self._broker.reread()
            permit = self._adopt(self._negotiator.renewed(server, server.tools, session.revision))
        except Error as error:
            _log.warning("cannot decide again: %s", error)
            self._refusal = Denied(f"the grant cannot be renewed: {error}", code="expired")
            self._decided_at = time.monotonic()
            if self._observe and earlier:
                earlier.extend(earlier.agreed.ttl_seconds)
                return
            self._permit = permit = None
        if permit is not earlier:
            if earlier:
                earlier.extend(0)
            if permit:
                self._start_background(session, permit)
            if self._is_initialized and _pins(permit) != _pins(earlier):
                self._client.tell(TOOLS_CHANGED)

    def _adopt(self, terms: SessionTerms) -> LocalPermit | None:
        self._terms, self._decided_at = terms, time.monotonic()
        agreed, permit = terms.decision.agreed, self._permit
        if agreed is None and self._observe and terms.revision:
            agreed = empty_agreement(terms.revision)
        if agreed and permit and permit.seconds_left > 0 and same_terms(agreed, permit.agreed):
            permit.extend(agreed.ttl_seconds)
            self._call_log.decision(permit.grant_id, terms.offer.descriptor.agent, terms.decision)
            return permit
        if agreed:
            holder = self._broker.requester
            self._permit = LocalPermit(holder, agreed, self._call_log, observe=self._observe)
        else:
            self._permit = None
            self._refusal = Denied(_why(terms.decision), code="rejected")
        self._publish(terms, self._permit)
        return self._permit

    def _publish(self, terms: SessionTerms, permit: LocalPermit | None) -> None:
        provider, agreed = terms.offer.descriptor.agent, terms.decision.agreed
        self._call_log.decision(_id(permit), provider, terms.decision)
        self._report(f"{self._broker.requester} asks {provider}", terms.decision)
        if agreed:
            terms.offer.report_pitfalls(agreed, is_local=self._upstream.is_local)

    def _start_background(self, session: Session, permit: LocalPermit) -> None:
        """Relay the server's own messages and renew the permit, for as long as that lasts."""
        self._background = [task for task in self._background if not task.done()]
        self._background += map(
            asyncio.create_task, (self._relay(session, permit), self._renew(session, permit))
        )

    async def _relay(self, session: Session, permit: LocalPermit) -> None:
        async for message in session.unsolicited(permit):
            self._client.tell(message)
        if session.ending:
            # The requests that were waiting are told first.
            await asyncio.sleep(0.1)
            self._client.stop(session.ending)

    async def _renew(self, session: Session, permit: LocalPermit) -> None:
        while self._permit is permit:
            lead = min(_LEAD_SECONDS, permit.agreed.ttl_seconds / 3)
            # In short steps, as a timer stops while the machine sleeps.
            await asyncio.sleep(min(permit.seconds_left - lead, 1))
            async with self._lock:
                if self._permit is permit and permit.seconds_left <= lead:
                    await self._decide_again(session)

    async def _close_session(self) -> None:
        session, self._session, self._permit = self._session, None, None
        await end(*self._background)
        if session:
            await session.close()


def _id(permit: LocalPermit | None) -> str | None:
    return permit.grant_id if permit else None


def _pins(permit: LocalPermit | None) -> dict[str, str]:
    return permit.agreed.tool_digests if permit else {}


def _why(decision: Decision) -> str:
    first = next(finding for finding in decision.findings if finding.severity == "error")
    return f"the request is rejected: {first.item}: {first.message}"
