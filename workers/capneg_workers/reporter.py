"""Tell the operator how a negotiation ended: in the figures, in its span and in the log."""

import logging
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from capneg_schemas.decision import Agreement
from capneg_schemas.errors import Error
from capneg_schemas.messages import Negotiate
from capneg_schemas.records import DecisionRecord
from capneg_workers import labels
from capneg_workers.cases import Case
from capneg_workers.labels import Result
from capneg_workers.registry import Member
from capneg_workers.telemetry import Telemetry
from capneg_workers.tracing import Tracing

_log = logging.getLogger("capneg.negotiation")


class Attempt(NamedTuple):
    """`arrived` is in Unix seconds. `after` is why, by the sender's word, the one before failed."""

    sender: Member
    arrived: float
    after: str | None


@dataclass(frozen=True)
class Reporter:
    telemetry: Telemetry
    tracing: Tracing

    def decided(
        self, message: Negotiate, attempt: Attempt, case: Case, record: DecisionRecord
    ) -> None:
        decision, peer_type = record.decision, labels.peer_type(attempt.sender.labels)
        protocol = labels.protocol_of(decision, case.asking, case.policy.value)
        result = Result(record.outcome, peer_type, labels.reason_for(decision), *protocol)
        self.telemetry.count_negotiation(result)
        deciding = max(0, time.time() - attempt.arrived)
        exchanging = _seconds_before_arrival(message, attempt.arrived)
        if record.grant_id:
            self.telemetry.record_agreement(exchange=exchanging, decision=deciding)
        self._mark(record, result.reason)
        if _log.isEnabledFor(logging.INFO):
            self._write(
                result,
                id=record.id,
                requester=record.requester,
                provider=record.provider,
                proposed=record.request,
                agreed=_terms(decision.agreed) if decision.agreed else None,
                tier=decision.tier,
                findings=[
                    {"item": each.item, "code": each.code, "tier": each.tier, "rule": each.rule}
                    for each in decision.findings
                    if each.severity != "ok"
                ],
                cached=record.cached,
                exchange_ms=round(exchanging * 1000, 2),
                decision_ms=round(deciding * 1000, 2),
            )

    def repeated(self, attempt: Attempt, record: DecisionRecord) -> None:
        """The attempt that stored the record has reported it."""
        if attempt.after is None:
            # A client that does not mark its retries.
            self.telemetry.count_retry(None)
        self._mark(record, labels.reason_for(record.decision))

    def invalid(self, message: Negotiate, attempt: Attempt, error: Error) -> None:
        result = Result("invalid", labels.peer_type(attempt.sender.labels), error.code)
        self.telemetry.count_negotiation(result)
        field = getattr(error, "field", None)
        self._write(result, requester=message.agent, provider=message.provider, field=field)

    def given_up(self, attempt: Attempt) -> None:
        reason = labels.among(labels.RETRY_CAUSES, attempt.after)
        result = Result("unavailable", labels.peer_type(attempt.sender.labels), reason)
        self.telemetry.count_negotiation(result)
        self._write(result, requester=attempt.sender.name)

    def _mark(self, record: DecisionRecord, reason: str) -> None:
        self.tracing.note(
            {
                "capneg.negotiation.id": record.id,
                "capneg.outcome": record.outcome,
                "capneg.reason": reason,
                "capneg.cached": record.cached,
            }
        )

    def _write(self, result: Result, **details: Any) -> None:
        facts = {"outcome": result.outcome, "reason": result.reason, **details}
        if trace_id := self.tracing.trace_id():
            facts["trace_id"] = trace_id
        _log.info("negotiation", extra={"facts": facts})


def _terms(agreed: Agreement) -> Agreement:
    """An endpoint's URL may itself be a secret."""
    return replace(agreed, endpoints=(), tool_digests={})


def _seconds_before_arrival(message: Negotiate, arrived: float) -> float:
    # Comparing two clocks includes the time in transit. If the requester's runs ahead, what it
    # measured by itself is the better figure.
    return max(0, arrived - message.started / 1000, (message.sent - message.started) / 1000)
