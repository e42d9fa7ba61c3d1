"""The providers' descriptors, in Redis.

Redis is not trusted. It holds the provider's own signed messages: the advertisement, and the
latest heartbeat, which names it by digest. A descriptor counts only while one of the two is
fresh, so whoever can write to Redis can hide an offer, but not forge one or keep an old one alive.
"""

from typing import Final, NamedTuple, cast

import msgspec
from redis.asyncio import Redis

from capneg.engine import expand
from capneg_schemas.canonical import UNREADABLE, Canonical
from capneg_schemas.documents import Descriptor
from capneg_schemas.errors import InvalidInput
from capneg_schemas.messages import (
    CLOCK_SKEW_SECONDS,
    Advertise,
    Heartbeat,
    Message,
    Standing,
    Withdraw,
    presence_seconds,
)
from capneg_schemas.policy import Policy
from capneg_schemas.signing import body_of
from capneg_workers.documents import DocumentReader
from capneg_workers.memo import Memo
from capneg_workers.redis_link import KEY_PREFIX, reaching_redis
from capneg_workers.registry import Member

# ARGV: action, generation, digest, the signed frame, and for "advertise" the lifetime in seconds.
_UPDATE: Final = """
local key, action, generation, digest, frame = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local held = redis.call('HMGET', key, 'generation', 'digest', 'lifetime')
local same = held[1] == generation and held[2] == digest
if action == 'advertise' and (same or tonumber(generation) > (tonumber(held[1]) or 0)) then
    redis.call('HSET', key, 'generation', generation, 'digest', digest, 'lifetime', ARGV[5],
        'advertisement', frame, 'heartbeat', '')
    redis.call('EXPIRE', key, ARGV[5])
    return {generation, digest}
elseif action == 'heartbeat' and same then
    redis.call('HSET', key, 'heartbeat', frame)
    redis.call('EXPIRE', key, held[3])
elseif action == 'withdraw' and same then
    redis.call('DEL', key)
    return {'0', ''}
end
return {held[1] or '0', held[2] or ''}
"""

_SignOfLife = Advertise | Heartbeat
_DECODER: Final = msgspec.json.Decoder(_SignOfLife)


class _Offer(NamedTuple):
    descriptor: Canonical[Descriptor]
    fresh_until: int


class Providers:
    def __init__(self, redis: Redis, documents: DocumentReader, issuer: str) -> None:
        self._redis = redis
        self._documents = documents
        self._issuer = issuer
        self._update = redis.register_script(_UPDATE)
        self._verified: Memo[tuple[str, bytes], _SignOfLife] = Memo(16 << 20)

    async def advertise(self, message: Advertise, frame: bytes, policy: Policy) -> Standing:
        descriptor = await self._documents.read(message.descriptor, Descriptor, message.agent)
        # So that the provider hears of a profile that does not fit, and not its requesters.
        expand(descriptor.value, policy, "descriptor")
        lifetime = presence_seconds(descriptor.value)
        arguments = "advertise", message.generation, descriptor.digest, frame, lifetime
        return await self._apply(message, *arguments)

    async def heartbeat(self, message: Heartbeat, frame: bytes) -> Standing:
        return await self._apply(message, "heartbeat", message.generation, message.digest, frame)

    async def withdraw(self, message: Withdraw) -> Standing:
        return await self._apply(message, "withdraw", message.generation, message.digest, b"")

    async def descriptor(self, provider: Member, now: int) -> Canonical[Descriptor] | None:
        """What the provider offers, or None if it is absent."""
        key = _key(provider.name)
        with reaching_redis():
            held = await self._redis.hmget(key, ["advertisement", "heartbeat"])
            if not any(held):
                return None
            advertisement, heartbeat = cast("list[bytes | None]", held)
            offer = await self._verify(provider, advertisement or b"", heartbeat or b"")
            if offer is None or offer.fresh_until < now:
                # With the entry gone, the next heartbeat brings a sound one.
                await self._redis.delete(key)
                return None
        return offer.descriptor

    async def _apply(self, message: Message, *arguments: str | int | bytes) -> Standing:
        with reaching_redis():
            generation, digest = await self._update([_key(message.agent)], arguments)
        return Standing(int(generation) if generation.isdigit() else 0, digest.decode("latin-1"))

    async def _verify(self, provider: Member, first: bytes, latest: bytes) -> _Offer | None:
        advertisement = self._signed_by(provider, first)
        if not isinstance(advertisement, Advertise):
            return None
        try:
            descriptor = await self._documents.read(
                advertisement.descriptor, Descriptor, provider.name
            )
        except InvalidInput:
            return None
        heard = advertisement.sent
        if latest:
            heartbeat = self._signed_by(provider, latest)
            if not isinstance(heartbeat, Heartbeat) or heartbeat.digest != descriptor.digest:
                return None
            heard = heartbeat.sent
        return _Offer(
            descriptor, heard + (presence_seconds(descriptor.value) + CLOCK_SKEW_SECONDS) * 1000
        )

    def _signed_by(self, provider: Member, frame: bytes) -> _SignOfLife | None:
        message = self._verified.get((provider.key.text, frame))
        if message is None:
            if not provider.key.has_signed("message", frame):
                return None
            try:
                message = _DECODER.decode(body_of(frame))
            except UNREADABLE:
                return None
            self._verified.put((provider.key.text, frame), message, 512 + 2 * len(frame))
        return message if (message.agent, message.broker) == (provider.name, self._issuer) else None


def _key(name: str) -> str:
    return f"{KEY_PREFIX}:provider:{name}"
