"""What each provider offers, and which of its tool definitions are approved.

A provider's offer is what all its replicas have in common, with each one's definition of a tool.
The roster of replicas is in JetStream, so emptying Redis cannot drop a narrow replica and leave a
wide one, and every change to a roster is queued for the sweeper.
"""

import asyncio
import contextlib
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Final, NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from capneg import engine
from capneg._clock import now_millis
from capneg._readers import read_document
from capneg.engine import Rules
from capneg_schemas.documents import MAX_BUDGETS, Descriptor, Endpoint, Policy
from capneg_schemas.encoding import Canonical, canonical
from capneg_schemas.errors import InvalidInput
from capneg_schemas.memo import Memo, exact_key
from capneg_schemas.records import Advertisement, Approved, Roster, StandingOffer
from capneg_workers.store.documents import read_document_bytes
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import APPROVALS, ROSTERS
from capneg_workers.store.ttl_cache import BucketCache

Replicas = dict[str, Advertisement]

MAX_REPLICAS: Final = 256

_CACHE_BYTES: Final = 4 << 20


class VersionedRoster(NamedTuple):
    roster: Roster
    revision: int


class ResolvedOffer(NamedTuple):
    """`stated` is the descriptor that the audit keeps; `descriptor` has its profile expanded."""

    stated: Canonical[Descriptor]
    descriptor: Descriptor
    endpoints_by_replica: tuple[tuple[Endpoint, ...], ...] = ()

    def size(self) -> int:
        """In bytes, for caches. Even a small one has the tables that the engine keeps in it."""
        return 4096 + len(self.stated.json)


class NoOffer(Exception):
    """The message says why, after the provider's name."""


