"""Cache reads of JetStream for less than `MAX_STALE_SECONDS`.

Nothing tells a worker that a value has changed, so there is no notice that it could miss. Whoever
writes a change and waits that long knows that every worker reads the new value.
`handlers.negotiate` relies on this bound.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Final, Generic, TypeVar

from cachetools import TTLCache

from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_workers.constants import MAX_STALE_SECONDS
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import stream_of
from capneg_workers.store.streams import StreamReader

TTL_SECONDS: Final = 0.8 * MAX_STALE_SECONDS
"""The rest is a margin for timers that fire early."""

_MOST_KEYS: Final = 100_000
_REREAD_SECONDS: Final = 60
"""A bucket's value is read again then in any case, as the bucket may have been restored."""
_MOST_CHANGES: Final = 64

T = TypeVar("T")


class AsyncTTLCache(Generic[T]):
    """Callers share one read of each key. Neither a failure nor `None` is cached.

    The cache holds the read's task, so a value's age counts from the start of its read.
    """

    def __init__(
        self, read: Callable[[str], Coroutine[Any, Any, T]], seconds: float = TTL_SECONDS
    ) -> None:
        self._read = read
        self._reads: TTLCache[str, asyncio.Task[T]] = TTLCache(_MOST_KEYS, seconds, time.monotonic)

    async def get(self, key: str, *, fresh: bool = False) -> T:
        if fresh or (read := self._reads.get(key)) is None:
            read = self._reads[key] = asyncio.create_task(self._read(key))
            read.add_done_callback(partial(self._forget_unless_found, key))
        try:
            return await asyncio.shield(read)
        except InvalidInput as error:
            # A stored value is damaged. That is no fault of the agent whose message led here.
            raise Unavailable(str(error), code="store_unavailable") from error

    def forget(self, key: str) -> None:
        """A read that is under way is not cached either."""
        self._reads.pop(key, None)

    def forget_all(self) -> None:
        self._reads.clear()

    def _forget_unless_found(self, key: str, read: asyncio.Task[T]) -> None:
        is_found = not read.cancelled() and read.exception() is None and read.result() is not None
        if not is_found and self._reads.get(key) is read:
            self.forget(key)


class BucketCache(Generic[T]):
    """The same bound on staleness, for a bucket with many keys.

    Once in each TTL it asks which keys have changed, and forgets only those. So a worker that
    serves ten thousand agents reads JetStream no more often than one that serves ten.
    """

    def __init__(
        self, store: Store, bucket: str, read: Callable[[str], Coroutine[Any, Any, T]]
    ) -> None:
        self._changes = StreamReader(store, stream_of(bucket))
        self._values = AsyncTTLCache(read, _REREAD_SECONDS)
        self._invalidation = AsyncTTLCache(self._forget_changed)
        self._seen: int | None = None
        self._store = store
        self._era = self._current_era()

    async def get(self, key: str, *, fresh: bool = False) -> T:
        if self._era != (era := self._current_era()):
            self._era = era
            self._values.forget_all()
        await self._invalidation.get("")
        return await self._values.get(key, fresh=fresh)

    def _current_era(self) -> tuple[int, int]:
        """A sequence may be used again in a new epoch, and by a NATS that had failed to write."""
        return self._store.epoch, self._store.bus.stats["reconnects"]

    async def _forget_changed(self, _: str) -> int:
        seen, last = self._seen, await self._changes.last_sequence()
        found = 0
        if seen is not None and 0 < last - seen <= _MOST_CHANGES:
            async for entry in self._changes.within(range(seen + 1, last + 1)):
                self._values.forget(entry.subject.split(".", 2)[2])
                found += 1
        if seen is None or seen + found != last:
            # There were too many changes to read, or some have left the bucket's history.
            self._values.forget_all()
        self._seen = last
        return last
