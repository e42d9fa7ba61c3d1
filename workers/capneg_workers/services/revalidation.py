"""Check live grants against the current policy, labels, holds, offers, approvals and probes, and
revoke those that are now too broad.

Throughout, `at` is as for `Ledger.live_grants`.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Final, NamedTuple

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from capneg import engine
from capneg.engine import ExchangeContext, Party, Rules
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import Policy, Request
from capneg_schemas.encoding import Canonical, digest, encode
from capneg_schemas.records import Cause, Circumstances, DecisionRecord, Holds
from capneg_workers.services import verdicts
from capneg_workers.services.context import block_on_callers, holders_of, party_named
from capneg_workers.services.notifier import Notifier
from capneg_workers.store.grants import Ledger, earlier_of_now
from capneg_workers.store.offers import Approvals, NoOffer, Offers, ResolvedOffer
from capneg_workers.store.probes import ProbeResult, Probes
from capneg_workers.store.registry import Registry

_MOST_RESULTS: Final = 2048
_POLICY_CHANGED: Final = "the policy no longer allows all of it"


class Violation(NamedTuple):
    """Why a grant must be revoked. Only the operator sees `detail`."""

    cause: Cause
    reason: str
    detail: str = ""


_PARENT_REVOKED: Final = Violation("ancestor", "a grant that it was delegated from is revoked")
# Not "operator", since a lease must negotiate again.
_VOID: Final = Violation("policy", "the broker's store has gone back in time")
_DAMAGED: Final = Violation("policy", "the broker's store has lost its terms")
_CALLER_REVOKED: Final = Violation("ancestor", "the grant that it was exchanged for is revoked")


def _parties_of(record: DecisionRecord) -> tuple[Party, Party]:
    requester = Party(record.requester, record.requester_labels)
    return requester, Party(record.provider, record.provider_labels)


@dataclass(frozen=True)
class TermsReader:
    registry: Registry
    offers: Offers
    approvals: Approvals
    probes: Probes

    async def current_terms(
        self, at: float = math.inf, candidate: Canonical[Policy] | None = None
    ) -> "CurrentTerms":
        """Read past the caches. The result applies to any grant recorded before this call."""
        policy = candidate or await self.registry.policy(fresh=True)
        holds = await self.registry.holds(fresh=True)
        epoch = (await self.registry.epochs(fresh=True)).current
        return CurrentTerms(self, policy, holds, epoch, at)

    async def rules_for(self, record: DecisionRecord, policy: Policy) -> Rules:
        """For the grant's parties, with the labels that they have now."""
        return Rules(
            policy,
            await party_named(record.requester, self.registry),
            await party_named(record.provider, self.registry),
            exchange_context=await self.exchange_context_of(record),
        )

    async def exchange_context_of(self, record: DecisionRecord) -> ExchangeContext | None:
        if record.skill is None:
            return None
        return ExchangeContext(record.skill, await holders_of(record.ancestors, self.registry))


@dataclass(frozen=True)
class Revalidator(TermsReader):
    ledger: Ledger
    notifier: Notifier
    sync_seconds: float = 0
    """As for `Store.sync`."""

    async def revalidate(self, record: DecisionRecord) -> bool:
        """Whether the grant is still valid. If not, it is revoked before this returns."""
        if await self.ledger.revocation_over(record):
            violation: Violation | None = _CALLER_REVOKED if record.skill else _PARENT_REVOKED
        else:
            violation = await (await self.current_terms()).violation_in(record)
        if violation:
            await self.revoke([(record, violation)])
        return violation is None

    async def revoke_delegated(self, provider: str, revoked: set[str], at: float) -> None:
        """Revoke what was delegated from these grants of one provider."""
        grants = self.ledger.live_grants(provider=provider, kind="delegated", at=at)
        await self.revoke(
            (record, _PARENT_REVOKED) for record in await _descendants(grants, revoked)
        )

    async def revoke_exchanged(
        self, provider: str, revoked: set[str], *, after: int = 0, at: float = math.inf
    ) -> None:
        """Revoke what the provider got in exchange for these grants or their descendants. A tool
        server's guards hear only of its own grants, so each needs a revocation of its own."""
        grants = self.ledger.live_grants(requester=provider, kind="exchanged", after=[after], at=at)
        await self.revoke(
            (record, _CALLER_REVOKED) for record in await _descendants(grants, revoked)
        )

    async def revoke(self, failed: Iterable[tuple[DecisionRecord, Violation]]) -> None:
        """Guards are told at once. Only the return waits for the disk."""
        by_violation = defaultdict(list)
        for record, violation in failed:
            by_violation[violation].append(record)
        for violation, records in by_violation.items():
            await self.notifier.announce(await self.ledger.append_revocations(records, *violation))
        if by_violation:
            await self.ledger.sync(self.sync_seconds)


