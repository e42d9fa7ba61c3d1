"""Answer a request with a grant or a refusal. Start reading at `NegotiateHandler.negotiate`.

Why a change cannot race a grant
--------------------------------

A worker decides on cached copies of the policy, labels, holds, offer and approvals. So it can
decide on a value that has just been replaced, and no lock prevents that. Such a grant is always
revoked, because of three rules:

1. A cache's answer reflects every change made `MAX_STALE_SECONDS` or more before it was asked
   (`store.ttl_cache`).
2. After a change, the sweeper checks every grant that is in the audit `MAX_STALE_SECONDS` later
   (`services.sweeper`).
3. A worker appends the record first, then asks its caches again, and only then signs the grant.

If step 3 finds a change, the worker revalidates the grant itself, and does not sign one that fails.
If it finds none, then by rule 1 any change that it missed is less than `MAX_STALE_SECONDS` old. The
record is already in the audit, so by rule 2 that change's sweep will find it. The holder does get
the token in that case, and it is revoked like any other grant that the change made too broad.

Two kinds of grant are always revalidated against JetStream itself, after the append. One has a
parent: either the parent's revocation is stored by then and is seen here, or it comes later and its
sweep finds this record. The other is a retry's, whose record an earlier attempt decided.
"""

from dataclasses import dataclass
from typing import Final

from msgspec import Raw
from msgspec.structs import replace
from opentelemetry.trace import SpanKind

from capneg import engine
from capneg._clock import now_millis
from capneg.engine import Verdict
from capneg_schemas.encoding import encode
from capneg_schemas.errors import Unavailable
from capneg_schemas.grant import sign_grant
from capneg_schemas.records import NO_REQUEST, Circumstances, DecisionRecord, Digests
from capneg_schemas.wire import (
    CLOCK_SKEW_SECONDS,
    MAX_TIMEOUT_SECONDS,
    Decided,
    Decline,
    Negotiate,
    Proposed,
)
from capneg_workers.handlers.handshake import (
    HandshakeCoordinator,
    already_bound,
    changed,
    needs_handshake,
)
from capneg_workers.services import verdicts
from capneg_workers.services.context import ContextLoader, RequestContext
from capneg_workers.services.decisions import DecisionResult, DecisionService
from capneg_workers.services.instances import HOLDER_GONE
from capneg_workers.services.notifier import Notifier
from capneg_workers.services.rate_limits import RateLimiter
from capneg_workers.services.revalidation import Revalidator
from capneg_workers.store.accounts import Account
from capneg_workers.store.audit import Appended, AuditWriter, Input
from capneg_workers.store.budgets import Budgets
from capneg_workers.store.cache import GrantIndex
from capneg_workers.store.keys import Keyring
from capneg_workers.store.partitions import make_record_id
from capneg_workers.store.registry import Member
from capneg_workers.store.standing import WakeEvents
from capneg_workers.telemetry.reporter import Attempt, Reporter
from capneg_workers.telemetry.tracing import Tracing

_SHORT_BYTES: Final = 2048
"""The most that a refused pair's record keeps of its findings, and of its request."""
_MOST_FINDING_BYTES: Final = 128 << 10
"""The most that any other refusal's record keeps of its findings. A replay gives the rest."""


