"""Gather all that one negotiation is decided on, and turn away what needs no deciding."""

import hashlib
from dataclasses import dataclass, replace

from capneg import engine
from capneg._clock import now_millis
from capneg.engine import Party, Reason, Rules, Verdict
from capneg_schemas.canonical import Canonical, canonical, encode
from capneg_schemas.documents import Request
from capneg_schemas.errors import Denied
from capneg_schemas.events import ORDERED
from capneg_schemas.fields import agent_name
from capneg_schemas.messages import Negotiate
from capneg_schemas.policy import Policy
from capneg_schemas.records import DecisionRecord, Holds
from capneg_workers.approvals import Approvals
from capneg_workers.delegation import depth_allowed
from capneg_workers.documents import DocumentReader
from capneg_workers.exchange import block_on_callers, errand_of, skill_served
from capneg_workers.ledger import ANY, Ledger
from capneg_workers.locator import Locator
from capneg_workers.offers import Listing, Offer, Offers
from capneg_workers.providers import Providers
from capneg_workers.registry import Member, Registry


@dataclass(frozen=True)
class Case:
    """It has an `offer` and a `listing`, or else a `refusal`."""

    requester: Party
    provider: Party
    request: Canonical[Request]
    asking: Request
    """The request, with its profile written out."""
    policy: Canonical[Policy]
    holds: Holds
    rules: Rules
    holder: Member | None
    parent: DecisionRecord | None = None
    """The grant that is being delegated or, if the rules have an errand, exchanged."""
    offer: Offer | None = None
    listing: Listing | None = None
    refusal: Verdict | None = None

    @property
    def delegated(self) -> DecisionRecord | None:
        return None if self.rules.errand else self.parent


def negotiation_id(message: Negotiate, request_digest: str) -> str:
    """The same for every retry on every worker, and out of reach of any other agent."""
    parts = [message.agent, message.provider, request_digest, message.key, message.started]
    parts += [message.parent, message.delegate] if message.parent and message.delegate else []
    parts += ["exchange", message.exchanges, message.skill or ""] if message.exchanges else []
    return hashlib.sha256(encode(parts)).hexdigest()[:32]


