"""Gather all that one negotiation is decided on, and turn away what needs no deciding."""

import hashlib
from dataclasses import dataclass

from msgspec import Raw, Struct
from msgspec.structs import replace

from capneg._clock import now_millis
from capneg.engine import Errand, Party, Rules, Verdict, expand
from capneg_schemas.canonical import Canonical, encode
from capneg_schemas.documents import Request
from capneg_schemas.errors import Denied, InvalidInput
from capneg_schemas.events import ORDERED
from capneg_schemas.fields import agent_name
from capneg_schemas.messages import Negotiate
from capneg_schemas.policy import Policy
from capneg_schemas.records import DecisionRecord, Hold, Holds
from capneg_workers import reasoning
from capneg_workers.approvals import Approvals
from capneg_workers.delegation import holders_of
from capneg_workers.documents import DocumentReader
from capneg_workers.exchange import block_on_callers, skill_served
from capneg_workers.ledger import ANY, Ledger
from capneg_workers.locator import Locator
from capneg_workers.offers import Listing, Offer, Offers
from capneg_workers.pairs import Pair, Pairs
from capneg_workers.presence import Signs
from capneg_workers.providers import Providers
from capneg_workers.registry import Member, Registry


class Case(Struct, frozen=True):
    """It has an `offer` and a `listing`, or else a `refusal`, whose listing is for the audit."""

    requester: Party
    provider: Party
    request: Canonical[Request]
    asking: Request
    """The request, with its profile written out."""
    policy: Canonical[Policy]
    holds: Holds
    rules: Rules
    holder: Member | None
    sent: Canonical[Request]
    """The request, before it inherits from a parent grant or from callers."""
    hold: Hold | None
    """The one that stands in its way."""
    forebears: tuple[Party, ...]
    """All who have held the parent."""
    parent: DecisionRecord | None = None
    """The grant that is being delegated or, if the rules have an errand, exchanged."""
    offer: Offer | None = None
    listing: Listing | None = None
    refusal: Verdict | None = None

    @property
    def delegated(self) -> DecisionRecord | None:
        return None if self.rules.errand else self.parent

    @property
    def asker(self) -> str:
        return self.delegated.requester if self.delegated else self.requester.name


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
    pairs: Pairs

    async def direct(self, message: Negotiate, pair: Pair, signs: Signs | None) -> Case:
        """A request in the sender's own right."""
        if message.renews:
            await self._check_renewable(message.renews, message.agent, message.provider)
        request = await self.documents.read(message.request, Request, message.agent)
        return await self.open(request, pair, signs=signs)

    async def like(self, case: Case, message: Negotiate) -> Case:
        """Another request between the parties of a direct case that has an offer."""
        sent = await self.documents.read(message.request, Request, message.agent)
        request, asking = reasoning.written_out(sent, case.policy.value, None)
        return replace(case, request=request, asking=asking, sent=sent)

    async def derived(self, message: Negotiate, sender: Member) -> Case:
        """A delegation or an exchange."""
        provider = message.provider
        if message.renews:
            await self._check_renewable(message.renews, sender.name, provider)
        if message.parent is None:
            request = await self.documents.read(message.request, Request, sender.name)
            served = await self._exchangeable(message.exchanges or "", sender.name)
            skill = skill_served(served, message.skill)
            pair = await self.pairs.of(sender.name, sender, provider)
            merged = await self._with_callers_forbids(request, served, pair.policy.value)
            return replace(await self.open(merged, pair, served, skill), sent=request)
        name = agent_name(message.delegate, "delegate")
        request = await self.documents.read(message.request, Request, name, sender.name)
        parent = await self._delegable(message.parent, sender.name, provider)
        pair = await self.pairs.of(name, await self.registry.member(name), provider)
        return await self.open(request, pair, parent)

    async def open(
        self,
        sent: Canonical[Request],
        pair: Pair,
        parent: DecisionRecord | None = None,
        skill: str | None = None,
        signs: Signs | None = None,
    ) -> Case:
        """`signs` are the provider's, if Redis has been asked already."""
        requester, provider, policy, holds = pair.requester, pair.provider, pair.policy, pair.holds
        forebears = await holders_of(parent.lineage, self.registry) if parent else ()
        errand = None if skill is None else Errand(skill, forebears)
        delegated = parent.as_parent if parent and not errand else None
        request, asking = reasoning.written_out(sent, policy.value, delegated)
        rules = Rules(policy.value, requester, provider, errand=errand) if errand else pair.rules
        hold = holds.on(requester.name, provider.name)
        hold = hold or block_on_callers(holds, errand, provider.name)
        # Policy first: a requester that it turns away must not learn whether the provider exists.
        delegators, is_enrolled = () if errand else forebears, pair.holder is not None
        refusal = reasoning.turned_away(
            asking, rules, provider, hold=hold, delegators=delegators, is_enrolled=is_enrolled
        )
        if refusal:
            offer, listing = None, await self.offers.listing(provider.name)
        else:
            standing = self.providers.standing_offer(provider.name, pair.member, policy, signs)
            offer, listing = await standing
            rules = await self.approvals.heeded(rules, offer.descriptor)
        return Case(
            requester=requester,
            provider=provider,
            request=request,
            asking=asking,
            policy=policy,
            holds=holds,
            rules=rules,
            holder=pair.holder,
            sent=sent,
            hold=hold,
            forebears=forebears,
            parent=parent,
            offer=offer,
            listing=listing,
            refusal=refusal,
        )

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

    async def _with_callers_forbids(
        self, request: Canonical[Request], served: DecisionRecord, policy: Policy
    ) -> Canonical[Request]:
        """They are read from the callers' requests, as a grant of skills alone has no paths."""
        records = [served]
        for each in served.ancestors:
            record = await self.locator.find(each.grant_id, (each.holder, served.provider))
            if record is None:
                raise Denied("a grant that it was delegated from has expired", code="expired")
            records.append(record)
        forbid = dict.fromkeys(own := request.value.forbid)
        for record in records:
            asked = await self.documents.read(record.request, Request, record.requester)
            forbid |= dict.fromkeys(expand(asked.value, policy, "the caller's request").forbid)
        if forbid.keys() == set(own):
            return request
        merged = Raw(encode(replace(request.value, forbid=tuple(forbid))))
        try:
            # Read back as a replay will read it, so that it meets the limits of a document.
            return await self.documents.read(merged, Request, request.value.agent)
        except InvalidInput:
            problem = (
                "with the forbids of its callers, the request is larger than a document may be; "
                "use fewer and wider patterns, here or in the caller's request"
            )
            raise InvalidInput(
                problem, source="request", field="forbid", code="too_large"
            ) from None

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
