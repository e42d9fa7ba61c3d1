"""A worker's running totals, sent over NATS each second for any dashboard that listens.

Totals, not changes, so that a lost message loses nothing. This module loads no telemetry library.
"""

import asyncio
import contextlib
import os
import secrets
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Annotated, Final

import nats.errors
from msgspec import Meta

from capneg._bus import Bus
from capneg._tasks import end
from capneg_schemas.canonical import encode
from capneg_schemas.stored import Stored
from capneg_workers.store import INBOX

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

SUBJECT: Final = f"{INBOX}.figures.v1"
"""Under the inbox, as only there may every worker publish and every operator, but no agent, listen.
The permissions in credentials that were already issued cannot change."""

_KEPT_APART_BY: Final = {
    "capneg_negotiations_total": ("outcomes", "outcome"),
    "capneg_cache_lookups_total": ("lookups", "result"),
    "capneg_time_to_agreement_seconds_bucket": ("within", "le"),
}

Totals = dict[str, Annotated[int, Meta(ge=0, lt=1 << 53)]]


class Figures(Stored, frozen=True, kw_only=True):
    run: str
    """New at each start, which is when the totals begin."""
    host: str
    pid: int
    uptime: float
    outcomes: Totals = {}
    lookups: Totals = {}
    within: Totals = {}
    """The agreements that took at most so many seconds, as in a Prometheus histogram."""
    is_last: bool = False


def read_totals(registry: "CollectorRegistry") -> dict[str, Totals]:
    """Summed over every other label."""
    totals: dict[str, Counter[str]] = {field: Counter() for field, _ in _KEPT_APART_BY.values()}
    for family in registry.collect():
        for sample in family.samples:
            if sample.name in _KEPT_APART_BY:
                field, label = _KEPT_APART_BY[sample.name]
                totals[field][sample.labels[label]] += int(sample.value)
    return {field: dict(counts) for field, counts in totals.items()}


@contextlib.asynccontextmanager
async def publishing_figures(bus: Bus, registry: "CollectorRegistry") -> AsyncIterator[None]:
    """`bus` is the store's connection. The last totals go out at the end."""
    run, started = secrets.token_hex(8), time.monotonic()

    async def publish(*, is_last: bool = False) -> None:
        totals = await asyncio.to_thread(read_totals, registry)
        figures = Figures(
            run=run,
            host=socket.gethostname(),
            pid=os.getpid(),
            uptime=time.monotonic() - started,
            outcomes=totals["outcomes"],
            lookups=totals["lookups"],
            within=totals["within"],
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
