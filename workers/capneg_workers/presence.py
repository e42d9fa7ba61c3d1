"""When each replica was last heard from, in Redis.

Redis is not trusted. A provider is present only on the word of its own signed, fresh message, so
whoever can write to Redis can hide a provider, but not keep a silent one alive. Nor is a
replica dropped on the word of Redis alone: see `heartbeat_monitor`.
"""

from typing import Final

import msgspec
from redis.asyncio import Redis

from capneg_schemas.canonical import UNREADABLE
from capneg_schemas.messages import (
    CLOCK_SKEW_SECONDS,
    MAX_TIMEOUT_SECONDS,
    Advertise,
    Heartbeat,
    Withdraw,
)
from capneg_schemas.records import Roster
from capneg_schemas.signing import body_of
from capneg_workers.memo import Memo
from capneg_workers.redis_link import KEY_PREFIX, reaching_redis
from capneg_workers.registry import Member
from capneg_workers.trips import Slip, Trips

# Kept long after a replica fell silent, as the evidence by which its successor can drop it at once.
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

# For as long as a worker takes any message that was sent before.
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


class Signs(msgspec.Struct, frozen=True):
    """For each replica R: `heard:R` (a time), `frame:R` and `indexed:R`."""

    fields: dict[bytes, bytes]

    @property
    def revision(self) -> int:
        """That of the latest roster which a worker has seen."""
        return _number(self.get("revision"))

    def heard(self, replica: str) -> int:
        """Unix milliseconds, or 0 if Redis does not know."""
        return _number(self.get(f"heard:{replica}"))

    def get(self, field: str) -> bytes:
        return self.fields.get(field.encode(), b"")


class Presence:
    def __init__(self, redis: Redis, trips: Trips, issuer: str) -> None:
        self._trips = trips
        self._redis = redis
        self._issuer = issuer
        self._verified: Memo[tuple[str, bytes], _SignOfLife] = Memo(4 << 20)

    def ask(self, provider: str) -> Slip:
        """For `signs`, so that the question shares a trip with another."""
        return self._trips.send(("HGETALL", _key(provider)))

    async def signs(self, provider: str, asked: Slip | None = None) -> Signs:
        fields = await (asked or self.ask(provider)).result()
        if isinstance(fields, list):  # As the older of Redis's two protocols has it.
            fields = dict(zip(fields[::2], fields[1::2], strict=True))
        return Signs(fields)

    async def note(self, provider: str, revision: int, fields: dict[str, bytes | int]) -> None:
        pairs = [part for pair in fields.items() for part in pair]
        command = "EVAL", _WRITE, 1, _key(provider), _KEPT_SECONDS, revision, *pairs
        await self._trips.send(command).result()

    async def take_in_order(self, message: Advertise | Withdraw) -> bool:
        """False if its replica has since spoken of the same generation or a higher one."""
        key = f"{KEY_PREFIX}:order:{message.agent}:{message.replica}"
        with reaching_redis():
            later = await self._redis.eval(
                _ORDER, 1, key, message.generation, message.sent, _ORDER_SECONDS
            )
        return all(_number(generation) < message.generation for generation in later)

    def is_present(self, provider: Member, roster: Roster, signs: Signs, now: int) -> bool:
        for replica, advertisement in roster.replicas.items():
            silent_since = now - advertisement.lifetime * 1000
            if signs.heard(replica) >= silent_since:
                message = self._signed_by(provider, signs.get(f"frame:{replica}"))
                if message and message.sent >= silent_since - CLOCK_SKEW_SECONDS * 1000:
                    return True
        return False

    def _signed_by(self, provider: Member, frame: bytes) -> _SignOfLife | None:
        message = self._verified.get((provider.key.text, frame))
        if message is None:
            if provider.key_that_signed(frame) is None:
                return None
            try:
                message = _DECODER.decode(body_of(frame))
            except UNREADABLE:
                return None
            self._verified.put((provider.key.text, frame), message, 512 + 2 * len(frame))
        return message if (message.agent, message.broker) == (provider.name, self._issuer) else None


def _key(name: str) -> str:
    return f"{KEY_PREFIX}:presence:{name}"


def _number(text: object) -> int:
    return int(text) if isinstance(text, bytes) and text.isdigit() and len(text) < 19 else 0
