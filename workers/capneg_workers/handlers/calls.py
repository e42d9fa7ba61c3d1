"""Store the calls that a guard reports, or count them as lost where its quota has no room.

A report is stored once under its key: whole, or abridged to the calls that fit with the rest added
to its `lost`. Whichever form JetStream takes first stands, so a retry counts nothing twice.

Each caller's allowed calls fit or not by themselves, and so do its denied ones. All come out of the
provider's one allowance, so it gains nothing by inventing callers.
"""

from collections import defaultdict
from dataclasses import dataclass

from msgspec import UNSET
from msgspec.structs import replace

from capneg_schemas.documents import MAX_NUMBER
from capneg_schemas.encoding import digest, encode
from capneg_schemas.errors import Unavailable
from capneg_schemas.records import CallBatch
from capneg_schemas.wire import CallRecord, Done, Report
from capneg_workers.services.quotas import Quotas
from capneg_workers.store.accounts import Account, Refund, archived_size
from capneg_workers.store.history import as_report
from capneg_workers.store.jetstream import Store
from capneg_workers.store.logs import Log
from capneg_workers.store.registry import Member
from capneg_workers.store.reports import subject_of_report
from capneg_workers.telemetry.metrics import Metrics


@dataclass(frozen=True)
class CallHandler:
    store: Store
    log: Log
    quotas: Quotas
    metrics: Metrics

    async def report(self, message: Report, sender: Member, frame: bytes) -> Done:
        key = sender.key_text if sender.instance else UNSET
        whole = encode(CallBatch(message.agent, frame.decode(), key))
        self.store.bus.check_size(whole, "the report")
        await self.store.vouch()
        await self.log.check_is_past_archive(self.store.epoch)
        once = digest(encode([message.address, message.key]))
        refunds: list[Refund] = []
        try:
            sizes = await self._charge(message, whole, refunds)
            calls = tuple(c for c in message.calls if _account_of(message.agent, c) in sizes)
            kept, data = (message, whole) if calls == message.calls else _abridged(message, calls)
            if not calls:
                sizes = {(counts := Account(message.agent, "lost_calls")): len(data)}
                refunds.append(await self.quotas.charge(counts, len(data)))
            ack = await self.store.append(subject_of_report(kept), data, once)
            if not ack.duplicate:
                refunds.clear()
                self.metrics.count_calls(kept)
                ratio = archived_size(data) / sum(sizes.values())
                for account, size in sizes.items():
                    await self.quotas.count_archived(account, round(size * ratio))
            elif first := await self.log.stream.at(ack.seq):
                kept = as_report(first)
        finally:
            # Otherwise a guard that retries through an outage would use up its quota on nothing.
            for refund in refunds:
                refund()
        return Done(lost=max(0, len(message.calls) - len(kept.calls)))

    async def _charge(
        self, message: Report, whole: bytes, refunds: list[Refund]
    ) -> dict[Account, int]:
        """The accounts whose calls fit, and what each has paid."""
        groups = defaultdict(list)
        for call in message.calls:
            groups[_account_of(message.agent, call)].append(call)
        # As they are stored: JSON within a string.
        sizes = {each: len(encode(encode(calls).decode())) for each, calls in groups.items()}
        envelope = max(0, len(whole) - sum(sizes.values()))
        paid: dict[Account, int] = {}
        for account, size in sizes.items():
            due = size if paid else size + envelope
            try:
                refunds.append(await self.quotas.charge(account, due))
            except Unavailable as error:
                if error.code != "rate_limited":
                    raise
            else:
                paid[account] = due
        return paid


def _account_of(provider: str, call: CallRecord) -> Account:
    """Anyone could have caused a call that shows no grant or no holder."""
    if call.grant_id is None or (call.caller is None and call.denied is not None):
        return Account(provider, "anonymous_calls")
    verdict = "allowed" if call.denied is None else "observed" if call.observed else "denied"
    return Account(provider, "calls", part=f"{verdict} {call.caller}")


def _abridged(message: Report, calls: tuple[CallRecord, ...]) -> tuple[Report, bytes]:
    """Its frame has no signature, as it is not what the agent signed."""
    lost = min(MAX_NUMBER, message.lost + len(message.calls) - len(calls))
    report = replace(message, calls=calls, lost=lost)
    return report, encode(CallBatch(message.agent, "\n" + encode(report).decode()))
