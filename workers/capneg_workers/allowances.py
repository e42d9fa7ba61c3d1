"""Allowances in Redis, by the generic cell rate algorithm and by Redis's own clock.

A key holds the time at which its allowance is whole again. So a missing key is a whole allowance.
"""

import math
from typing import Final, NamedTuple

from redis.asyncio import Redis

from capneg_workers.redis_link import KEY_PREFIX, reaching_redis

_MICROS: Final = 1_000_000
_LONGEST: Final = 10**15
"""Microseconds. Added to the time, it is still exact in Lua's numbers."""

# ARGV: the microseconds that one request costs, and that a whole burst does. Returns the wait.
# A time too far ahead is pulled back: a new master's clock may be behind the old one's.
_SPEND: Final = """#!lua flags=allow-oom
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
local cost, whole = tonumber(ARGV[1]), tonumber(ARGV[2])
local held = tonumber(redis.pcall('GET', KEYS[1])) or 0
local owed = held > now and math.min(held - now, whole) or 0
local wait = math.max(0, owed + cost - whole)
if wait == 0 then owed = owed + cost end
if now + owed ~= held then
    redis.call('SET', KEYS[1], string.format('%.0f', now + owed),
        'PX', string.format('%.0f', owed / 1000 + 1000))
end
return wait
"""


class Rate(NamedTuple):
    per_second: float
    burst: int


class Allowances:
    def __init__(self, redis: Redis) -> None:
        self._spend = redis.register_script(_SPEND)

    async def spend(self, owner: str, rate: Rate) -> float:
        """Returns 0; or, having spent nothing, the seconds until there is enough."""
        cost = math.ceil(min(_MICROS / rate.per_second, _LONGEST))
        whole = min(cost * rate.burst, _LONGEST)
        # With the rate in the key, a debt under one limit is never read under another.
        key = f"{KEY_PREFIX}:allowance:{owner}:{cost}:{rate.burst}"
        with reaching_redis():
            return int(await self._spend([key], [cost, whole])) / _MICROS
