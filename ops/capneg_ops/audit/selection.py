"""Which records a command is about, and reading them."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Final

from msgspec import Struct

from capneg_ops.progress import Advance, unseen
from capneg_schemas.decision import Outcome
from capneg_schemas.messages import CLOCK_SKEW_SECONDS, MAX_TIMEOUT_SECONDS
from capneg_schemas.records import DecisionRecord
from capneg_workers.ledger import Sieve, asker_of
from capneg_workers.log import Log
from capneg_workers.store import DECISIONS, Store

CLOCK_MARGIN: Final = 3 * CLOCK_SKEW_SECONDS
"""How far a record's own time may be from the one at which NATS stored it."""


class Selection(Struct, frozen=True, omit_defaults=True):
    """All that is given must hold. Times are Unix seconds, and `until` is not included."""

    agent: str | None = None
    requester: str | None = None
    provider: str | None = None
    outcomes: tuple[Outcome, ...] = ()
    since: int | None = None
    until: int | None = None

    @property
    def is_by_time_alone(self) -> bool:
        return not (self.agent or self.requester or self.provider or self.outcomes)

    def has_parties_and_outcome(self, record: DecisionRecord) -> bool:
        return (
            self.agent in (None, record.requester, record.provider, asker_of(record))
            and self.requester in (None, record.requester)
            and self.provider in (None, record.provider)
            and record.outcome in (self.outcomes or (record.outcome,))
        )

    def has_time(self, seconds: int) -> bool:
        return (self.since or 0) <= seconds and (self.until is None or seconds < self.until)

    async def places(self, log: Log, margin: int = 0) -> range:
        """Where NATS stored records within its times, or within `margin` seconds of them."""
        held = await log.extent()
        first = await log.last_before(self.since - margin) + 1 if self.since else held.start
        stop = await log.last_before(self.until + margin) + 1 if self.until else held.stop
        return range(max(first, held.start), min(stop, held.stop))


async def selected(
    store: Store, selection: Selection, sieve: Sieve, advance: Advance = unseen
) -> AsyncGenerator[tuple[int, DecisionRecord], None]:
    """Oldest first, up to the stream's end as it is at the start."""
    log = Log(store, DECISIONS)
    places = await selection.places(log, CLOCK_MARGIN + MAX_TIMEOUT_SECONDS)
    async with aclosing(log.within(places)) as entries:
        async for entry in entries:
            record = sieve.read(entry)
            if (
                record
                and selection.has_time(record.time // 1000)
                and selection.has_parties_and_outcome(record)
            ):
                yield entry.sequence, record
            advance(entry.sequence + 1 - places.start, len(places))
