"""Report how a negotiation ended: in the metrics, on its span and in the log."""

import asyncio
import logging
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from capneg_schemas.decision import Decision
from capneg_schemas.documents import Policy, Request
from capneg_schemas.errors import Error
from capneg_schemas.memo import per_object
from capneg_schemas.records import DecisionRecord
from capneg_schemas.wire import Negotiate
from capneg_workers.telemetry import labels
from capneg_workers.telemetry.labels import OutcomeLabels
from capneg_workers.telemetry.metrics import Metrics
from capneg_workers.telemetry.tracing import Tracing

_log = logging.getLogger("capneg.negotiation")


class Attempt(Struct, frozen=True):
    """What is reported of one authenticated message."""

    peer_type: str
    arrived: float
    """Unix seconds."""
    after: str | None
    """For a retry, the code with which the sender says that its last attempt failed."""


@dataclass(frozen=True)
class Reporter:
    metrics: Metrics
    tracing: Tracing

    def decided(
        self,
        message: Negotiate,
        attempt: Attempt,
        record: DecisionRecord,
        request: Request,
        policy: Policy,
    ) -> None:
        decision = record.decision
        protocol = labels.protocol_of(decision, request, policy)
        reason, agreed, findings = _summary(decision)
        result = OutcomeLabels(record.outcome, attempt.peer_type, reason, *protocol)
        deciding = max(0, time.time() - attempt.arrived)
        exchanging = _seconds_before_arrival(message, attempt.arrived)
        if record.grant_id:
            asyncio.get_running_loop().call_soon(
                partial(self.metrics.record_agreement, exchange=exchanging, decision=deciding)
            )
        self._annotate_span(record, reason)
        self._count_and_log(
            result,
            id=record.id,
            requester=record.requester,
            provider=record.provider,
            proposed=record.request,
            agreed=agreed,
            tier=decision.tier,
            findings=findings,
            cached=record.cached,
            exchange_ms=round(exchanging * 1000, 2),
            decision_ms=round(deciding * 1000, 2),
        )

    def repeated(self, attempt: Attempt, record: DecisionRecord) -> None:
        """For a retry of a recorded negotiation, which its first attempt has already reported."""
        if attempt.after is None:
            # The client does not mark its retries, so this one has not been counted.
            self.metrics.count_retry(None)
        self._annotate_span(record, labels.reason_for(record.decision))

    def invalid(self, message: Negotiate, attempt: Attempt, error: Error) -> None:
        result = OutcomeLabels("invalid", attempt.peer_type, error.code)
        field = getattr(error, "field", None)
        self._count_and_log(result, requester=message.agent, provider=message.provider, field=field)

    def given_up(self, requester: str, attempt: Attempt) -> None:
        reason = labels.among(labels.RETRY_CAUSES, attempt.after)
        result = OutcomeLabels("unavailable", attempt.peer_type, reason)
        self._count_and_log(result, requester=requester)

    def _annotate_span(self, record: DecisionRecord, reason: str) -> None:
        self.tracing.note(
            {
                "capneg.negotiation.id": record.id,
                "capneg.outcome": record.outcome,
                "capneg.reason": reason,
                "capneg.cached": record.cached,
            }
        )

    def _count_and_log(self, result: OutcomeLabels, **details: Any) -> None:
        self.metrics.count_negotiation(result)
        facts = {"outcome": result.outcome, "reason": result.reason, **details}
        if trace_id := self.tracing.trace_id():
            facts["trace_id"] = trace_id
        if _log.isEnabledFor(logging.INFO):
            # `info` would also search the stack for its caller, which no line shows.
            line = _log.makeRecord(_log.name, logging.INFO, "", 0, "negotiation", (), None)
            line.facts = facts
            asyncio.get_running_loop().call_soon(partial(_log.handle, line))


@per_object
def _summary(decision: Decision) -> tuple[tuple[str, Raw, Raw], int]:
    """Its reason, and what the log shows of its agreement and of its findings."""
    # An endpoint's URL may itself be a secret.
    agreed = decision.agreed and replace(decision.agreed, endpoints=(), tool_digests={})
    findings = [
        {"item": each.item, "code": each.code, "tier": each.tier, "rule": each.rule}
        for each in decision.findings
        if each.severity != "ok"
    ]
    summary = labels.reason_for(decision), Raw(json.encode(agreed)), Raw(json.encode(findings))
    return summary, len(json.encode(decision))


def _seconds_before_arrival(message: Negotiate, arrived: float) -> float:
    # Comparing two clocks includes the time in transit. If the requester's runs ahead, what it
    # measured by itself is the better figure.
    return max(0, arrived - message.started / 1000, (message.sent - message.started) / 1000)
