"""Find a grant's record by its id. Redis remembers its place; without that, it takes a search."""

import asyncio
import contextlib
from typing import Final

from redis.asyncio import Redis

from capneg_schemas.errors import Unavailable
from capneg_schemas.records import DecisionRecord
from capneg_workers.gathering import GATHERING_SECONDS, Gathering
from capneg_workers.ledger import Ledger
from capneg_workers.redis_link import KEY_PREFIX, reaching_redis
from capneg_workers.trips import Trips

_SECONDS_PAST_EXPIRY: Final = 120
_PATIENCE_SECONDS: Final = 0.25

# ARGV: for each key, "PLACE SECONDS".
_NOTE: Final = b"""
for i, key in ipairs(KEYS) do
    local place, seconds = string.match(ARGV[i], '(%d+) (%d+)')
    redis.call('SET', key, place, 'EX', seconds)
end
"""


class Locator:
    """No reply waits for a place to be noted, and a busy worker notes many at once."""

    def __init__(self, redis: Redis, trips: Trips, ledger: Ledger) -> None:
        self._redis = redis
        self._trips = trips
        self._ledger = ledger
        self._notes = Gathering(self._write)

    def note(self, record: DecisionRecord, sequence: int) -> None:
        self._notes.add((record.id, sequence, record.lifetime + _SECONDS_PAST_EXPIRY))

    def _write(self, places: list[tuple[str, int, int]]) -> None:
        notes = {_key(id_): b"%d %d" % (place, seconds) for id_, place, seconds in places}
        parts = [{key: notes[key]} for key in notes] if self._trips.is_sharded else [notes]
        with contextlib.suppress(Unavailable):
            for part in parts:
                self._trips.send(("EVAL", _NOTE, len(part), *part, *part.values()))

    async def find(self, grant_id: str, *where: tuple[str, ...]) -> DecisionRecord | None:
        """`where` is as for `Ledger.find_grant`. The record may lie elsewhere, or have expired."""
        if place := await self.place_of(grant_id):
            entry = await self._ledger.decisions.at(place)
            record = self._ledger.sieve.read(entry) if entry else None
            if record and record.grant_id == grant_id:
                return record
        return await self._ledger.find_grant(grant_id, *where)

    async def place_of(self, grant_id: str) -> int:
        """What Redis says, which may be wrong; 0 if it says nothing."""
        hint = None
        # Revoking must not wait for a Redis that is down.
        with contextlib.suppress(Unavailable), reaching_redis():
            async with asyncio.timeout(_PATIENCE_SECONDS):
                # The worker that issued it may be about to write.
                for pause in (0.5, 1, 2, 4, 0):
                    if hint := await self._redis.get(_key(grant_id)):
                        break
                    await asyncio.sleep(pause * GATHERING_SECONDS)
        return int(hint) if hint and hint.isdigit() and len(hint) < 19 else 0


def _key(grant_id: str) -> str:
    return f"{KEY_PREFIX}:grant:{grant_id}"
