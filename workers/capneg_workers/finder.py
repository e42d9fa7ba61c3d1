"""Discovery: the providers that could meet a request, as far as the requester may know of them."""

import asyncio
from dataclasses import dataclass
from typing import Final

from capneg import engine
from capneg._clock import now_millis
from capneg_schemas.canonical import Canonical
from capneg_schemas.documents import Request
from capneg_schemas.errors import Unavailable
from capneg_schemas.messages import CLOCK_SKEW_SECONDS, Find
from capneg_schemas.names import is_agent_name
from capneg_schemas.replies import Found, Match
from capneg_workers.cases import Cases
from capneg_workers.directory import Directory
from capneg_workers.judging import Judge
from capneg_workers.limiter import Limiter
from capneg_workers.registry import Member

_AT_ONCE: Final = 16


@dataclass(frozen=True)
class Finder:
    limiter: Limiter
    cases: Cases
    directory: Directory
    judge: Judge

    async def find(self, message: Find, sender: Member) -> Found:
        policy = await self.cases.registry.policy()
        await self.limiter.spend(self.limiter.charge(policy, sender, size=len(message.request)))
        request = await self.cases.documents.read(message.request, Request, sender.name)
        candidates: set[str] = set()
        for tier, _ in engine.tiers(engine.expand(request.value, policy.value, "request")):
            candidates |= await self.directory.candidates(tier.require)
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
        try:
            case = await self.cases.open(
                request, await self.cases.pairs.of(sender.name, sender, name)
            )
        except Unavailable as error:
            if error.code == "provider_absent":
                return None
            raise
        verdict = (await self.judge.rule(case)).verdict.at(now_millis() // 1000)
        return Match(name, verdict.for_requester(None)) if verdict.decision.agreed else None


def _rank(match: Match) -> tuple[int, bool, int, str]:
    decision = match.decision
    warnings = sum(
        each.severity == "warn" for each in decision.findings if each.tier == decision.tier
    )
    return decision.tier or 0, decision.outcome != "agreed", warnings, match.provider
