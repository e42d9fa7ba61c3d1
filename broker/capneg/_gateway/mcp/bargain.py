"""Find the terms for a wrapped server, starting it as few times as will do.

The first connection shows its newest revision. Any other is tried only when a decision has chosen
it, and the decision that counts is made on what that connection shows.
"""

import time
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from capneg._gateway.mcp.local import LocalBroker
from capneg._gateway.mcp.offer import Offer, Tailoring
from capneg._gateway.mcp.revisions import STDIO, agreed_revision
from capneg._gateway.mcp.upstream import Upstream
from capneg._live.rpc import Failed, Refused
from capneg._readers.mcp.server import HANDSHAKE_REVISIONS, STATELESS_REVISION, Server
from capneg_schemas.decision import Decision

_LEAST_PATIENCE: Final = 2.0


class Terms(NamedTuple):
    decision: Decision
    offer: Offer
    server: Server
    revision: str | None
    """None if there is none to speak, even for one who only observes."""


class Bargain:
    def __init__(self, upstream: Upstream, broker: LocalBroker, tailoring: Tailoring) -> None:
        self._upstream = upstream
        self._broker = broker
        self._tailoring = tailoring
        self._seen: dict[tuple[str, frozenset[str]], Server] = {}

    async def meet_server(self) -> None:
        started, features = time.monotonic(), self._broker.client_features
        self._first = await self._upstream.survey(lambda probe: probe.run(briefly=True), features)
        self._tailoring.check_fit([self._first.tools])
        self._patience = _LEAST_PATIENCE + 3 * (time.monotonic() - started)
        newest = max(self._first.features)
        self._seen[newest, features] = self._first
        older = [each for each in HANDSHAKE_REVISIONS if each <= newest < STATELESS_REVISION]
        self._possible = [STATELESS_REVISION, *older]

    async def strike(
        self, revisions: Sequence[str], client_features: frozenset[str], *, observe: bool
    ) -> Terms:
        """The terms for a client with those features, at the best of the revisions."""
        while True:
            guess = self._guess(revisions)
            offer = self._offer(guess, guess.tools)
            decision = self._broker.decide(offer.descriptor, revisions)
            revision = agreed_revision(decision.agreed) if decision.agreed else None
            if revision is None and observe:
                revision = next((each for each in revisions if each in self._possible), None)
            if revision is None:
                return Terms(decision, offer, guess, None)
            granted = decision.agreed.features if decision.agreed else ()
            if server := await self._glance(revision, client_features.intersection(granted)):
                return self.renewed(server, server.tools, revision)
            self._possible.remove(revision)

    def renewed(self, server: Server, listing: list[Any], revision: str) -> Terms:
        offer = self._offer(server, listing)
        decision = self._broker.decide(offer.descriptor, [revision], listing)
        return Terms(decision, offer, server, revision)

    def _guess(self, revisions: Sequence[str]) -> Server:
        """The server as first seen, under every revision that is not yet ruled out."""
        first = self._first
        features = first.features[max(first.features)]
        untried = [r for r in self._possible if r != STATELESS_REVISION or r in revisions]
        spoken = dict.fromkeys(untried, features) or first.features
        return Server(first.origin, first.tools, first.info, spoken)

    async def _glance(self, revision: str, features: frozenset[str]) -> Server | None:
        if (revision, features) not in self._seen:
            # A server that knows nothing of the stateless revision may be silent, or crash.
            is_stateless = revision == STATELESS_REVISION
            patience = self._patience if is_stateless else None
            try:
                server = await self._upstream.survey(
                    lambda probe: probe.glance(revision, patience), features
                )
            except Failed as failure:
                if is_stateless or isinstance(failure, Refused):
                    return None
                raise
            if revision not in server.features:
                return None
            self._seen[revision, features] = server
        return self._seen[revision, features]

    def _offer(self, server: Server, listing: list[Any]) -> Offer:
        return Offer(server, [listing], self._tailoring, STDIO)
