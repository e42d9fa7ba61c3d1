"""Which providers are up, and which of them offer each name.

Redis is not trusted. A worker that accepts a replica's message stores a proof of it, with a MAC.
A provider counts as present only on a fresh proof, so a writer to Redis can hide a provider but
cannot keep a silent one alive.

Dropping a replica can widen its provider's offer, so Redis is no evidence for that at all: a writer
could put an old proof back. `services.absence` must also have seen the replica fall silent.
"""

import asyncio
import contextlib
import hashlib
import hmac
import time
import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Final

import msgspec

from capneg_schemas.documents import Descriptor, Requirements, plain_feature
from capneg_schemas.errors import Unavailable
from capneg_schemas.instances import address_of
from capneg_schemas.records import Roster
from capneg_schemas.signing import PrivateKey
from capneg_schemas.wire import (
    CLOCK_SKEW_SECONDS,
    MAX_TIMEOUT_SECONDS,
    PRESENCE_SECONDS,
    Advertise,
    Heartbeat,
    Withdraw,
)
from capneg_workers.store.accounts import Account, Charge
from capneg_workers.store.keys import Keyring
from capneg_workers.store.redis import KEY_PREFIX, Command, RedisStore, Script, as_number
from capneg_workers.store.registry import Member
from capneg_workers.store.ttl_cache import AsyncTTLCache

# Long after a replica has fallen silent, so that its successor can drop it from the roster at once.
_KEPT_SECONDS: Final = 86400

# ARGV: the seconds to keep it, the roster's revision, then fields and values. Empty deletes.
_WRITE: Final = """
local key = KEYS[1]
if tonumber(ARGV[2]) > (tonumber(redis.call('HGET', key, 'revision')) or 0) then
    redis.call('HSET', key, 'revision', ARGV[2])
end
for i = 3, #ARGV, 2 do
    if ARGV[i + 1] == '' then redis.call('HDEL', key, ARGV[i])
    else redis.call('HSET', key, ARGV[i], ARGV[i + 1]) end
end
redis.call('EXPIRE', key, ARGV[1])
"""

_CACHED_SECONDS: Final = 0.02
"""So a popular provider's key is read at a bounded rate. Whoever changes it waits this long."""
_READ: Final = Script(
    """
local held = redis.call('HMGET', KEYS[1], 'revision', 'proof')
return (held[1] or '') .. ' ' .. (held[2] or '')
""",
    "no-writes",
)

# ARGV: the replica, the time, the proof, and the lifetime in milliseconds. Returns a `LastBeat`.
# The outage that hid a replica may have hidden its peers, so its return restarts their timers.
_BEAT: Final = Script(
    f"""
local key, heard = KEYS[1], 'heard:' .. ARGV[1]
local was = redis.call('HMGET', key, 'revision', heard, 'indexed:' .. ARGV[1])
if (tonumber(was[2]) or 0) < ARGV[2] - ARGV[4] then
    for _, field in ipairs(redis.call('HKEYS', key)) do
        if field:find('^heard:') then redis.call('HSET', key, field, ARGV[2]) end
    end
end
redis.call('HSET', key, heard, ARGV[2], 'proof:' .. ARGV[1], ARGV[3], 'proof', ARGV[3])
if not was[1] then redis.call('EXPIRE', key, {_KEPT_SECONDS}) end
return (was[1] or '') .. ' ' .. (was[2] or '') .. ' ' .. (was[3] or '')
""",
    # A round trip to Redis costs more than all the rest of a heartbeat, and none is urgent.
    linger=0.05,
)

# As long as a worker would still accept a message that was sent earlier.
_ORDER_SECONDS: Final = MAX_TIMEOUT_SECONDS + 3 * CLOCK_SKEW_SECONDS
# ARGV: a generation, when it was sent, and the seconds to keep it. Returns those sent later.
_ORDER: Final = """
redis.call('ZADD', KEYS[1], 'GT', ARGV[2], ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, ARGV[2] - 1000 * ARGV[3])
redis.call('EXPIRE', KEYS[1], ARGV[3])
return redis.call('ZRANGEBYSCORE', KEYS[1], '(' .. ARGV[2], '+inf')
"""

_MAC_BYTES: Final = 16
_KEY_TAG: Final = 12
"""So many characters tell an agent's keys apart."""

