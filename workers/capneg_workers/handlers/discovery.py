"""Find the providers that could meet a request, among those that policy lets the requester use."""

import asyncio
import time
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

from msgspec.structs import replace

from capneg import engine
from capneg._clock import now_millis
from capneg.engine import Party, Rules
from capneg_schemas.decision import Agreement, Decision, Finding
from capneg_schemas.documents import Descriptor, Policy, Request, Requirements, is_agent_name
from capneg_schemas.encoding import Canonical
from capneg_schemas.errors import Unavailable
from capneg_schemas.wire import CLOCK_SKEW_SECONDS, Find, Found, Match, ProbeMessage, Reply
from capneg_workers.handlers.probes import ProbeHandler
from capneg_workers.services.context import ContextLoader
from capneg_workers.services.decisions import DecisionService
from capneg_workers.services.documents import DocumentReader
from capneg_workers.services.rate_limits import RateLimiter
from capneg_workers.store.misses import MissStore, reputation
from capneg_workers.store.presence import DiscoveryIndex
from capneg_workers.store.probes import ProbeResult, Probes
from capneg_workers.store.registry import Member, Registry
from capneg_workers.store.standing import StandingIndex

_AT_ONCE: Final = 16
_MOST_REFUSALS: Final = 5
_MOST_ERRORS: Final = 8
_EXPLAINING_SECONDS: Final = 0.5


class _Tried(NamedTuple):
    rank: tuple[int | str, ...]
    """The lowest comes first. It ends with the name, so no two are equal."""
    match: Match


@dataclass(frozen=True)
class DiscoveryHandler:
    rate_limiter: RateLimiter
    registry: Registry
    documents: DocumentReader
    contexts: ContextLoader
    discovery_index: DiscoveryIndex
    decisions: DecisionService
    standing_index: StandingIndex
    probes: Probes
    misses: MissStore
    claims: ProbeHandler

    async def serve(self, message: Find | ProbeMessage, sender: Member, frame: bytes) -> Reply:
        if isinstance(message, Find):
            return await self._find(message, sender)
        return await self.claims.serve(message, sender, frame)

    async def _find(self, message: Find, sender: Member) -> Found:
        await self.rate_limiter.charge_sender(sender, len(message.request))
        policy = (await self.registry.policy()).value
        request = await self.documents.read(message.request, Request, sender.name)
        await self.standing_index.refresh()
        tiers = [tier for tier, _ in engine.tiers(engine.expand(request.value, policy, "request"))]
        candidates: set[str] = set()
        for tier in tiers:
            candidates |= await self.discovery_index.candidates(tier.require)
        names = [name for name in sorted(candidates) if is_agent_name(name)]
        best: list[_Tried] = []
        near: list[Match] = []
        for start in range(0, len(names), _AT_ONCE):
            if now_millis() > message.deadline + CLOCK_SKEW_SECONDS * 1000:
                raise Unavailable("there are too many candidates to try in time", code="timeout")
            tries = (self._try(request, sender, name) for name in names[start : start + _AT_ONCE])
            for tried in filter(None, await asyncio.gather(*tries)):
                if tried.match.decision.agreed:
                    best.append(tried)
                elif len(near) < _MOST_REFUSALS and _shows_why_tried(tiers, tried.match.decision):
                    near.append(tried.match)
            best = sorted(best)[: message.limit]
        if best:
            return Found(tuple(each.match for each in best))
        return await self._explain(sender, near or await self._sample(request, sender, policy))

    async def _try(self, request: Canonical[Request], sender: Member, name: str) -> _Tried | None:
        """None for a provider that is absent, or that the requester may not know of."""
        context = await self.contexts.build(request, sender.name, sender, name)
        if context.refusal:
            return None
        try:
            context = await self.contexts.with_offer(context)
        except Unavailable as error:
            if error.code == "provider_absent":
                return None
            raise
        now = now_millis() // 1000
        verdict = (await self.decisions.decide(context)).verdict.at(now)
        match = Match(name, verdict.for_requester(None), away=context.standing is not None)
        result = await self.probes.result(name, context.policy.value)
        if context.offer and (agreed := match.decision.agreed):
            match = replace(
                match, probe=_probe_state(result, context.offer.descriptor, agreed, now)
            )
        excused_until = now if match.away else result.answered_at
        is_demoted, votes = reputation(await self.misses.of(name), sender.name, now, excused_until)
        match = replace(match, reported=is_demoted)
        return _Tried((_group(match), *_fit(match.decision), match.away, votes, name), match)

    async def _sample(
        self, request: Canonical[Request], sender: Member, policy: Policy
    ) -> list[Match]:
        """The refusals of the first few providers that the requester may use, whatever they offer.

        To choose them by their offers would show which of them have what policy withholds.
        """
        requester, refusals = Party(sender.name, sender.labels), []
        end = time.monotonic() + _EXPLAINING_SECONDS
        for name in sorted(await self.discovery_index.candidates(Requirements())):
            await asyncio.sleep(0)
            member = await self.registry.member(name) if is_agent_name(name) else None
            if member and Rules(policy, requester, Party(name, member.labels)).admit_pair:
                tried = await self._try(request, sender, name)
                refusals += [tried.match] if tried and not tried.match.decision.agreed else []
            if len(refusals) == _AT_ONCE or time.monotonic() > end:
                break
        return refusals

    async def _explain(self, sender: Member, refusals: list[Match]) -> Found:
        hold = (await self.registry.holds()).on(sender.name, sender.name)
        if hold and hold.provider is None:
            return Found((), f"{sender.name} is suspended: {hold.reason}")
        if not refusals:
            why = f"found no provider that is advertising, and that policy lets {sender.name} use"
            return Found((), why)
        nearest = sorted(refusals, key=lambda each: len(_errors(each.decision)))[:_MOST_REFUSALS]
        brief = tuple(
            replace(m, decision=replace(m.decision, findings=_errors(m.decision)[:_MOST_ERRORS]))
            for m in nearest
        )
        name, first = brief[0].provider, brief[0].decision.findings[0]
        why = f"no provider meets the request; with {name}, {first.item}: {first.message}"
        return Found((), why, brief)


