"""Replicas join their provider's roster, stay on it by heartbeats, and leave it or fall silent."""

import asyncio
import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final
from weakref import WeakValueDictionary

from msgspec.structs import replace

from capneg._clock import now_millis
from capneg.engine import definitions_in, expand, meet
from capneg_schemas.documents import Descriptor, Policy
from capneg_schemas.encoding import Canonical
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.records import Advertisement, Roster
from capneg_schemas.wire import (
    Advertise,
    Heartbeat,
    PresenceMessage,
    Standing,
    Withdraw,
    presence_seconds,
)
from capneg_workers.services.documents import DocumentReader
from capneg_workers.store.accounts import Account, NoRoom
from capneg_workers.store.audit import AuditWriter
from capneg_workers.store.handshakes import ProviderBreaker
from capneg_workers.store.offers import (
    MAX_REPLICAS,
    Approvals,
    NoOffer,
    Offers,
    Replicas,
    VersionedRoster,
)
from capneg_workers.store.presence import (
    DiscoveryIndex,
    Presence,
    PresenceEntry,
    index_mark,
    replica_key,
)
from capneg_workers.store.registry import Member, Registry

_FIELDS: Final = ("heard", "proof", "indexed")

_Fields = dict[str, str | bytes | int]


@dataclass(frozen=True)
class ProviderHandler:
    registry: Registry
    documents: DocumentReader
    audit: AuditWriter
    offers: Offers
    approvals: Approvals
    presence: Presence
    discovery_index: DiscoveryIndex
    provider_breaker: ProviderBreaker
    _turns: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    async def serve(self, message: PresenceMessage, sender: Member) -> Standing:
        if message.instance:
            message = replace(message, replica=replica_key(message.replica, message.instance))
        match message:
            case Heartbeat():
                return await self._heartbeat(message, sender)
            case Advertise():
                return await self._advertise(message, sender)
            case Withdraw():
                return await self._withdraw(message)

    async def is_replica(self, sender: Member) -> bool:
        """Whoever has the agent's enrolled key counts as one. An instance must be advertising."""
        return not sender.instance or await self.offers.is_replica(sender.name, sender.instance.id)

    async def _advertise(self, message: Advertise, sender: Member) -> Standing:
        descriptor = await self.documents.read(message.descriptor, Descriptor, message.agent)
        policy = await self.registry.policy()
        # Here, so that a profile that does not fit is the provider's error, not its requesters'.
        offer = expand(descriptor.value, policy.value, "descriptor")
        entry = await self.presence.entry(message.agent)
        before = await self.offers.read_listing(message.agent) if entry.fields else None
        no_room = None
        try:
            await self._keep(descriptor, before)
        except NoRoom as refusal:
            if not await self._takes_away(offer, policy):
                raise
            no_room = await self._keep_narrower(descriptor, refusal)
        await self._update_approvals(offer, policy)
        lifetime = presence_seconds(descriptor.value)
        mine = Advertisement(
            message.generation,
            descriptor.digest,
            lifetime,
            message.answers,
            message.approves,
            descriptor.value.standing or 0,
            message.instance,
        )
        try:
            is_late = not await self.presence.take_in_order(message)
        except NoRoom:
            if not await self._takes_away(offer, policy):
                raise
            is_late = True  # A replica that is listed is still replaced.

        def joined(roster: Roster) -> Replicas:
            replicas, held = roster.replicas, roster.replicas.get(message.replica)
            others = _without_silent(roster, entry, message.replica)
            is_behind = held is not None and held.generation >= mine.generation
            if is_behind or (is_late and not held):
                return replicas
            if len(others) >= MAX_REPLICAS and held is None:
                problem = f"{message.agent} has {MAX_REPLICAS} replicas, and can have no more"
                raise InvalidInput(problem, code="too_large")
            return others | {message.replica: mine}

        listing = await self.offers.edit(message.agent, joined)
        if no_room:
            raise no_room
        if listing.roster.replicas.get(message.replica) == mine:
            now, replica = now_millis(), message.replica
            listing = await self.offers.note_heard(message.agent, replica, listing)
            proof = self.presence.proof_of(message, sender, now)
            fields: _Fields = {f"heard:{replica}": now, f"proof:{replica}": proof, "proof": proof}
            await self._update_entry(message.agent, replica, listing, entry, fields)
            if message.answers or message.approves:
                await self.provider_breaker.close(message.agent)
        return _standing(listing, message.replica)

    async def _heartbeat(self, message: Heartbeat, sender: Member) -> Standing:
        name, replica, now = sender.name, message.replica, now_millis()
        listing = await self.offers.listing(name)
        if not (listing and _lists(listing, message)):
            listing = await self.offers.listing(name, fresh=True)
            if not (listing and _lists(listing, message)):
                return _standing(listing, replica)
        held = listing.roster.replicas[replica]
        last = await self.presence.beat(message, sender, now, held.lifetime)
        was_away = now - last.heard > held.lifetime * 1000
        if was_away or last.revision > listing.revision or listing.roster.silent:
            listing = await self.offers.listing(name, fresh=True)
            if not (listing and _lists(listing, message)):
                return _standing(listing, replica)
            # Before the reply, so that Redis is never all that keeps a live replica listed.
            listing = await self.offers.note_heard(name, replica, listing)
        mine = Standing(message.generation, message.digest)
        if held.standing:
            listing = await self.offers.renew_standing(name, listing)
        is_indexed = last.indexed == await self._index_mark(message.digest, now)
        if is_indexed and last.revision >= listing.revision and not listing.roster.silent:
            return mine
        entry = await self.presence.entry(name)
        if listing.roster.silent:
            listing = await self.offers.edit(name, lambda old: _without_silent(old, entry, replica))
        is_stored = await self._update_entry(name, replica, listing, entry, {})
        # The provider then advertises again, which stores the descriptor.
        return mine if is_stored else Standing(0, "")

    async def _withdraw(self, message: Withdraw) -> Standing:
        listing = await self.offers.listing(message.agent, fresh=True)
        if listing and _lists(listing, message):
            leaving = {message.replica: listing.roster.replicas[message.replica]}
            listing = await self.offers.edit(
                message.agent, lambda old: _without(old.replicas, leaving), is_leaving=True
            )
            await self.presence.note(message.agent, listing.revision, _forgotten(leaving))
        if message.standing and listing:
            listing = await self.offers.end_standing(message.agent)
            await self.presence.note(message.agent, listing.revision, {})
        try:
            await self.presence.take_in_order(message)
        except Unavailable as error:
            # The withdrawal stands, and an advertisement that it overtook meets the same quota.
            if error.code != "rate_limited":
                raise
        return _standing(listing, message.replica)

    async def _keep(self, descriptor: Canonical[Descriptor], held: VersionedRoster | None) -> None:
        """A provider pays for a descriptor that is new, and not again for each replica."""
        name = descriptor.value.agent
        is_listed = held is not None and descriptor.digest in held.roster.offered
        async with self._turns.setdefault(name, asyncio.Lock()):
            is_paid = is_listed and await self.offers.has_descriptor(descriptor.digest)
            payer = None if is_paid else Account(name, "offers")
            await self.audit.keep("descriptor", descriptor, payer)

    async def _keep_narrower(
        self, descriptor: Canonical[Descriptor], refusal: NoRoom
    ) -> NoRoom | None:
        """Store it past the quota. Returns the error for the provider if even that has no room.

        The roster then names a descriptor that is not stored. That offers nothing, so the sweep
        revokes all the provider's grants rather than leave one too broad.
        """
        try:
            await self.audit.keep(
                "descriptor", descriptor, Account(descriptor.value.agent, "narrowing")
            )
        except NoRoom:
            ending = "as the narrower offer cannot be stored, all its grants are revoked"
            return NoRoom(
                f"{refusal}; {ending}", code=refusal.code, retry_after=refusal.retry_after
            )
        return None

    async def _update_approvals(self, offer: Descriptor, policy: Canonical[Policy]) -> None:
        """Call it before the replica is listed, as that may bring back a digest which had left."""
        # A provider's first definitions are approved by this.
        approved = await self.approvals.of(offer, fresh=True)
        if approved.superseded:
            standing = await self.offers.latest(offer.agent, policy)
            await self.approvals.retire(offer.agent, approved, standing)

    async def _takes_away(self, offer: Descriptor, policy: Canonical[Policy]) -> bool:
        """Whether it lacks anything of the offer that the provider's grants rest on."""
        old = await self.offers.latest(offer.agent, policy)
        return old is not None and not await asyncio.to_thread(_covers, offer, old)

    async def _index_mark(self, descriptor: str, now: int) -> bytes:
        policy, epochs = await self.registry.policy(), await self.registry.epochs()
        return index_mark(descriptor, policy.digest, epochs.current, now)

    async def _update_entry(
        self, name: str, replica: str, listing: VersionedRoster, entry: PresenceEntry, new: _Fields
    ) -> bool:
        """Bring Redis in line with the roster, and index the replica if that is due.

        False if the store has lost the replica's descriptor, as it can when it goes back.
        """
        now, replicas = now_millis(), listing.roster.replicas
        named = {each.decode("latin-1").partition(":")[2] for each in entry.fields if b":" in each}
        fields = _forgotten(named - replicas.keys())
        fields |= {f"heard:{other}": now for other in replicas if not entry.heard(other)} | new
        if mine := replicas.get(replica):
            mark = await self._index_mark(mine.digest, now)
            if entry.get(f"indexed:{replica}") != mark:
                if not await self.offers.has_descriptor(mine.digest):
                    return False
                with contextlib.suppress(NoOffer):
                    offer = await self.offers.offer([mine.digest], await self.registry.policy())
                    await self.audit.keep("descriptor", offer.stated, None)
                    await self.discovery_index.add(offer.descriptor)
                fields[f"indexed:{replica}"] = mark
        await self.presence.note(name, listing.revision, fields)
        return True


