"""What the operator has laid down: who is enrolled, the policy in force, and who is on hold."""

import time
from collections.abc import Callable
from typing import Final, NamedTuple

from msgspec import Raw

from capneg_schemas.canonical import Canonical, encode, read_document
from capneg_schemas.errors import Unavailable
from capneg_schemas.policy import Policy
from capneg_schemas.records import Enrolment, Holds, StoredDocument
from capneg_schemas.signing import PublicKey
from capneg_schemas.stored import decode_stored
from capneg_workers.followed import Followed
from capneg_workers.leases import Leases
from capneg_workers.store import AGENTS, CONFIG, Store

_POLICY: Final = "policy"
_HOLDS: Final = "holds"


class Member(NamedTuple):
    """`key` is the current one; in the sender of a message, the one that signed it."""

    name: str
    key: PublicKey
    labels: dict[str, str]
    earlier_keys: tuple[tuple[PublicKey, int], ...] = ()
    """Each with the Unix second at which it ends."""

    def key_that_signed(self, frame: bytes) -> PublicKey | None:
        if self.key.has_signed("message", frame):
            return self.key
        for key, end in self.earlier_keys:
            if time.time() < end and key.has_signed("message", frame):
                return key
        return None


class Registry:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._members = Followed(store, AGENTS, self._read_member)
        self._policies = Leases(self._read_policy)
        self._holds = Leases(self._read_holds)
        self._parsed: tuple[bytes, Canonical[Policy]] | None = None

    async def member(self, name: str, *, fresh: bool = False) -> Member | None:
        return await self._members.get(name, fresh=fresh)

    async def has_policy(self) -> bool:
        return await self._policies.get(_POLICY) is not None

    async def policy(self, *, fresh: bool = False) -> Canonical[Policy]:
        if policy := await self._policies.get(_POLICY, fresh=fresh):
            return policy
        raise Unavailable("the broker has no policy", code="store_unavailable")

    async def holds(self, *, fresh: bool = False) -> Holds:
        return await self._holds.get(_HOLDS, fresh=fresh)

    async def enrolment(self, name: str) -> Enrolment | None:
        """That of a removed agent too."""
        return (await self._store.load(AGENTS, name, Enrolment))[0]

    async def enrol(self, enrolment: Enrolment) -> bool:
        """False if the name is taken."""
        return await self._store.create(AGENTS, enrolment.name, enrolment)

    async def seed_policy(self, policy: Policy) -> bool:
        """Store the policy if there is none. Returns whether it is the one in force."""
        stored, digest = _storable(policy)
        if await self._store.create(CONFIG, _POLICY, stored):
            return True
        return (await self.policy(fresh=True)).digest == digest

    async def set_policy(self, policy: Policy) -> str:
        """Returns its digest. Every worker decides by it once a lease has passed."""
        stored, digest = _storable(policy)
        await self._store.put(CONFIG, _POLICY, stored)
        return digest

    async def edit_holds(self, edit: Callable[[Holds], Holds]) -> None:
        await self._store.edit(CONFIG, _HOLDS, Holds, lambda held: edit(held or Holds()))

    async def _read_member(self, name: str) -> Member | None:
        enrolment = await self.enrolment(name)
        if enrolment is None or enrolment.removed_at is not None:
            return None
        earlier = tuple((PublicKey(key), end) for key, end in enrolment.earlier_keys.items())
        key = PublicKey(enrolment.public_key)
        return Member(name, key, enrolment.labels, earlier)

    async def _read_holds(self, key: str) -> Holds:
        return (await self._store.load(CONFIG, key, Holds))[0] or Holds()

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