class CurrentTerms:
    """What grants are checked against. It reads each provider's offer and approvals only once."""

    def __init__(
        self,
        revalidator: TermsReader,
        policy: Canonical[Policy],
        holds: Holds,
        epoch: int,
        at: float = math.inf,
    ) -> None:
        self._revalidator = revalidator
        self.policy = policy
        self._holds = holds
        self._epoch = epoch
        self._now = earlier_of_now(at)
        self._reread: set[str] = set()
        self._offered: dict[str, tuple[str, ...]] = {}
        self._unapproved: dict[str, frozenset[str]] = {}
        self._probed: dict[str, ProbeResult] = {}
        self._asks_for_probes = any(rule.require_verified for rule in policy.value.rules)
        self._asks_for_approval = any(rule.approve_changes for rule in policy.value.rules)
        self._excesses: LRUCache[str, tuple[str, str] | None] = LRUCache(_MOST_RESULTS)

    async def violation_in(self, record: DecisionRecord) -> Violation | None:
        if record.is_damaged:
            return _DAMAGED
        if record.digests.epoch < self._epoch:
            return _VOID
        if hold := self._holds.on(record.requester, record.provider):
            return Violation("operator", hold.reason)
        relabelled = await self._relabelled(record)
        record = relabelled or record
        exchange_context = await self._revalidator.exchange_context_of(record)
        if hold := block_on_callers(self._holds, exchange_context, record.provider):
            return Violation(
                "operator", f"{hold.agent} is blocked from {hold.provider}", hold.reason
            )
        offered = await self._offered_by(record)
        # If the descriptor is unchanged, only a change to the policy's profiles can have cut it.
        is_policys_doing = offered == (record.digests.descriptor,)
        try:
            offer = await self._revalidator.offers.offer(offered, self.policy)
        except NoOffer as cause:
            return _violation(record, is_policys_doing, f"{record.provider} {cause}")
        digests, agreed = record.digests, record.decision.agreed
        if agreed and (lack := await self._unverified_in(record, exchange_context, agreed, offer)):
            return lack
        is_same = (digests.policy, digests.descriptor) == (self.policy.digest, offer.stated.digest)
        is_same = is_same and relabelled is None
        if agreed is None or (is_same and not _overlap(agreed, await self._unapproved_in(offer))):
            return None
        ancestors, provider = () if exchange_context else record.ancestors, _parties_of(record)[1]
        holders = await holders_of(ancestors, self._revalidator.registry)
        if len(holders) > verdicts.depth_for(holders, provider, self.policy.value):
            return Violation("policy", _POLICY_CHANGED, "the depth of delegation")
        # First for a whole lifetime from now: that result serves every grant of this agreement.
        left = (record.expires_at or 0) - self._now
        if await self._excess(record, exchange_context, agreed, offer, agreed.ttl_seconds) and (
            found := await self._excess(record, exchange_context, agreed, offer, left)
        ):
            return _violation(record, is_policys_doing or found[0] == "policy", found[1])
        return None

    async def _relabelled(self, record: DecisionRecord) -> DecisionRecord | None:
        """The record with its parties' labels of now, if theirs or an ancestor's have changed."""
        then = (record.circumstances or Circumstances()).ancestor_labels
        names = record.requester, record.provider, *(each.holder for each in record.ancestors)
        recorded = [record.requester_labels, record.provider_labels, *then]
        now = [await self._labels_of(*each) for each in zip(names, recorded, strict=False)]
        if now == recorded and len(recorded) == len(names):
            return None
        return replace(record, requester_labels=now[0], provider_labels=now[1])

    async def _labels_of(self, name: str, recorded: dict[str, str]) -> dict[str, str]:
        """The cache may be older than the record, so it is believed only where the two agree. If
        both are out of date, the sweep of that change is yet to come."""
        registry = self._revalidator.registry
        member = await registry.member(name)
        if member and member.labels != recorded and name not in self._reread:
            member = await registry.member(name, fresh=True)
            self._reread.add(name)
        return member.labels if member else recorded

    async def _offered_by(self, record: DecisionRecord) -> tuple[str, ...]:
        name = record.provider
        if name not in self._offered:
            listing = await self._revalidator.offers.listing(name, fresh=True)
            self._offered[name] = listing.roster.offered if listing else ()
        return self._offered[name] or (record.digests.descriptor or "",)

    async def _unverified_in(
        self,
        record: DecisionRecord,
        exchange_context: ExchangeContext | None,
        agreed: Agreement,
        offer: ResolvedOffer,
    ) -> Violation | None:
        """The first thing that has to be verified for as long as the grant lasts, and is not."""
        known, name, policy = record.circumstances, record.provider, self.policy.value
        if not (self._asks_for_probes or (known and known.verified)):
            return None
        parent = known.parent.agreed if known and known.parent else None
        rules = Rules(
            policy, *_parties_of(record), exchange_context=exchange_context, parent=parent
        )
        ancestors = () if exchange_context else record.ancestors
        holders = await holders_of(ancestors, self._revalidator.registry)
        if not (
            rules.requires_verified(msgspec.json.decode(record.request, type=Request))
            or verdicts.inherits_verification(holders, _parties_of(record)[1], policy, parent)
        ):
            return None
        if name not in self._probed:
            self._probed[name] = await self._revalidator.probes.result(name, policy, fresh=True)
        result, last_second = self._probed[name], (record.expires_at or 0) - 1
        verification = engine.Verification(offer.descriptor, result.at(last_second), last_second)
        if (gap := next(verification.gaps(agreed), None)) is None:
            return None
        is_newly_required = not (known and known.verified)
        cause: Cause = "policy" if result.is_void_by_policy or is_newly_required else "offer"
        return Violation(cause, f"{name} is not verified for all of it", gap[:200])

    async def _unapproved_in(self, offer: ResolvedOffer) -> frozenset[str]:
        key, descriptor = offer.stated.digest, offer.descriptor
        if self._asks_for_approval and key not in self._unapproved:
            approved = await self._revalidator.approvals.of(descriptor, fresh=True)
            self._unapproved[key] = engine.unapproved(descriptor, approved.trusted)
        return self._unapproved.get(key, frozenset())

    async def _excess(
        self,
        record: DecisionRecord,
        exchange_context: ExchangeContext | None,
        agreed: Agreement,
        offer: ResolvedOffer,
        left: int,
    ) -> tuple[str, str] | None:
        """If the agreement is too broad to last `left` more seconds: the cause, and the item."""
        parties = _parties_of(record)
        inputs = record.digests.request, offer.stated.digest, parties, exchange_context, agreed
        key = digest(encode([*inputs, left]))
        if key not in self._excesses:
            rules = Rules(
                self.policy.value,
                *parties,
                unapproved=await self._unapproved_in(offer),
                exchange_context=exchange_context,
            )
            found = await asyncio.to_thread(self._find_excess, record, rules, agreed, offer, left)
            self._excesses[key] = found
        return self._excesses[key]

    def _find_excess(
        self,
        record: DecisionRecord,
        rules: Rules,
        agreed: Agreement,
        offer: ResolvedOffer,
        left: int,
    ) -> tuple[str, str] | None:
        now = self._now
        request = msgspec.json.decode(record.request, type=Request)
        tier, _ = list(engine.tiers(request))[record.decision.tier or 0]
        return engine.excess(agreed, now + left, offer.descriptor, rules, now, tier.require)


async def _descendants(
    grants: AsyncIterator[tuple[int, DecisionRecord]], of: set[str]
) -> list[DecisionRecord]:
    """A damaged record's ancestors are unknown, so it counts as one."""
    return [
        record
        async for _, record in grants
        if record.is_damaged or any(each.grant_id in of for each in record.ancestors)
    ]


def _overlap(agreed: Agreement, unapproved: frozenset[str]) -> bool:
    stems = {tool.partition(":")[0] for tool in engine.by_tool(unapproved)}
    return any(tool.partition(":")[0] in stems for tool in agreed.tools)


def _violation(record: DecisionRecord, is_policys_doing: bool, item: str) -> Violation:
    if is_policys_doing:
        return Violation("policy", _POLICY_CHANGED, item[:200])
    return Violation("offer", f"{record.provider} no longer offers all of it", item[:200])
