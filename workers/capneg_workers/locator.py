"""Find a grant's record by its id. Redis remembers its place; without that, it takes a search."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Final

from redis.asyncio import Redis

from capneg_schemas.errors import Unavailable
from capneg_schemas.records import DecisionRecord
from capneg_workers.ledger import Ledger
from capneg_workers.redis_link import KEY_PREFIX, reaching_redis

_SECONDS_PAST_EXPIRY: Final = 120
_PATIENCE_SECONDS: Final = 0.25


@dataclass(frozen=True)
class Locator:
    redis: Redis
    ledger: Ledger

    async def note(self, record: DecisionRecord, sequence: int) -> None:
        with contextlib.suppress(Unavailable), reaching_redis():
            await self.redis.set(_key(record.id), sequence, record.lifetime + _SECONDS_PAST_EXPIRY)

    async def find(self, grant_id: str, *where: tuple[str, ...]) -> DecisionRecord | None:
        """`where` is as for `Ledger.find_grant`. The record may lie elsewhere, or have expired."""
        if place := await self.place_of(grant_id):
            entry = await self.ledger.decisions.at(place)
            record = self.ledger.sieve.read(entry) if entry else None
            if record and record.grant_id == grant_id:
                return record
        return await self.ledger.find_grant(grant_id, *where)

    async def place_of(self, grant_id: str) -> int:
        """What Redis says, which may be wrong; 0 if it says nothing."""
        hint = None
        # Revoking must not wait for a Redis that is down.
        with contextlib.suppress(Unavailable), reaching_redis():
            async with asyncio.timeout(_PATIENCE_SECONDS):
                hint = await self.redis.get(_key(grant_id))
        return int(hint) if hint and hint.isdigit() and len(hint) < 19 else 0


def _key(grant_id: str) -> str:
    return f"{KEY_PREFIX}:grant:{grant_id}"