REFRESH_SECONDS: Final = 900
_INDEXED_SECONDS: Final = REFRESH_SECONDS + 300
_NAMES_COMPARED: Final = 16
_EVERYONE: Final = f"{KEY_PREFIX}:offering"
_MOST_NAMES: Final = 1000
_UNINDEXED: Final = f"{_EVERYONE}:unindexed"
"""Providers with more names, whose keys would hold up the worker, and those past their quota.
They are always candidates."""
_KEY_BYTES: Final = 160
"""About what Redis needs for a small sorted set, beside its name."""


class Heartbeats(msgspec.Struct, frozen=True):
    """What a negotiation reads of a provider's hash in Redis."""

    revision: int
    """The latest revision of the provider's roster that any worker has seen."""
    proof: bytes
    """Of the last message of any replica."""


class LastBeat(msgspec.Struct, frozen=True):
    """What Redis had before a replica's heartbeat. 0 or empty is unknown."""

    revision: int
    heard: int
    """Unix milliseconds."""
    indexed: bytes
    """The replica's `index_mark`."""


class PresenceEntry(msgspec.Struct, frozen=True):
    """The whole hash. For each replica R it has `heard:R`, `proof:R` and `indexed:R`."""

    fields: dict[bytes, bytes]

    def heard(self, replica: str) -> int:
        """Unix milliseconds, or 0 if Redis does not know."""
        return as_number(self.get(f"heard:{replica}"))

    def get(self, field: str) -> bytes:
        return self.fields.get(field.encode(), b"")


class Presence:
    def __init__(self, redis: RedisStore, keyring: Keyring, charge: Charge) -> None:
        self._redis = redis
        self._keyring = keyring
        self._charge = charge
        self._latest = AsyncTTLCache(self._read, _CACHED_SECONDS)

    async def heartbeats(self, provider: str) -> Heartbeats:
        """It reflects every `note` that has returned, on any worker."""
        self._redis.breaker.check()
        return await self._latest.get(provider)

    async def _read(self, provider: str) -> Heartbeats:
        revision, proof = (await self._redis.run(_READ, (_key(provider),))).split(b" ", 1)
        return Heartbeats(as_number(revision), proof)

    async def entry(self, provider: str) -> PresenceEntry:
        return PresenceEntry(await self._redis.call("HGETALL", _key(provider)))

    async def beat(self, message: Heartbeat, sender: Member, now: int, lifetime: int) -> LastBeat:
        """Record it together with the others of the next moment."""
        arguments = message.replica, str(now), self.proof_of(message, sender, now), lifetime * 1000
        reply = await self._redis.run(_BEAT, (_key(sender.name),), *arguments)
        revision, heard, indexed = reply.split(b" ", 2)
        return LastBeat(as_number(revision), as_number(heard), indexed)

    async def note(
        self, provider: str, revision: int, fields: dict[str, str | bytes | int]
    ) -> None:
        pairs = [part for pair in fields.items() for part in pair]
        await self._redis.call("EVAL", _WRITE, 1, _key(provider), _KEPT_SECONDS, revision, *pairs)
        # The rest is a margin for timers that fire early.
        await asyncio.sleep(1.25 * _CACHED_SECONDS)

    async def take_in_order(self, message: Advertise | Withdraw) -> bool:
        """Record the message. False if its replica has since sent that generation or a higher."""
        key = f"{KEY_PREFIX}:order:{message.agent}:{message.replica}"
        await self._charge(Account(message.agent, "replicas"), _KEY_BYTES + len(key))
        arguments = message.generation, message.sent, _ORDER_SECONDS
        later = await self._redis.call("EVAL", _ORDER, 1, key, *arguments)
        return all(as_number(generation) < message.generation for generation in later)

    def proof_of(self, message: Advertise | Heartbeat, sender: Member, now: int) -> str:
        """A message that is repeated proves no more than that it was once sent."""
        heard, sealer = min(now, message.sent + CLOCK_SKEW_SECONDS * 1000), self._keyring.identity
        # An instance's replica leaves the roster when it is cut off.
        tag = "" if sender.instance else sender.key_text[:_KEY_TAG]
        claim = f"{sealer.public.thumbprint} {heard} {tag} {message.replica}"
        return f"{_mac(sealer, sender.name, claim)} {claim}"

    async def is_present(
        self, provider: Member, roster: Roster, heartbeats: Heartbeats, now: int
    ) -> bool:
        if self._proves(heartbeats.proof, provider, roster, now):
            return True
        # The replica that spoke last may have left, or have the shortest lifetime.
        fields = [f"proof:{replica}" for replica in roster.replicas]
        proofs = await self._redis.call("HMGET", _key(provider.name), *fields) if fields else ()
        return any(self._proves(proof or b"", provider, roster, now) for proof in proofs)

    def _proves(self, proof: bytes, provider: Member, roster: Roster, now: int) -> bool:
        mac, _, claim = proof.decode().partition(" ") if proof.isascii() else ("", "", "")
        kid, *stated = claim.split(" ", 3)
        # So that a rotation hides no provider, a key's proofs outlast it by one lifetime.
        sealer = self._keyring.sealer_named(kid, PRESENCE_SECONDS)
        if not (sealer and hmac.compare_digest(mac, _mac(sealer, provider.name, claim))):
            return False
        heard, tag, replica = stated
        held = roster.replicas.get(replica)
        if held is None or now - int(heard) > held.lifetime * 1000:
            return False
        return provider.key_text.startswith(tag) or any(
            key.text.startswith(tag) and now < end * 1000 for key, end in provider.earlier_keys
        )


