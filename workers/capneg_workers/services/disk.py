"""Follow what the archiver says of the disk, and stop agents' writes before the disk is full."""

import asyncio
import logging
import time
from typing import Final

from capneg._token_bucket import TokenBucket
from capneg_schemas.errors import Error, Unavailable
from capneg_schemas.records import ArchiverStatus
from capneg_workers.store.accounts import NoRoom
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import ARCHIVER, STATUS
from capneg_workers.telemetry.metrics import Metrics
from capneg_workers.telemetry.snapshot import ArchiverFigures

_POLL_SECONDS: Final = 1
STALE_SECONDS: Final = 60
_WARNING_SECONDS: Final = 600
LOW_SHARE: Final = 0.15
_LARGEST_RESERVE: Final = 256 << 20

_log = logging.getLogger("capneg.worker")


def reserve_of(status: ArchiverStatus) -> int:
    """The bytes that are kept free for revocations and the operator's changes."""
    return min(_LARGEST_RESERVE, status.total // 16)


def room_of(status: ArchiverStatus) -> int:
    """The bytes that agents may fill. A second reserve takes what comes between two reports."""
    return max(0, status.free - 2 * reserve_of(status))


class DiskMonitor:
    def __init__(self, store: Store, metrics: Metrics) -> None:
        self._store = store
        self._metrics = metrics
        self._status: ArchiverStatus | None = None
        self._trouble: str | None = None
        """What `capneg up` last said. On a disk that is full, the archiver can store no status."""
        self._started = time.monotonic()
        self._warnings: dict[str, TokenBucket] = {}

    @property
    def status(self) -> ArchiverStatus | None:
        """None unless it is recent and describes a disk."""
        status = self._status
        return status if status and status.total and self._age() <= STALE_SECONDS else None

    def check(self, *, may_use_reserve: bool = False) -> None:
        """Raises NoRoom while no more than the reserve is free, or else than half of it."""
        status = self.status
        if status and status.free <= reserve_of(status) // (2 if may_use_reserve else 1):
            message = f"{_describe(status)}, so the broker stores nothing more until there is room"
            raise NoRoom(message, code="store_unavailable", retry_after=5)

    def explain(self, error: Unavailable) -> Unavailable:
        """The same failure, with the disk named if that is its cause."""
        if error.code != "store_unavailable" or not self._trouble or self._trouble in str(error):
            return error
        problem = f"{self._trouble} ({error})"
        return Unavailable(problem, code=error.code, retry_after=error.retry_after)

    async def run(self) -> None:
        while True:
            try:
                self._status, _ = await self._store.load(STATUS, ARCHIVER, ArchiverStatus)
                self._trouble = await self._store.disk_trouble()
            except Error:
                self._trouble = await self._store.diagnose()
            self._report()
            await asyncio.sleep(_POLL_SECONDS)

    def _age(self) -> float:
        """An archiver that never wrote has been silent for as long as this worker has run."""
        if self._status is None:
            return time.monotonic() - self._started
        return max(0, time.time() - self._status.time)

    def _report(self) -> None:
        age, disk, error = self._age(), self.status, self._status and self._status.error
        self._metrics.archiver = ArchiverFigures(
            age=age,
            is_failing=bool(error),
            free=disk.free if disk else None,
            total=disk.total if disk else None,
            reserve=reserve_of(disk) if disk else None,
        )
        if age > STALE_SECONDS:
            self._warn("silent", f"no archiver has reported for {age:.0f} s; run `capneg archiver`")
        elif error:
            self._warn("failing", f"the archiver fails: {error}")
        if disk and disk.free < LOW_SHARE * disk.total:
            self._warn("low", f"{_describe(disk)}; nothing is granted once it is full")

    def _warn(self, topic: str, message: str) -> None:
        if self._warnings.setdefault(topic, TokenBucket(1 / _WARNING_SECONDS, 1)).take():
            _log.warning("%s", message)


def _describe(status: ArchiverStatus) -> str:
    free, total = status.free >> 20, status.total >> 20
    return f"the disk of {status.disk or status.location} has {free:,} of {total:,} MiB free"
