"""Hold grants against the policy, the offers and the holds of today, and revoke those that fail."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, NamedTuple

import msgspec

from capneg import engine
from capneg.engine import Party, Rules
from capneg_schemas.canonical import Canonical, encode
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import Request
from capneg_schemas.events import Cause
from capneg_schemas.policy import Policy
from capneg_schemas.records import DecisionRecord, Holds
from capneg_workers.delegation import depth_allowed
from capneg_workers.herald import Herald
from capneg_workers.ledger import Ledger
from capneg_workers.memo import Memo
from capneg_workers.offers import NoOffer, Offer, Offers
from capneg_workers.registry import Registry

_POLICY_CHANGED: Final = "the policy no longer allows all of it"


class Ground(NamedTuple):
    """Why a grant must go. `detail` is for the operator alone."""

    cause: Cause
    reason: str
    detail: str = ""


ORPHANED: Final = Ground("ancestor", "a grant that it was delegated from is revoked")


def parties_of(record: DecisionRecord) -> tuple[Party, Party]:
    requester = Party(record.requester, record.requester_labels)
    return requester, Party(record.provider, record.provider_labels)


@dataclass(frozen=True)
class Reviewer:
    registry: Registry
    offers: Offers
    ledger: Ledger
    herald: Herald

    async def standard(self) -> "Standard":
        """It may be held against any grant that was recorded before this call."""
        policy = await self.registry.policy(fresh=True)
        return Standard(self, policy, await self.registry.holds(fresh=True))

    async def stands(self, record: DecisionRecord) -> bool:
        """If it does not, it is revoked by the time that this returns."""
        if await self.ledger.revocation_in(record.lineage, record.provider):
            ground: Ground | None = ORPHANED
        else:
            ground = await (await self.standard()).ground_against(record)
        if ground:
            await self.revoke([(record, ground)])
        return ground is None

    async def revoke(self, failed: Iterable[tuple[DecisionRecord, Ground]]) -> None:
        by_ground = defaultdict(list)
        for record, ground in failed:
            by_ground[ground].append(record)
        for ground, records in by_ground.items():
            await self.herald.announce(await self.ledger.revoke(records, *ground))


class Standard:
    def __init__(self, reviewer: Reviewer, policy: Canonical[Policy], holds: Holds) -> None:
        self._reviewer = reviewer
        self.policy = policy
        self._holds = holds
        self._now = int(time.time())
        self._offered: dict[str, tuple[str, ...]] = {}
        self._excesses: Memo[bytes, tuple[str, ...]] = Memo(4 << 20)

    async def ground_against(self, record: DecisionRecord) -> Ground | None:
        if hold := self._holds.on(record.requester, record.provider):
            return Ground("operator", hold.reason)
        offered = await self._offered_by(record)
        # With the same descriptor as before, whatever it lacks went with a profile.
        is_policys_doing = offered == (record.digests.descriptor,)
        try:
            offer = await self._reviewer.offers.offer(offered, self.policy)
        except NoOffer as cause:
            return _ground(record, is_policys_doing, f"{record.provider} {cause}")
        digests, agreed = record.digests, record.decision.agreed
        if agreed is None or (digests.policy, digests.descriptor) == (
            self.policy.digest,
            offer.stated.digest,
        ):
            return None
        ancestors, provider = record.ancestors, parties_of(record)[1]
        if len(ancestors) > await depth_allowed(
            ancestors, provider, self.policy, self._reviewer.registry
        ):
            return Ground("policy", _POLICY_CHANGED, "the depth of delegation")
        # What holds for a whole lifetime from now holds for every grant of the same agreement.
        left = (record.expires_at or 0) - self._now
        if await self._excess(record, agreed, offer, agreed.ttl_seconds) and (
            found := await self._excess(record, agreed, offer, left)
        ):
            return _ground(record, is_policys_doing or found[0] == "policy", found[1])
        return None

    async def _offered_by(self, record: DecisionRecord) -> tuple[str, ...]:
        name = record.provider
        if name not in self._offered:
            listing = await self._reviewer.offers.listing(name, fresh=True)
            self._offered[name] = listing.roster.offered if listing else ()
        return self._offered[name] or (record.digests.descriptor or "",)

    async def _excess(
        self, record: DecisionRecord, agreed: Agreement, offer: Offer, left: int
    ) -> tuple[str, ...]:
        key = encode([record.digests.request, offer.stated.digest, agreed, left])
        if (known := self._excesses.get(key)) is None:
            known = await asyncio.to_thread(self._work_out, record, agreed, offer, left) or ()
            self._excesses.put(key, known, 256 + len(key))
        return known

    def _work_out(
        self, record: DecisionRecord, agreed: Agreement, offer: Offer, left: int
    ) -> tuple[str, str] | None:
        rules, now = Rules(self.policy.value, *parties_of(record)), self._now
        request = msgspec.json.decode(record.request, type=Request)
        tier, _ = list(engine.tiers(request))[record.decision.tier or 0]
        return engine.excess(agreed, now + left, offer.descriptor, rules, now, tier.require)


def _ground(record: DecisionRecord, is_policys_doing: bool, item: str) -> Ground:
    if is_policys_doing:
        return Ground("policy", _POLICY_CHANGED, item[:200])
    return Ground("offer", f"{record.provider} no longer offers all of it", item[:200])