def _probe_state(
    result: ProbeResult, offer: Descriptor, agreed: Agreement, now: int
) -> Literal["verified", "unverified", "unproven", "failed"]:
    if not (result.results or result.probed_until or result.failed_until):
        return "unverified"
    verification = engine.Verification(offer, result.at(now), now)
    items = [*(("tool", name) for name in agreed.tools), *(("skill", s) for s in agreed.skills)]
    has_failed = now < result.failed_until
    if not any(verification.gaps(agreed)) and (items or not has_failed):
        return "verified"
    if has_failed:
        return "failed"
    is_unproven = now < result.probed_until and not any(verification.covers(*i) for i in items)
    return "unproven" if is_unproven else "unverified"


def _group(match: Match) -> int:
    """Trust comes before fit, as a provider that invents its offer fits every request."""
    if match.probe == "failed":
        return 4
    if match.reported:
        return 3
    agreed = match.decision.agreed
    # To be verified is no merit in a provider that has none of what is wanted.
    is_of_use = match.decision.outcome == "agreed" or (agreed and (agreed.tools or agreed.skills))
    if match.probe == "unverified":
        return 1
    return 0 if match.probe == "verified" and is_of_use else 2


def _fit(decision: Decision) -> tuple[int, bool, int]:
    warnings = sum(
        each.severity == "warn" for each in decision.findings if each.tier == decision.tier
    )
    return decision.tier or 0, decision.outcome != "agreed", warnings


def _errors(decision: Decision) -> tuple[Finding, ...]:
    return tuple(each for each in decision.findings if each.severity == "error")


def _shows_why_tried(tiers: list[Request], refusal: Decision) -> bool:
    """Whether the requester is told that the provider has all the names that some tier requires.

    Otherwise, to name it as a candidate would reveal that it has one that policy withholds.
    """
    shown = ("met", "qualifier_not_offered", engine.NEEDS_APPROVAL, engine.UNVERIFIED)
    had = {each.item for each in refusal.findings if each.code in shown}
    return any(
        all(
            f"{kind}:{name}" in had
            for kind in engine.KINDS
            for name in engine.names_of(kind, tier.require)
        )
        for tier in tiers
    )
