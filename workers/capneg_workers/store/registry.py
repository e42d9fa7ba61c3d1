"""What the operator has configured: the enrolled agents, the policy, and the holds on agents."""

import logging
import time
from collections.abc import Callable
from typing import Final, NamedTuple

from msgspec import Raw

from capneg._readers import read_document
from capneg_schemas.documents import Policy
from capneg_schemas.encoding import Canonical, decode_stored, encode
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.instances import Instance, address_of
from capneg_schemas.records import Enrolment, Epochs, Holds, Revocation, StoredDocument
from capneg_schemas.signing import MacKey, PublicKey, has_mac
from capneg_workers.store.instances import instance_key
from capneg_workers.store.jetstream import Store
from capneg_workers.store.keys import Keyring
from capneg_workers.store.layout import AGENTS, CONFIG, INSTANCES
from capneg_workers.store.ttl_cache import AsyncTTLCache, BucketCache

_POLICY: Final = "policy"
_HOLDS: Final = "holds"
EPOCHS: Final = "epochs"

_log = logging.getLogger("capneg.worker")


class Member(NamedTuple):
    """An enrolled agent, or one `instance` of it.

    `key` is its current key or, for a message's sender, the one it used. An agent that has only
    instances has none.
    """

    name: str
    key: PublicKey | None
    labels: dict[str, str]
    earlier_keys: tuple[tuple[PublicKey, int], ...] = ()
    """Each with the Unix second at which it ends."""
    instance: Instance | None = None
    reused_at: int = 0
    """As in `Enrolment`."""

    @property
    def key_text(self) -> str:
        return self.key.text if self.key else ""

    @property
    def address(self) -> str:
        return address_of(self.name, self.instance.id if self.instance else None)

    @property
    def only_provider(self) -> str | None:
        return self.instance.only_provider if self.instance else None

    def reason_of(self, revocation: Revocation) -> str:
        """What it may be told."""
        is_inherited = revocation.time < self.reused_at
        return "it is a removed agent's" if is_inherited else revocation.reason

    def key_that_signed(self, frame: bytes) -> PublicKey | None:
        return next((key for key in self._live_keys() if key.has_signed("message", frame)), None)

    def key_that_made(
        self, frame: bytes, keyring: Keyring
    ) -> tuple[PublicKey, MacKey | None] | None:
        """The key behind a message's signature or MAC, and for a MAC the key of the reply's."""
        if not has_mac(frame):
            return (signer, None) if (signer := self.key_that_signed(frame)) else None
        for key in self._live_keys():
            if shared := keyring.mac_keys_of(frame, key):
                return key, shared.reply
        return None

    def _live_keys(self) -> list[PublicKey]:
        keys = [self.key] if self.key else []
        for key, end in self.earlier_keys:
            if time.time() < end:
                keys.append(key)
        return keys


class Registry:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._members = BucketCache(store, AGENTS, self._read_member)
        # Instances come and go, so none is kept for long.
        self._instances = BucketCache(store, INSTANCES, self._read_instance, seconds=60)
        self._policies = AsyncTTLCache(self._read_policy)
        self._holds = AsyncTTLCache(self._read_holds)
        self._epochs = AsyncTTLCache(self._read_epochs)
        self._parsed: tuple[bytes, Canonical[Policy]] | None = None

    async def member(self, name: str, *, fresh: bool = False) -> Member | None:
        return await self._members.get(name, fresh=fresh)

    async def instance(self, agent: str, id_: str, *, fresh: bool = False) -> Member | None:
        """Also one that has lapsed or was ended, for as long as its agent is enrolled."""
        member = await self.member(agent)
        found = member and await self._instances.get(instance_key(agent, id_), fresh=fresh)
        if not (member and found):
            return None
        return member._replace(key=found[1], earlier_keys=(), instance=found[0])

    async def live_instance(self, agent: str, id_: str) -> Member | None:
        """The cache's word that it has lapsed is not taken, as it may just have been renewed."""
        for fresh in (False, True):
            member = await self.instance(agent, id_, fresh=fresh)
            if not (member and member.instance) or member.instance.ended_at is not None:
                break
            if member.instance.is_live(time.time()):
                return member
        return None

    async def has_policy(self) -> bool:
        return await self._policies.get(_POLICY) is not None

    async def policy(self, *, fresh: bool = False) -> Canonical[Policy]:
        if policy := await self._policies.get(_POLICY, fresh=fresh):
            return policy
        raise Unavailable("the broker has no policy", code="store_unavailable")

    async def holds(self, *, fresh: bool = False) -> Holds:
        return await self._holds.get(_HOLDS, fresh=fresh)

    async def epochs(self, *, fresh: bool = False) -> Epochs:
        await self._store.vouch()
        return await self._epochs.get(EPOCHS, fresh=fresh)

    async def enrolment(self, name: str) -> Enrolment | None:
        """Unlike `member`, this also finds an agent that was removed."""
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
        """Returns its digest. Every worker decides by it after `MAX_STALE_SECONDS`."""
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
        key = PublicKey(enrolment.public_key) if enrolment.public_key else None
        return Member(name, key, enrolment.labels, earlier, reused_at=enrolment.reused_at or 0)

    async def _read_instance(self, key: str) -> tuple[Instance, PublicKey] | None:
        instance, _ = await self._store.load(INSTANCES, key, Instance)
        return (instance, PublicKey(instance.public_key)) if instance else None

    async def _read_holds(self, key: str) -> Holds:
        return (await self._store.load(CONFIG, key, Holds))[0] or Holds()

    async def _read_epochs(self, key: str) -> Epochs:
        return (await self._store.load(CONFIG, key, Epochs))[0] or Epochs()

    async def _read_policy(self, key: str) -> Canonical[Policy] | None:
        data = await self._store.get(CONFIG, key)
        if data is None:
            return None
        if self._parsed is None or self._parsed[0] != data:
            document = decode_stored(data, StoredDocument, "the stored policy").document
            self._parsed = data, read_document(bytes(document), Policy, "the stored policy")
        return self._parsed[1]


async def ensure_policy(registry: Registry, seed: Policy | None) -> None:
    if seed is None:
        if not await registry.has_policy():
            raise InvalidInput("no policy is stored yet, so one must be given", field="--policy")
    elif not await registry.seed_policy(seed):
        _log.warning(
            "the policy file differs from the stored policy, which stays in force; "
            "to replace it, run `capneg policy set FILE`"
        )


def _storable(policy: Policy) -> tuple[StoredDocument, str]:
    # Read back as a worker will: spelled out, a policy can pass the limit on size.
    checked = read_document(encode(policy), Policy, "policy")
    return StoredDocument("policy", Raw(checked.json)), checked.digest
