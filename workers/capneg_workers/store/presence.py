"""Which providers are up, and which of them offer each name.

Redis is not trusted. A provider counts as present only if Redis holds a fresh message that the
provider signed, so a writer to Redis can hide a provider but cannot keep a silent one alive.

Dropping a replica can widen its provider's offer, so Redis is no evidence for that at all: a writer
could put an old heartbeat back. `HeartbeatMonitor` must also have seen the replica fall silent.
"""

import contextlib
import math
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable
from operator import itemgetter
from typing import Final

import msgspec
import nats.errors
from cachetools import LRUCache
from nats.aio.msg import Msg

from capneg._nats import Bus
from capneg_schemas import wire
from capneg_schemas.documents import Descriptor, Requirements, plain_feature
from capneg_schemas.encoding import UNREADABLE
from capneg_schemas.errors import Unavailable
from capneg_schemas.instances import address_of, split_address
from capneg_schemas.records import Roster
from capneg_schemas.signing import body_of
from capneg_schemas.wire import (
    CLOCK_SKEW_SECONDS,
    MAX_TIMEOUT_SECONDS,
    PRESENCE_SECONDS,
    Advertise,
    Heartbeat,
    Replica,
    Withdraw,
)
from capneg_workers.store.accounts import Account, Charge
from capneg_workers.store.keys import Keyring
from capneg_workers.store.offers import MAX_REPLICAS, Replicas
from capneg_workers.store.redis import KEY_PREFIX, Command, RedisStore, as_number
from capneg_workers.store.registry import Member, Registry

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

# As long as a worker would still accept a message that was sent earlier.
_ORDER_SECONDS: Final = MAX_TIMEOUT_SECONDS + 3 * CLOCK_SKEW_SECONDS
# ARGV: a generation, when it was sent, and the seconds to keep it. Returns those sent later.
_ORDER: Final = """
redis.call('ZADD', KEYS[1], 'GT', ARGV[2], ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, ARGV[2] - 1000 * ARGV[3])
redis.call('EXPIRE', KEYS[1], ARGV[3])
return redis.call('ZRANGEBYSCORE', KEYS[1], '(' .. ARGV[2], '+inf')
"""

_SignOfLife = Advertise | Heartbeat
_DECODER: Final = msgspec.json.Decoder(_SignOfLife)
_VERIFIED_BYTES: Final = 4 << 20

_EVERY_REPLICA: Final = "*"
"""Stands for the sender once an agent has named more replicas than are remembered."""

_Times = defaultdict[str, dict[str, float]]
"""When each replica of each provider was last heard."""

REFRESH_SECONDS: Final = 300
_INDEXED_SECONDS: Final = 3 * REFRESH_SECONDS
_NAMES_COMPARED: Final = 16
_EVERYONE: Final = f"{KEY_PREFIX}:offering"
_MOST_NAMES: Final = 1000
_UNINDEXED: Final = f"{_EVERYONE}:unindexed"
"""Providers with more names, whose keys would hold up the worker, and those past their quota.
They are always candidates."""
_KEY_BYTES: Final = 160
"""About what Redis needs for a small sorted set, beside its name."""


class Heartbeats(msgspec.Struct, frozen=True):
    """A provider's hash in Redis. For each replica R it has `heard:R` (when it was last heard)
    and `indexed:R` (its `index_mark`). `frame` is the last signed message of any replica: there is
    only one, as it can be megabytes long."""

    fields: dict[bytes, bytes]

    @property
    def revision(self) -> int:
        """The latest revision of the provider's roster that any worker has seen."""
        return as_number(self.get("revision"))

    def heard(self, replica: str) -> int:
        """Unix milliseconds, or 0 if Redis does not know."""
        return as_number(self.get(f"heard:{replica}"))

    def get(self, field: str) -> bytes:
        return self.fields.get(field.encode(), b"")


