"""Load everything that a negotiation is decided on.

A request is made in the sender's own right, or rests on a parent grant. In a delegation, the sender
holds the parent and asks for a part of it on behalf of a delegate. In an exchange, the sender
provides the parent, and asks a tool server for what it needs to serve the parent's holder.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Raw, Struct
from msgspec.structs import replace

from capneg._clock import now_millis
from capneg.engine import ExchangeContext, Party, Rules, Verdict, expand
from capneg_schemas.decision import Verified
from capneg_schemas.documents import Policy, Request, agent_name
from capneg_schemas.encoding import Canonical, canonical, encode
from capneg_schemas.errors import Denied, InvalidInput, Unavailable
from capneg_schemas.instances import checked_address
from capneg_schemas.records import ORDERED, Ancestor, DecisionRecord, Hold, Holds, StandingOffer
from capneg_schemas.wire import Negotiate
from capneg_workers.services import verdicts
from capneg_workers.services.documents import DocumentReader
from capneg_workers.store.cache import GrantIndex
from capneg_workers.store.grants import Ledger
from capneg_workers.store.offers import Approvals, NoOffer, Offers, ResolvedOffer, VersionedRoster
from capneg_workers.store.presence import Presence
from capneg_workers.store.probes import Probes
from capneg_workers.store.records import ANY
from capneg_workers.store.registry import Member, Registry


class RequestContext(Struct, frozen=True, kw_only=True):
    requester: Party
    provider: Party
    holder: Member | None
    """The requester's enrolment, whose key the grant is bound to. A delegate may have none."""
    sent: Canonical[Request]
    """The request as it came."""
    request: Canonical[Request]
    """The request for the audit record, with what it inherits from a parent or from callers."""
    expanded: Request
    """The request for the engine, with its profile expanded."""
    policy: Canonical[Policy]
    epoch: int
    holds: Holds
    hold: Hold | None
    """The hold that refuses this request."""
    rules: Rules
    parent: DecisionRecord | None
    ancestors: tuple[Party, ...]
    """The holders of the parent and of the grants that it was delegated from."""
    refusal: Verdict | None
    """Set if the policy or a hold refuses the request whatever the offer."""
    listing: VersionedRoster | None
    offer: ResolvedOffer | None = None
    """Set by `ContextLoader.with_offer`."""
    standing: StandingOffer | None = None
    """Set if no replica is present, and so this is the offer."""

    @property
    def delegated(self) -> DecisionRecord | None:
        """The parent, in a delegation."""
        return None if self.rules.exchange_context else self.parent

    @property
    def sender(self) -> str:
        return self.delegated.requester if self.delegated else self.requester.name


