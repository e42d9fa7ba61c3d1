"""A worker's running totals, published on NATS each second for any dashboard that listens.

They are totals rather than increments, so a lost message loses nothing. The dashboard imports this
module, so it loads no telemetry library.
"""

import asyncio
import contextlib
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Final

import nats.errors
from msgspec import Meta, Struct

from capneg._nats import Bus
from capneg._tasks import end
from capneg_schemas.encoding import Stored, encode
from capneg_workers.constants import INBOX

SNAPSHOT_SUBJECT: Final = f"{INBOX}.figures.v1"
"""Under the inbox, because credentials that were already issued let every worker publish there, and
let operators but not agents subscribe."""

_Counts = dict[str, Annotated[int, Meta(ge=0, lt=1 << 53)]]


class ArchiverFigures(Struct, frozen=True):
    """`age` is the seconds since it last reported. The bytes are null unless that was lately."""

    age: float
    is_failing: bool
    free: int | None
    total: int | None
    reserve: int | None


class Totals(Struct, frozen=True):
    outcomes: _Counts = {}
    lookups: _Counts = {}
    within: _Counts = {}
    """The agreements that took at most so many seconds, as in a Prometheus histogram."""
    failures: _Counts = {}
    """The replies of `unavailable`, by reason."""
    audit_fill: Annotated[float, Meta(ge=0)] | None = None
    lost_calls: Annotated[int, Meta(ge=0)] = 0
    archiver: ArchiverFigures | None = None


class MetricsSnapshot(Stored, frozen=True, kw_only=True):
    run: str
    """A random id of the process. The totals count from its start."""
    host: str
    pid: int
    uptime: float
    totals: Totals
    is_last: bool = False


@contextlib.asynccontextmanager
async def publishing_snapshots(bus: Bus, read_totals: Callable[[], Totals]) -> AsyncIterator[None]:
    """`bus` is the store's connection. The last totals go out at the end."""
    run, started = secrets.token_hex(8), time.monotonic()

    async def publish(*, is_last: bool = False) -> None:
        snapshot = MetricsSnapshot(
            run=run,
            host=socket.gethostname(),
            pid=os.getpid(),
            uptime=time.monotonic() - started,
            totals=read_totals(),
            is_last=is_last,
        )
        with contextlib.suppress(OSError, nats.errors.Error):
            if bus.is_connected:
                await bus.publish(SNAPSHOT_SUBJECT, encode(snapshot))

    async def keep_publishing() -> None:
        while True:
            await publish()
            # At half past each second, so that every step of a chart gets as many as the next.
            await asyncio.sleep(1 - (time.time() + 0.5) % 1)

    task = asyncio.create_task(keep_publishing())
    try:
        yield
    finally:
        await end(task)
        await publish(is_last=True)
