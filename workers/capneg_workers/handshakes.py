"""Handshakes in progress, in Redis. Each step is one compare-and-set, on whichever worker."""

from typing import Any, Final

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace
from redis.asyncio import Redis

from capneg._clock import now_millis
from capneg_schemas.canonical import encode
from capneg_schemas.handshake import TRANSITIONS, Phase, Side, Step
from capneg_schemas.messages import CLOCK_SKEW_SECONDS, MAX_TIMEOUT_SECONDS
from capneg_workers.keyring import Keyring
from capneg_workers.redis_link import KEY_PREFIX, reaching_redis

# For as long as a worker takes any message of the same negotiation.
_KEPT_SECONDS: Final = MAX_TIMEOUT_SECONDS + 3 * CLOCK_SKEW_SECONDS

_COMPARE_AND_SET: Final = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2], 'EX', ARGV[3])
return 1
"""


class Handshake(Struct, frozen=True, omit_defaults=True):
    """`asker` sent the query, with that `key`. `deadline` is in Unix milliseconds."""

    asker: str
    key: str
    provider: str
    deadline: int
    phase: Phase = "queried"
    answer: Raw = Raw(b"null")
    proposal: str | None = None
    refusal: tuple[Side, str] | None = None

    @property
    def has_answer(self) -> bool:
        return bytes(self.answer) != b"null"


class Handshakes:
    def __init__(self, redis: Redis, keyring: Keyring) -> None:
        self._redis = redis
        self._keyring = keyring
        self._compare_and_set = redis.register_script(_COMPARE_AND_SET)

    async def get(self, handshake_id: str) -> Handshake | None:
        return (await self._read(_key(handshake_id)))[0]

    async def take(
        self, handshake_id: str, step: Step, start: Handshake, **fields: Any
    ) -> Handshake:
        """Take the step if the table has it and time is not up. Returns the handshake either way.

        `start` is what a query begins with. It stands in for one that Redis has lost.
        """
        key = _key(handshake_id)
        while True:
            held, sealed = await self._read(key)
            current = held or start
            phase = TRANSITIONS.get((held.phase if held else None, step))
            if phase is None or now_millis() > current.deadline:
                return current
            moved = replace(current, phase=phase, **fields)
            arguments = [sealed, self._keyring.seal(key, encode(moved)), _KEPT_SECONDS]
            with reaching_redis():
                if await self._compare_and_set([key], arguments):
                    return moved

    async def _read(self, key: str) -> tuple[Handshake | None, bytes | str]:
        with reaching_redis():
            sealed = await self._redis.get(key)
        data = self._keyring.unseal(key, sealed)
        return msgspec.json.decode(data, type=Handshake) if data else None, sealed or b""


def _key(handshake_id: str) -> str:
    return f"{KEY_PREFIX}:handshake:{handshake_id}"
