"""A breaker for each provider that is consulted: one that lets handshakes lapse gets few new ones.

It is in Redis, as a question and its answer may pass through different workers. A lapse shows only
that the provider was slower than that requester's patience, and perhaps only for that requester.
"""

from dataclasses import dataclass
from typing import Final

from capneg_schemas.errors import Unavailable
from capneg_schemas.messages import Negotiate
from capneg_workers.redis_link import KEY_PREFIX
from capneg_workers.trips import Trips

_LAPSES: Final = 3
_MOST_KEPT: Final = 64
_REST_MILLIS: Final = 2000

# KEYS: "REQUESTER PATIENCE ID" of each unanswered handshake, by its deadline. ARGV: one of them,
# and the milliseconds that it has left.
_ASKED: Final = f"""
local clock = redis.call('TIME')
redis.call('ZADD', KEYS[1], 'NX', clock[1] * 1000 + math.floor(clock[2] / 1000) + ARGV[2], ARGV[1])
redis.call('ZREMRANGEBYRANK', KEYS[1], {_MOST_KEPT}, -1)
redis.call('EXPIRE', KEYS[1], 120)
"""
# KEYS: the same, and the rest after a trial. ARGV: a requester, its patience and a handshake.
# Returns the milliseconds until the next trial, or 0 if this handshake may begin.
_ADMIT: Final = f"""
local clock = redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000
local own, requesters, seen = 0, 0, {{}}
for _, lapse in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], 0, now)) do
    local requester, patience = string.match(lapse, '(%S+) (%d+)')
    if requester and tonumber(patience) >= tonumber(ARGV[2]) then
        if requester == ARGV[1] then own = own + 1 end
        if not seen[requester] then seen[requester], requesters = true, requesters + 1 end
    end
end
if math.max(own, requesters) < {_LAPSES}
    or redis.call('SET', KEYS[2], ARGV[3], 'NX', 'PX', {_REST_MILLIS})
    or redis.call('GET', KEYS[2]) == ARGV[3] then return 0 end
return math.min(math.max(1, redis.call('PTTL', KEYS[2])), {_REST_MILLIS})
"""


@dataclass(frozen=True)
class Silences:
    trips: Trips

    async def admit(self, message: Negotiate, handshake_id: str) -> None:
        """Raises at once what the handshake would most likely end with."""
        keys, asking = _keys(message.provider), (message.agent, message.within, handshake_id)
        if wait := await self.trips.send(("EVAL", _ADMIT, 2, *keys, *asking)).result():
            problem = f"{message.provider} has not answered its last handshakes in time"
            raise Unavailable(problem, code="handshake_timeout", retry_after=wait / 1000)

    async def asked(self, message: Negotiate, handshake_id: str, millis_left: int) -> None:
        # One that its requester has left little of says nothing about the provider.
        if millis_left >= message.within / 2:
            key, entry = (
                _keys(message.provider)[0],
                f"{message.agent} {message.within} {handshake_id}",
            )
            await self.trips.send(("EVAL", _ASKED, 1, key, entry, millis_left)).result()

    async def end(self, provider: str) -> None:
        await self.trips.send(("DEL", *_keys(provider))).result()


def _keys(provider: str) -> tuple[str, str]:
    key = f"{KEY_PREFIX}:unanswered:{{{provider}}}"
    return key, f"{key}:trial"
