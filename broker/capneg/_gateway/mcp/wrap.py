"""`wrap`: stand between one client and one server, and decide in this process."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Final, Self

from capneg._gateway.jsonrpc import Fault, Message, result
from capneg._gateway.mcp import revisions
from capneg._gateway.mcp.bargain import Bargain, Terms
from capneg._gateway.mcp.features import TOOLS_CHANGED, client_features
from capneg._gateway.mcp.journal import Journal
from capneg._gateway.mcp.local import LocalBroker, LocalPermit, empty_agreement
from capneg._gateway.mcp.offer import Tailoring
from capneg._gateway.mcp.session import Replies, Session
from capneg._gateway.mcp.stdio import Client
from capneg._gateway.mcp.upstream import Upstream
from capneg._gateway.permit import same_terms
from capneg._readers.mcp.server import HANDSHAKE_REVISIONS, STATELESS_REVISION
from capneg._tasks import end
from capneg_schemas.decision import Decision
from capneg_schemas.errors import Denied, Error, Rejected

_LEAD_SECONDS: Final = 5.0
"""How long before expiry it decides again, so that unchanged terms leave no gap."""
_RETRY_SECONDS: Final = 1.0

_log = logging.getLogger("capneg")


class Wrap:
    """Entering it raises `Rejected` if no client could get terms. `report` is shown new ones."""

    def __init__(
        self,
        client: Client,
        upstream: Upstream,
        broker: LocalBroker,
        tailoring: Tailoring,
        journal: Journal,
        report: Callable[[str, Decision], None],
        *,
        observe: bool,
    ) -> None:
        self._client = client
        self._upstream = upstream
        self._broker = broker
        self._bargain = Bargain(upstream, broker, tailoring)
        self._journal = journal
        self._report = report
        self._observe = observe
        self._turn = asyncio.Lock()
        self._session: Session | None = None
        self._has_shaken_hands = False
        self._permit: LocalPermit | None = None
        self._refusal = Denied("nothing is agreed yet")
        self._decided_at = 0.0
        self._keeping: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        await self._bargain.meet_server()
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
        self._journal.call(_id(self._permit), [("message", "malformed")], fault, False)

    async def handle(self, message: Message, size: int) -> None:
        if replies := await self._accept(message, size):
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    self._client.tell(reply)

    async def _accept(self, message: Message, size: int) -> Replies | None:
        session, permit = self._session, self._session.permit if self._session else None
        if "method" in message:
            async with self._turn:
                permit, session = await self._permit_for(message), self._session
                if session and permit and message["method"] == "initialize":
                    replies = await session.accept(message, size, permit)
                    self._has_shaken_hands = True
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
            if revisions.opens_anew(message, revision, self._has_shaken_hands):
                await self._open_session(message)
            return await self._standing_permit(self._session) if self._session else None
        except Denied as denial:
            self._journal.call(None, [("method", message["method"])], denial, False)
            raise

    async def _open_session(self, request: Message) -> None:
        capabilities = revisions.meta_of(request).get(revisions.CAPABILITIES_KEY)
        features = client_features(capabilities or request.get("params", {}).get("capabilities"))
        choices = revisions.choices(request)
        terms = await self._best(choices, features) if choices else None
        if terms is None or terms.revision is None:
            raise revisions.unsupported(request, self._usual_revision)
        await self._close_session()
        if (permit := self._adopt(terms)) is None:
            raise self._refusal
        self._session = Session(self._upstream, lambda: self._terms.offer, terms.revision, permit)
        self._keep(self._session, permit)

    async def _best(self, choices: list[tuple[str, ...]], features: frozenset[str]) -> Terms:
        """The first that can be spoken, or else the first refusal."""
        refused = []
        for choice in choices:
            terms = await self._bargain.strike(choice, features, observe=self._observe)
            if terms.revision and (terms.decision.agreed or self._observe):
                return terms
            refused.append(terms)
        return refused[0]

    async def _standing_permit(self, session: Session) -> LocalPermit:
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
            permit = self._adopt(self._bargain.renewed(server, server.tools, session.revision))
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
                self._keep(session, permit)
            if self._has_shaken_hands and _pins(permit) != _pins(earlier):
                self._client.tell(TOOLS_CHANGED)

    def _adopt(self, terms: Terms) -> LocalPermit | None:
        self._terms, self._decided_at = terms, time.monotonic()
        agreed, permit = terms.decision.agreed, self._permit
        if agreed is None and self._observe and terms.revision:
            agreed = empty_agreement(terms.revision)
        if agreed and permit and permit.seconds_left > 0 and same_terms(agreed, permit.agreed):
            permit.extend(agreed.ttl_seconds)
            self._journal.decision(permit.grant_id, terms.offer.descriptor.agent, terms.decision)
            return permit
        if agreed:
            holder = self._broker.requester
            self._permit = LocalPermit(holder, agreed, self._journal, observe=self._observe)
        else:
            self._permit = None
            self._refusal = Denied(_why(terms.decision), code="rejected")
        self._publish(terms, self._permit)
        return self._permit

    def _publish(self, terms: Terms, permit: LocalPermit | None) -> None:
        provider, agreed = terms.offer.descriptor.agent, terms.decision.agreed
        self._journal.decision(_id(permit), provider, terms.decision)
        self._report(f"{self._broker.requester} asks {provider}", terms.decision)
        if agreed:
            terms.offer.report_pitfalls(agreed, is_local=self._upstream.is_local)

    def _keep(self, session: Session, permit: LocalPermit) -> None:
        """Both tasks end by themselves with the permit."""
        self._keeping = [task for task in self._keeping if not task.done()]
        self._keeping += map(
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
            await asyncio.sleep(min(permit.seconds_left - lead, 60))
            async with self._turn:
                if self._permit is permit and permit.seconds_left <= lead:
                    await self._decide_again(session)

    async def _close_session(self) -> None:
        session, self._session, self._permit = self._session, None, None
        await end(*self._keeping)
        if session:
            await session.close()


def _id(permit: LocalPermit | None) -> str | None:
    return permit.grant_id if permit else None


def _pins(permit: LocalPermit | None) -> dict[str, str]:
    return permit.agreed.tool_digests if permit else {}


def _why(decision: Decision) -> str:
    first = next(finding for finding in decision.findings if finding.severity == "error")
    return f"the request is rejected: {first.item}: {first.message}"
