"""Count the entries of logs, the newest first, each once.

It reads only while it is asked to, and only as far back, so a dashboard that nobody has open costs
the broker nothing. After a long pause the last minutes are right at once, and older hours follow.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Final, Generic, NamedTuple, TypeVar

from cachetools import TTLCache

from capneg._tasks import end
from capneg_schemas.errors import Error
from capneg_workers import Log, StreamEntry

_WINDOW: Final = 4096
_FRESH_SECONDS: Final = 5

T = TypeVar("T")


class _Unread(NamedTuple):
    until: float
    """None of its entries is later than this."""
    log: Log
    positions: range


class Backlog(Generic[T]):
    """`summarise` makes something small of an entry, or None. `count` gets that, with its time."""

    def __init__(
        self,
        logs: Callable[[], Awaitable[Sequence[Log]]],
        summarise: Callable[[StreamEntry], Awaitable[T | None]],
        count: Callable[[T, float], None],
    ) -> None:
        self._logs = logs
        self._summarise = summarise
        self._count = count
        self._ends: dict[Log, int] = {}
        self._unread: list[_Unread] = []
        self._since = 0.0
        self._wanted: TTLCache[float, None] = TTLCache(math.inf, _FRESH_SECONDS)
        """The start of each range that was lately asked for."""
        self._looked = -math.inf
        self._is_asked = False
        self._reading: asyncio.Task[None] | None = None
        self.problem: str | None = None
        """Why the last reading stopped short."""
        self.has_gone_back = False
        """A log has lost entries that were counted, so the counts are of no more use."""

    @property
    def counted_since(self) -> float:
        """All that is later has been counted, but for the last few seconds."""
        if time.monotonic() > self._looked + _FRESH_SECONDS:
            return math.inf
        return max((each.until for each in self._unread), default=-math.inf)

    async def catch_up(self, horizon: float, start: float, seconds: float) -> None:
        """Read back to `start`. After `seconds` it returns, and the reading goes on for a while.

        Nothing before `horizon` will ever be asked for.
        """
        self._since, self._wanted[start], self._is_asked = horizon, None, True
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        for done in (await asyncio.wait([self._reading], timeout=seconds))[0]:
            if not done.cancelled():
                done.result()

    async def aclose(self) -> None:
        await end(self._reading)

    async def _read(self) -> None:
        try:
            while self._is_asked or self._is_behind():
                if self._is_asked:
                    self._is_asked = False
                    await self._look()
                if self._is_behind():
                    await self._read_newest()
                self._unread = [e for e in self._unread if e.positions and e.until >= self._since]
        except Error as error:
            self.problem = str(error)
        else:
            self.problem = None

    def _is_behind(self) -> bool:
        start = min(self._wanted, default=None)
        return start is not None and any(each.until >= start for each in self._unread)

    async def _look(self) -> None:
        for log, extent in [(log, await log.extent()) for log in await self._logs()]:
            known = self._ends.get(log, extent.start)
            self.has_gone_back |= extent.stop < known
            self._ends[log] = extent.stop
            if known < extent.stop:
                self._unread.append(_Unread(math.inf, log, range(known, extent.stop)))
        self._looked = time.monotonic()

    async def _read_newest(self) -> None:
        """A window is counted whole or not at all, so that it can be read again after a failure."""
        newest = max(reversed(self._unread), key=lambda each: each.until)
        found, until = [], newest.until
        async with aclosing(newest.log.within(newest.positions[-_WINDOW:])) as entries:
            async for entry in entries:
                until = min(until, entry.time)
                if entry.time >= self._since and (summary := await self._summarise(entry)):
                    found.append((summary, entry.time))
        for summary, stored in found:
            self._count(summary, stored)
        self._unread.remove(newest)
        self._unread.append(_Unread(until, newest.log, newest.positions[:-_WINDOW]))
