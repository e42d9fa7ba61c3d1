"""Which lease a grant belongs to, for the budgets without `per`. Tokens and records do not say.

A lease is named by the id of its first grant. Every key begins with the holder's address and the
provider, so a `renews` or `lease` that names somebody else's grant leads to none of their budgets.
"""

from typing import Final

from capneg_schemas.encoding import Stored, encode
from capneg_schemas.records import DecisionRecord
from capneg_workers.store.accounts import Account, Charge
from capneg_workers.store.instances import in_key
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import LEASE_SECONDS, LEASES
from capneg_workers.store.partitions import started_of
from capneg_workers.store.ttl_cache import AsyncTTLCache

REFRESH_SECONDS: Final = 43200
"""A renewal stores a lease's meter again if it is older than this, so that it does not age out."""

_CACHE_SECONDS: Final = 60


class Membership(Stored, frozen=True):
    """With `is_forgotten`, the lease went unrenewed for so long that its meters may be gone."""

    lease: str
    is_forgotten: bool = False


class Leases:
    def __init__(self, store: Store, charge: Charge) -> None:
        self._store = store
        self._charge = charge
        self._memberships = AsyncTTLCache(self._read, _CACHE_SECONDS)

    async def of(self, holder: str, provider: str, grant_id: str) -> Membership:
        """For a grant that exists: its entry is stored before its record, and never changes."""
        return await self._memberships.get(f"{in_key(holder)}.{provider}.{grant_id}")

    async def add(self, record: DecisionRecord, renews: str, lease: str | None) -> Membership:
        """`renews` may have expired long ago. If its entry is lost, that of `lease` stands in."""
        pair = f"{in_key(record.address)}.{record.provider}"
        earlier, _ = await self._store.load(LEASES, f"{pair}.{renews}", Membership)
        earlier = earlier or await self._read(f"{pair}.{lease or renews}")
        is_old = record.time - started_of(renews) > (LEASE_SECONDS - REFRESH_SECONDS) * 1000
        entry = Membership(earlier.lease, earlier.is_forgotten or is_old)
        size = len(key := f"{pair}.{record.id}") + len(encode(entry))
        await self._charge(Account(record.requester, "grants", is_for_grant=True), size, size)
        await self._store.create(LEASES, key, entry)
        return entry

    async def _read(self, key: str) -> Membership:
        entry, _ = await self._store.load(LEASES, key, Membership)
        return entry or Membership(key.rpartition(".")[2])
