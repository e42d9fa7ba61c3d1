"""Allowances in Redis, by the generic cell rate algorithm and by Redis's own clock.

A key holds the time at which its allowance is whole again. So a missing key is a whole allowance.
"""

import math
from collections.abc import Sequence
from typing import Final, Literal, NamedTuple

from capneg_workers.redis_lines import Command
from capneg_workers.redis_link import KEY_PREFIX
from capneg_workers.trips import Slip, Trips

Side = Literal["requester", "provider"]

_MICROS: Final = 1_000_000
_LONGEST: Final = 10**15
"""Microseconds. Added to the time, it is still exact in Lua's numbers."""

# ARGV: for each key, the microseconds that one request costs and that a whole burst does; then
# the number of requests. Only those that a key lets pass go on to the next.
# Returns, for each key, how many passed, and the wait until another could.
# A time too far ahead is pulled back: a new master's clock may be behind the old one's.
_SPEND: Final = b"""#!lua flags=allow-oom
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
local passed, result = tonumber(ARGV[#ARGV]), {}
for i, key in ipairs(KEYS) do
    local cost, whole = tonumber(ARGV[2 * i - 1]), tonumber(ARGV[2 * i])
    local held = tonumber(redis.pcall('GET', key)) or 0
    local owed = held > now and math.min(held - now, whole) or 0
    passed = math.min(passed, math.floor((whole - owed) / cost))
    owed = owed + passed * cost
    if owed > 0 and now + owed ~= held then
        redis.call('SET', key, string.format('%.0f', now + owed),
            'PX', string.format('%.0f', owed / 1000 + 1000))
    end
    result[2 * i - 1], result[2 * i] = passed, owed + cost - whole
end
return result
"""


class Rate(NamedTuple):
    per_second: float
    burst: int


class Allowance(NamedTuple):
    """`weight` is how many requests this one counts for, up to a whole burst."""

    side: Side
    name: str
    rate: Rate
    weight: int = 1
    is_overall: bool = False
    """It is the requester's for all providers together."""


class Shortfall(NamedTuple):
    allowance: Allowance
    wait: float


class Charge:
    """Allowances to spend in turn, up to the first that falls short. It can be used again."""

    def __init__(self, trips: Trips, allowances: Sequence[Allowance]) -> None:
        self._trips = trips
        parts = [[each] for each in allowances] if trips.is_sharded else [allowances]
        self._steps = [(part, _command(part)) for part in parts]

    def begin(self) -> Slip:
        return self._trips.send(self._steps[0][1], counted=True)

    async def spend(self, begun: Slip | None) -> Shortfall | None:
        for allowances, command in self._steps:
            slip, begun = begun or self._trips.send(command, counted=True), None
            result = await slip.result()
            if slip.place >= result[-2]:
                short = next(n for n, passed in enumerate(result[::2]) if slip.place >= passed)
                return Shortfall(allowances[short], result[2 * short + 1] / _MICROS)
        return None


def _command(allowances: Sequence[Allowance]) -> Command:
    keys: list[bytes] = []
    figures: list[bytes] = []
    for side, name, rate, weight, _ in allowances:
        # At a rate too low to count exactly, it is the rate that gives way, and never the burst.
        burst = min(rate.burst, _LONGEST)
        cost = math.ceil(min(_MICROS / rate.per_second, _LONGEST // burst))
        # With the rate in the key, a debt under one limit is never read under another.
        keys.append(f"{KEY_PREFIX}:allowance:{side}:{name}:{cost}:{rate.burst}".encode())
        figures += b"%d" % (cost * min(weight, burst)), b"%d" % (cost * burst)
    return "EVAL", _SPEND, len(keys), *keys, *figures
