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
from capneg_workers.services.context import ContextLoader, RequestContext
from capneg_workers.services.notifier import Notifier
from capneg_workers.services.rate_limits import RateLimiter
from capneg_workers.store.cache import GrantIndex
from capneg_workers.store.misses import MissStore
from capneg_workers.store.presence import DiscoveryIndex
from capneg_workers.store.probes import Probes
from capneg_workers.store.registry import Member, Registry
from capneg_workers.store.standing import StandingIndex, WakeEvents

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
    standing_index: StandingIndex
    wakes: WakeEvents
    notifier: Notifier

    async def serve(self, message: ProbeMessage, sender: Member, frame: bytes) -> Reply:
        await self.rate_limiter.charge_sender(sender, len(frame))
        match message:
            case ListProbed():
                return await self._list(message, sender)
            case Inspect():
                return await self._inspect(message, sender)
            case RecordProbe():
                return await self._record(message, sender, frame)
            case ReportMiss():
                return await self._report(message, sender)

    async def _list(self, message: ListProbed, sender: Member) -> ProviderPage:
        policy, party = (await self.registry.policy()).value, Party(sender.name, sender.labels)
        matches = (rule.match for rule in policy.rules if rule.may_probe)
        if not any(party.fits(each.requester, each.requester_labels) for each in matches):
            raise _not_a_prober(sender.name, "any provider")
        await self.standing_index.refresh()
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
        context = await self._context(sender, message.provider)
        if context.offer is None:
            return Inspected(None)
        last = await self.probes.result(message.provider, context.policy.value, fresh=True)
        return Inspected(
            plain(context.offer.descriptor),
            away=context.standing is not None,
            results=last.results,
            failed_until=last.failed_until,
            probed_until=last.probed_until,
            probed=last.probed,
            is_own=last.is_by(sender),
        )

    async def _context(self, sender: Member, provider: str) -> RequestContext:
        """It has no offer if the provider has none."""
        nothing = canonical(Request(sender.name))
        context = await self.contexts.build(nothing, sender.name, sender, provider)
        try:
            return await self.contexts.with_offer(context)
        except Unavailable as error:
            # That is an answer, and the sender should not wait for it to change.
            if error.code != "provider_absent":
                raise
        return context

    async def _record(self, message: RecordProbe, sender: Member, frame: bytes) -> Done:
        await self._check_prober(message)
        ends = {
            "verified.expires_at": message.verified.expires_at,
            "failed_until": message.failed_until,
            "probed_until": message.probed_until,
        } | {f"kept[{n}].expires_at": each.expires_at for n, each in enumerate(message.kept)}
        for field, end in ends.items():
            if not 0 <= end <= message.sent // 1000 + MAX_PROBE_SECONDS:
                problem = f"must be within {MAX_PROBE_SECONDS // 86400} days from now"
                raise InvalidInput(problem, field=field)
        await self.probes.record(message, frame, sender)
        return Done()

    async def _check_prober(self, message: Inspect | RecordProbe) -> None:
        policy = (await self.registry.policy()).value
        if not await self.probes.may_probe(message.agent, message.provider, policy):
            raise _not_a_prober(message.agent, message.provider)

    async def _report(self, message: ReportMiss, sender: Member) -> Done:
        pair = message.agent, message.provider
        record = await self.grant_index.find(message.grant_id, pair)
        if record is None or (record.address, record.provider) != (sender.address, pair[1]):
            problem = f"{sender.address} holds no live grant with the id {message.grant_id}"
            raise Denied(problem, code="not_holder")
        agreed = (await self.contexts.live(record, sender)).decision.agreed
        if message.cause != "not_served":
            standing = (await self._context(sender, record.provider)).standing
            if standing and await self.wakes.add(*pair, standing):
                await self.notifier.notify("bell.decision", record.provider)
            if standing or message.cause == "waiting":
                return Done()
        kind, _, name = (message.item or "").partition(":")
        if not (agreed and holds(agreed, kind, name)):
            raise Denied(f"the grant does not cover {kind} {name[:200]!r}", code="not_granted")
        # In an exchange the ancestors are callers, and an agent must not gain a vote with each.
        is_delegated = record.ancestors and not record.skill
        root = record.ancestors[0].holder if is_delegated else record.requester
        now, is_outage = now_millis() // 1000, message.cause == "unreachable"
        await self.misses.add(record.provider, record.requester, root, now, is_outage=is_outage)
        return Done()


def _not_a_prober(name: str, provider: str) -> Denied:
    """The same whether or not the provider exists."""
    problem = (
        f"{name} may not probe {provider}: that takes a rule with `may_probe: true` that matches "
        "two different enrolled agents, and no hold on either"
    )
    return Denied(problem, code="not_prober")
