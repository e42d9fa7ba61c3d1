"""Which providers offer each name, in Redis. Heartbeats rebuild it.

It only suggests candidates: each is decided in full before a requester hears of it.
"""

import time
import zlib
from collections.abc import Iterable
from typing import Any, Final

from redis.asyncio import Redis

from capneg_schemas.documents import Descriptor, Requirements
from capneg_workers.redis_link import KEY_PREFIX, reaching_redis

_REFRESH_SECONDS: Final = 300
_KEPT_SECONDS: Final = 3 * _REFRESH_SECONDS
_NAMES_COMPARED: Final = 16
_EVERYONE: Final = f"{KEY_PREFIX}:offering"
_MOST_NAMES: Final = 1000
_UNINDEXED: Final = f"{_EVERYONE}:unindexed"
"""Providers with more names, whose keys would hold up the worker. They are always candidates."""


def index_mark(descriptor: str, policy: str, now: int) -> bytes:
    """It changes when an entry is due again, which is at another moment for each descriptor."""
    period = (now // 1000 + zlib.crc32(descriptor.encode())) // _REFRESH_SECONDS
    return f"{descriptor[-16:]}{policy[-16:]}{period}".encode()


class Directory:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    async def enter(self, offer: Descriptor) -> None:
        now, keys = time.time(), list(_keys(offer))
        pipeline = self._redis.pipeline(transaction=False)
        for key in (_EVERYONE, *(keys if len(keys) <= _MOST_NAMES else [_UNINDEXED])):
            pipeline.zadd(key, {offer.agent: now + _KEPT_SECONDS})
            pipeline.expire(key, _KEPT_SECONDS)
        with reaching_redis():
            await pipeline.execute()

    async def candidates(self, require: Requirements) -> set[str]:
        """Starts from the rarest name. With no name required, it is every provider."""
        keys = list(_keys(require))[:_NAMES_COMPARED] or [_EVERYONE]
        pipeline = self._redis.pipeline(transaction=False)
        for key in keys:
            pipeline.zremrangebyscore(key, 0, time.time())
            pipeline.zcard(key)
        pipeline.zremrangebyscore(_UNINDEXED, 0, time.time())
        pipeline.zrange(_UNINDEXED, 0, -1)
        with reaching_redis():
            *sizes, unindexed = (await pipeline.execute())[1::2]
            (_, rarest), *others = sorted(zip(sizes, keys, strict=True))
            names: list[Any] = list(await self._redis.zrange(rarest, 0, -1))
            for _, key in others:
                scores = await self._redis.zmscore(key, names) if names else []
                names = [name for name, score in zip(names, scores, strict=True) if score]
        return {name.decode("latin-1") for name in (*names, *unindexed)}


def _keys(part: Descriptor | Requirements) -> Iterable[str]:
    tools = (tool.partition(":")[0] for tool in part.tools)
    kinds = {"tool": tools, "skill": part.skills, "feature": part.features}
    return dict.fromkeys(f"{_EVERYONE}:{kind}:{n}" for kind, names in kinds.items() for n in names)