class Presence:
    def __init__(self, redis: RedisStore, issuer: str, keyring: Keyring, charge: Charge) -> None:
        self._redis = redis
        self._keyring = keyring
        self._charge = charge
        self._issuer = issuer
        self._verified: LRUCache[tuple[str, bytes], tuple[_SignOfLife, int]] = LRUCache(
            _VERIFIED_BYTES, itemgetter(1)
        )

    async def heartbeats(self, provider: str) -> Heartbeats:
        return Heartbeats(await self._redis.call("HGETALL", _key(provider)))

    async def note(self, provider: str, revision: int, fields: dict[str, bytes | int]) -> None:
        pairs = [part for pair in fields.items() for part in pair]
        await self._redis.call("EVAL", _WRITE, 1, _key(provider), _KEPT_SECONDS, revision, *pairs)

    async def take_in_order(self, message: Advertise | Withdraw) -> bool:
        """Record the message. False if its replica has since sent that generation or a higher."""
        key = f"{KEY_PREFIX}:order:{message.agent}:{message.replica}"
        await self._charge(Account(message.agent, "replicas"), _KEY_BYTES + len(key))
        arguments = message.generation, message.sent, _ORDER_SECONDS
        later = await self._redis.call("EVAL", _ORDER, 1, key, *arguments)
        return all(as_number(generation) < message.generation for generation in later)

    async def is_present(
        self, provider: Member, roster: Roster, heartbeats: Heartbeats, now: int, registry: Registry
    ) -> bool:
        for replica, advertisement in roster.replicas.items():
            silent_since = now - advertisement.lifetime * 1000
            if heartbeats.heard(replica) >= silent_since:
                message = await self._signed_by(provider, heartbeats.get("frame"), registry)
                if message and message.sent >= silent_since - CLOCK_SKEW_SECONDS * 1000:
                    return True
        return False

    async def _signed_by(
        self, provider: Member, frame: bytes, registry: Registry
    ) -> _SignOfLife | None:
        if known := self._verified.get((provider.key_text, frame)):
            message = known[0]
        else:
            try:
                message = _DECODER.decode(body_of(frame))
            except UNREADABLE:
                return None
            signer = await _signer_of(message, provider, registry)
            if signer is None or signer.key_that_made(frame, self._keyring) is None:
                return None
            with contextlib.suppress(ValueError):  # It is larger than the whole cache.
                self._verified[provider.key_text, frame] = message, 512 + 2 * len(frame)
        return message if (message.agent, message.broker) == (provider.name, self._issuer) else None


async def _signer_of(message: _SignOfLife, provider: Member, registry: Registry) -> Member | None:
    """The last frame stands for all the replicas, so it still counts once its sender has gone."""
    if message.instance is None:
        return provider
    member = await registry.instance(provider.name, message.instance)
    if not (member and member.instance) or member.only_provider:
        return None
    end = member.instance.ended_at or member.instance.expires_at
    return member if message.sent / 1000 < end + CLOCK_SKEW_SECONDS else None


def replica_key(replica: str, instance: str | None) -> str:
    """A replica chooses its id. No id has a tilde, so none can name another instance's replica."""
    return address_of(replica, instance)


def _key(name: str) -> str:
    return f"{KEY_PREFIX}:presence:{name}"


class _Sender(msgspec.Struct):
    replica: Replica = ""


_SENDER: Final = msgspec.json.Decoder(_Sender)


class HeartbeatMonitor:
    """Tells which replicas are silent, from this worker's own subscription to all heartbeats.

    It checks no signature: NATS lets an agent publish only under its own name, and a false
    heartbeat can only keep that agent's offer narrow.
    """

    def __init__(self) -> None:
        self._bus: Bus | None = None
        self._listening_since = math.inf
        self._recent: _Times = defaultdict(dict)
        self._earlier: _Times = defaultdict(dict)
        self._rotated_at = time.monotonic()

    async def listen(self, bus: Bus) -> None:
        for kind in ("advertise", "heartbeat"):
            await bus.subscribe(wire.from_agent("*", kind), cb=self._note)
        await bus.flush()
        self._bus = bus
        self.start_over()

    def start_over(self) -> None:
        """After a reconnection: any replica may have spoken meanwhile."""
        self._listening_since = time.monotonic()

    async def silent(self, provider: str, suspects: Replicas) -> Replicas:
        """Those that sent nothing for their whole lifetime, while this worker was listening."""
        now = time.monotonic()
        if not (suspects and self._bus and self._bus.is_connected):
            return {}
        try:
            # Each heartbeat that NATS sent before answering this has then been through `_note`.
            await self._bus.flush()
        except nats.errors.Error:
            return {}
        return {
            replica: held
            for replica, held in self.unheard(provider, suspects, now).items()
            if now - self._listening_since > held.lifetime
        }

    def unheard(self, provider: str, replicas: Replicas, now: float) -> Replicas:
        """Those not heard within their lifetime, if only because this worker was not listening."""
        return {
            replica: held
            for replica, held in replicas.items()
            if now - self._last_heard(provider, replica) > held.lifetime
        }

    def _last_heard(self, provider: str, replica: str) -> float:
        known = (times.get(provider, {}) for times in (self._recent, self._earlier))
        names = replica, _EVERY_REPLICA
        return max(each.get(name, -math.inf) for each in known for name in names)

    async def _note(self, message: Msg) -> None:
        try:
            replica = _SENDER.decode(body_of(message.data)).replica
        except UNREADABLE:
            return
        now = time.monotonic()
        if now - self._rotated_at > 2 * PRESENCE_SECONDS:
            self._recent, self._earlier, self._rotated_at = defaultdict(dict), self._recent, now
        if sender := wire.sender(message.subject):
            agent, instance = split_address(sender[0])
            heard, replica = self._recent[agent], replica_key(replica, instance)
            has_room = replica in heard or len(heard) < 2 * MAX_REPLICAS
            heard[replica if has_room else _EVERY_REPLICA] = now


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
