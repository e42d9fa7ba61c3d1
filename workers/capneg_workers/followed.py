"""The values of a bucket with many keys, each as new as a lease for one look-up in all.

What is leased is the knowledge of which keys have been written. So a worker that serves ten
thousand agents asks JetStream no more often than one that serves ten.
"""

from collections.abc import Callable, Coroutine
from typing import Any, Final, Generic, TypeVar

from capneg_workers.leases import Leases
from capneg_workers.log import Log
from capneg_workers.store import Store, stream_of

_KEPT_SECONDS: Final = 60
"""A value is read again then in any case, should the bucket have been put back from a backup."""
_MOST_CHANGES: Final = 64

T = TypeVar("T")


class Followed(Generic[T]):
    def __init__(
        self, store: Store, bucket: str, read: Callable[[str], Coroutine[Any, Any, T]]
    ) -> None:
        self._log = Log(store, stream_of(bucket))
        self._values = Leases(read, _KEPT_SECONDS)
        self._news = Leases(self._catch_up)
        self._seen: int | None = None

    async def get(self, key: str, *, fresh: bool = False) -> T:
        await self._news.get("")
        return await self._values.get(key, fresh=fresh)

    async def _catch_up(self, _: str) -> bool:
        seen, last = self._seen, await self._log.last_sequence()
        named = 0
        if seen is not None and 0 < last - seen <= _MOST_CHANGES:
            async for entry in self._log.within(range(seen + 1, last + 1)):
                self._values.forget(entry.subject.rpartition(".")[2])
                named += 1
        if seen is None or seen + named != last:
            self._values.forget_all()
        self._seen = last
        return True
