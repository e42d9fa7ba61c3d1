"""The instance that `serve` holds for one token's subject, and its leases."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Final

from cachetools import TTLCache

from capneg._client import Agent, Grant
from capneg._gateway.gate import GrantPermit
from capneg._gateway.lease_group import LeaseGroup
from capneg._gateway.mcp import protocol
from capneg_schemas.decision import Rejected
from capneg_schemas.documents import Request, convert
from capneg_schemas.errors import Denied

_REFUSED_SECONDS: Final = 2
"""For so long a refusal is repeated unasked, as each is a record in the audit."""
_EVERYTHING: Final = {"tools": ["*"], "scope": {"read": ["/**"], "write": ["/**"]}}

Features = Callable[[], Sequence[str]]
Revisions = tuple[str, ...]


class StandIn(LeaseGroup):
    """It asks for all that the gateway offers, so policy alone restricts its grants.

    `owner` names the subject, and outlasts the instance.
    """

    def __init__(self, agent: Agent, provider: str, features: Features, owner: str) -> None:
        super().__init__(agent, provider, Request(agent.name))
        self.owner = owner
        self.expires_at = 0
        """When its credentials end, which is never after its subject's last token."""
        self.is_dropped = False
        self._features = features
        self._lock = asyncio.Lock()
        self._best: dict[Revisions, str] = {}
        self._refusals: TTLCache[Revisions, Rejected] = TTLCache(64, _REFUSED_SECONDS)

    @property
    def is_live(self) -> bool:
        has_ended = self.is_dropped or any(lease.ended for lease in self.leases.values())
        return not has_ended and time.time() < self.expires_at

    def request_for(self, versions: Sequence[str]) -> Request:
        want = _EVERYTHING | {"features": list(self._features())}
        request = convert({"agent": self.agent.name, "want": want}, Request, "the request")
        return protocol.restrict_revisions(request, versions, protocol.STREAMABLE_HTTP)

    def version_of(self, grant: Grant) -> str:
        if revision := grant.decision.agreed and protocol.agreed_revision(grant.decision.agreed):
            return revision
        raise Denied("the grant is for no revision of MCP", code="wrong_version")

    async def grant_for(self, choices: Sequence[Revisions]) -> Grant:
        """Under the first choice that policy allows, or else under any revision, which the client
        is then told of. Raises `Rejected` if there is none."""
        for choice in choices:
            with contextlib.suppress(Rejected):
                return await self._best_of(choice)
        return await self._best_of(protocol.REVISIONS)

    async def close(self) -> None:
        """Past its credentials it can give nothing back, and the broker revokes its grants."""
        async with self._lock, contextlib.AsyncExitStack() as stack:
            self.is_dropped = True
            stack.push_async_callback(self.agent.close)
            stack.push_async_exit(self)
            if time.time() < self.expires_at:
                await asyncio.gather(*map(self.release, list(self.leases)))

    async def _best_of(self, revisions: Revisions) -> Grant:
        if (best := self._best.get(revisions)) not in self.leases:
            async with self._lock:
                if self.is_dropped:
                    raise Denied("the lease is over", code="closed")
                best = self._best.get(revisions) or await self._take(revisions)
        assert best
        return await self.leases[best].current()

    async def _take(self, revisions: Revisions) -> str:
        if refusal := self._refusals.get(revisions):
            raise refusal.with_traceback(None)
        try:
            best = self.version_of(await self.add(revisions))
        except Rejected as rejection:
            self._refusals[revisions] = rejection
            raise
        self._best[revisions] = self._best[best,] = best
        return best


class BearerPermit(GrantPermit):
    """It also ends with the subject's last token. Its sessions are the subject's."""

    waits_for_return = True
    stand_in: StandIn

    def stands(self) -> bool:
        if time.time() >= self.stand_in.expires_at:
            raise Denied("the token has expired", code="token_expired")
        return super().stands()

    async def lease(self) -> str:
        return self.address
