"""The verdict on a case, from the cache or from the engine."""

from dataclasses import dataclass
from typing import NamedTuple

from capneg import engine
from capneg._clock import now_millis
from capneg.engine import Verdict
from capneg_schemas.canonical import Canonical
from capneg_schemas.documents import Descriptor
from capneg_schemas.handshake import Side
from capneg_schemas.records import Circumstances, Digests
from capneg_workers import reasoning
from capneg_workers.cache import DecisionCache
from capneg_workers.cases import Case
from capneg_workers.decider import Decider, Question
from capneg_workers.telemetry import Telemetry
from capneg_workers.tracing import Tracing


class Ruling(NamedTuple):
    verdict: Verdict
    descriptor: Canonical[Descriptor] | None = None
    cached: bool = False
    sunset: int | None = None
    """From then on it may be wrong."""
    answer: Canonical[Descriptor] | None = None
    refusal: tuple[Side, str] | None = None
    """What the parties said in a handshake."""
    key: str | None = None
    """That of the cache, unless more than the verdict there went into this."""

    @property
    def is_repeatable(self) -> bool:
        """A request that was seen before, with an answer that time does not change."""
        return self.cached and self.key is not None and self.sunset is None

    def digests(self, case: Case) -> Digests:
        descriptor = self.descriptor.digest if self.descriptor else None
        return Digests(case.request.digest, descriptor, case.policy.digest)

    def circumstances(self, case: Case) -> Circumstances:
        roster, rules = case.listing.roster if case.listing else None, case.rules
        knows_approvals = case.offer is not None and rules.asks_for_approval
        return Circumstances(
            offered=roster.offered if roster and roster.replicas else (),
            answer=self.answer.digest if self.answer else None,
            refusal=self.refusal,
            hold=case.hold,
            unapproved=tuple(sorted(rules.unapproved)) if knows_approvals else None,
            parent=case.parent.as_parent if case.parent else None,
            ancestor_labels=tuple(dict(each.labels) for each in case.forebears),
            sent=None if case.sent.digest == case.request.digest else case.sent.json.decode(),
        )


@dataclass(frozen=True)
class Judge:
    cache: DecisionCache
    decider: Decider
    telemetry: Telemetry
    tracing: Tracing

    async def rule(self, case: Case, answer: Descriptor | None = None) -> Ruling:
        """`answer` is what the provider offers this requester, within its standing offer."""
        if case.offer is None:
            return Ruling(case.refusal or engine.refuse_pair(case.asking, case.rules))
        parent, rules = case.delegated, case.rules
        left = reasoning.narrowed(case.offer, answer, parent.as_parent if parent else None)
        if isinstance(left, Verdict):
            return Ruling(left)
        stated, offer = left
        now = now_millis() // 1000
        sunset = engine.next_sunset(offer, rules, now)
        digests = Digests(case.request.digest, stated.digest, case.policy.digest)
        parent_id = parent.id if parent else None
        others = offer.version, sunset, parent_id, rules.errand, sorted(rules.unapproved)
        key = self.cache.key(case.requester, case.provider, digests, others)
        verdict = cached = await self.cache.get(key)
        self.telemetry.count_lookup(hit=cached is not None)
        if verdict is None:
            asking = reasoning.as_judged(case.asking, offer, rules)
            with self.tracing.span("decide"):
                question = Question(asking, offer, rules, now)
                verdict = await self.decider.decide(key, case.asker, question)
        if rules.errand and case.parent and (exchanged := case.parent.as_parent):
            # Outside the cache, so that all of a caller's grants share one decision.
            verdict = reasoning.ending_with(verdict, exchanged)
            sunset = min(sunset or exchanged.expires_at, exchanged.expires_at)
            if case.sent.digest != case.request.digest:
                verdict = reasoning.naming_callers(verdict)
        is_whole = verdict.ends_at is None
        return Ruling(verdict, stated, cached is not None, sunset, key=key if is_whole else None)
