"""One negotiation: decide, record, and only then answer, from the record."""

import hashlib
import time
from dataclasses import dataclass

from msgspec import Raw

from capneg import engine
from capneg._clock import now_millis
from capneg.engine import Party, Rules, Verdict
from capneg_schemas.canonical import Canonical, encode
from capneg_schemas.documents import Descriptor, Request
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.fields import agent_name
from capneg_schemas.grant import sign_grant
from capneg_schemas.messages import Decided, Negotiate
from capneg_schemas.policy import Policy
from capneg_schemas.records import DecisionRecord, Digests
from capneg_schemas.signing import PrivateKey
from capneg_workers.admission import last_moment
from capneg_workers.audit import AuditWriter
from capneg_workers.cache import DecisionCache, cache_key
from capneg_workers.decider import Decider
from capneg_workers.documents import DocumentReader
from capneg_workers.providers import Providers
from capneg_workers.registry import Member, Registry
from capneg_workers.telemetry import Telemetry


@dataclass(frozen=True)
class Negotiator:
    issuer: str
    key: PrivateKey
    registry: Registry
    documents: DocumentReader
    providers: Providers
    cache: DecisionCache
    decider: Decider
    audit: AuditWriter
    telemetry: Telemetry

    async def negotiate(self, message: Negotiate, sender: Member, arrived: float) -> Decided:
        record = await self._decide(message, sender)
        if record.time > last_moment(message):
            raise Unavailable("the decision took too long to be recorded", code="timeout")
        first = await self.audit.append(record)
        if first is None:
            self.telemetry.count_negotiation(record.outcome)
            if record.grant_id:
                self.telemetry.record_agreement(_seconds_since_first_send(message, arrived))
        # A retry gets what the first attempt was given, even if this one decided otherwise.
        record = first or record
        decision = Verdict(record.decision, record.disclosed).for_requester(record.id)
        token = sign_grant(record, self.key)
        return Decided(record.id, decision, token, record.expires_at, record.cached)

    async def _decide(self, message: Negotiate, sender: Member) -> DecisionRecord:
        name = agent_name(message.provider, "provider")
        request = await self.documents.read(message.request, Request, sender.name)
        member = await self.registry.member(name)
        policy = await self.registry.policy_in_force()
        requester = Party(sender.name, sender.labels)
        provider = Party(name, member.labels if member else {})
        rules = Rules(policy.value, requester, provider)
        asking = engine.expand(request.value, policy.value, "request")
        # Policy first: a requester that it turns away must not learn whether the provider exists.
        offer = await self._offer(name, member) if rules.admit_pair else None

        digests = Digests(request.digest, offer.digest if offer else None, policy.digest)
        descriptor = _written_out(offer.value, policy.value) if offer else None
        started = now_millis() // 1000
        sunset = engine.next_sunset(descriptor, rules, started) if descriptor else None
        version = descriptor.version if descriptor else None
        key = cache_key(requester, provider, version, digests, sunset)
        verdict = cached = await self.cache.get(key)
        self.telemetry.count_lookup(hit=cached is not None)
        if verdict is None:
            verdict = await self.decider.decide(key, asking, descriptor, rules, started)
            await self.cache.put(key, verdict)

        await self.audit.keep("policy", policy)
        if offer:
            await self.audit.keep("descriptor", offer)
        now = now_millis()
        if sunset and now // 1000 >= sunset:
            raise Unavailable("a sunset passed while the decision was made", code="timeout")
        verdict = verdict.at(now // 1000)
        record_id = _negotiation_id(message, request.digest)
        agreed = verdict.decision.agreed
        return DecisionRecord(
            id=record_id,
            time=now,
            requester=sender.name,
            provider=name,
            outcome=verdict.decision.outcome,
            grant_id=record_id if agreed else None,
            expires_at=now // 1000 + agreed.ttl_seconds if agreed else None,
            requester_key=sender.key.text,
            requester_labels=sender.labels,
            provider_labels=dict(provider.labels),
            request=Raw(request.json),
            digests=digests,
            engine=engine.VERSION,
            decision=verdict.decision,
            disclosed=verdict.disclosed,
            cached=cached is not None,
            issuer=self.issuer,
            kid=self.key.public.thumbprint,
        )

    async def _offer(self, name: str, member: Member | None) -> Canonical[Descriptor]:
        now = now_millis()
        offer = await self.providers.descriptor(member, now) if member else None
        if offer is None:
            message = f"{name} is not advertising: it is down, or the name is wrong"
            raise Unavailable(message, code="provider_absent")
        return offer


def _written_out(offer: Descriptor, policy: Policy) -> Descriptor:
    try:
        return engine.expand(offer, policy, "descriptor")
    except InvalidInput:
        # The policy has changed since it was advertised, which is no fault of the requester's.
        message = f"{offer.agent} advertises a profile that no longer fits the policy"
        raise Unavailable(message, code="provider_absent") from None


def _negotiation_id(message: Negotiate, request_digest: str) -> str:
    """The same for every retry on every worker, and out of reach of any other agent."""
    parts = [message.agent, message.provider, request_digest, message.key, message.started]
    return hashlib.sha256(encode(parts)).hexdigest()[:32]


def _seconds_since_first_send(message: Negotiate, arrived: float) -> float:
    # Comparing two clocks includes the time in transit. If the requester's runs ahead, what each
    # side measured by itself is the better figure.
    now = time.time()
    measured = max(0, message.sent - message.started) / 1000 + now - arrived
    return max(now - message.started / 1000, measured)
