"""Select records of the audit, and read them."""

import contextlib
import sqlite3
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Final

from msgspec import Struct

from capneg_ops.output import Advance, no_progress
from capneg_schemas.decision import Outcome
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.records import DecisionRecord
from capneg_schemas.wire import CLOCK_SKEW_SECONDS, MAX_TIMEOUT_SECONDS
from capneg_workers import History, Log, sender_of

CLOCK_MARGIN: Final = 3 * CLOCK_SKEW_SECONDS
"""How far a record's own time may be from the one at which NATS stored it."""


class Selection(Struct, frozen=True, omit_defaults=True):
    """Filters that must all match. Times are Unix seconds, and `until` is not included."""

    agent: str | None = None
    requester: str | None = None
    provider: str | None = None
    outcomes: tuple[Outcome, ...] = ()
    since: int | None = None
    until: int | None = None
    instance: str | None = None
    """The id of the holder, or of the instance that delegated to it."""

    @property
    def is_by_time_alone(self) -> bool:
        return not (self.agent or self.requester or self.provider or self.outcomes or self.instance)

    def has_parties_and_outcome(self, record: DecisionRecord) -> bool:
        delegator = record.ancestors[-1] if record.ancestors and not record.skill else record
        return (
            self.agent in (None, record.requester, record.provider, sender_of(record))
            and self.requester in (None, record.requester)
            and self.instance in (None, record.instance, delegator.instance)
            and self.provider in (None, record.provider)
            and record.outcome in (self.outcomes or (record.outcome,))
        )

    def has_time(self, seconds: int) -> bool:
        return (self.since or 0) <= seconds and (self.until is None or seconds < self.until)

    def has(self, record: DecisionRecord) -> bool:
        return self.has_time(record.time // 1000) and self.has_parties_and_outcome(record)

    async def positions(self, log: Log, margin: int = 0) -> range:
        """The records that NATS stored within these times, give or take `margin` seconds."""
        held = await log.extent()
        first = await log.last_before(self.since - margin) + 1 if self.since else held.start
        stop = await log.last_before(self.until + margin) + 1 if self.until else held.stop
        return range(max(first, held.start), min(stop, held.stop))


async def selected_records(
    history: History, selection: Selection, advance: Advance = no_progress
) -> AsyncGenerator[tuple[int, DecisionRecord], None]:
    """Oldest first. Records that are added during the read are left out."""
    margin = CLOCK_MARGIN + MAX_TIMEOUT_SECONDS
    ranges = [await selection.positions(log, margin) for log in await history.logs()]
    done, total = 0, sum(map(len, ranges))
    async with aclosing(history.reader.read_all(history.entries(ranges))) as records:
        async for position, record in records:
            if selection.has(record):
                yield position, record
            advance(done := done + 1, total)


def not_found(record_id: str) -> InvalidInput:
    return InvalidInput(f"the audit has no decision with the id {record_id!r}", code="not_found")


@contextlib.contextmanager
def scratch_database(schema: str) -> Iterator[sqlite3.Connection]:
    """Working tables on disk, so that memory does not grow with the audit."""
    # With no name, SQLite keeps a small cache in memory and the rest in a file that it unlinks.
    with contextlib.closing(sqlite3.connect("")) as database:
        try:
            database.executescript(f"PRAGMA journal_mode = OFF; {schema}")
            yield database
        except sqlite3.OperationalError as error:
            problem = f"cannot use a temporary file: {error}; TMPDIR says where it goes"
            raise Unavailable(problem, code="no_scratch_space") from None
