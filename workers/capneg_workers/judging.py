"""The verdict on a case, from the cache or from the engine."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from capneg import engine
from capneg._clock import now_millis
from capneg.engine import Reason, Verdict
from capneg_schemas.canonical import Canonical, canonical
from capneg_schemas.documents import Descriptor
from capneg_schemas.records import Digests
from capneg_workers.cache import DecisionCache, cache_key
from capneg_workers.cases import Case
from capneg_workers.decider import Decider
from capneg_workers.telemetry import Telemetry


class Ruling(NamedTuple):
    verdict: Verdict
    descriptor: Canonical[Descriptor] | None = None
    cached: bool = False
    sunset: int | None = None
    """From then on it may be wrong."""

    def digests(self, case: Case) -> Digests:
        descriptor = self.descriptor.digest if self.descriptor else None
        return Digests(case.request.digest, descriptor, case.policy.digest)


@dataclass(frozen=True)
class Judge:
    cache: DecisionCache
    decider: Decider
    telemetry: Telemetry

    async def rule(self, case: Case, answer: Descriptor | None = None) -> Ruling:
        """`answer` is what the provider offers this requester, within its standing offer."""
        if case.offer is None:
            return Ruling(case.refusal or engine.refuse_pair(case.asking, case.rules))
        stated, offer = case.offer
        if answer:
            if (narrowed := engine.meet(answer, offer)) is None:
                return _disjoint(case, "its answer")
            endpoints = tuple(each for each in answer.endpoints if each in offer.endpoints)
            offer = replace(narrowed, endpoints=endpoints)
            stated = canonical(offer)
        parent, rules = case.delegated, case.rules
        if parent and parent.decision.agreed and parent.expires_at:
            bound = engine.as_offer(parent.decision.agreed, offer, parent.expires_at)
            if (narrowed := engine.meet(offer, bound)) is None:
                return _disjoint(case, "the parent grant")
            offer = replace(narrowed, agent=f"{offer.agent}, within the parent grant,")
        now = now_millis() // 1000
        sunset = engine.next_sunset(offer, rules, now)
        digests = Digests(case.request.digest, stated.digest, case.policy.digest)
        parent_id = parent.id if parent else None
        others = offer.version, sunset, parent_id, rules.errand, sorted(rules.unapproved)
        key = cache_key(case.requester, case.provider, digests, others)
        verdict = cached = await self.cache.get(key)
        self.telemetry.count_lookup(hit=cached is not None)
        if verdict is None:
            asking = engine.following(case.asking, offer) if rules.errand else case.asking
            verdict = await self.decider.decide(key, asking, offer, rules, now)
            await self.cache.put(key, verdict)
        if rules.errand and case.parent and (end := case.parent.expires_at):
            # Outside the cache, so that all of a caller's grants share one decision.
            verdict = replace(verdict, ends_at=min(verdict.ends_at or end, end))
            sunset = min(sunset or end, end)
        return Ruling(verdict, stated, cached is not None, sunset)


def _disjoint(case: Case, other: str) -> Ruling:
    name = case.provider.name
    message = f"what {name} advertises shares no protocol, or no value of some option, with {other}"
    reason = Reason("not_offered", message, "ask again later", ("provider",), public=True)
    return Ruling(engine.refusal(f"provider:{name}", reason))
