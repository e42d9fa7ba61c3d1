"""Who is enrolled, and the policy in force.

A worker uses what it read for one lease at most. So whoever changes the policy and then waits out
a lease knows that no worker starts a decision with the old one, and no notice can be missed.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, Final, Generic, NamedTuple, TypeVar

from msgspec import Raw

from capneg_schemas.canonical import Canonical, encode, read_document
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.policy import Policy
from capneg_schemas.records import Enrolment, StoredDocument
from capneg_schemas.signing import PublicKey
from capneg_schemas.stored import decode_stored
from capneg_workers.store import AGENTS, CONFIG, Store

LEASE_SECONDS: Final = 1.0

_POLICY: Final = "policy"

T = TypeVar("T")


class Member(NamedTuple):
    name: str
    key: PublicKey
    labels: dict[str, str]


class Registry:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._members = _Leases(self._read_member)
        self._policies = _Leases(self._read_policy)
        self._parsed: tuple[bytes, Canonical[Policy]] | None = None

    async def member(self, name: str) -> Member | None:
        return await self._members.get(name)

    async def policy(self) -> Canonical[Policy] | None:
        return await self._policies.get(_POLICY)

    async def policy_in_force(self) -> Canonical[Policy]:
        if policy := await self.policy():
            return policy
        raise Unavailable("the broker has no policy", code="store_unavailable")

    async def enrol(self, enrolment: Enrolment) -> bool:
        """False if the name is taken."""
        return await self._store.create(AGENTS, enrolment.name, enrolment)

    async def seed_policy(self, policy: Policy) -> bool:
        """Store the policy if there is none. Returns whether it is the one in force."""
        stored, digest = _storable(policy)
        if await self._store.create(CONFIG, _POLICY, stored):
            return True
        current = await self._read_policy(_POLICY)
        return current is not None and current.digest == digest

    async def set_policy(self, policy: Policy) -> str:
        """Returns the policy's digest, once every worker decides by it."""
        stored, digest = _storable(policy)
        await self._store.put(CONFIG, _POLICY, stored)
        await asyncio.sleep(LEASE_SECONDS)
        return digest

    async def _read_member(self, name: str) -> Member | None:
        data = await self._store.get(AGENTS, name)
        if data is None:
            return None
        enrolment = decode_stored(data, Enrolment, f"the enrolment of {name}")
        return Member(name, PublicKey(enrolment.public_key), enrolment.labels)

    async def _read_policy(self, key: str) -> Canonical[Policy] | None:
        data = await self._store.get(CONFIG, key)
        if data is None:
            return None
        if self._parsed is None or self._parsed[0] != data:
            document = decode_stored(data, StoredDocument, "the stored policy").document
            self._parsed = data, read_document(bytes(document), Policy, "the stored policy")
        return self._parsed[1]


def _storable(policy: Policy) -> tuple[StoredDocument, str]:
    # Read back as a worker will: spelled out, a policy can pass the limit on size.
    checked = read_document(encode(policy), Policy, "policy")
    return StoredDocument("policy", Raw(checked.json)), checked.digest


class _Leases(Generic[T]):
    """Callers share one read of each key for a lease. An absence or a failure is not kept."""

    def __init__(self, read: Callable[[str], Coroutine[Any, Any, T | None]]) -> None:
        self._read = read
        self._leases: dict[str, tuple[float, asyncio.Task[T | None]]] = {}

    async def get(self, key: str) -> T | None:
        now = time.monotonic()
        lease = self._leases.get(key)
        if lease is None or lease[0] <= now:
            lease = self._leases[key] = now + LEASE_SECONDS, asyncio.create_task(self._read(key))
        found = None
        try:
            found = await asyncio.shield(lease[1])
        except InvalidInput as error:
            # The fault is the broker's own, not that of the agent whose message led here.
            raise Unavailable(str(error), code="store_unavailable") from error
        finally:
            if found is None and self._leases.get(key) is lease:
                del self._leases[key]
        return found
