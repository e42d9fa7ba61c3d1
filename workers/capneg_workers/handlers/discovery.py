"""Find the providers that could meet a request, among those that policy lets the requester use."""

import asyncio
from dataclasses import dataclass
from typing import Final

from capneg import engine
from capneg._clock import now_millis
from capneg_schemas.documents import Request, is_agent_name
from capneg_schemas.encoding import Canonical
from capneg_schemas.errors import Unavailable
from capneg_schemas.wire import CLOCK_SKEW_SECONDS, Find, Found, Match
from capneg_workers.services.context import ContextLoader
from capneg_workers.services.decisions import DecisionService
from capneg_workers.services.documents import DocumentReader
from capneg_workers.services.rate_limits import RateLimiter
from capneg_workers.store.presence import DiscoveryIndex
from capneg_workers.store.registry import Member, Registry
from capneg_workers.store.standing import StandingIndex

_AT_ONCE: Final = 16


@dataclass(frozen=True)
class DiscoveryHandler:
    rate_limiter: RateLimiter
    registry: Registry
    documents: DocumentReader
    contexts: ContextLoader
    discovery_index: DiscoveryIndex
    decisions: DecisionService
    standing_index: StandingIndex

    async def find(self, message: Find, sender: Member) -> Found:
        await self.rate_limiter.charge_sender(sender, len(message.request))
        policy = await self.registry.policy()
        request = await self.documents.read(message.request, Request, sender.name)
        await self.standing_index.refresh()
        candidates: set[str] = set()
        for tier, _ in engine.tiers(engine.expand(request.value, policy.value, "request")):
            candidates |= await self.discovery_index.candidates(tier.require)
        names = [name for name in sorted(candidates) if is_agent_name(name)]
        best: list[Match] = []
        for start in range(0, len(names), _AT_ONCE):
            if now_millis() > message.deadline + CLOCK_SKEW_SECONDS * 1000:
                raise Unavailable("there are too many candidates to try in time", code="timeout")
            tries = (self._try(request, sender, name) for name in names[start : start + _AT_ONCE])
            best = sorted([*best, *filter(None, await asyncio.gather(*tries))], key=_rank)
            del best[message.limit :]
        return Found(tuple(best))

    async def _try(self, request: Canonical[Request], sender: Member, name: str) -> Match | None:
        context = await self.contexts.build(request, sender.name, sender, name)
        if context.refusal:
            return None
        try:
            context = await self.contexts.with_offer(context)
        except Unavailable as error:
            if error.code == "provider_absent":
                return None
            raise
        verdict = (await self.decisions.decide(context)).verdict.at(now_millis() // 1000)
        away = context.standing is not None
        return (
            Match(name, verdict.for_requester(None), away=away) if verdict.decision.agreed else None
        )


def _rank(match: Match) -> tuple[int, bool, int, bool, str]:
    decision = match.decision
    warnings = sum(
        each.severity == "warn" for each in decision.findings if each.tier == decision.tier
    )
    return decision.tier or 0, decision.outcome != "agreed", warnings, match.away, match.provider
