"""Store the calls that a guard reports, or count them as lost where its quota has no room.

A report is stored once under its key: whole, or abridged to the calls that fit with the rest added
to its `lost`. Whichever form JetStream takes first stands, so a retry counts nothing twice.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from capneg_schemas.documents import MAX_NUMBER
from capneg_schemas.encoding import digest, encode
from capneg_schemas.errors import Unavailable
from capneg_schemas.records import CallBatch
from capneg_schemas.wire import CallRecord, Done, Report
from capneg_workers.services.quotas import Quotas
from capneg_workers.store.accounts import Account, Purpose, Refund
from capneg_workers.store.history import as_report
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import CALL_SUBJECT, CALLS
from capneg_workers.store.streams import StreamReader
from capneg_workers.telemetry.metrics import Metrics


@dataclass(frozen=True)
class CallHandler:
    store: Store
    quotas: Quotas
    metrics: Metrics

    async def report(self, message: Report, frame: bytes) -> Done:
        whole = encode(CallBatch(message.agent, frame.decode()))
        self.store.bus.check_size(whole, "the report")
        once = digest(encode([message.agent, message.key]))
        refunds: list[Refund] = []
        try:
            kept, data = await self._within_quota(message, whole, refunds)
            ack = await self.store.append(f"{CALL_SUBJECT}.{message.agent}", data, once)
            if not ack.duplicate:
                refunds.clear()
                self.metrics.count_calls(kept)
            elif first := await StreamReader(self.store, CALLS).at(ack.seq):
                kept = as_report(first)
        finally:
            # Otherwise a guard that retries through an outage would use up its quota on nothing.
            for refund in refunds:
                refund()
        return Done(lost=max(0, len(message.calls) - len(kept.calls)))

    async def _within_quota(
        self, message: Report, whole: bytes, refunds: list[Refund]
    ) -> tuple[Report, bytes]:
        """What is to be stored. Raises Unavailable if not even a count fits."""

        async def fits(purpose: Purpose, size: int) -> bool:
            try:
                refunds.append(await self.quotas.charge(Account(message.agent, purpose), size))
            except Unavailable as error:
                if error.code != "rate_limited":
                    raise
                return False
            return True

        known = tuple(call for call in message.calls if not _is_anonymous(call))
        has_anonymous = len(known) < len(message.calls)
        size = len(_abridged(message, known)[1] if has_anonymous else whole) if known else 0
        keeps_known = bool(known) and await fits("calls", size)
        keeps_anonymous = has_anonymous and await fits("anonymous_calls", max(0, len(whole) - size))
        calls = tuple(
            call
            for call in message.calls
            if (keeps_anonymous if _is_anonymous(call) else keeps_known)
        )
        kept, data = (message, whole) if calls == message.calls else _abridged(message, calls)
        if not calls:
            refunds.append(
                await self.quotas.charge(Account(message.agent, "lost_calls"), len(data))
            )
        return kept, data


def _is_anonymous(call: CallRecord) -> bool:
    """Whether anyone could have caused it, as it shows no grant or no holder."""
    return call.grant_id is None or (call.caller is None and call.denied is not None)


def _abridged(message: Report, calls: tuple[CallRecord, ...]) -> tuple[Report, bytes]:
    """Its frame has no signature, as it is not what the agent signed."""
    lost = min(MAX_NUMBER, message.lost + len(message.calls) - len(calls))
    report = replace(message, calls=calls, lost=lost)
    return report, encode(CallBatch(message.agent, "\n" + encode(report).decode()))