@dataclass(frozen=True)
class Cases:
    registry: Registry
    documents: DocumentReader
    providers: Providers
    offers: Offers
    approvals: Approvals
    ledger: Ledger
    locator: Locator

    async def of_message(self, message: Negotiate, sender: Member) -> Case:
        provider = agent_name(message.provider, "provider")
        if message.renews:
            await self._check_renewable(message.renews, sender.name, provider)
        if message.parent is None:
            request = await self.documents.read(message.request, Request, sender.name)
            if message.exchanges is None:
                return await self.open(request, sender, provider)
            served = await self._exchangeable(message.exchanges, sender.name)
            skill = skill_served(served, message.skill)
            return await self.open(request, sender, provider, served, skill)
        name = agent_name(message.delegate, "delegate")
        request = await self.documents.read(message.request, Request, name)
        parent = await self._delegable(message.parent, sender.name, provider)
        return await self.open(request, await self.registry.member(name), provider, parent)

    async def open(
        self,
        request: Canonical[Request],
        holder: Member | None,
        provider_name: str,
        parent: DecisionRecord | None = None,
        skill: str | None = None,
    ) -> Case:
        member = await self.registry.member(provider_name)
        policy, holds = await self.registry.policy(), await self.registry.holds()
        requester = Party(request.value.agent, holder.labels if holder else {})
        provider = Party(provider_name, member.labels if member else {})
        asking = engine.expand(request.value, policy.value, "request")
        errand = await errand_of(skill, parent.lineage if parent else (), self.registry)
        if parent and parent.decision.agreed and not errand:
            asking = engine.inheriting(asking, parent.decision.agreed)
            request = canonical(asking)
        rules = Rules(policy.value, requester, provider, errand=errand)
        case = Case(requester, provider, request, asking, policy, holds, rules, holder, parent)
        # Policy first: a requester that it turns away must not learn whether the provider exists.
        if refusal := await self._refusal(case):
            return replace(case, refusal=refusal)
        offer, listing = await self.providers.standing_offer(provider_name, member, policy)
        rules = await self.approvals.heeded(rules, offer.descriptor)
        return replace(case, offer=offer, listing=listing, rules=rules)

    async def is_current(self, case: Case) -> bool:
        """If so, a change that this worker has not seen is younger than a lease."""
        listing = await self.offers.listing(case.provider.name)
        return (
            (await self.registry.policy()).digest == case.policy.digest
            and await self.registry.holds() == case.holds
            and bool(listing and case.listing)
            and (listing and listing.roster.offered)
            == (case.listing and case.listing.roster.offered)
            and case.offer is not None
            and (await self.approvals.heeded(case.rules, case.offer.descriptor)).unapproved
            <= case.rules.unapproved
        )

    async def _refusal(self, case: Case) -> Verdict | None:
        name, parent = case.requester.name, case.delegated
        hold = case.holds.on(name, case.provider.name)
        if hold and (hold.agent, hold.provider, parent) == (name, None, None):
            message, fix = f"it is suspended: {hold.reason}", "ask the operator to lift it"
            reason = Reason("suspended", message, fix, ("policy",), public=True)
            return engine.refusal(f"requester:{name}", reason)
        if parent:
            depth = await depth_allowed(parent.lineage, case.provider, case.policy, self.registry)
            if len(parent.lineage) > depth:
                message = f"it would be at depth {len(parent.lineage)}, and policy allows {depth}"
                fix = "raise max_delegation_depth for each agent that the grant has passed through"
                reason = Reason("too_deep", message, fix, ("policy",), public=True)
                return engine.refusal("delegation", reason)
        hidden = None
        hold = hold or block_on_callers(case.holds, case.rules.errand, case.provider.name)
        if hold:
            state = f"blocked from {hold.provider}" if hold.provider else "suspended"
            fix = f"capneg lift {hold.agent} {hold.provider or ''}".strip()
            hidden = Reason("on_hold", f"{hold.agent} is {state}: {hold.reason}", fix, ("policy",))
        elif case.holder is None:
            hidden = Reason("not_allowed", f"{name} is not enrolled", "enrol it", ("policy",))
        if hidden or not case.rules.admit_pair:
            return engine.refuse_pair(case.asking, case.rules, hidden)
        return None

    async def _delegable(self, grant_id: str, sender: str, provider: str) -> DecisionRecord:
        parent = await self.locator.find(grant_id, (sender, provider))
        if parent is None or (parent.requester, parent.provider) != (sender, provider):
            raise Denied(f"{sender} holds no live grant with the id {grant_id}", code="not_holder")
        if parent.skill:
            problem = "a grant from an exchange is for the serving agent alone"
            raise Denied(problem, code="not_delegable")
        return await self._live(parent)

    async def _exchangeable(self, grant_id: str, sender: str) -> DecisionRecord:
        parent = await self.locator.find(grant_id, (ANY, sender))
        if parent is None or parent.provider != sender:
            problem = f"{sender} provides no live grant with the id {grant_id}"
            raise Denied(problem, code="wrong_provider")
        if any(each.holder == sender for each in parent.lineage):
            raise Denied(f"{sender} cannot be its own caller", code="own_grant")
        return await self._live(parent)

    async def _live(self, parent: DecisionRecord) -> DecisionRecord:
        if not parent.is_live(now_millis() // 1000):
            raise Denied("the grant has expired", code="expired")
        if revocation := await self.ledger.revocation_over(parent):
            raise Denied(f"the grant is revoked: {revocation.reason}", code="revoked")
        if (await self.registry.holds()).on(parent.requester, parent.provider):
            raise Denied("the grant is being revoked", code="revoked")
        return parent

    async def _check_renewable(self, grant_id: str, sender: str, provider: str) -> None:
        """So that a lease ends on an order even if it has not heard of it yet."""
        record = await self.locator.find(grant_id, (sender, provider))
        if record and (record.requester, record.provider) == (sender, provider):
            revocation = await self.ledger.revocation_over(record)
            if revocation and revocation.cause in ORDERED:
                raise Denied(f"the grant is revoked: {revocation.reason}", code="revoked")
