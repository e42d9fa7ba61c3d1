"""Hold grants against the policy, the offers and the holds of today, and revoke those that fail."""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Final, NamedTuple

import msgspec

from capneg import engine
from capneg.engine import Errand, Party, Rules
from capneg_schemas.canonical import Canonical, encode
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import Request
from capneg_schemas.events import Cause
from capneg_schemas.policy import Policy
from capneg_schemas.records import DecisionRecord, Holds
from capneg_workers.approvals import Approvals
from capneg_workers.delegation import depth_allowed
from capneg_workers.exchange import block_on_callers, errand_of
from capneg_workers.herald import Herald
from capneg_workers.ledger import Ledger, earlier_of_now
from capneg_workers.memo import Memo
from capneg_workers.offers import NoOffer, Offer, Offers
from capneg_workers.registry import Registry

_POLICY_CHANGED: Final = "the policy no longer allows all of it"


class Ground(NamedTuple):
    """Why a grant must go. `detail` is for the operator alone."""

    cause: Cause
    reason: str
    detail: str = ""


_ORPHANED: Final = Ground("ancestor", "a grant that it was delegated from is revoked")
_UNCALLED: Final = Ground("ancestor", "the grant that it was exchanged for is revoked")


def parties_of(record: DecisionRecord) -> tuple[Party, Party]:
    requester = Party(record.requester, record.requester_labels)
    return requester, Party(record.provider, record.provider_labels)


@dataclass(frozen=True)
class Reviewer:
    registry: Registry
    offers: Offers
    approvals: Approvals
    ledger: Ledger
    herald: Herald

    async def standard(self, at: float = math.inf) -> "Standard":
        """It may be held against any grant that was recorded before this call. Here and below,
        `at` is as for `Ledger.live_grants`."""
        policy = await self.registry.policy(fresh=True)
        return Standard(self, policy, await self.registry.holds(fresh=True), at)

    async def stands(self, record: DecisionRecord) -> bool:
        """If it does not, it is revoked by the time that this returns."""
        if await self.ledger.revocation_over(record):
            ground: Ground | None = _UNCALLED if record.skill else _ORPHANED
        else:
            ground = await (await self.standard()).ground_against(record)
        if ground:
            await self.revoke([(record, ground)])
        return ground is None

    async def errand_of(self, record: DecisionRecord) -> Errand | None:
        return await errand_of(record.skill, record.ancestors, self.registry)

    async def revoke_delegated(self, provider: str, revoked: set[str], at: float) -> None:
        """End what was delegated from these grants of one provider."""
        grants = self.ledger.live_grants(provider=provider, kind="delegated", at=at)
        await self.revoke((record, _ORPHANED) for record in await _descendants(grants, revoked))

    async def revoke_exchanged(
        self, provider: str, revoked: set[str], *, after: int = 0, at: float = math.inf
    ) -> None:
        """End what it got for them, and for their descendants. A tool server's guards hear only
        of their own grants, so these need revocations of their own."""
        grants = self.ledger.live_grants(requester=provider, kind="exchanged", after=after, at=at)
        await self.revoke((record, _UNCALLED) for record in await _descendants(grants, revoked))

    async def revoke(self, failed: Iterable[tuple[DecisionRecord, Ground]]) -> None:
        by_ground = defaultdict(list)
        for record, ground in failed:
            by_ground[ground].append(record)
        for ground, records in by_ground.items():
            self.herald.announce(await self.ledger.revoke(records, *ground))


