"""The overview's figures, read from the audit and from the workers' snapshots.

Both are in JetStream, so any dashboard shows the same last day, whenever it was started.
"""

import asyncio
import functools
import logging
import math
import time
from collections.abc import Sequence
from typing import Any, Final

from cachetools import LRUCache

from capneg_ops.dashboard.backlog import Backlog
from capneg_ops.dashboard.health import Workers
from capneg_ops.dashboard.negotiations import shortened
from capneg_ops.dashboard.traffic import RANGES, ChartRange, Decided, Traffic
from capneg_schemas.compact import CompactRecord
from capneg_schemas.encoding import decode_stored
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import DecisionRecord, Epoch
from capneg_workers import (
    METRICS,
    SILENT_SECONDS,
    AuditCapacity,
    History,
    Log,
    MetricsSnapshot,
    RecordDecoder,
    Store,
    StreamEntry,
    redact,
    signed_part,
)

__all__ = ["RANGES", "Overview"]

READING_SECONDS: Final = 0.5
"""After so long, a call answers with what has been counted."""

_MOST_OUTAGES: Final = 500
_NEARLY_FULL: Final = 0.9
_CLOCK_SECONDS: Final = 30

_log = logging.getLogger("capneg.dashboard")


class Overview:
    """Every time that it gives is by NATS's clock, which stamps all that it reads."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._offset = 0.0
        """How far NATS's clock is known to be ahead of this one."""
        self._clock_read = -math.inf
        self._warn_once = functools.lru_cache(8)(_log.warning)
        self._start_over()

    def _start_over(self) -> None:
        self._epoch, self._first_offset = self._store.epoch, self._offset
        self._history = History(self._store, RecordDecoder())
        self._log = self._history.log(METRICS)
        self._traffic, self._workers = Traffic(self._now()), Workers()
        self._reasons: LRUCache[str, tuple[str, str]] = LRUCache(4096)
        self._decisions = Backlog(self._history.logs, self._decided, self._traffic.count_decision)
        self._snapshots = Backlog(self._snapshot_logs, self._snapshot, self._count_snapshot)
        self._since = math.inf
        """Before this, the lack of snapshots does not mean an outage."""

    async def aclose(self) -> None:
        await asyncio.gather(self._decisions.aclose(), self._snapshots.aclose())

    async def report(self, span: ChartRange, epochs: Sequence[Epoch] = ()) -> dict[str, Any]:
        disk, _ = await asyncio.gather(self._store.disk_trouble(), self._catch_up(span))
        now, traffic = self._now(), self._traffic
        start, workers = span.start(now), self._workers.rows(now)
        failures, limited, shed = traffic.lately(now)
        health = self._workers.health(now, failures)
        if disk:
            health["causes"] = ["disk_full"]
        elif self._snapshots.problem:
            health["causes"] = ["store_unavailable"]
        state = self._workers.state(now)
        watched = min(now + 1, max(start, self._since, self._snapshots.counted_since))
        is_known = bool(state) or self._snapshots.counted_since < now - SILENT_SECONDS
        return {
            "now": now,
            "traffic": traffic.over(span, now, min(now, self._since)),
            "outages": traffic.outages(watched, now, epochs, state_now=state)[-_MOST_OUTAGES:],
            "since": self._since if start < self._since < math.inf else None,
            "counting": self._counting(start, now),
            "disk": disk,
            "workers": workers,
            "health": health | {"limited": limited, "shed": shed, "is_known": is_known},
        }

    def _now(self) -> float:
        return time.time() + self._offset

    def _counting(self, start: float, now: float) -> dict[str, Any] | None:
        """Null once all that is later than `start` has been counted."""
        behind = [e for e in (self._decisions, self._snapshots) if e.counted_since >= start]
        if not behind:
            return None
        since = min(now, max(each.counted_since for each in behind))
        return {"since": since, "problem": next((e.problem for e in behind if e.problem), None)}

    async def _read_clock(self) -> None:
        # By the wall clock, so that it is read at once after a suspend or a change of the time.
        if abs((began := time.time()) - self._clock_read) < _CLOCK_SECONDS:
            return
        if stamp := await self._log.stream.server_time():
            self._clock_read = time.time()
            self._offset = min(max(self._offset, stamp - self._clock_read), stamp - began)

    async def _catch_up(self, span: ChartRange) -> None:
        await self._read_clock()
        decisions, snapshots = self._decisions, self._snapshots
        if (
            self._epoch != self._store.epoch
            or decisions.has_gone_back
            or snapshots.has_gone_back
            or abs(self._offset - self._first_offset) > SILENT_SECONDS
        ):
            await self.aclose()
            if decisions is self._decisions:  # Another request may have come first.
                self._start_over()
        self._traffic.advance(now := self._now())
        asked = self._traffic.horizon, span.start(now), READING_SECONDS
        await asyncio.gather(self._decisions.catch_up(*asked), self._snapshots.catch_up(*asked))

    async def _snapshot_logs(self) -> list[Log]:
        """Also learn from the stream's start since when it is kept."""
        held = await self._log.in_stream()
        room = await AuditCapacity.of(self._store, METRICS)
        if held.start > 1 and room.fill() < _NEARLY_FULL:
            self._since = -math.inf
        elif first := await self._log.at(held.start):
            self._since = first.time
        return [self._log]

    async def _snapshot(self, entry: StreamEntry) -> MetricsSnapshot | None:
        try:
            return decode_stored(entry.data, MetricsSnapshot, "a worker's figures")
        except InvalidInput as error:
            self._warn_once("%s", str(error))
            return None

    def _count_snapshot(self, snapshot: MetricsSnapshot, at: float) -> None:
        self._traffic.count_snapshot(snapshot, at)
        self._workers.note(snapshot, at)

    async def _decided(self, entry: StreamEntry) -> Decided | None:
        try:
            signed = signed_part(entry)
        except InvalidInput:
            return None
        reason = await self._reason(signed) if signed.outcome == "rejected" else None
        return Decided(signed.outcome, signed.cached, reason)

    async def _reason(self, signed: CompactRecord | DecisionRecord) -> tuple[str, str]:
        key = signed.decision if isinstance(signed, CompactRecord) else signed.id
        if (reason := self._reasons.get(key)) is None:
            try:
                findings = (await self._history.reader.whole(signed)).decision.findings
            except InvalidInput:
                findings = ()
            error = next((each for each in findings if each.severity == "error"), None)
            reason = (error.code, shortened(redact(error.item))) if error else ("unreadable", "")
            self._reasons[key] = reason
        return reason
