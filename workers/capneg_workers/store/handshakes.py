"""Handshakes in progress, and a circuit breaker for providers that do not answer them.

Both are in Redis, because the steps of one handshake may pass through different workers.
"""

from dataclasses import dataclass
from typing import Any, Final

import msgspec
from cachetools import TTLCache
from msgspec import Raw, Struct
from msgspec.structs import replace

from capneg._clock import now_millis
from capneg_schemas.documents import Descriptor
from capneg_schemas.encoding import Canonical, encode
from capneg_schemas.errors import Unavailable
from capneg_schemas.instances import split_address
from capneg_schemas.records import Side
from capneg_schemas.wire import (
    CLOCK_SKEW_SECONDS,
    MAX_TIMEOUT_SECONDS,
    TRANSITIONS,
    Negotiate,
    Phase,
    Step,
)
from capneg_workers.store.accounts import Account, Charge
from capneg_workers.store.keys import Keyring
from capneg_workers.store.redis import KEY_PREFIX, RedisStore

# As long as a worker would accept any message of the same negotiation.
_KEPT_SECONDS: Final = MAX_TIMEOUT_SECONDS + 3 * CLOCK_SKEW_SECONDS

_HANDSHAKE_BYTES: Final = 512
_MOST_ANSWERS: Final = 50_000

_COMPARE_AND_SET: Final = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2], 'EX', ARGV[3])
return 1
"""

_LAPSES: Final = 3
_MOST_KEPT: Final = 64
_REST_MILLIS: Final = 2000

# KEYS: a sorted set of the unanswered handshakes, each "REQUESTER WITHIN ID", by deadline.
# ARGV: one such entry, and the milliseconds that it has left.
_ASKED: Final = f"""
local clock = redis.call('TIME')
redis.call('ZADD', KEYS[1], 'NX', clock[1] * 1000 + math.floor(clock[2] / 1000) + ARGV[2], ARGV[1])
redis.call('ZREMRANGEBYRANK', KEYS[1], {_MOST_KEPT}, -1)
redis.call('EXPIRE', KEYS[1], 120)
"""
# KEYS: the same set, and the latest trial. ARGV: a requester, its `within` and a handshake's id.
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


class Handshake(Struct, frozen=True, omit_defaults=True):
    """The address `asker` sent the query, with that `key`. `deadline` is in Unix milliseconds."""

    asker: str
    key: str
    provider: str
    deadline: int
    phase: Phase = "queried"
    answer_digest: str | None = None
    proposal: str | None = None
    refusal: tuple[Side, str] | None = None


class HandshakeStore:
    """Each step is one compare-and-set, so any worker can take it."""

    def __init__(self, redis: RedisStore, keyring: Keyring, charge: Charge) -> None:
        self._redis = redis
        self._keyring = keyring
        self._charge = charge
        self._paid_answers: TTLCache[str, bool] = TTLCache(_MOST_ANSWERS, _KEPT_SECONDS)

    async def keep_answer(self, answer: Canonical[Descriptor], asker: str) -> None:
        """Store it under its digest, so that a provider pays once for an answer that it repeats."""
        if answer.digest not in self._paid_answers:
            size = _HANDSHAKE_BYTES + len(answer.json)
            await self._charge(Account(answer.value.agent, "handshakes", part=asker), size)
            self._paid_answers[answer.digest] = True
        key = _answer_key(answer.digest)
        await self._redis.call(
            "SET", key, self._keyring.seal(key, answer.json), "EX", _KEPT_SECONDS
        )

    async def answer(self, digest: str) -> Raw | None:
        key = _answer_key(digest)
        data = self._keyring.unseal(key, await self._redis.call("GET", key))
        return Raw(data) if data else None

    async def get(self, handshake_id: str) -> Handshake | None:
        return (await self._read(_key(handshake_id)))[0]

    async def take(
        self, handshake_id: str, step: Step, start: Handshake, **fields: Any
    ) -> Handshake:
        """Take the step, if it is allowed now and time is not up. Returns the handshake either way.

        `start` is the state to begin from if Redis has none.
        """
        key = _key(handshake_id)
        while True:
            held, sealed = await self._read(key)
            current = held or start
            phase = TRANSITIONS.get((held.phase if held else None, step))
            if phase is None or now_millis() > current.deadline:
                return current
            if held is None:
                await self._charge(
                    Account(split_address(start.asker)[0], "handshakes"), _HANDSHAKE_BYTES
                )
            moved = replace(current, phase=phase, **fields)
            arguments = sealed, self._keyring.seal(key, encode(moved)), _KEPT_SECONDS
            if await self._redis.call("EVAL", _COMPARE_AND_SET, 1, key, *arguments):
                return moved

    async def _read(self, key: str) -> tuple[Handshake | None, bytes | str]:
        sealed = await self._redis.call("GET", key)
        data = self._keyring.unseal(key, sealed)
        return msgspec.json.decode(data, type=Handshake) if data else None, sealed or b""


def _key(handshake_id: str) -> str:
    return f"{KEY_PREFIX}:handshake:{handshake_id}"


def _answer_key(digest: str) -> str:
    return f"{KEY_PREFIX}:answer:{digest}"


@dataclass(frozen=True)
class ProviderBreaker:
    """Refuses most new handshakes with a provider that has let several time out.

    A timeout shows only that the provider was slower than that requester allowed, and perhaps only
    for that requester. So it counts only against handshakes that allow no more time, and against
    other requesters only once several have met one.
    """

    redis: RedisStore

    async def check(self, message: Negotiate, handshake_id: str) -> None:
        """While the breaker is open, raises the error that the handshake would likely end with."""
        keys, asking = (
            _breaker_keys(message.provider),
            (message.agent, message.within, handshake_id),
        )
        if wait := await self.redis.call("EVAL", _ADMIT, 2, *keys, *asking):
            problem = f"{message.provider} has not answered its last handshakes in time"
            raise Unavailable(problem, code="handshake_timeout", retry_after=wait / 1000)

    async def note_question(self, message: Negotiate, handshake_id: str, millis_left: int) -> None:
        # If the requester has used up most of the time, a timeout says nothing about the provider.
        if millis_left >= message.within / 2:
            key, _ = _breaker_keys(message.provider)
            entry = f"{message.agent} {message.within} {handshake_id}"
            await self.redis.call("EVAL", _ASKED, 1, key, entry, millis_left)

    async def close(self, provider: str) -> None:
        await self.redis.call("DEL", *_breaker_keys(provider))


def _breaker_keys(provider: str) -> tuple[str, str]:
    key = f"{KEY_PREFIX}:unanswered:{{{provider}}}"
    return key, f"{key}:trial"
