"""A worker's running totals, sent over NATS each second for any dashboard that listens.

Totals, not changes, so that a lost message loses nothing. This module loads no telemetry library.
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

from capneg._bus import Bus
from capneg._tasks import end
from capneg_schemas.canonical import encode
from capneg_schemas.stored import Stored
from capneg_workers.store import INBOX

SUBJECT: Final = f"{INBOX}.figures.v1"
"""Under the inbox, as only there may every worker publish and every operator, but no agent, listen.
The permissions in credentials that were already issued cannot change."""

_Counts = dict[str, Annotated[int, Meta(ge=0, lt=1 << 53)]]


class Totals(Struct, frozen=True):
    outcomes: _Counts = {}
    lookups: _Counts = {}
    within: _Counts = {}
    """The agreements that took at most so many seconds, as in a Prometheus histogram."""
    failures: _Counts = {}
    """The replies of `unavailable`, by reason."""
    audit_fill: Annotated[float, Meta(ge=0)] | None = None


class Figures(Stored, frozen=True, kw_only=True):
    run: str
    """New at each start, which is when the totals begin."""
    host: str
    pid: int
    uptime: float
    totals: Totals
    is_last: bool = False


@contextlib.asynccontextmanager
async def publishing_figures(bus: Bus, read_totals: Callable[[], Totals]) -> AsyncIterator[None]:
    """`bus` is the store's connection. The last totals go out at the end."""
    run, started = secrets.token_hex(8), time.monotonic()

    async def publish(*, is_last: bool = False) -> None:
        figures = Figures(
            run=run,
            host=socket.gethostname(),
            pid=os.getpid(),
            uptime=time.monotonic() - started,
            totals=read_totals(),
            is_last=is_last,
        )
        with contextlib.suppress(OSError, nats.errors.Error):
            if bus.is_connected:
                await bus.publish(SUBJECT, encode(figures))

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