class Offers:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._listings = BucketCache(store, ROSTERS, self.read_listing)
        self._offers: LRUCache[tuple[str, ...], ResolvedOffer] = LRUCache(
            _CACHE_BYTES, ResolvedOffer.size
        )

    async def listing(self, provider: str, *, fresh: bool = False) -> VersionedRoster | None:
        return await self._listings.get(provider, fresh=fresh)

    async def listing_since(self, provider: str, revision: int) -> VersionedRoster | None:
        """Like `listing`, but read again if the cached roster is older than `revision`."""
        listing = await self.listing(provider)
        if listing and listing.revision < revision:
            return await self.listing(provider, fresh=True)
        return listing

    async def is_replica(self, provider: str, instance: str, *, fresh: bool = False) -> bool:
        listing = await self.listing(provider, fresh=fresh)
        replicas = listing.roster.replicas.values() if listing else ()
        return any(each.instance == instance for each in replicas)

    async def edit(
        self, provider: str, edit: Callable[[Roster], Replicas], *, is_leaving: bool = False
    ) -> VersionedRoster:
        """For a message of the provider's, so a change also renews its standing offer.

        A replica that `is_leaving` still counts for that: those that stay may be dead, and older.
        """

        def edited(before: Roster) -> Roster:
            replicas = edit(before)
            if replicas == before.replicas:
                return before
            standing = _left_by(before.replicas if is_leaving else replicas)
            return _with_replicas(before, replicas, standing)

        return await self._edit(provider, edited)

    async def renew_standing(self, provider: str, listing: VersionedRoster) -> VersionedRoster:
        """For a heartbeat, as a provider that is killed cannot say when it left. Each write costs a
        sweep, so it waits until a tenth of the offer's time has passed."""

        def renewed(roster: Roster) -> Roster:
            held, due = roster.standing, _left_by(roster.replicas)
            if due is None or (
                held
                and held == replace(due, since=held.since)
                and due.since - held.since < 100 * due.seconds
            ):
                return roster
            return replace(roster, offered_before=roster.offered, standing=due)

        is_due = renewed(listing.roster) != listing.roster
        return await self._edit(provider, renewed) if is_due else listing

    async def note_heard(
        self, provider: str, replica: str, listing: VersionedRoster
    ) -> VersionedRoster:
        """If the replica is noted as silent, take back every note: the same outage may have
        hidden its peers, whose silence then counts anew."""
        if replica not in listing.roster.silent:
            return listing
        return await self._edit(
            provider, lambda old: with_silent(old, ()) if replica in old.silent else old
        )

    async def end_standing(self, provider: str) -> VersionedRoster:
        def ended(roster: Roster) -> Roster:
            if roster.standing is None:
                return roster
            return replace(roster, offered_before=roster.offered, standing=None)

        await self._clear_if_damaged(provider)
        return await self._edit(provider, ended)

    async def drop_instances(self, provider: str, ids: Container[str | None]) -> None:
        """With a standing offer that any of them had a part in. The others' heartbeats renew it."""

        def dropped(roster: Roster) -> Roster:
            replicas = {k: each for k, each in roster.replicas.items() if each.instance not in ids}
            standing = roster.standing
            if standing and any(each in ids for each in standing.instances):
                standing = None
            if (replicas, standing) == (roster.replicas, roster.standing):
                return roster
            return _with_replicas(roster, replicas, standing)

        await self._clear_if_damaged(provider)
        await self._edit(provider, dropped)

    async def _clear_if_damaged(self, provider: str) -> None:
        """A worker can damage a roster, which must not save an agent from being cut off."""
        try:
            await self._store.load(ROSTERS, provider, Roster)
        except InvalidInput as error:
            if error.field == "format":
                raise
            await self._store.put(ROSTERS, provider, Roster())

    async def _edit(self, provider: str, edit: Callable[[Roster], Roster]) -> VersionedRoster:
        def edited(roster: Roster | None) -> Roster | None:
            before = roster or Roster()
            return roster if (after := edit(before)) == before else after

        roster, revision = await self._store.edit(ROSTERS, provider, Roster, edited)
        return VersionedRoster(roster or Roster(), revision)

    async def offer(self, digests: Sequence[str], policy: Canonical[Policy]) -> ResolvedOffer:
        """What the descriptors have in common. Raises NoOffer."""
        key = (policy.digest, *digests)
        if known := self._offers.get(key):
            return known
        stored = [await read_document_bytes(self._store, each) for each in digests]
        documents = list(filter(None, stored))
        if not documents or len(documents) < len(digests):
            raise NoOffer("is not advertising")
        offer = await asyncio.to_thread(common_offer, documents, policy.value)
        with contextlib.suppress(ValueError):  # It is larger than the whole cache.
            self._offers[key] = offer
        return offer

    async def latest(self, provider: str, policy: Canonical[Policy]) -> Descriptor | None:
        """What the provider offers, or did when its last replica left. Read past the cache."""
        listing = await self.read_listing(provider)
        try:
            return (await self.offer(listing.roster.offered if listing else (), policy)).descriptor
        except NoOffer:
            return None

    async def has_descriptor(self, digest: str) -> bool:
        return await read_document_bytes(self._store, digest) is not None

    async def read_listing(self, provider: str) -> VersionedRoster | None:
        """Not cached, for a roster that is about to change."""
        roster, revision = await self._store.load(ROSTERS, provider, Roster)
        if roster is None:
            return None
        if roster.offered == (digests := _digests(roster.replicas)):
            roster = replace(roster, offered=digests)  # The cache then holds each digest once.
        return VersionedRoster(roster, revision)


def with_silent(roster: Roster, replicas: Iterable[str]) -> Roster:
    if (silent := tuple(sorted(replicas))) == roster.silent:
        return roster
    # The offer has not changed, so the sweeper must tell no holder that it has.
    return replace(roster, offered_before=roster.offered, silent=silent)


def _with_replicas(before: Roster, replicas: Replicas, standing: StandingOffer | None) -> Roster:
    """A silent replica that advertises anew takes back every note, as in `Offers.note_heard`."""
    silent = tuple(name for name in before.silent if name in replicas)
    if any(replicas[name] != before.replicas.get(name) for name in silent):
        silent = ()
    return Roster(replicas, _digests(replicas) or before.offered, before.offered, standing, silent)


def _digests(replicas: Replicas) -> tuple[str, ...]:
    return tuple(sorted({each.digest for each in replicas.values()}))


