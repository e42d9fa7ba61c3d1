"""What each provider offers: all that its replicas have in common.

The roster of replicas is in JetStream. So emptying Redis cannot leave a wide replica standing
without a narrow one, and every change to an offer leaves work that some worker will finish.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from capneg import engine
from capneg_schemas.canonical import Canonical, canonical, read_document
from capneg_schemas.documents import Descriptor
from capneg_schemas.errors import InvalidInput
from capneg_schemas.policy import Policy
from capneg_schemas.records import Advertisement, Roster, StoredDocument
from capneg_workers.followed import Followed
from capneg_workers.memo import Memo
from capneg_workers.store import DOCUMENTS, ROSTERS, Store, document_key

Replicas = dict[str, Advertisement]

MAX_REPLICAS: Final = 256

_CAPACITY: Final = 4 << 20


class Listing(NamedTuple):
    roster: Roster
    revision: int


class Offer(NamedTuple):
    """`stated` is what the audit keeps, and `descriptor` the same with its profile written out."""

    stated: Canonical[Descriptor]
    descriptor: Descriptor


class NoOffer(Exception):
    """The message says why, after the provider's name."""


class Offers:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._listings = Followed(store, ROSTERS, self.read_listing)
        self._offers: Memo[tuple[str, ...], Offer] = Memo(_CAPACITY)

    async def listing(self, provider: str, *, fresh: bool = False) -> Listing | None:
        return await self._listings.get(provider, fresh=fresh)

    async def edit(self, provider: str, edit: Callable[[Replicas], Replicas]) -> Listing:
        def edited(roster: Roster | None) -> Roster | None:
            before = roster or Roster()
            replicas = edit(before.replicas)
            offered = tuple(sorted({each.digest for each in replicas.values()})) or before.offered
            return (
                roster if replicas == before.replicas else Roster(replicas, offered, before.offered)
            )

        roster, revision = await self._store.edit(ROSTERS, provider, Roster, edited)
        return Listing(roster or Roster(), revision)

    async def offer(self, digests: Sequence[str], policy: Canonical[Policy]) -> Offer:
        """What the descriptors have in common. Raises NoOffer."""
        key = (policy.digest, *digests)
        if known := self._offers.get(key):
            return known
        stored = [
            await self._store.load(DOCUMENTS, document_key(d), StoredDocument) for d in digests
        ]
        documents = [bytes(found.document) for found, _ in stored if found]
        if not documents or len(documents) < len(digests):
            raise NoOffer("is not advertising")
        offer = await asyncio.to_thread(common_offer, documents, policy.value)
        self._offers.put(key, offer, 512 + len(offer.stated.json))
        return offer

    async def read_listing(self, provider: str) -> Listing | None:
        """Not cached, for a roster that is about to change."""
        roster, revision = await self._store.load(ROSTERS, provider, Roster)
        return Listing(roster, revision) if roster else None


def common_offer(documents: list[bytes], policy: Policy) -> Offer:
    stated = [read_document(data, Descriptor, "a stored descriptor") for data in documents]
    try:
        common, *others = (engine.expand(each.value, policy, "descriptor") for each in stated)
    except InvalidInput:
        raise NoOffer("advertises a profile that no longer fits the policy") from None
    for other in others:
        if (both := engine.meet(common, other)) is None:
            raise NoOffer("has replicas that share no protocol, or no value of some option")
        common = both
    return Offer(canonical(common) if others else stated[0], common)
