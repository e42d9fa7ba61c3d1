"""Messages about grants that exist: a revocation, and all that a guard asks."""

import time
from dataclasses import dataclass
from typing import Final

from msgspec.structs import replace

from capneg._clock import now_millis
from capneg_schemas.errors import Denied, Unavailable
from capneg_schemas.frames import Voucher
from capneg_schemas.instances import instance_id
from capneg_schemas.records import Cause, DecisionRecord
from capneg_schemas.wire import (
    CLOCK_SKEW_SECONDS,
    CheckGrant,
    Confirm,
    Done,
    GrantMessage,
    GrantStatus,
    HolderList,
    KeySet,
    ListBudgets,
    ListHolders,
    ListKeys,
    Load,
    Loaded,
    Reply,
    RevocationList,
    Revoke,
)
from capneg_workers.services.notifier import Notifier, as_revoked
from capneg_workers.services.revalidation import Revalidator
from capneg_workers.store.cache import GrantIndex
from capneg_workers.store.grants import Ledger, as_revocation, revocations_of
from capneg_workers.store.keys import Keyring
from capneg_workers.store.layout import REVOCATIONS
from capneg_workers.store.offers import Offers
from capneg_workers.store.records import ANY
from capneg_workers.store.registry import Member
from capneg_workers.store.witness import end_by_majority, epoch_tag
from capneg_workers.telemetry.metrics import Metrics

_PAGE: Final = 500
"""With the longest reasons, a page still fits the megabyte that NATS carries by default."""
_MOST_HOLDERS: Final = 10_000
_SEQUENCES: Final = 1 << 40
"""A guard's position is a sequence plus this times its epoch's tag. A guard only hands it back, so
one that knows nothing of epochs also starts again when sequences have been used twice."""

_AboutAGrant = Revoke | Load | ListBudgets | CheckGrant


@dataclass(frozen=True)
class GrantHandler:
    ledger: Ledger
    grant_index: GrantIndex
    revalidator: Revalidator
    keyring: Keyring
    notifier: Notifier
    metrics: Metrics

    async def serve(self, message: GrantMessage, sender: Member) -> Reply:
        match message:
            case Revoke():
                return await self._revoke(message, sender)
            case Load():
                return await self._load(message, sender)
            case Confirm():
                return await self._confirm(message, sender)
            case ListHolders():
                return await self._list_holders(message, sender)
            case CheckGrant():
                return await self._check(message, sender)
            case ListKeys():
                return KeySet(self._keys())

    async def _list_holders(self, message: ListHolders, sender: Member) -> HolderList:
        ends = await self.ledger.ends()
        is_live = self.revalidator.registry.live_instance
        holders = await self.ledger.holders(sender.name, message.after, _MOST_HOLDERS, is_live)
        voucher = Voucher(message.broker, sender.name, sender.key_text, now_millis())
        signed = self.keyring.identity.frame("voucher", voucher)
        return HolderList(tuple(holders), tuple(ends), signed.decode())

    async def _check(self, message: CheckGrant, sender: Member) -> GrantStatus:
        registry = self.revalidator.registry
        record = await own_grant(self.grant_index, self.ledger, message, sender)
        ended = await self._ended_keys(record.provider, set(message.keys))
        reason = None
        if revocation := await self.ledger.revocation_over(record):
            is_own = revocation.grant_id == record.id
            reason = revocation.reason if is_own else "a grant that it came from is revoked"
        elif record.digests.epoch < (await registry.epochs()).current:
            reason = "the broker's store went back in time after it was issued"
        return GrantStatus(reason, tuple(ended))

    async def _ended_keys(self, provider: str, keys: set[str]) -> set[str]:
        registry = self.revalidator.registry
        keys = keys - _live_keys(await registry.member(provider))
        for key in list(keys):
            member = await registry.live_instance(provider, instance_id(key))
            if member and member.key_text == key and not member.only_provider:
                keys.remove(key)
        # A key may be newer than the cache, and the holder leaves a replica whose key has ended.
        return keys and keys - _live_keys(await registry.member(provider, fresh=True))

    def _keys(self) -> tuple[str, ...]:
        return tuple(key.text for key in self.keyring.public)

    async def _revoke(self, message: Revoke, sender: Member) -> Done:
        record = await own_grant(self.grant_index, self.ledger, message, sender)
        cause: Cause = "provider" if message.agent == record.provider else "requester"
        reason = message.reason or f"revoked by {message.agent}"
        new = await self.ledger.append_revocations([record], cause, reason, f"by {sender.address}")
        await self.notifier.announce(new)
        if record.decision.agreed and record.decision.agreed.skills:
            # The sweeper does this too, from the start of the audit, so a wrong hint is harmless.
            sequence = await self.grant_index.hint(record.id)
            await self.revalidator.revoke_exchanged(record.provider, {record.id}, after=sequence)
        await self.ledger.sync()
        return Done()

    async def _load(self, message: Load, sender: Member) -> Loaded:
        record = await own_grant(self.grant_index, self.ledger, message, sender)
        agreed = record.decision.agreed
        if agreed is None or not await may_guard(self.revalidator.offers, record, sender):
            raise _unknown(message)
        return Loaded(agreed)

    async def _confirm(self, message: Confirm, sender: Member) -> RevocationList:
        log, provider, registry = self.ledger.revocations, message.agent, self.revalidator.registry
        epoch = (await registry.epochs()).current
        last = await end_by_majority(self.ledger.history.store, REVOCATIONS)
        tag, after = divmod(message.after, _SEQUENCES)
        holds_place = tag == epoch_tag(epoch) and after <= last
        if last != (after if holds_place else 0) and not await log.at(last):
            # It may be a write that failed on a full disk, whose sequence will be used again.
            last -= 1
        if message.complete and holds_place:
            sources = [(revocations_of(ANY, provider), after)] if after < last else []
        else:
            after = after if holds_place else 0
            recent = await self.ledger.recent_revocations(ANY, provider)
            sources = [(subject, max(start, after)) for subject, start in recent]
        entries = [
            e for subject, start in sources for e in await log.first(_PAGE + 1, subject, start)
        ]
        if (await registry.epochs()).current != epoch:
            raise Unavailable("the store has just begun an epoch", code="store_unavailable")
        page = sorted(entries)[:_PAGE]
        more = len(entries) > _PAGE
        lapsed = time.time() - 2 * CLOCK_SKEW_SECONDS
        revocations = [each for each in map(as_revocation, page) if each.expires_at > lapsed]
        # For a guard that is only starting, an old revocation is no lag: it has allowed nothing.
        if message.complete and holds_place:
            self.metrics.record_revocations("confirmed", revocations)
        return RevocationList(
            revoked=tuple(as_revoked(replace(r, reason=sender.reason_of(r))) for r in revocations),
            after=epoch_tag(epoch) * _SEQUENCES + (page[-1].sequence if more else last),
            more=more,
            keys=self._keys(),
            time=now_millis(),
            epoch=epoch,
        )