def _left_by(replicas: Replicas) -> StandingOffer | None:
    """What would stand if they all went now. Each of them has to ask for that."""
    if not (seconds := min((each.standing for each in replicas.values()), default=0)):
        return None
    is_consulted = any(each.answers or each.approves for each in replicas.values())
    instances = tuple(sorted({each.instance for each in replicas.values() if each.instance}))
    return StandingOffer(_digests(replicas), now_millis(), seconds, is_consulted, instances)


def common_offer(documents: list[bytes], policy: Policy) -> ResolvedOffer:
    stated = [read_document(data, Descriptor, "a stored descriptor") for data in documents]
    try:
        replicas = [engine.expand(each.value, policy, "descriptor") for each in stated]
    except InvalidInput:
        raise NoOffer("advertises a profile that no longer fits the policy") from None
    if len(replicas) == 1:
        return ResolvedOffer(stated[0], replicas[0])
    if (common := engine.pool(replicas)) is None:
        raise NoOffer(
            "has replicas that share no protocol or no value of some option, or that state "
            f"more than {MAX_BUDGETS} budgets together"
        )
    return ResolvedOffer(canonical(common), common, tuple(each.endpoints for each in replicas))


class Approvals:
    """The tool definitions that each provider is trusted with.

    The first that it advertised are trusted, whatever the policy says at the time. From then on
    only the operator adds to the entry, and nothing removes it.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._approved = BucketCache(store, APPROVALS, self._read)
        self._unapproved: Memo[bytes, tuple[Approved, frozenset[str]]] = Memo(_CACHE_BYTES)

    async def of(self, offer: Descriptor, *, fresh: bool = False) -> Approved:
        """What is approved for the offer's provider: this offer's pins, if it is the first."""
        if held := await self._approved.get(offer.agent, fresh=fresh):
            return held
        first = Approved(engine.awaiting(offer, {}))
        held, _ = await self._store.edit(APPROVALS, offer.agent, Approved, lambda h: h or first)
        return held or first

    async def applied_to(self, rules: Rules, offer: Descriptor, *, fresh: bool = False) -> Rules:
        """The same rules, withholding those of the offer's tools that are not approved."""
        if not rules.asks_for_approval:
            return rules
        approved = await self.of(offer, fresh=fresh)
        key = engine.fingerprint_of(offer)
        if (known := self._unapproved.get(key)) is None or known[0] is not approved:
            waiting = engine.unapproved(offer, approved.trusted)
            size = 500 + 2 * len(exact_key((approved, waiting)))
            known = self._unapproved.keep(key, (approved, waiting), size)
        return rules.withholding(known[1])

    async def approve(self, provider: str, pins: dict[str, str], offer: Descriptor | None) -> None:
        """Each pin replaces the tool's earlier one, whose digests stay trusted while they are on
        `offer`. Workers use it after `MAX_STALE_SECONDS`."""

        def edited(held: Approved | None) -> Approved:
            held = held or Approved({})
            trusted = held.trusted
            superseded = held.superseded | {
                tool: tuple(sorted(engine.definitions_in(trusted.get(tool)) & _on(offer, tool)))
                for tool in pins
            }
            return Approved(held.pins | pins, tuple(pins), _without_empty(superseded))

        await self._store.edit(APPROVALS, provider, Approved, edited)

    async def retire(self, provider: str, seen: Approved, offer: Descriptor | None) -> None:
        """Stop trusting the digests that were superseded in `seen`, and have left the offer."""
        gone = {(t, d) for t, each in seen.superseded.items() for d in set(each) - _on(offer, t)}

        def edited(held: Approved | None) -> Approved:
            held = held or seen
            left = {
                tool: tuple(each for each in digests if (tool, each) not in gone)
                for tool, digests in held.superseded.items()
            }
            return replace(held, superseded=_without_empty(left))

        if gone:
            await self._store.edit(APPROVALS, provider, Approved, edited)

    async def _read(self, provider: str) -> Approved | None:
        return (await self._store.load(APPROVALS, provider, Approved))[0]


def _on(offer: Descriptor | None, tool: str) -> frozenset[str]:
    """The tool's digests that some replica advertises."""
    if offer is None:
        return frozenset()
    return engine.definitions_in(offer.tool_digests.get(tool, "" if tool in offer.tools else None))


def _without_empty(digests: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    return {tool: each for tool, each in digests.items() if each}
