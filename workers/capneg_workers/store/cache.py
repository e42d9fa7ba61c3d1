"""Two caches in Redis: decisions, and the position of each grant's record in the audit."""

import asyncio
import contextlib
import hashlib
import random
from operator import itemgetter
from typing import Final

import msgspec
from cachetools import LRUCache

from capneg import engine
from capneg.engine import Party, Verdict
from capneg_schemas.decision import Decision, Finding
from capneg_schemas.encoding import encode
from capneg_schemas.errors import Unavailable
from capneg_schemas.records import DecisionRecord, Digests
from capneg_schemas.signing import encode_quickly
from capneg_workers.store.accounts import Account, Charge, free_of_charge
from capneg_workers.store.grants import Ledger
from capneg_workers.store.keys import Keyring
from capneg_workers.store.redis import KEY_PREFIX, RedisStore, Script, as_number

CLAIM_SECONDS: Final = 5

_FORMAT: Final = 2
_TTL_SECONDS: Final = (240, 300)
_LARGEST_ENTRY: Final = 4 << 20
_LOCAL_BYTES: Final = 2 << 20
"""Of JSON. A verdict takes about three times that."""
_SECONDS_PAST_EXPIRY: Final = 120
_INDEX_TIMEOUT_SECONDS: Final = 0.25

_SET: Final = Script("redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])")
_GET: Final = Script("return redis.call('GET', KEYS[1])", "no-writes")


class _Entry(msgspec.Struct, frozen=True):
    """`disclosed` is left out if it is the decision's own findings, as it mostly is."""

    decision: Decision
    disclosed: tuple[Finding, ...] | None
    ends_at: int | None


_DECODER: Final = msgspec.json.Decoder(_Entry)


class DecisionCache:
    """Verdicts, refusals included. Those that were read from Redis are also kept in this process.

    The key covers every input of the decision, so an entry is never stale. The value has a MAC over
    key and verdict, so a writer to Redis can neither forge an entry nor move one.
    """

    def __init__(
        self, redis: RedisStore, keyring: Keyring, charge: Charge = free_of_charge
    ) -> None:
        self._charge = charge
        self._redis = redis
        self._keyring = keyring
        self._local: LRUCache[str, tuple[Verdict, int]] = LRUCache(_LOCAL_BYTES, itemgetter(1))

    def key(self, requester: Party, provider: Party, digests: Digests, others: object) -> str:
        """`others` is every further input. Among them, the next sunset stands for the time."""
        # Retiring the key that made the MACs thus also empties the local cache.
        sealer = self._keyring.identity.public.thumbprint
        inputs = encode([engine.VERSION, _FORMAT, sealer, requester, provider, digests, others])
        names = f"{requester.name}:{provider.name}"
        return f"{KEY_PREFIX}:decision:{names}:{hashlib.sha256(inputs).hexdigest()}"

    def known(self, key: str) -> Verdict | None:
        """From this process alone."""
        return known[0] if (known := self._local.get(key)) else None

    async def get(self, key: str) -> Verdict | None:
        """From Redis."""
        data = self._keyring.unseal(key, await self._redis.run(_GET, (key,)))
        if data is None:
            return None
        entry = _DECODER.decode(data)
        disclosed = entry.decision.findings if entry.disclosed is None else entry.disclosed
        verdict = Verdict(entry.decision, disclosed, entry.ends_at)
        self._local[key] = verdict, len(data)
        return verdict

    async def put(self, key: str, verdict: Verdict, payer: str) -> None:
        disclosed = None if verdict.disclosed == verdict.decision.findings else verdict.disclosed
        data = encode_quickly(_Entry(verdict.decision, disclosed, verdict.ends_at))
        if len(data) > _LARGEST_ENTRY:
            return
        seconds = random.randint(*_TTL_SECONDS)
        # The decision stands whether or not Redis, or the payer's quota, has room for it.
        with contextlib.suppress(Unavailable):
            await self._charge(Account(payer, "cache"), len(key) + len(data))
            await self._redis.call("SET", key, self._keyring.seal(key, data), "EX", seconds)

    async def claim(self, key: str) -> bool:
        """Tell other workers that this one is making the decision. False if another already is."""
        with contextlib.suppress(Unavailable):
            return bool(
                await self._redis.call("SET", _claim_key(key), 1, "NX", "EX", CLAIM_SECONDS)
            )
        return True

    async def release(self, key: str) -> None:
        with contextlib.suppress(Unavailable):
            await self._redis.call("DEL", _claim_key(key))


class GrantIndex:
    """Finds a grant's record by its id. Redis holds a hint; without one, the audit is searched."""

    def __init__(self, redis: RedisStore, ledger: Ledger) -> None:
        self._redis = redis
        self._ledger = ledger

    def add(self, record: DecisionRecord, position: int) -> None:
        """It is only a hint, so nobody waits for it."""
        seconds = record.lifetime + _SECONDS_PAST_EXPIRY
        with contextlib.suppress(Unavailable):
            self._redis.start(_SET, (_grant_key(record.id),), str(position), seconds)

    async def find(
        self, grant_id: str, *where: tuple[str, str] | tuple[str, str, str]
    ) -> DecisionRecord | None:
        """`where` limits the search, as for `Ledger.find_grant`. A record that the hint leads to
        may have other parties, or have expired: the caller must check both."""
        record = await self._ledger.grant_at(await self.hint(grant_id))
        if record and record.grant_id == grant_id:
            return record
        return await self._ledger.find_grant(grant_id, *where)

    async def hint(self, grant_id: str) -> int:
        """The record's position according to Redis, which may be wrong; or 0."""
        # Revoking must not wait for a Redis that is down.
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_INDEX_TIMEOUT_SECONDS):
                return as_number(await self._redis.call("GET", _grant_key(grant_id)))
        return 0


def _claim_key(decision_key: str) -> str:
    return f"{KEY_PREFIX}:claim:{decision_key.rpartition(':')[2]}"


def _grant_key(grant_id: str) -> str:
    return f"{KEY_PREFIX}:grant:{grant_id}"