def _live_keys(member: Member | None) -> set[str]:
    if member is None:
        return set()
    earlier = {key.text for key, end in member.earlier_keys if time.time() < end}
    return earlier | {member.key.text} if member.key else earlier


async def own_grant(
    index: GrantIndex, ledger: Ledger, message: _AboutAGrant, sender: Member
) -> DecisionRecord:
    """Another agent's or instance's grant is refused like one that does not exist."""
    name, grant_id = message.agent, message.grant_id
    record = await index.find(grant_id, (name, ANY), (ANY, name), (ANY, ANY, "delegated"))
    if record is None or not _is_party(record, message, sender):
        raise _unknown(message)
    # A worker's clock stamped it. All of a removed agent's grants are revoked, too.
    if record.time < sender.reused_at and await ledger.revocation_over(record):
        raise _unknown(message)
    return record


async def may_guard(offers: Offers, record: DecisionRecord, sender: Member) -> bool:
    """Where an agent uses itself, an instance has to be serving to guard a sibling's grant."""
    holders = record.lineage[-1:] if record.skill else record.lineage
    own = {each.address for each in holders if each.holder == sender.name}
    if not (sender.instance and own) or sender.address in own:
        return True
    asking = sender.name, sender.instance.id
    # It may have begun to serve since the roster was cached.
    return await offers.is_replica(*asking) or await offers.is_replica(*asking, fresh=True)


def _is_party(record: DecisionRecord, message: _AboutAGrant, sender: Member) -> bool:
    """Delegators are parties too. The callers behind an exchanged grant may not see it."""
    holders = record.lineage[-1:] if record.skill else record.lineage
    if any(each.address == sender.address for each in holders):
        return True
    if sender.name != record.provider or sender.only_provider:
        return False
    # Where an agent uses itself, an instance gets no more of a sibling's grant than a guard needs.
    is_siblings = sender.instance and any(each.holder == sender.name for each in holders)
    return not is_siblings or isinstance(message, Load)


def _unknown(message: _AboutAGrant) -> Denied:
    problem = f"{message.address} is party to no live grant with the id {message.grant_id}"
    return Denied(problem, code="unknown_grant")
