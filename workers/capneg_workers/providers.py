"""Replicas join their provider's roster, stay on it by heartbeats, and leave it or fall silent."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

from capneg._clock import now_millis
from capneg.engine import expand
from capneg_schemas.canonical import Canonical
from capneg_schemas.documents import Descriptor
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.messages import Advertise, Heartbeat, Withdraw, presence_seconds
from capneg_schemas.policy import Policy
from capneg_schemas.records import Advertisement
from capneg_schemas.replies import Standing
from capneg_workers.approvals import Approvals
from capneg_workers.audit import AuditWriter
from capneg_workers.directory import Directory, index_mark
from capneg_workers.documents import DocumentReader
from capneg_workers.heartbeat_monitor import HeartbeatMonitor
from capneg_workers.offers import MAX_REPLICAS, Listing, NoOffer, Offer, Offers, Replicas
from capneg_workers.presence import Presence, Signs
from capneg_workers.registry import Member, Registry
from capneg_workers.silences import Silences

_FIELDS: Final = ("heard", "frame", "indexed")


@dataclass(frozen=True)
class Providers:
    registry: Registry
    documents: DocumentReader
    audit: AuditWriter
    offers: Offers
    approvals: Approvals
    presence: Presence
    monitor: HeartbeatMonitor
    directory: Directory
    silences: Silences

    async def advertise(self, message: Advertise, frame: bytes) -> Standing:
        descriptor = await self.documents.read(message.descriptor, Descriptor, message.agent)
        policy = await self.registry.policy()
        # So that the provider hears of a profile that does not fit, and not its requesters.
        offer = expand(descriptor.value, policy.value, "descriptor")
        signs = await self.presence.signs(message.agent)
        await self.audit.keep("descriptor", descriptor)
        await self._trust_first(offer, policy)
        lifetime = presence_seconds(descriptor.value)
        mine = Advertisement(
            message.generation, descriptor.digest, lifetime, message.answers, message.approves
        )
        is_late = not await self.presence.take_in_order(message)
        before = await self.offers.read_listing(message.agent) if signs.fields else None
        overdue = _overdue(before.roster.replicas if before else {}, signs)
        silent = await self.monitor.silent(message.agent, overdue)

        def joined(replicas: Replicas) -> Replicas:
            held = replicas.get(message.replica)
            others = _without(replicas, silent)
            is_behind = held is not None and held.generation >= mine.generation
            if is_behind or (is_late and not held):
                return replicas
            if len(others) >= MAX_REPLICAS and held is None:
                problem = f"{message.agent} has {MAX_REPLICAS} replicas, and can have no more"
                raise InvalidInput(problem, code="too_large")
            return others | {message.replica: mine}

        listing = await self.offers.edit(message.agent, joined)
        if listing.roster.replicas.get(message.replica) == mine:
            await self._hear(message, frame, listing, signs)
            if message.answers or message.approves:
                await self.silences.end(message.agent)
        return _standing(listing, message.replica)

    async def heartbeat(self, message: Heartbeat, frame: bytes) -> Standing:
        name, mine = message.agent, Standing(message.generation, message.digest)
        signs = await self.presence.signs(name)
        listing = await self._listing(name, signs)
        if _standing(listing, message.replica) != mine:
            listing = await self.offers.listing(name, fresh=True)
        if listing is None or _standing(listing, message.replica) != mine:
            return _standing(listing, message.replica)
        replicas = listing.roster.replicas
        if len(replicas) > 1:
            overdue = _overdue(replicas, signs)
            if message.replica in overdue:
                # Whatever kept it from being heard may hold for the others: their time starts anew.
                signs = Signs({})
            elif silent := await self.monitor.silent(name, overdue):
                listing = await self._drop(name, silent)
        await self._hear(message, frame, listing, signs)
        return mine

    async def withdraw(self, message: Withdraw) -> Standing:
        listing = await self.offers.listing(message.agent, fresh=True)
        if listing and _standing(listing, message.replica) == Standing(
            message.generation, message.digest
        ):
            leaving = {message.replica: listing.roster.replicas[message.replica]}
            listing = await self._drop(message.agent, leaving)
            await self.presence.note(message.agent, listing.revision, _forgotten(leaving))
        await self.presence.take_in_order(message)
        return _standing(listing, message.replica)

    async def standing_offer(
        self, name: str, provider: Member | None, policy: Canonical[Policy], signs: Signs | None
    ) -> tuple[Offer, Listing]:
        """Raises Unavailable if the provider is absent."""
        signs = signs or await self.presence.signs(name)
        listing = await self._listing(name, signs) if provider and signs.fields else None
        try:
            if not (
                provider
                and listing
                and self.presence.is_present(provider, listing.roster, signs, now_millis())
            ):
                raise NoOffer("is not advertising: it is down, or the name is wrong")
            return await self.offers.offer(listing.roster.offered, policy), listing
        except NoOffer as cause:
            raise Unavailable(f"{name} {cause}", code="provider_absent") from None

    async def _trust_first(self, offer: Descriptor, policy: Canonical[Policy]) -> None:
        if await self.approvals.knows(offer.agent):
            return
        # A store from before approvals were kept has an earlier offer, and that one is the first.
        if listing := await self.offers.listing(offer.agent, fresh=True):
            with contextlib.suppress(NoOffer):
                offer = (await self.offers.offer(listing.roster.offered, policy)).descriptor
        await self.approvals.of(offer)

    async def _listing(self, name: str, signs: Signs) -> Listing | None:
        listing = await self.offers.listing(name)
        if listing and listing.revision < signs.revision:
            return await self.offers.listing(name, fresh=True)
        return listing

    async def _drop(self, name: str, gone: Replicas) -> Listing:
        return await self.offers.edit(name, lambda replicas: _without(replicas, gone))

    async def _hear(
        self, message: Advertise | Heartbeat, frame: bytes, listing: Listing, signs: Signs
    ) -> None:
        now, replica, replicas = now_millis(), message.replica, listing.roster.replicas
        named = {
            field.decode("latin-1").partition(":")[2] for field in signs.fields if b":" in field
        }
        fields = _forgotten(named - replicas.keys())
        fields |= {f"heard:{other}": now for other in replicas if not signs.heard(other)}
        fields |= {f"heard:{replica}": now, f"frame:{replica}": frame}
        if mine := replicas.get(replica):
            policy = await self.registry.policy()
            mark = index_mark(mine.digest, policy.digest, now)
            if signs.get(f"indexed:{replica}") != mark:
                with contextlib.suppress(NoOffer):
                    offer = await self.offers.offer([mine.digest], policy)
                    await self.audit.keep("descriptor", offer.stated)
                    await self.directory.enter(offer.descriptor)
                fields[f"indexed:{replica}"] = mark
        await self.presence.note(message.agent, listing.revision, fields)


def _overdue(replicas: Replicas, signs: Signs) -> Replicas:
    """Those that Redis says have been silent. Only the monitor can confirm it."""
    now = now_millis()
    return {
        replica: held
        for replica, held in replicas.items()
        if now - (signs.heard(replica) or now) > held.lifetime * 1000
    }


def _without(replicas: Replicas, gone: Replicas) -> Replicas:
    """A replica that has advertised again meanwhile stays."""
    return {replica: held for replica, held in replicas.items() if gone.get(replica) != held}


def _forgotten(replicas: Iterable[str]) -> dict[str, bytes | int]:
    return {f"{field}:{replica}": b"" for replica in replicas for field in _FIELDS}


def _standing(listing: Listing | None, replica: str) -> Standing:
    held = listing.roster.replicas.get(replica) if listing else None
    return Standing(held.generation, held.digest) if held else Standing(0, "")
