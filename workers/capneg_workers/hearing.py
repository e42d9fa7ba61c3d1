"""From a requester's message to a ruling: its allowances first, and only then its request."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from capneg_schemas.fields import agent_name
from capneg_schemas.messages import Negotiate
from capneg_schemas.names import is_agent_name
from capneg_schemas.replies import Proposed
from capneg_workers.cases import Case, Cases, negotiation_id
from capneg_workers.judging import Ruling
from capneg_workers.limiter import Limiter
from capneg_workers.mediator import Mediator
from capneg_workers.precedents import Precedent, Precedents, parties_to
from capneg_workers.presence import Presence
from capneg_workers.registry import Member
from capneg_workers.telemetry import Telemetry


class Heard(Struct, frozen=True):
    """`began` is from before anything that it rests on was read."""

    id: str
    case: Case
    ruling: Ruling | Proposed
    began: float
    is_precedent: bool = False


@dataclass(frozen=True)
class Hearing:
    limiter: Limiter
    presence: Presence
    cases: Cases
    mediator: Mediator
    precedents: Precedents
    telemetry: Telemetry

    async def hear(
        self, message: Negotiate, sender: Member, meanwhile: Callable[[Heard], object] | None
    ) -> Heard:
        """`meanwhile` is given the likely result while Redis is asked, if there is a precedent."""
        began = time.monotonic()
        if message.parent or message.exchanges or not is_agent_name(message.provider):
            return await self._derived(message, sender, began)
        parties = parties_to(message, sender)
        if parties and (precedent := self.precedents.find(parties)):
            if heard := await self._follow(precedent, message, meanwhile):
                return heard
            pair = await self.cases.pairs.of(sender.name, sender, message.provider)
            return await self._rule(message, await self.cases.direct(message, pair, None), began)

        pair = await self.cases.pairs.of(sender.name, sender, message.provider)
        admitted = pair.provider if pair.is_admitted else None
        size = len(message.request)
        charge = self.limiter.charge(pair.policy, sender, size=size, provider=admitted)
        # In one trip to Redis.
        asked = self.presence.ask(message.provider) if admitted else None
        await self.limiter.spend(charge)
        signs = await self.presence.signs(message.provider, asked) if asked else None
        case = await self.cases.direct(message, pair, signs)
        if parties and signs and case.offer:
            self.precedents.keep(parties, Precedent(case, charge, signs, began))
        return await self._rule(message, case, began)

    async def _follow(
        self, precedent: Precedent, message: Negotiate, meanwhile: Callable[[Heard], object] | None
    ) -> Heard | None:
        """None, with the allowances spent, if the provider has been heard from since."""
        asked, begun = self.presence.ask(message.provider), precedent.charge.begin()
        request, likely = bytes(message.request), None
        if ruled := precedent.rulings.get(request):
            id_ = negotiation_id(message, ruled[0].request.digest)
            likely = Heard(id_, *ruled, precedent.began, is_precedent=True)
            if meanwhile:
                await asyncio.sleep(0)
                meanwhile(likely)
        await self.limiter.spend(precedent.charge, begun)
        if await self.presence.signs(message.provider, asked) != precedent.signs:
            return None
        if likely:
            self.telemetry.count_lookup(hit=True)
            return likely
        case = await self.cases.like(precedent.case, message)
        heard = await self._rule(message, case, precedent.began)
        if isinstance(heard.ruling, Ruling) and heard.ruling.is_repeatable:
            precedent.rulings[request] = case, heard.ruling
        return heard

    async def _derived(self, message: Negotiate, sender: Member, began: float) -> Heard:
        """Whether the pair is admitted shows only once the other grant has been found."""
        limiter, policy = self.limiter, await self.cases.registry.policy()
        await limiter.spend(limiter.charge(policy, sender, size=len(message.request)))
        agent_name(message.provider, "provider")
        case = await self.cases.derived(message, sender)
        if case.refusal is None:
            await limiter.spend(limiter.charge(case.policy, sender, provider=case.provider))
        return await self._rule(message, case, began)

    async def _rule(self, message: Negotiate, case: Case, began: float) -> Heard:
        id_ = negotiation_id(message, case.request.digest)
        return Heard(id_, case, await self.mediator.hear_requester(message, case, id_), began)
