"""One negotiation: decide, record, make sure that nothing changed meanwhile, and only then answer,
from the record."""

import contextlib
from dataclasses import dataclass
from functools import partial

from msgspec import Raw
from opentelemetry.trace import SpanKind

from capneg import engine
from capneg._clock import now_millis
from capneg.engine import Verdict
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.grant import sign_grant
from capneg_schemas.messages import Decline, Negotiate
from capneg_schemas.records import DecisionRecord
from capneg_schemas.replies import Decided, Proposed
from capneg_workers.admission import last_moment
from capneg_workers.audit import AuditWriter, Sealed
from capneg_workers.cases import Case
from capneg_workers.hearing import Heard, Hearing
from capneg_workers.herald import Herald
from capneg_workers.judging import Ruling
from capneg_workers.keyring import Keyring
from capneg_workers.leases import is_recent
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

    async def negotiate(self, message: Negotiate, attempt: Attempt) -> Decided | Proposed | bytes:
        """Bytes are a reply that is signed already."""
        ahead = _Ahead(self, message) if attempt.is_lone else None
        heard = await self.hearing.hear(message, attempt.sender, ahead.seal if ahead else None)
        case, ruling = heard.case, heard.ruling
        if isinstance(ruling, Proposed):
            return ruling
        with self.tracing.span("audit", SpanKind.CLIENT):
            await self._keep_documents(case, ruling)
            sealed = ahead.sealed if ahead and heard.is_precedent else None
            sealed = sealed or self.audit.seal(self.draft(heard.id, message, case, ruling))
            sequence, first = await self.audit.append(
                sealed, partial(ahead.sign, sealed.record) if ahead else None
            )
        # A retry gets what the first attempt was given, even if this one decided otherwise.
        record = first or sealed.record
        if isinstance(message, Decline) and record.grant_id:
            raise bound_already()
        self.herald.ring_decision(attempt.sender.name, *_holders(record))
        if record.grant_id:
            self.locator.note(record, sequence)
            await self._check_release(record, heard, is_repeat=first is not None)
        if first:
            self.reporter.repeated(attempt, record)
            return self.reply(record)
        self.reporter.decided(message, attempt, case, record, ruling)
        return (ahead and ahead.frame) or self.reply(record)

    def reply(self, record: DecisionRecord) -> Decided:
        key = self.keyring.by_kid(record.kid)
        decision = Verdict(record.decision, record.disclosed).for_requester(record.id)
        token = sign_grant(record, key) if key else None
        return Decided(record.id, decision, token, record.expires_at, record.cached)

    async def _keep_documents(self, case: Case, ruling: Ruling) -> None:
        await self.audit.keep("policy", case.policy)
        if ruling.descriptor:
            await self.audit.keep("descriptor", ruling.descriptor)
        if ruling.answer:
            await self.audit.keep("descriptor", ruling.answer)

    def draft(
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

    async def _check_release(
        self, record: DecisionRecord, heard: Heard, *, is_repeat: bool
    ) -> None:
        """A sweep reads the audit until a lease after its change. So either it finds this record,
        or this worker, looking now, finds the change."""
        is_plain = not (is_repeat or record.ancestors)
        if is_plain and not is_recent(heard.began):
            is_plain = await self.hearing.cases.is_current(heard.case)
        stands = is_plain or await self.reviewer.stands(record)
        if not stands or self.keyring.by_kid(record.kid) is None:
            raise changed("what the grant rests on")


class _Ahead:
    """With nothing else to do, a worker signs while it waits: the record while Redis is asked, and
    the reply while the record is stored. Neither leaves unless that answer allows it."""

    def __init__(self, negotiator: Negotiator, message: Negotiate) -> None:
        self._negotiator = negotiator
        self._message = message
        self.sealed: Sealed | None = None
        self.frame: bytes | None = None

    def seal(self, likely: Heard) -> None:
        if isinstance(likely.ruling, Ruling):
            record = self._negotiator.draft(likely.id, self._message, likely.case, likely.ruling)
            self.sealed = self._negotiator.audit.seal(record)

    def sign(self, record: DecisionRecord) -> None:
        with contextlib.suppress(InvalidInput):
            self.frame = self._negotiator.herald.sign(self._negotiator.reply(record), self._message)


def _holders(record: DecisionRecord) -> tuple[str, ...]:
    return (record.requester, record.provider) if record.grant_id else ()
