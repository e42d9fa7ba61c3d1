"""Decisions in Redis, refusals included.

The key covers every input of the decision, so an entry is never stale, only unused. The value has
a MAC over key and verdict, so whoever can write to Redis can neither forge nor move one.
"""

import contextlib
import hashlib
import hmac
import random
from typing import Final

import msgspec
from redis.asyncio import Redis

from capneg import engine
from capneg.engine import Party, Verdict
from capneg_schemas.canonical import encode
from capneg_schemas.errors import Unavailable
from capneg_schemas.records import Digests
from capneg_workers.redis_link import KEY_PREFIX, reaching_redis

_TTL_SECONDS: Final = (240, 300)
_LARGEST_ENTRY: Final = 4 << 20
_MAC_SIZE: Final = 32
_DECODER: Final = msgspec.json.Decoder(Verdict)


def cache_key(
    requester: Party, provider: Party, version: str | None, digests: Digests, sunset: int | None
) -> str:
    """`sunset` is the next one, which stands for the time: the key changes as it passes."""
    inputs = encode([engine.VERSION, requester, provider, version, digests, sunset])
    names = f"{requester.name}:{provider.name}"
    return f"{KEY_PREFIX}:decision:{names}:{hashlib.sha256(inputs).hexdigest()}"


class DecisionCache:
    def __init__(self, redis: Redis, secret: bytes) -> None:
        self._redis = redis
        self._secret = secret

    async def get(self, key: str) -> Verdict | None:
        with reaching_redis():
            value = await self._redis.get(key)
        if not isinstance(value, bytes):
            return None
        mac, data = value[:_MAC_SIZE], value[_MAC_SIZE:]
        return _DECODER.decode(data) if hmac.compare_digest(mac, self._mac(key, data)) else None

    async def put(self, key: str, verdict: Verdict) -> None:
        data = encode(verdict)
        if len(data) > _LARGEST_ENTRY:
            return
        # The decision stands whether or not Redis has room for it.
        with contextlib.suppress(Unavailable), reaching_redis():
            await self._redis.set(key, self._mac(key, data) + data, random.randint(*_TTL_SECONDS))

    def _mac(self, key: str, data: bytes) -> bytes:
        return hmac.digest(self._secret, key.encode() + b"\n" + data, "sha256")
