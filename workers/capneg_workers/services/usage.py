"""What an agent has stored within the retention, and whether that is too much for the disk.

The rule is the dynamic threshold of a shared buffer: a user may hold only a multiple of what is
still free. So the largest is stopped first, and always short of the end. The same rule divides an
agent's allowance among the parties that make it write: each must leave as much as it has used.
"""

import asyncio
import contextlib
import heapq
import math
from collections.abc import Hashable, Sequence
from typing import Final

from capneg_schemas.errors import Unavailable
from capneg_schemas.grant import LONGEST_LIFE
from capneg_schemas.records import ArchiverStatus
from capneg_workers.services.disk import room_of
from capneg_workers.store.redis import RedisStore

LARGEST_CHUNK: Final = 256 << 10
REDIS_SECONDS: Final = 0.5

_TIMES_THE_ROOM: Final = 8
_ALWAYS_ALLOWED: Final = 4 << 20
"""So the lightest users go on until the reserve."""
_PERIOD_SECONDS: Final = 5 * 86400
_PERIODS: Final = LONGEST_LIFE // _PERIOD_SECONDS
_MOST_PARTS: Final = 512
_TOO_LITTLE_TO_DIVIDE: Final = _ALWAYS_ALLOWED // 128
"""An agent's parts are counted from here on. Most providers never store this much."""

# KEYS: a hash of bytes by period. ARGV: the current period and the bytes to add to it, then each
# period and its bytes as this worker last read them, which restore a Redis that was emptied.
_ADD: Final = f"""#!lua flags=allow-oom
for i = 3, #ARGV, 2 do
    if (tonumber(redis.call('HGET', KEYS[1], ARGV[i])) or 0) < tonumber(ARGV[i + 1]) then
        redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1])
    end
end
redis.call('HINCRBY', KEYS[1], ARGV[1], ARGV[2])
redis.call('EXPIRE', KEYS[1], {(_PERIODS + 1) * _PERIOD_SECONDS})
local kept = {{}}
for _, period in ipairs(redis.call('HKEYS', KEYS[1])) do
    if tonumber(period) < ARGV[1] - {_PERIODS} then
        redis.call('HDEL', KEYS[1], period)
    else
        kept[#kept + 1] = {{tonumber(period), tonumber(redis.call('HGET', KEYS[1], period))}}
    end
end
return kept
"""


class RecentUse:
    """Bytes by name, which fade in about `seconds`. It keeps only the largest names."""

    __slots__ = ("_used",)

    def __init__(self) -> None:
        self._used: dict[Hashable, tuple[float, float]] = {}

    def of(self, name: Hashable, now: float, seconds: float) -> float:
        size, then = self._used.get(name, (0, now))
        return size * math.exp(min(0, then - now) / seconds)

    def add(self, name: Hashable, size: int, now: float, seconds: float) -> None:
        self._used[name] = max(0, self.of(name, now, seconds) + size), now
        if len(self._used) > _MOST_PARTS:
            kept = heapq.nlargest(_MOST_PARTS // 2, self._used, lambda n: self.of(n, now, seconds))
            self._used = {each: self._used[each] for each in kept}


class Usage:
    """One agent's bytes in the archive, as one worker knows them. `now` is in Unix seconds."""

    __slots__ = ("_is_sharing", "_parts", "_period", "_shared", "_unshared")

    def __init__(self) -> None:
        self._shared: Sequence[tuple[int, int]] = ()
        """Each period, and its bytes."""
        self._unshared = self._period = 0
        """Bytes, which all count for the period of the latest."""
        self._parts = RecentUse()
        self._is_sharing = False

    def total(self, now: float) -> int:
        oldest, total = now // _PERIOD_SECONDS - _PERIODS, 0
        for period, size in (*self._shared, (self._period, self._unshared)):
            total += size if period >= oldest else 0
        return total

    def add(self, part: Hashable, size: int, now: float) -> None:
        period = int(now // _PERIOD_SECONDS)
        kept = self._unshared if self._period >= period - _PERIODS else 0
        self._unshared, self._period = kept + size, period
        if self._shared or self._unshared > _TOO_LITTLE_TO_DIVIDE or size < 0:
            self._parts.add(part, size, now, LONGEST_LIFE)

    def is_too_much(self, part: Hashable, disk: ArchiverStatus, now: float) -> bool:
        """The mean of the part and the total counts, so an agent's largest part stops well
        before its others. Neither counts for more than the disk holds: the archive may be on
        another."""
        used, own = disk.total - disk.free, self._parts.of(part, now, LONGEST_LIFE)
        held = (min(self.total(now), used) + min(own, used)) / 2
        return held > max(_TIMES_THE_ROOM * room_of(disk), _ALWAYS_ALLOWED)

    async def share(self, redis: RedisStore, key: str) -> None:
        """Once a chunk has gathered, tell the other workers of it and learn of theirs."""
        if self._is_sharing or self._unshared < LARGEST_CHUNK:
            return
        self._is_sharing, due = True, self._unshared
        known = (number for pair in self._shared for number in pair)
        try:
            with contextlib.suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(REDIS_SECONDS):
                    kept = await redis.call("EVAL", _ADD, 1, key, self._period, due, *known)
                self._shared = tuple(dict(kept).items())
                self._unshared = max(0, self._unshared - due)
        finally:
            self._is_sharing = False
