"""A breaker for each provider that is consulted: one that lets handshakes lapse gets few new ones.

It is in Redis, as a question and its answer may pass through different workers.
"""

from dataclasses import dataclass
from typing import Final

from capneg_schemas.errors import Unavailable
from capneg_workers.redis_link import KEY_PREFIX
from capneg_workers.trips import Trips

_LAPSES: Final = 3
_FAIR_MILLIS: Final = 5000
"""With less time to answer than this, silence is no fault of the provider's."""
_REST_MILLIS: Final = 2000

# KEYS: the deadlines of unanswered handshakes, and the rest after a trial. ARGV: a handshake, and
# the milliseconds that it has. Only the earliest deadlines matter.
_ASKED: Final = f"""
local clock = redis.call('TIME')
redis.call('ZADD', KEYS[1], 'NX', clock[1] * 1000 + math.floor(clock[2] / 1000) + ARGV[2], ARGV[1])
redis.call('ZREMRANGEBYRANK', KEYS[1], {_LAPSES}, -1)
redis.call('EXPIRE', KEYS[1], 120)
"""
# Returns the milliseconds until the next trial, or 0 if this handshake may begin.
_ADMIT: Final = f"""
local clock = redis.call('TIME')
if redis.call('ZCOUNT', KEYS[1], 0, clock[1] * 1000 + clock[2] / 1000) < {_LAPSES}
    or redis.call('SET', KEYS[2], ARGV[1], 'NX', 'PX', {_REST_MILLIS})
    or redis.call('GET', KEYS[2]) == ARGV[1] then return 0 end
return math.min(math.max(1, redis.call('PTTL', KEYS[2])), {_REST_MILLIS})
"""


@dataclass(frozen=True)
class Silences:
    trips: Trips

    async def admit(self, provider: str, handshake_id: str) -> None:
        """Raises at once what the handshake would most likely end with."""
        command = "EVAL", _ADMIT, 2, *_keys(provider), handshake_id
        if wait := await self.trips.send(command).result():
            message = f"{provider} has not answered its last handshakes"
            raise Unavailable(message, code="handshake_timeout", retry_after=wait / 1000)

    async def asked(self, provider: str, handshake_id: str, millis: int) -> None:
        if millis >= _FAIR_MILLIS:
            command = "EVAL", _ASKED, 1, _keys(provider)[0], handshake_id, millis
            await self.trips.send(command).result()

    async def end(self, provider: str) -> None:
        await self.trips.send(("DEL", *_keys(provider))).result()


def _keys(provider: str) -> tuple[str, str]:
    key = f"{KEY_PREFIX}:unanswered:{{{provider}}}"
    return key, f"{key}:trial"