def _mac(sealer: PrivateKey, provider: str, claim: str) -> str:
    data = f"{provider} {claim}".encode()
    return hashlib.blake2b(data, key=_secret_of(sealer), digest_size=_MAC_BYTES).hexdigest()


@lru_cache(maxsize=4)
def _secret_of(key: PrivateKey) -> bytes:
    return key.derive_secret("presence")


def replica_key(replica: str, instance: str | None) -> str:
    """A replica chooses its id. No id has a tilde, so none can name another instance's replica."""
    return address_of(replica, instance)


def _key(name: str) -> str:
    return f"{KEY_PREFIX}:presence:{name}"


def index_mark(descriptor: str, policy: str, epoch: int, now: int) -> bytes:
    """Changes when a replica must be indexed again. Descriptors fall due at different times."""
    period = (now // 1000 + zlib.crc32(descriptor.encode())) // REFRESH_SECONDS
    return f"{descriptor[-16:]}{policy[-16:]}{epoch}.{period}".encode()


class DiscoveryIndex:
    """The providers that offer each name. Heartbeats rebuild it.

    It only suggests candidates: each is decided in full before a requester hears of it.
    """

    def __init__(self, redis: RedisStore, charge: Charge) -> None:
        self._redis = redis
        self._charge = charge

    async def add(self, offer: Descriptor) -> None:
        expiry, keys = time.time() + _INDEXED_SECONDS, list(_index_keys(offer))
        commands: list[Command] = []
        for key in (_EVERYONE, *(keys if await self._fit(offer.agent, keys) else [_UNINDEXED])):
            commands += ("ZADD", key, expiry, offer.agent), ("EXPIRE", key, _INDEXED_SECONDS)
        await self._redis.call_all(commands)

    async def _fit(self, provider: str, keys: list[str]) -> bool:
        if len(keys) <= _MOST_NAMES:
            with contextlib.suppress(Unavailable):
                size = sum(_KEY_BYTES + len(key) for key in keys)
                await self._charge(Account(provider, "cache"), size)
                return True
        return False

    async def candidates(self, require: Requirements) -> set[str]:
        """Starts from the rarest name. With no name required, it is every provider."""
        now, keys = time.time(), list(_index_keys(require))[:_NAMES_COMPARED] or [_EVERYONE]
        commands: list[Command] = []
        for key in keys:
            commands += ("ZREMRANGEBYSCORE", key, 0, now), ("ZCARD", key)
        commands += ("ZREMRANGEBYSCORE", _UNINDEXED, 0, now), ("ZRANGE", _UNINDEXED, 0, -1)
        *sizes, unindexed = (await self._redis.call_all(commands))[1::2]
        (_, rarest), *others = sorted(zip(sizes, keys, strict=True))
        names = await self._redis.call("ZRANGE", rarest, 0, -1)
        for _, key in others:
            scores = await self._redis.call("ZMSCORE", key, *names) if names else []
            names = [name for name, score in zip(names, scores, strict=True) if score]
        return {name.decode("latin-1") for name in (*names, *unindexed)}


def _index_keys(part: Descriptor | Requirements) -> Iterable[str]:
    tools = (tool.partition(":")[0] for tool in part.tools)
    kinds = {"tool": tools, "skill": part.skills, "feature": map(plain_feature, part.features)}
    return dict.fromkeys(f"{_EVERYONE}:{kind}:{n}" for kind, names in kinds.items() for n in names)