class Standard:
    def __init__(
        self, reviewer: Reviewer, policy: Canonical[Policy], holds: Holds, at: float = math.inf
    ) -> None:
        self._reviewer = reviewer
        self.policy = policy
        self._holds = holds
        self._now = earlier_of_now(at)
        self._offered: dict[str, tuple[str, ...]] = {}
        self._unapproved: dict[str, frozenset[str]] = {}
        self._asks_for_approval = any(rule.approve_changes for rule in policy.value.rules)
        self._excesses: Memo[bytes, tuple[str, ...]] = Memo(4 << 20)

    async def ground_against(self, record: DecisionRecord) -> Ground | None:
        if hold := self._holds.on(record.requester, record.provider):
            return Ground("operator", hold.reason)
        errand = await self._reviewer.errand_of(record)
        if hold := block_on_callers(self._holds, errand, record.provider):
            return Ground("operator", f"{hold.agent} is blocked from {hold.provider}", hold.reason)
        offered = await self._offered_by(record)
        # With the same descriptor as before, whatever it lacks went with a profile.
        is_policys_doing = offered == (record.digests.descriptor,)
        try:
            offer = await self._reviewer.offers.offer(offered, self.policy)
        except NoOffer as cause:
            return _ground(record, is_policys_doing, f"{record.provider} {cause}")
        digests, agreed = record.digests, record.decision.agreed
        is_same = (digests.policy, digests.descriptor) == (self.policy.digest, offer.stated.digest)
        if agreed is None or (is_same and not _overlap(agreed, await self._unapproved_in(offer))):
            return None
        ancestors, provider = () if errand else record.ancestors, parties_of(record)[1]
        if len(ancestors) > await depth_allowed(
            ancestors, provider, self.policy, self._reviewer.registry
        ):
            return Ground("policy", _POLICY_CHANGED, "the depth of delegation")
        # What holds for a whole lifetime from now holds for every grant of the same agreement.
        left = (record.expires_at or 0) - self._now
        if await self._excess(record, errand, agreed, offer, agreed.ttl_seconds) and (
            found := await self._excess(record, errand, agreed, offer, left)
        ):
            return _ground(record, is_policys_doing or found[0] == "policy", found[1])
        return None

    async def _offered_by(self, record: DecisionRecord) -> tuple[str, ...]:
        name = record.provider
        if name not in self._offered:
            listing = await self._reviewer.offers.listing(name, fresh=True)
            self._offered[name] = listing.roster.offered if listing else ()
        return self._offered[name] or (record.digests.descriptor or "",)

    async def _unapproved_in(self, offer: Offer) -> frozenset[str]:
        key, descriptor = offer.stated.digest, offer.descriptor
        if self._asks_for_approval and key not in self._unapproved:
            approved = await self._reviewer.approvals.of(descriptor, fresh=True)
            self._unapproved[key] = engine.unapproved(descriptor, approved.pins)
        return self._unapproved.get(key, frozenset())

    async def _excess(
        self,
        record: DecisionRecord,
        errand: Errand | None,
        agreed: Agreement,
        offer: Offer,
        left: int,
    ) -> tuple[str, ...]:
        key = encode([record.digests.request, offer.stated.digest, errand, agreed, left])
        if (known := self._excesses.get(key)) is None:
            rules = Rules(
                self.policy.value,
                *parties_of(record),
                unapproved=await self._unapproved_in(offer),
                errand=errand,
            )
            known = (
                await asyncio.to_thread(self._work_out, record, rules, agreed, offer, left) or ()
            )
            self._excesses.put(key, known, 256 + len(key))
        return known

    def _work_out(
        self, record: DecisionRecord, rules: Rules, agreed: Agreement, offer: Offer, left: int
    ) -> tuple[str, str] | None:
        now = self._now
        request = msgspec.json.decode(record.request, type=Request)
        tier, _ = list(engine.tiers(request))[record.decision.tier or 0]
        return engine.excess(agreed, now + left, offer.descriptor, rules, now, tier.require)


async def _descendants(
    grants: AsyncIterator[tuple[int, DecisionRecord]], of: set[str]
) -> list[DecisionRecord]:
    return [r async for _, r in grants if any(each.grant_id in of for each in r.ancestors)]


def _overlap(agreed: Agreement, tools: frozenset[str]) -> bool:
    stems = {tool.partition(":")[0] for tool in tools}
    return any(tool.partition(":")[0] in stems for tool in agreed.tools)


def _ground(record: DecisionRecord, is_policys_doing: bool, item: str) -> Ground:
    if is_policys_doing:
        return Ground("policy", _POLICY_CHANGED, item[:200])
    return Ground("offer", f"{record.provider} no longer offers all of it", item[:200])
