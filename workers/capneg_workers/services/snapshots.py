"""Store this worker's snapshots in JetStream, where a dashboard finds them even a day later.

They are also its heartbeat: a time with none from any worker was an outage.
"""

import asyncio
import contextlib
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator
from typing import Final

from msgspec.json import encode
from msgspec.structs import replace
from nats.js import api

from capneg._tasks import end
from capneg._token_bucket import TokenBucket
from capneg_schemas.errors import Unavailable
from capneg_workers.services.clock import ClockMonitor
from capneg_workers.services.disk import LOW_SHARE, STALE_SECONDS
from capneg_workers.store.breaker import BreakerState
from capneg_workers.store.capacity import FULL_AT
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import METRIC_SUBJECT
from capneg_workers.store.redis import RedisStore
from capneg_workers.telemetry.metrics import Metrics
from capneg_workers.telemetry.snapshot import (
    MOST_DOUBTED_SECONDS,
    SILENT_SECONDS,
    Increments,
    MetricsSnapshot,
)

_LOOK_SECONDS: Final = 1
_HEARTBEAT_SECONDS: Final = SILENT_SECONDS / 2
_FILLING: Final = 0.8


class SnapshotWriter:
    def __init__(
        self, store: Store, redis: RedisStore, clock: ClockMonitor, metrics: Metrics, port: int
    ) -> None:
        self._store = store
        self._redis = redis
        self._clock = clock
        self._metrics = metrics
        self._port = port
        self._run = secrets.token_hex(8)
        self._started = self._written = time.monotonic()
        self._told: tuple[str, ...] | None = None
        self._doubted = 0.0
        self._unconfirmed: MetricsSnapshot | None = None
        # News goes out at once, but a worker that always has some does not flood the stream.
        self._early = TokenBucket(1 / 30, 20)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._keep_writing())
        try:
            yield
        finally:
            await end(task)
            await self._write(is_last=True)

    async def _keep_writing(self) -> None:
        while True:
            has_news = self._metrics.increments != Increments() or self._conditions() != self._told
            is_due = time.monotonic() >= self._written + _HEARTBEAT_SECONDS
            if is_due or self._unconfirmed or (has_news and self._early.take()):
                await self._write()
            await asyncio.sleep(_LOOK_SECONDS)

    async def _write(self, *, is_last: bool = False) -> None:
        with contextlib.suppress(Unavailable):
            if self._unconfirmed:
                # It arrives late, so it says nothing of the time just before its arrival.
                await self._append(replace(self._unconfirmed, seconds=0))
                self._written, self._doubted = time.monotonic(), 0
            await self._append(self._snapshot(is_last=is_last))

    async def _append(self, snapshot: MetricsSnapshot) -> None:
        self._unconfirmed = snapshot
        headers = {api.Header.MSG_ID.value: f"{snapshot.run}.{snapshot.uptime}.{snapshot.is_last}"}
        # Trouble with this stream must not open the breaker, which would stop negotiations.
        with self._store.reaching(expects_answer=False):
            await self._store.jetstream.publish(METRIC_SUBJECT, encode(snapshot), headers=headers)
        self._unconfirmed = None

    def _snapshot(self, *, is_last: bool) -> MetricsSnapshot:
        now = time.monotonic()
        seconds, self._written = now - self._written, now
        before, self._told = self._told or (), self._conditions()
        seconds = seconds + self._doubted if seconds < SILENT_SECONDS else 0
        breakers = {
            "redis_unavailable": self._redis.breaker,
            "store_unavailable": self._store.breaker,
        }
        failing = (each.failing_seconds for name, each in breakers.items() if name not in before)
        self._doubted = min(max(failing, default=0), seconds, MOST_DOUBTED_SECONDS)
        increments, self._metrics.increments = self._metrics.increments, Increments()
        return MetricsSnapshot(
            run=self._run,
            host=socket.gethostname(),
            port=self._port,
            pid=os.getpid(),
            uptime=round(now - self._started, 6),
            seconds=round(seconds, 2),
            doubted=round(self._doubted, 2),
            served=self._metrics.served,
            conditions=self._told,
            conditions_before=before,
            increments=increments,
            is_last=is_last,
        )

    def _conditions(self) -> tuple[str, ...]:
        fill, archiver = self._metrics.audit_fill or 0, self._metrics.archiver
        found = {
            "redis_unavailable": self._redis.breaker.state is not BreakerState.CLOSED,
            "store_unavailable": self._store.breaker.state is not BreakerState.CLOSED,
            "audit_full": fill >= FULL_AT,
            "worker_clock": self._clock.is_outvoted,
            "clock_off": self._clock.is_off and not self._clock.is_outvoted,
            "audit_filling": _FILLING < fill < FULL_AT,
        }
        if archiver:
            is_silent = archiver.age > STALE_SECONDS
            found["archiver_silent"] = is_silent
            found["archiver_failing"] = archiver.is_failing and not is_silent
        if archiver and archiver.total and (free := archiver.free) is not None:
            is_full = free <= (archiver.reserve or 0)
            found["disk_full"] = is_full
            found["disk_low"] = not is_full and free < LOW_SHARE * archiver.total
        return tuple(name for name, holds in found.items() if holds)
