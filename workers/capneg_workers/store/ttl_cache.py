"""Cache reads of JetStream for less than `MAX_STALE_SECONDS`.

Nothing tells a worker that a value has changed, so there is no notice that it could miss. Whoever
writes a change and waits that long knows that every worker reads the new value.
`handlers.negotiate` relies on this bound.
"""

import asyncio
import random
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Final, Generic, TypeVar

from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_workers.constants import MAX_STALE_SECONDS
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import stream_of
from capneg_workers.store.streams import StreamReader

TTL_SECONDS: Final = 0.8 * MAX_STALE_SECONDS
"""The rest is a margin for timers that fire early."""

_REFRESH_AFTER: Final = (0.75, 0.9)
"""A share of the TTL. It varies, as values that were read together would all fall due together."""
_MOST_KEYS: Final = 100_000
_MOST_CHANGES: Final = 2048

T = TypeVar("T")


@dataclass(slots=True)
class _Entry(Generic[T]):
    """Its age counts from the start of its read."""

    expires_at: float
    refresh_at: float
    reading: asyncio.Task[T] | None
    value: T | None = None
    successor: "_Entry[T] | None" = None


class AsyncTTLCache(Generic[T]):
    """Callers share one read of each key. Neither a failure nor `None` is cached.

    A value that is asked for late in its life is read again in the background, so that the callers
    of a busy key never wait.
    """

    def __init__(
        self, read: Callable[[str], Coroutine[Any, Any, T]], seconds: float = TTL_SECONDS
    ) -> None:
        self._read = read
        self._seconds = seconds
        self._entries: OrderedDict[str, _Entry[T]] = OrderedDict()
        """Oldest first."""

    async def get(self, key: str, *, fresh: bool = False) -> T:
        entry, now = self._entries.get(key), time.monotonic()
        if entry and now >= entry.expires_at:
            entry = entry.successor
        if fresh or entry is None or now >= entry.expires_at:
            entry = self._start(key, now, None)
            self._keep(key, entry, now)
        elif now >= entry.refresh_at and not (entry.reading or entry.successor):
            entry.successor = self._start(key, now, entry)
        if entry.reading is None:
            return entry.value  # type: ignore[return-value]
        try:
            return await asyncio.shield(entry.reading)
        except InvalidInput as error:
            # A stored value is damaged. That is no fault of the agent whose message led here.
            raise Unavailable(str(error), code="store_unavailable") from error

    def forget(self, key: str) -> None:
        """A read that is under way is not cached either."""
        self._entries.pop(key, None)

    def forget_all(self) -> None:
        self._entries.clear()

    def _start(self, key: str, now: float, ageing: _Entry[T] | None) -> _Entry[T]:
        reading = asyncio.create_task(self._read(key))
        refresh_at = now + random.uniform(*_REFRESH_AFTER) * self._seconds
        entry = _Entry(now + self._seconds, refresh_at, reading)

        def settle(read: asyncio.Task[T]) -> None:
            entry.value = None if read.cancelled() or read.exception() else read.result()
            entry.reading = None
            if self._entries.get(key) is not (ageing or entry):
                return
            if entry.value is None:
                self.forget(key)
            elif ageing:
                self._keep(key, entry, now)

        reading.add_done_callback(settle)
        return entry

    def _keep(self, key: str, entry: _Entry[T], now: float) -> None:
        entries = self._entries
        entries[key] = entry
        entries.move_to_end(key)
        while len(entries) > _MOST_KEYS or next(iter(entries.values())).expires_at < now:
            entries.popitem(last=False)


class BucketCache(Generic[T]):
    """The same bound on staleness, for a bucket with many keys.

    Once in each TTL it asks which keys have changed, and forgets only those. So a worker that
    serves ten thousand agents reads JetStream no more often than one that serves ten.
    """

    def __init__(
        self,
        store: Store,
        bucket: str,
        read: Callable[[str], Coroutine[Any, Any, T]],
        seconds: float = 3600,
    ) -> None:
        """After `seconds` a value is dropped in any case: it may be of no more use, or the bucket
        may have been restored."""
        self._changes = StreamReader(store, stream_of(bucket))
        self._values = AsyncTTLCache(read, seconds)
        self._invalidation = AsyncTTLCache(self._forget_changed)
        self._seen: int | None = None
        self._store = store
        self._era = store.epoch, store.bus.stats["reconnects"]
        """A sequence may be used again in a new epoch, and by a NATS that had failed to write."""

    async def get(self, key: str, *, fresh: bool = False) -> T:
        if self._era != (era := (self._store.epoch, self._store.bus.stats["reconnects"])):
            self._era = era
            self._values.forget_all()
        await self._invalidation.get("")
        return await self._values.get(key, fresh=fresh)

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