def _covers(new: Descriptor, old: Descriptor) -> bool:
    """False if in doubt."""
    # Under another name, so that the old offer is put in the form that any meeting has.
    whole, common = meet(old, replace(old, agent="")), meet(old, new)
    keeps_pins = all(
        definitions_in(old.tool_digests.get(tool, ""))
        <= definitions_in(new.tool_digests.get(tool, ""))
        for tool in old.tools
    )
    # A new tool `a:b` takes that name from the grants of `a`.
    added = {
        t.partition(":")[0] for t in new.tool_digests.keys() - old.tool_digests.keys() if ":" in t
    }
    if whole is None or common is None or not keeps_pins or not added.isdisjoint(old.tools):
        return False
    # A meeting adds these up.
    return whole == replace(common, endpoints=whole.endpoints, tool_digests=whole.tool_digests)


def _without_silent(roster: Roster, entry: PresenceEntry, speaker: str) -> Replicas:
    """A replica is dropped if it is noted as silent, and Redis has not heard of it since. None is
    while the speaker is noted too, as they may all have been cut off together."""
    now, noted = now_millis(), () if speaker in roster.silent else roster.silent
    return {
        replica: held
        for replica, held in roster.replicas.items()
        if replica not in noted or now - (entry.heard(replica) or now) <= held.lifetime * 1000
    }


def _without(replicas: Replicas, gone: Replicas) -> Replicas:
    """A replica that has advertised again since `gone` was read stays."""
    return {replica: held for replica, held in replicas.items() if gone.get(replica) != held}


def _forgotten(replicas: Iterable[str]) -> _Fields:
    return {f"{kind}:{replica}": b"" for replica in replicas for kind in _FIELDS}


def _lists(listing: VersionedRoster, message: Heartbeat | Withdraw) -> bool:
    held = listing.roster.replicas.get(message.replica)
    return held is not None and (held.generation, held.digest) == (
        message.generation,
        message.digest,
    )


def _standing(listing: VersionedRoster | None, replica: str) -> Standing:
    held = listing.roster.replicas.get(replica) if listing else None
    return Standing(held.generation, held.digest) if held else Standing(0, "")
