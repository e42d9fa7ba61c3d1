"""Decisions in Redis, refusals included.

The key covers every input of the decision, so an entry is never stale, only unused. The value has
a MAC over key and verdict, so whoever can write to Redis can neither forge nor move one.
"""

import contextlib
import hashlib
import random
from typing import Final

import msgspec
from redis.asyncio import Redis

from capneg import engine
from capneg.engine import Party, Verdict
from capneg_schemas.canonical import encode
from capneg_schemas.errors import Unavailable
from capneg_schemas.records import Digests
from capneg_workers.keyring import Keyring
from capneg_workers.redis_link import KEY_PREFIX, reaching_redis

_TTL_SECONDS: Final = (240, 300)
_LARGEST_ENTRY: Final = 4 << 20
_DECODER: Final = msgspec.json.Decoder(Verdict)


def cache_key(requester: Party, provider: Party, digests: Digests, others: object) -> str:
    """Among the `others` is the next sunset, which stands for the time."""
    inputs = encode([engine.VERSION, requester, provider, digests, others])
    names = f"{requester.name}:{provider.name}"
    return f"{KEY_PREFIX}:decision:{names}:{hashlib.sha256(inputs).hexdigest()}"


class DecisionCache:
    def __init__(self, redis: Redis, keyring: Keyring) -> None:
        self._redis = redis
        self._keyring = keyring

    async def get(self, key: str) -> Verdict | None:
        with reaching_redis():
            value = await self._redis.get(key)
        data = self._keyring.unseal(key, value)
        return _DECODER.decode(data) if data else None

    async def put(self, key: str, verdict: Verdict) -> None:
        data = encode(verdict)
        if len(data) > _LARGEST_ENTRY:
            return
        # The decision stands whether or not Redis has room for it.
        with contextlib.suppress(Unavailable), reaching_redis():
            await self._redis.set(key, self._keyring.seal(key, data), random.randint(*_TTL_SECONDS))
