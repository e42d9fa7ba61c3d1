"""One negotiation: decide, record, make sure that nothing changed meanwhile, and only then answer,
from the record."""

from dataclasses import dataclass

from msgspec import Raw
from opentelemetry.trace import SpanKind

from capneg import engine
from capneg._clock import now_millis
from capneg.engine import Verdict
from capneg_schemas.errors import Unavailable
from capneg_schemas.grant import sign_grant
from capneg_schemas.messages import Decline, Negotiate
from capneg_schemas.records import DecisionRecord
from capneg_schemas.replies import Decided, Proposed
from capneg_workers.admission import last_moment
from capneg_workers.audit import AuditWriter
from capneg_workers.cases import Case
from capneg_workers.hearing import Heard, Hearing
from capneg_workers.herald import Herald
from capneg_workers.judging import Ruling
from capneg_workers.keyring import Keyring
from capneg_workers.locator import Locator
from capneg_workers.mediator import bound_already, changed
from capneg_workers.reporter import Attempt, Reporter
from capneg_workers.reviewer import Reviewer
from capneg_workers.tracing import Tracing


@dataclass(frozen=True)
class Negotiator:
    issuer: str
    keyring: Keyring
    hearing: Hearing
    audit: AuditWriter
    locator: Locator
    reviewer: Reviewer
    herald: Herald
    reporter: Reporter
    tracing: Tracing

    async def negotiate(self, message: Negotiate, attempt: Attempt) -> Decided | Proposed:
        sender = attempt.sender
        heard = await self.hearing.hear(message, sender)
        case, ruling = heard.case, heard.ruling
        if isinstance(ruling, Proposed):
            return ruling
        with self.tracing.span("audit", SpanKind.CLIENT):
            if heard.precedent is None:
                await self._keep_documents(case, ruling)
            record = self._draft(heard.id, message, case, ruling)
            sequence, first = await self.audit.append(record)
        # A retry gets what the first attempt was given, even if this one decided otherwise.
        record = first or record
        if isinstance(message, Decline) and record.grant_id:
            raise bound_already()
        self.herald.ring("bell.decision", sender.name, *_holders(record))
        token = None
        if record.grant_id:
            self.locator.note(record, sequence)
            token = await self._release(record, heard, is_repeat=first is not None)
        if first is None:
            self.reporter.decided(message, attempt, case, record, ruling)
        else:
            self.reporter.repeated(attempt, record)
        decision = Verdict(record.decision, record.disclosed).for_requester(record.id)
        return Decided(record.id, decision, token, record.expires_at, record.cached)

    async def _keep_documents(self, case: Case, ruling: Ruling) -> None:
        await self.audit.keep("policy", case.policy)
        if ruling.descriptor:
            await self.audit.keep("descriptor", ruling.descriptor)
        if ruling.answer:
            await self.audit.keep("descriptor", ruling.answer)

    def _draft(
        self, record_id: str, message: Negotiate, case: Case, ruling: Ruling
    ) -> DecisionRecord:
        now = now_millis()
        if now > last_moment(message) or (ruling.sunset and now // 1000 >= ruling.sunset):
            raise Unavailable("the decision took too long to be recorded", code="timeout")
        verdict = ruling.verdict.at(now // 1000)
        agreed = verdict.decision.agreed
        return DecisionRecord(
            id=record_id,
            time=now,
            requester=case.requester.name,
            provider=case.provider.name,
            outcome=verdict.decision.outcome,
            grant_id=record_id if agreed else None,
            expires_at=now // 1000 + agreed.ttl_seconds if agreed else None,
            requester_key=case.holder.key.text if case.holder else "",
            requester_labels=dict(case.requester.labels),
            provider_labels=dict(case.provider.labels),
            request=Raw(case.request.json),
            digests=ruling.digests(case),
            engine=engine.VERSION,
            decision=verdict.decision,
            disclosed=verdict.disclosed,
            cached=ruling.cached,
            issuer=self.issuer,
            kid=self.keyring.signer().public.thumbprint,
            ancestors=case.parent.lineage if case.parent else (),
            renews=message.renews,
            skill=case.rules.errand.skill if case.rules.errand else None,
            circumstances=ruling.circumstances(case),
        )

    async def _release(
        self, record: DecisionRecord, heard: Heard, *, is_repeat: bool
    ) -> str | None:
        """A sweep reads the audit until a lease after its change. So either it finds this record,
        or this worker, looking now, finds the change."""
        is_plain = not (is_repeat or record.ancestors)
        if is_plain and not (heard.precedent and heard.precedent.stands):
            is_plain = await self.hearing.cases.is_current(heard.case)
        key = self.keyring.by_kid(record.kid)
        if key is None or not (is_plain or await self.reviewer.stands(record)):
            raise changed("what the grant rests on")
        return sign_grant(record, key)


def _holders(record: DecisionRecord) -> tuple[str, ...]:
    return (record.requester, record.provider) if record.grant_id else ()
