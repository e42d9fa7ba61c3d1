"""Tell the operator how a negotiation ended: in the figures, in its span and in the log."""

import logging
import time
from typing import Any, Final, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from capneg_schemas.decision import Agreement
from capneg_schemas.errors import Error
from capneg_schemas.messages import Negotiate
from capneg_schemas.records import DecisionRecord
from capneg_workers import labels
from capneg_workers.cases import Case
from capneg_workers.json_logs import JsonLog
from capneg_workers.judging import Ruling
from capneg_workers.labels import Result
from capneg_workers.memo import Memo
from capneg_workers.registry import Member
from capneg_workers.telemetry import Telemetry
from capneg_workers.tracing import Tracing

_MESSAGE: Final = "negotiation"
_SUMMARIES_BYTES: Final = 1 << 20

_log = logging.getLogger("capneg.negotiation")


class Attempt(Struct, frozen=True):
    """`arrived` is in Unix seconds. `after` is why, by the sender's word, the one before failed.

    It `is_lone` if the worker has no other message.
    """

    sender: Member
    arrived: float
    after: str | None
    is_lone: bool = False


class _Summary(NamedTuple):
    """What every negotiation with one ruling has in common."""

    result: Result
    facts: dict[str, Any]
    members: str | None


class Reporter:
    def __init__(self, telemetry: Telemetry, tracing: Tracing, log: JsonLog) -> None:
        self._telemetry = telemetry
        self._tracing = tracing
        self._log = log
        self._summaries: Memo[str, _Summary] = Memo(_SUMMARIES_BYTES)

    def decided(
        self,
        message: Negotiate,
        attempt: Attempt,
        case: Case,
        record: DecisionRecord,
        ruling: Ruling,
    ) -> None:
        key = ruling.key if ruling.cached and not record.ancestors else None
        if not (summary := self._summaries.get(key) if key else None):
            summary = self._summary(attempt, case, record)
            if key and summary.members:
                self._summaries.put(key, summary, len(summary.members))
        self._telemetry.count_negotiation(summary.result)
        deciding = max(0, time.time() - attempt.arrived)
        exchanging = _seconds_before_arrival(message, attempt.arrived)
        if record.grant_id:
            self._telemetry.record_agreement(exchange=exchanging, decision=deciding)
        self._mark(record, summary.result.reason)
        if not _log.isEnabledFor(logging.INFO):
            return
        own = {
            "id": record.id,
            "cached": record.cached,
            "exchange_ms": int(exchanging * 1e5) / 100,
            "decision_ms": int(deciding * 1e5) / 100,
        }
        if summary.members and not self._tracing.trace_id():
            self._log.lines.add(self._log.json.line(_log.name, own, summary.members))
        else:
            self._write(summary.result, **summary.facts, **own)

    def _summary(self, attempt: Attempt, case: Case, record: DecisionRecord) -> _Summary:
        decision, peer_type = record.decision, labels.peer_type(attempt.sender.labels)
        protocol = labels.protocol_of(decision, case.asking, case.policy.value)
        result = Result(record.outcome, peer_type, labels.reason_for(decision), *protocol)
        if not _log.isEnabledFor(logging.INFO):
            return _Summary(result, {}, None)
        facts = {
            "requester": record.requester,
            "provider": record.provider,
            "proposed": record.request,
            "agreed": _terms(decision.agreed) if decision.agreed else None,
            "tier": decision.tier,
            "findings": [
                {"item": each.item, "code": each.code, "tier": each.tier, "rule": each.rule}
                for each in decision.findings
                if each.severity != "ok"
            ],
        }
        opening = {"message": _MESSAGE, "outcome": result.outcome, "reason": result.reason}
        return _Summary(result, facts, self._log.json.members(opening | facts))

    def repeated(self, attempt: Attempt, record: DecisionRecord) -> None:
        """The attempt that stored the record has reported it."""
        if attempt.after is None:
            # A client that does not mark its retries.
            self._telemetry.count_retry(None)
        self._mark(record, labels.reason_for(record.decision))

    def invalid(self, message: Negotiate, attempt: Attempt, error: Error) -> None:
        result = Result("invalid", labels.peer_type(attempt.sender.labels), error.code)
        self._telemetry.count_negotiation(result)
        field = getattr(error, "field", None)
        self._write(result, requester=message.agent, provider=message.provider, field=field)

    def given_up(self, attempt: Attempt) -> None:
        reason = labels.among(labels.RETRY_CAUSES, attempt.after)
        result = Result("unavailable", labels.peer_type(attempt.sender.labels), reason)
        self._telemetry.count_negotiation(result)
        self._write(result, requester=attempt.sender.name)

    def _mark(self, record: DecisionRecord, reason: str) -> None:
        if not self._tracing.is_on:
            return
        self._tracing.note(
            {
                "capneg.negotiation.id": record.id,
                "capneg.outcome": record.outcome,
                "capneg.reason": reason,
                "capneg.cached": record.cached,
            }
        )

    def _write(self, result: Result, **details: Any) -> None:
        facts = {"outcome": result.outcome, "reason": result.reason, **details}
        if trace_id := self._tracing.trace_id():
            facts["trace_id"] = trace_id
        _log.info(_MESSAGE, extra={"facts": facts})


def _terms(agreed: Agreement) -> Agreement:
    """An endpoint's URL may itself be a secret."""
    return replace(agreed, endpoints=(), tool_digests={})


def _seconds_before_arrival(message: Negotiate, arrived: float) -> float:
    # Comparing two clocks includes the time in transit. If the requester's runs ahead, what it
    # measured by itself is the better figure.
    return max(0, arrived - message.started / 1000, (message.sent - message.started) / 1000)
