"""The figures of the overview."""

import asyncio
import time
from collections import Counter, deque
from typing import Any, Final, NamedTuple

from capneg_ops.dashboard.negotiations import READING_SECONDS, before_newest, summarise
from capneg_ops.dashboard.traffic import RANGES, ChartRange, Traffic
from capneg_schemas.errors import Unavailable
from capneg_workers import (
    ANY,
    History,
    Log,
    RecordDecoder,
    Store,
    decisions_of,
    place_of,
)

__all__ = ["RANGES", "Overview"]

REFUSALS_AMONG: Final = 5000
_REFUSALS_AT_ONCE: Final = 256
_TOP: Final = 8


class Overview:
    def __init__(self, store: Store, traffic: Traffic) -> None:
        self._store, self._traffic = store, traffic
        self._epoch, self._refusals = store.epoch, RefusalCounts(store)

    async def report(self, span: ChartRange) -> dict[str, Any]:
        if self._epoch != self._store.epoch:
            self._epoch, self._refusals = self._store.epoch, RefusalCounts(self._store)
        now = time.time()
        traffic = self._traffic.over(span, now)
        return {
            "traffic": traffic,
            "disk": await self._store.disk_trouble(),
            "workers": self._traffic.workers(now),
            "health": self._traffic.health(now),
            "refusals": await self._refusals.top(traffic["start"]),
        }


class _Refusal(NamedTuple):
    sequence: int
    time: float
    code: str
    item: str


class RefusalCounts:
    """Why negotiations were refused, each counted once, under its first error."""

    def __init__(self, store: Store) -> None:
        self._history = History(store, RecordDecoder())
        self._recent: deque[_Refusal] = deque(maxlen=REFUSALS_AMONG)
        self._after: dict[Log, int] = {}
        self._reading: asyncio.Task[Unavailable | None] | None = None

    async def top(self, since: float) -> dict[str, Any]:
        """If it is not `complete`, the reading goes on for a later call."""
        ends = [(await log.in_stream()).stop - 1 for log in await self._history.logs()]
        floors = before_newest(ends, REFUSALS_AMONG, [])
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read(ends))
        reading = self._reading
        await asyncio.wait([reading], timeout=READING_SECONDS)
        if reading.done() and (error := reading.result()):
            raise error
        counted = [
            each
            for each in self._recent
            if each.sequence > floors[place_of(each.sequence)[0]] and each.time >= since
        ]
        rows = []
        for code, count in Counter(each.code for each in counted).most_common(_TOP):
            items = Counter(each.item for each in counted if each.code == code)
            item = items.most_common(1)[0][0]
            rows.append({"code": code, "count": count, "item": item, "items": len(items)})
        return {
            "rows": rows,
            "total": len(counted),
            "among": REFUSALS_AMONG,
            "complete": reading.done(),
        }

    async def _read(self, ends: list[int]) -> Unavailable | None:
        """A failure is returned and not raised, as nobody may be left to await this task."""
        starts = before_newest(ends, REFUSALS_AMONG, list(self._after.values()))
        try:
            for partition, log in enumerate((await self._history.logs())[: len(ends)]):
                subject = decisions_of(ANY, ANY, "refused", partition=partition)
                self._after[log] = starts[partition]
                # Only up to `ends`, as refusals may come faster than they are read.
                while self._after[log] < ends[partition]:
                    page = await log.page([subject], self._after[log], _REFUSALS_AT_ONCE)
                    for entry in page.entries:
                        row = (await summarise(self._history, entry)).row
                        self._recent.append(
                            _Refusal(entry.sequence, entry.time, row["code"], row["item"])
                        )
                        self._after[log] = entry.sequence
                    self._after[log] = page.end
                    if page.horizon is None:
                        break
        except Unavailable as error:
            return error
        return None
