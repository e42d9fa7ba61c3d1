"""A stretch of the stream, read as evidence: with its bounds, and undecoded."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Final, NamedTuple

from capneg_ops.audit.retention import kept_since
from capneg_ops.audit.selection import Selection
from capneg_ops.progress import Advance
from capneg_schemas.errors import Unavailable
from capneg_workers.log import Entry, Log
from capneg_workers.store import DECISIONS, Store

_HEAD_START: Final = 32


class Bounds(NamedTuple):
    first: int
    last: int
    kept_since: int
    """No record from after this Unix second belongs before `first`."""


async def read_stretch(
    store: Store, selection: Selection, seals: tuple[str, ...], advance: Advance
) -> tuple[Bounds, AsyncGenerator[Entry, None]]:
    """By NATS's clock, so that the stretches of adjacent times fit together."""
    log = Log(store, DECISIONS)
    places = await selection.places(log)
    # The oldest records may be ageing out right now: begin with those that outlive a first read.
    head = [entry async for entry in log.within(places[:_HEAD_START])]
    oldest, unread = (await log.extent()).start, places[_HEAD_START:]
    first = max(places.start, oldest)

    async def entries() -> AsyncGenerator[Entry, None]:
        for entry in head:
            if entry.sequence >= first:
                yield entry
        expected = max(first, unread.start)
        async with aclosing(log.within(range(expected, places.stop))) as rest:
            async for entry in rest:
                await _check_not_overtaken(log, range(expected, entry.sequence))
                yield entry
                expected = entry.sequence + 1
                advance(expected - first, places.stop - first)
        await _check_not_overtaken(log, range(expected, places.stop))

    since = max(await kept_since(store, seals), selection.since or 0)
    return Bounds(first, max(first, places.stop) - 1, since), entries()


async def _check_not_overtaken(log: Log, gap: range) -> None:
    if gap and (await log.extent()).start > gap.start:
        problem = "records aged out while they were being read; run it again"
        raise Unavailable(problem, code="store_unavailable")