@dataclass(frozen=True)
class ContextLoader:
    registry: Registry
    documents: DocumentReader
    offers: Offers
    approvals: Approvals
    presence: Presence
    ledger: Ledger
    grant_index: GrantIndex
    probes: Probes

    async def load(self, message: Negotiate, sender: Member) -> RequestContext:
        """All but the offer: a requester that policy refuses must not learn whether the provider
        is there. Raises InvalidInput for a bad request, and Denied for a bad parent."""
        provider = agent_name(message.provider, "provider")
        if message.renews:
            await self._check_renewable(message.renews, sender, provider)
        if message.parent:
            name, instance = checked_address(message.delegate, "delegate")
            sent = await self.documents.read(message.request, Request, name, sender.name)
            parent = await self._delegable(message.parent, sender, provider)
            if await self._passes_on_verification(parent):
                # Or else the delegate would be given endpoints that the parent was spared.
                sent = canonical(replace(sent.value, require_verified=True))
            holder = await self._delegate(name, instance)
            context = await self.build(sent, name, holder, provider, parent)
            if holder is None or holder.key:
                return context
            if context.refusal:
                # Its record has no key, which a replay takes for a delegate that is not enrolled.
                return await self.build(sent, name, None, provider, parent)
            problem = f"{name} has only instances: name one by its address, {name}~ID"
            raise InvalidInput(problem, field="delegate")
        sent = await self.documents.read(message.request, Request, sender.name)
        if message.exchanges:
            parent = await self._exchangeable(message.exchanges, sender)
            skill = _skill_served(parent, message.skill)
            return await self.build(sent, sender.name, sender, provider, parent, skill)
        return await self.build(sent, sender.name, sender, provider)

    async def build(
        self,
        sent: Canonical[Request],
        requester_name: str,
        holder: Member | None,
        provider_name: str,
        parent: DecisionRecord | None = None,
        skill: str | None = None,
    ) -> RequestContext:
        """With a `parent`, it is an exchange if there is a `skill`, and otherwise a delegation."""
        policy, holds = await self.registry.policy(), await self.registry.holds()
        requester = Party(requester_name, holder.labels if holder else {})
        provider = await party_named(provider_name, self.registry)
        ancestors = await holders_of(parent.lineage, self.registry) if parent else ()
        request, exchange_context, delegated = sent, None, None
        if parent and skill is not None:
            exchange_context = ExchangeContext(skill, ancestors)
            request = await self._with_callers_forbids(sent, parent, policy.value)
        elif parent:
            delegated = parent.as_parent
        request, expanded = verdicts.expand_request(request, policy.value, delegated)
        inherited = parent.decision.agreed if parent else None
        rules = Rules(
            policy.value, requester, provider, exchange_context=exchange_context, parent=inherited
        )
        hold = holds.on(requester.name, provider.name)
        hold = hold or block_on_callers(holds, exchange_context, provider.name)
        refusal = verdicts.early_refusal(
            expanded,
            rules,
            provider,
            hold=hold,
            delegators=() if exchange_context else ancestors,
            is_enrolled=holder is not None,
        )
        return RequestContext(
            requester=requester,
            provider=provider,
            holder=holder,
            sent=sent,
            request=request,
            expanded=expanded,
            policy=policy,
            epoch=(await self.registry.epochs()).current,
            holds=holds,
            hold=hold,
            rules=rules,
            parent=parent,
            ancestors=ancestors,
            refusal=refusal,
            # A refusal's record names the offer too, so that another policy can be tested on it.
            listing=await self.offers.listing(provider.name) if refusal else None,
        )

    async def with_offer(self, context: RequestContext) -> RequestContext:
        """Add what the provider offers now. Raises Unavailable if it is absent, and left none."""
        name = context.provider.name
        member, heartbeats = await self.registry.member(name), await self.presence.heartbeats(name)
        listing, standing, now = None, None, now_millis()
        if member:
            listing = await self.offers.listing_since(name, heartbeats.revision)
        try:
            if not (
                member
                and listing
                and (
                    await self.presence.is_present(member, listing.roster, heartbeats, now)
                    or (standing := listing.roster.standing_at(now))
                )
            ):
                raise NoOffer("is not advertising: it is down, or the name is wrong")
            if standing:
                listing = listing._replace(roster=replace(listing.roster, offered=standing.offered))
            offer = await self.offers.offer(listing.roster.offered, context.policy)
        except NoOffer as cause:
            raise Unavailable(f"{name} {cause}", code="provider_absent") from None
        if context.rules.requires_verified(context.expanded):
            verified = await self._verified(context)
            context = replace(context, rules=context.rules.with_verified(verified))
        rules = await self.approvals.applied_to(context.rules, offer.descriptor)
        return replace(context, offer=offer, listing=listing, rules=rules, standing=standing)

    async def is_current(self, context: RequestContext) -> bool:
        """Whether the caches still give all that the decision rested on."""
        listing = await self.offers.listing(context.provider.name)
        if not (listing and context.listing and context.offer):
            return False
        rules = await self.approvals.applied_to(context.rules, context.offer.descriptor)
        return (
            await party_named(context.requester.name, self.registry) == context.requester
            and await party_named(context.provider.name, self.registry) == context.provider
            and (await self.registry.policy()).digest == context.policy.digest
            and (await self.registry.epochs()).current == context.epoch
            and await self.registry.holds() == context.holds
            and listing.roster.offered == context.listing.roster.offered
            and rules.unapproved <= context.rules.unapproved
            and (rules.verified is None or rules.verified == await self._verified(context))
        )

    async def _verified(self, context: RequestContext) -> Verified:
        result = await self.probes.result(context.provider.name, context.policy.value)
        return result.at(now_millis() // 1000)

    async def _passes_on_verification(self, parent: DecisionRecord) -> bool:
        if parent.circumstances and parent.circumstances.verified:
            return True
        holders = await holders_of(parent.lineage, self.registry)
        provider, policy = (
            await party_named(parent.provider, self.registry),
            await self.registry.policy(),
        )
        return verdicts.inherits_verification(
            holders, provider, policy.value, parent.decision.agreed
        )

    async def _delegate(self, name: str, instance: str | None) -> Member | None:
        if instance is None:
            return await self.registry.member(name)
        member = await self.registry.live_instance(name, instance)
        return None if member is None or member.only_provider else member

    async def _delegable(self, grant_id: str, sender: Member, provider: str) -> DecisionRecord:
        parent = await self.grant_index.find(grant_id, (sender.name, provider))
        if parent is None or (parent.address, parent.provider) != (sender.address, provider):
            raise _not_holder(sender, grant_id)
        if parent.skill:
            problem = "a grant from an exchange is for the serving agent alone"
            raise Denied(problem, code="not_delegable")
        return await self.live(parent, sender)

    async def _exchangeable(self, grant_id: str, sender: Member) -> DecisionRecord:
        parent = await self.grant_index.find(grant_id, (ANY, sender.name))
        if parent is None or parent.provider != sender.name:
            problem = f"{sender.name} provides no live grant with the id {grant_id}"
            raise Denied(problem, code="wrong_provider")
        if any(each.holder == sender.name for each in parent.lineage):
            raise Denied(f"{sender.name} cannot be its own caller", code="own_grant")
        holder = parent.instance and await self.registry.instance(parent.requester, parent.instance)
        if holder and holder.only_provider:
            # The provider itself asked for it, perhaps with a token that was meant for another.
            raise Denied("a grant held for a token's bearer cannot be exchanged", code="confined")
        return await self.live(parent, sender)

    async def _with_callers_forbids(
        self, request: Canonical[Request], served: DecisionRecord, policy: Policy
    ) -> Canonical[Request]:
        """The forbids come from the callers' requests, as a grant of skills alone has no paths."""
        records = [served]
        for each in served.ancestors:
            record = await self.grant_index.find(each.grant_id, (each.holder, served.provider))
            if record is None or record.is_damaged:
                raise Denied("a grant that it was delegated from has expired", code="expired")
            records.append(record)
        payer = request.value.agent
        forbid = dict.fromkeys(own := request.value.forbid)
        for record in records:
            asked = await self.documents.read(record.request, Request, record.requester, payer)
            forbid |= dict.fromkeys(expand(asked.value, policy, "the caller's request").forbid)
        if forbid.keys() == set(own):
            return request
        merged = Raw(encode(replace(request.value, forbid=tuple(forbid))))
        try:
            # Read back as a replay will read it, so that it meets the limits of a document.
            return await self.documents.read(merged, Request, payer)
        except InvalidInput:
            problem = (
                "with the forbids of its callers, the request is larger than a document may be; "
                "use fewer and wider patterns, here or in the caller's request"
            )
            raise InvalidInput(
                problem, source="request", field="forbid", code="too_large"
            ) from None

    async def live(self, parent: DecisionRecord, sender: Member) -> DecisionRecord:
        """The record, unless its grant has ended in any way."""
        if parent.is_damaged:
            raise Denied("the broker's store has lost the grant's terms", code="revoked")
        if not parent.is_live(now_millis() // 1000):
            raise Denied("the grant has expired", code="expired")
        if parent.digests.epoch < (await self.registry.epochs()).current:
            raise Denied("the grant is void: the broker's store went back in time", code="revoked")
        if revocation := await self.ledger.revocation_over(parent):
            raise Denied(f"the grant is revoked: {sender.reason_of(revocation)}", code="revoked")
        if (await self.registry.holds()).on(parent.requester, parent.provider):
            raise Denied("the grant is being revoked", code="revoked")
        return parent

    async def _check_renewable(self, grant_id: str, sender: Member, provider: str) -> None:
        """Refuse to renew a grant that someone revoked, even if its lease has not heard yet."""
        record = await self.grant_index.find(grant_id, (sender.name, provider))
        if record and (record.requester, record.provider) == (sender.name, provider):
            if record.address != sender.address:
                raise _not_holder(sender, grant_id)
            revocation = await self.ledger.revocation_over(record)
            if revocation and revocation.cause in ORDERED:
                raise Denied(
                    f"the grant is revoked: {sender.reason_of(revocation)}", code="revoked"
                )


def _not_holder(sender: Member, grant_id: str) -> Denied:
    return Denied(f"{sender.address} holds no live grant with the id {grant_id}", code="not_holder")


async def holders_of(ancestors: Sequence[Ancestor], registry: Registry) -> tuple[Party, ...]:
    return tuple([await party_named(each.holder, registry) for each in ancestors])


def block_on_callers(
    holds: Holds, exchange_context: ExchangeContext | None, provider: str
) -> Hold | None:
    """A caller that is blocked from a tool server must not reach it through another agent.

    A suspended caller needs no check here: it loses its grant, and all that was exchanged for it.
    """
    found = (
        holds.on(caller.name, provider)
        for caller in (exchange_context.callers if exchange_context else ())
    )
    return next((hold for hold in found if hold and hold.provider), None)


async def party_named(name: str, registry: Registry) -> Party:
    member = await registry.member(name)
    return Party(name, member.labels if member else {})


def _skill_served(parent: DecisionRecord, named: str | None) -> str:
    skills = parent.decision.agreed.skills if parent.decision.agreed else ()
    if named is None and len(skills) != 1:
        problem = f"the grant has {len(skills)} skills: name the one that is being served"
        raise InvalidInput(problem if skills else "the grant has no skill to serve", field="skill")
    if named is not None and named not in skills:
        raise Denied(f"the grant does not cover skill {named[:200]!r}", code="not_granted")
    return named or skills[0]
