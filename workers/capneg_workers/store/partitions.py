"""Which stream a decision's record goes to, and how its place there is numbered.

A record's id says when its negotiation started. That picks the partition, so that every retry meets
the first attempt's record, and tells a look-up where to read.
"""

import hashlib
import zlib
from collections.abc import Iterable
from typing import Final

from capneg_schemas.encoding import encode
from capneg_schemas.records import Partitions
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import CONFIG, DECISIONS, in_partition
from capneg_workers.store.ttl_cache import AsyncTTLCache

PARTITIONS: Final = "partitions"

_STRIDE: Final = 10**13
_TIME_DIGITS: Final = 11


def make_record_id(parts: object, started: int) -> str:
    """32 hexadecimal digits: a hash of the parts, and then `started` in Unix milliseconds."""
    hashed = hashlib.sha256(encode(parts)).hexdigest()
    return f"{hashed[: 32 - _TIME_DIGITS]}{started:0{_TIME_DIGITS}x}"


def started_of(record_id: str) -> int:
    """The id of a record of format 1 is all hash, so this is then any number."""
    try:
        return int(record_id[-_TIME_DIGITS:], 16)
    except ValueError:
        return 0


def position_of(partition: int, sequence: int) -> int:
    """One number for a record's place in all partitions. In the first, it is the sequence."""
    return partition * _STRIDE + sequence


def place_of(position: int) -> tuple[int, int]:
    """The partition, and the sequence in its stream."""
    return divmod(position, _STRIDE)


def by_partition(positions: Iterable[int]) -> dict[int, int]:
    return dict(map(place_of, positions))


class Partitioning:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._stored = AsyncTTLCache(self._read)

    async def streams(self) -> list[str]:
        """Every partition that has records, or may get any before this is read again."""
        steps = (await self._stored.get(PARTITIONS)).steps
        count = max((count for _, count in steps), default=1)
        return [in_partition(DECISIONS, partition) for partition in range(count)]

    async def partition_for(self, record_id: str) -> int:
        started, steps = started_of(record_id), (await self._stored.get(PARTITIONS)).steps
        count = next((count for since, count in reversed(steps) if since <= started), 1)
        return zlib.crc32(record_id.encode()) % count

    async def _read(self, key: str) -> Partitions:
        return (await self._store.load(CONFIG, key, Partitions))[0] or Partitions()