@dataclass(frozen=True)
class NegotiateHandler:
    issuer: str
    keyring: Keyring
    rate_limiter: RateLimiter
    contexts: ContextLoader
    decisions: DecisionService
    handshakes: HandshakeCoordinator
    audit: AuditWriter
    grant_index: GrantIndex
    budgets: Budgets
    revalidator: Revalidator
    notifier: Notifier
    reporter: Reporter
    tracing: Tracing
    wakes: WakeEvents

    async def negotiate(
        self, message: Negotiate, sender: Member, attempt: Attempt
    ) -> Decided | Proposed:
        # 1. Limit the rate.
        await self.rate_limiter.charge_sender(sender, len(message.request))

        # 2. Load the context. Only a pair that policy admits gets as far as the provider.
        context = await self.contexts.load(message, sender)
        if context.refusal is None:
            await self.rate_limiter.charge_pair(sender, context.provider)
            context = await self.contexts.with_offer(context)

        # 3. Decide.
        record_id = _record_id(message, context)
        result: DecisionResult | Proposed
        await self._wake_if_unprobed(message, context)
        if await self._must_return_first(context):
            result = await self._refuse_or_wake(message, context)
        elif needs_handshake(message, context):
            result = await self.handshakes.advance(message, context, record_id)
            if isinstance(result, Proposed):
                return result
        else:
            result = await self.decisions.decide(context)

        # 4. Append to the audit. A retry gets the record of its first attempt instead.
        position, record, is_repeat = await self._append(record_id, message, context, result)
        if isinstance(message, Decline) and record.grant_id:
            raise already_bound()
        await self._announce(record, position, sender)

        # 5. Check again, in case something changed meanwhile.
        if record.grant_id and not await self._is_still_valid(record, context, is_repeat):
            raise changed("what the grant rests on")

        # 6. Wake the provider if it is away, and sign.
        if record.grant_id:
            await self._wake(context)
        if is_repeat:
            self.reporter.repeated(attempt, record)
        else:
            self.reporter.decided(message, attempt, record, context.expanded, context.policy.value)
        return self._sign(record, result.verdict)

    async def _must_return_first(self, context: RequestContext) -> bool:
        """Whether the provider is away, and its standing offer is not enough for a grant."""
        if (standing := context.standing) is None:
            return False
        # A store that went back in time may have brought back an offer that was replaced.
        epochs = (await self.contexts.registry.epochs()).epochs
        return standing.is_consulted or any(standing.since <= each.began for each in epochs)

    async def _refuse_or_wake(self, message: Negotiate, context: RequestContext) -> DecisionResult:
        """The provider could only narrow its offer, so a refusal by that needs no provider."""
        result = await self.decisions.decide(context)
        if result.verdict.decision.agreed is None:
            return result
        raise await self._woken(message, context, "wake and answer")

    async def _wake_if_unprobed(self, message: Negotiate, context: RequestContext) -> None:
        """Raise if all that the request lacks is a probe, for which the provider must be there."""
        verified, offer = context.rules.verified, context.offer
        if context.standing and offer and verified and verified.expires_at <= now_millis() // 1000:
            rules = context.rules.with_verified(engine.assume_verified(offer.descriptor))
            if (await self.decisions.decide(replace(context, rules=rules))).verdict.decision.agreed:
                raise await self._woken(message, context, "wake and pass `capneg probe`")

    async def _woken(self, message: Negotiate, context: RequestContext, to_do: str) -> Unavailable:
        if not isinstance(message, Decline):
            await self._wake(context)
        problem = f"{context.provider.name} is away, and has yet to {to_do}"
        return Unavailable(problem, code="provider_absent")

    async def _wake(self, context: RequestContext) -> None:
        requester, provider = context.requester.name, context.provider.name
        if context.standing and await self.wakes.add(requester, provider, context.standing):
            await self.notifier.notify("bell.decision", provider)

    async def _append(
        self, record_id: str, message: Negotiate, context: RequestContext, result: DecisionResult
    ) -> Appended:
        record = self._record(record_id, message, context, result)
        if record.grant_id is None:
            record = _within_bounds(record, is_early=context.refusal is not None)
        elif message.renews and not message.parent and _has_lease_budgets(context):
            await self.budgets.renew(record, message.renews, message.lease)
        inputs = [Input("policy", context.policy, None)]
        for descriptor in filter(None, (result.descriptor, result.answer)):
            payer = _payer_of(descriptor.digest, context, result)
            inputs.append(Input("descriptor", descriptor, payer))
        with self.tracing.span("audit", SpanKind.CLIENT):
            return await self.audit.append(record, inputs)

    def _record(
        self, record_id: str, message: Negotiate, context: RequestContext, result: DecisionResult
    ) -> DecisionRecord:
        now = now_millis()
        # After this, JetStream may have forgotten the id, and would store a retry a second time.
        last_retry = message.started + (MAX_TIMEOUT_SECONDS + CLOCK_SKEW_SECONDS) * 1000
        if now > last_retry or (result.valid_until and now // 1000 >= result.valid_until):
            raise Unavailable("the decision took too long to be recorded", code="timeout")
        verdict = result.verdict.at(now // 1000)
        agreed = verdict.decision.agreed
        descriptor = result.descriptor.digest if result.descriptor else None
        instance = context.holder.instance if context.holder else None
        return DecisionRecord(
            id=record_id,
            time=now,
            requester=context.requester.name,
            provider=context.provider.name,
            outcome=verdict.decision.outcome,
            grant_id=record_id if agreed else None,
            expires_at=now // 1000 + agreed.ttl_seconds if agreed else None,
            requester_key=context.holder.key_text if context.holder else "",
            requester_labels=dict(context.requester.labels),
            provider_labels=dict(context.provider.labels),
            request=Raw(context.request.json),
            digests=Digests(
                context.request.digest, descriptor, context.policy.digest, context.epoch
            ),
            engine=engine.VERSION,
            decision=verdict.decision,
            disclosed=verdict.disclosed,
            cached=result.cached,
            issuer=self.issuer,
            kid=self.keyring.signer().public.thumbprint,
            ancestors=context.parent.lineage if context.parent else (),
            renews=message.renews,
            skill=context.rules.exchange_context.skill if context.rules.exchange_context else None,
            circumstances=_circumstances(context, result),
            instance=instance.id if instance else None,
            subject=instance.subject if instance else None,
            trust=instance.trust if instance else None,
            reused_at=(context.holder.reused_at or None) if context.holder else None,
        )

    async def _announce(self, record: DecisionRecord, position: int, sender: Member) -> None:
        """Index a grant, and tell the agents concerned that they have a new event."""
        agents = [sender.address]
        if record.grant_id:
            self.grant_index.add(record, position)
            agents += record.address, record.provider
            await self.notifier.notify_soon("bell.holder", record.provider, about=record.address)
        await self.notifier.notify_soon("bell.decision", *agents)

    async def _is_still_valid(
        self, record: DecisionRecord, context: RequestContext, is_repeat: bool
    ) -> bool:
        is_current = not (is_repeat or record.ancestors) and await self.contexts.is_current(context)
        is_valid = is_current or await self.revalidator.revalidate(record)
        # Whoever ends an instance looks for its grants once no cache can still have it as live.
        if is_valid and record.instance:
            is_valid = await self._has_holder(record, record.instance)
        # The key that the record names may have been retired meanwhile.
        return is_valid and self.keyring.by_kid(record.kid) is not None

    async def _has_holder(self, record: DecisionRecord, instance: str) -> bool:
        if await self.contexts.registry.live_instance(record.requester, instance):
            return True
        await self.revalidator.revoke([(record, HOLDER_GONE)])
        return False

    def _sign(self, record: DecisionRecord, found: Verdict) -> Decided:
        key, verdict = self.keyring.by_kid(record.kid), Verdict(record.decision, record.disclosed)
        if record.circumstances and record.circumstances.shortened and not found.decision.agreed:
            verdict = found
        decision = verdict.for_requester(record.id)
        token = sign_grant(record, key) if key else None
        return Decided(record.id, decision, token, record.expires_at, record.cached)


def _record_id(message: Negotiate, context: RequestContext) -> str:
    """The same for every retry on every worker. No other agent or instance can produce it."""
    parts: list[str | int] = [message.address, message.provider, context.request.digest]
    parts += message.key, message.started
    parts += [message.parent, message.delegate] if message.parent and message.delegate else []
    parts += ["exchange", message.exchanges, message.skill or ""] if message.exchanges else []
    parts += ["epoch", context.epoch] if context.epoch else []
    return make_record_id(parts, message.started)


def _has_lease_budgets(context: RequestContext) -> bool:
    """By the request: a grant that lacks a budget's tool must not break the chain of renewals."""
    return any(each.per is None for each in context.expanded.budgets)


def _within_bounds(refusal: DecisionRecord, *, is_early: bool) -> DecisionRecord:
    """Any enrolled agent can have an early refusal recorded, so that must take little room.

    A small request is kept, so that another policy can be tested on it.
    """
    known = refusal.circumstances or Circumstances()
    drops_request = is_early and len(refusal.request) + len(known.sent or "") > _SHORT_BYTES
    room = _SHORT_BYTES if is_early else _MOST_FINDING_BYTES
    if not drops_request and len(encode(refusal.decision.findings)) <= room:
        return refusal
    short = verdicts.shortened(Verdict(refusal.decision, refusal.disclosed))
    return replace(
        refusal,
        request=NO_REQUEST if drops_request else refusal.request,
        decision=short.decision,
        disclosed=short.disclosed,
        circumstances=replace(known, sent=None if drops_request else known.sent, shortened=True),
    )


def _payer_of(descriptor: str, context: RequestContext, result: DecisionResult) -> Account | None:
    """The provider pays for its answer and for what its replicas have in common. What it
    advertised is paid for."""
    if context.listing and descriptor in context.listing.roster.offered:
        return None
    is_grant = result.verdict.decision.agreed is not None
    if result.answer:
        return Account(context.provider.name, "answers", is_grant, part=context.sender)
    return Account(context.provider.name, "offers", is_grant)


def _circumstances(context: RequestContext, result: DecisionResult) -> Circumstances:
    """The inputs that a replay needs beside the three documents."""
    roster, rules, sent = (
        context.listing.roster if context.listing else None,
        context.rules,
        context.sent,
    )
    knows_approvals = context.offer is not None and rules.asks_for_approval
    return Circumstances(
        offered=roster.offered if roster and (roster.replicas or roster.standing) else (),
        answer=result.answer.digest if result.answer else None,
        refusal=result.refusal,
        hold=context.hold,
        unapproved=tuple(sorted(rules.unapproved)) if knows_approvals else None,
        parent=context.parent.as_parent if context.parent else None,
        ancestor_labels=tuple(dict(each.labels) for each in context.ancestors),
        sent=None if sent.digest == context.request.digest else sent.json.decode(),
        verified=rules.verified,
    )
