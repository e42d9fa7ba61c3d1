"""Take in what others have found of a provider's claims: probes' results, and missed calls.

A worker never probes. It only checks who may say what.
"""

from dataclasses import dataclass
from typing import Final

from capneg._clock import now_millis
from capneg.engine import Party
from capneg_schemas.decision import holds
from capneg_schemas.documents import Request, Requirements, is_agent_name
from capneg_schemas.encoding import canonical, plain
from capneg_schemas.errors import Denied, InvalidInput, Unavailable
from capneg_schemas.wire import (
    MAX_PROBE_SECONDS,
    Done,
    Inspect,
    Inspected,
    ListProbed,
    ProbeMessage,
    ProviderPage,
    RecordProbe,
    Reply,
    ReportMiss,
)
from capneg_workers.services.context import ContextLoader
from capneg_workers.services.rate_limits import RateLimiter
from capneg_workers.store.cache import GrantIndex
from capneg_workers.store.misses import MissStore
from capneg_workers.store.presence import DiscoveryIndex
from capneg_workers.store.probes import Probes
from capneg_workers.store.registry import Member, Registry

_PAGE: Final = 1000


@dataclass(frozen=True)
class ProbeHandler:
    rate_limiter: RateLimiter
    registry: Registry
    contexts: ContextLoader
    discovery_index: DiscoveryIndex
    grant_index: GrantIndex
    probes: Probes
    misses: MissStore

    async def serve(self, message: ProbeMessage, sender: Member, frame: bytes) -> Reply:
        await self.rate_limiter.charge_sender(sender, len(frame))
        match message:
            case ListProbed():
                return await self._list(message, sender)
            case Inspect():
                return await self._inspect(message, sender)
            case RecordProbe():
                return await self._record(message, frame)
            case ReportMiss():
                return await self._report(message)

    async def _list(self, message: ListProbed, sender: Member) -> ProviderPage:
        policy, party = (await self.registry.policy()).value, Party(sender.name, sender.labels)
        matches = (rule.match for rule in policy.rules if rule.may_probe)
        if not any(party.fits(each.requester, each.requester_labels) for each in matches):
            raise _not_a_prober(sender.name, "any provider")
        page: list[str] = []
        for name in sorted(await self.discovery_index.candidates(Requirements())):
            if len(page) == _PAGE:
                break
            is_next = name > message.after and is_agent_name(name)
            if is_next and await self.probes.may_probe(sender.name, name, policy):
                page.append(name)
        return ProviderPage(tuple(page))

    async def _inspect(self, message: Inspect, sender: Member) -> Inspected:
        await self._check_prober(message)
        nothing = canonical(Request(sender.name))
        context = await self.contexts.build(nothing, sender.name, sender, message.provider)
        try:
            context = await self.contexts.with_offer(context)
        except Unavailable as error:
            # That is an answer, and the prober should not wait for it to change.
            if error.code != "provider_absent":
                raise
        if context.offer and context.listing and context.listing.roster.replicas:
            return Inspected(plain(context.offer.descriptor))
        return Inspected(None)

    async def _record(self, message: RecordProbe, frame: bytes) -> Done:
        await self._check_prober(message)
        if not 0 <= message.verified.expires_at <= message.sent // 1000 + MAX_PROBE_SECONDS:
            problem = f"must be within {MAX_PROBE_SECONDS // 86400} days from now"
            raise InvalidInput(problem, field="verified.expires_at")
        await self.probes.record(message, frame)
        return Done()

    async def _check_prober(self, message: Inspect | RecordProbe) -> None:
        policy = (await self.registry.policy()).value
        if not await self.probes.may_probe(message.agent, message.provider, policy):
            raise _not_a_prober(message.agent, message.provider)

    async def _report(self, message: ReportMiss) -> Done:
        pair = message.agent, message.provider
        record = await self.grant_index.find(message.grant_id, pair)
        if record is None or (record.requester, record.provider) != pair:
            problem = f"{message.agent} holds no live grant with the id {message.grant_id}"
            raise Denied(problem, code="not_holder")
        agreed = (await self.contexts.live(record)).decision.agreed
        kind, _, name = message.item.partition(":")
        if not (agreed and holds(agreed, kind, name)):
            raise Denied(f"the grant does not cover {kind} {name[:200]!r}", code="not_granted")
        # In an exchange the ancestors are callers, and an agent must not gain a vote with each.
        is_delegated = record.ancestors and not record.skill
        root = record.ancestors[0].holder if is_delegated else record.requester
        await self.misses.add(record.provider, record.requester, root, now_millis() // 1000)
        return Done()


def _not_a_prober(name: str, provider: str) -> Denied:
    """The same whether or not the provider exists."""
    problem = (
        f"{name} may not probe {provider}: that takes a rule with `may_probe: true` that matches "
        "two different enrolled agents, and no hold on either"
    )
    return Denied(problem, code="not_prober")
