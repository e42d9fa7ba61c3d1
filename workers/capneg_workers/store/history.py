"""All that the audit holds: the decisions of every partition, the calls, and their documents,
whether they are still in JetStream or in the archive.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Final

import msgspec

from capneg_schemas.compact import CompactRecord
from capneg_schemas.encoding import UNREADABLE, decode_stored
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import CallBatch, DecisionRecord
from capneg_schemas.signing import body_of
from capneg_schemas.wire import CLOCK_SKEW_SECONDS, MAX_TIMEOUT_SECONDS, Report
from capneg_workers.store.archive import Archive, SegmentDamaged
from capneg_workers.store.documents import read_document_bytes
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import CALLS, CONFIRMATIONS
from capneg_workers.store.logs import Log
from capneg_workers.store.partitions import Partitioning, place_of, started_of
from capneg_workers.store.records import RecordDecoder, RecordReader
from capneg_workers.store.streams import EntryDecoder, StreamEntry, merged

_USUAL_DELAY: Final = (-0.01, 0.25)
"""From and to how many seconds after its negotiation started a record is stored."""
_WIDER_DELAYS: Final = (
    (-2, 2),
    (-2 * CLOCK_SKEW_SECONDS, MAX_TIMEOUT_SECONDS + 2 * CLOCK_SKEW_SECONDS),
)
_DAY: Final = 86400


class History:
    """A damaged file of the archive raises InvalidInput, unless a `decoder` is given to note it."""

    def __init__(self, store: Store, decoder: RecordDecoder | None = None) -> None:
        self.store = store
        self.decoder = decoder or RecordDecoder()
        self.archive = Archive(store, decoder.skip_file if decoder else _refuse)
        self.partitioning = Partitioning(store)
        self.reader = RecordReader(self._document, self.decoder)
        self._logs: dict[str, Log] = {}
        self.calls = self.log(CALLS)
        self.confirmations = self.log(CONFIRMATIONS)

    def log(self, stream: str, partition: int = 0) -> Log:
        if stream not in self._logs:
            self._logs[stream] = Log(self.store, self.archive, stream, partition)
        return self._logs[stream]

    async def logs(self) -> list[Log]:
        """The decisions, by partition."""
        streams = await self.partitioning.streams()
        return [self.log(stream, partition) for partition, stream in enumerate(streams)]

    async def extents(self) -> list[range]:
        return [await log.extent() for log in await self.logs()]

    async def at(self, position: int) -> StreamEntry | None:
        logs, (partition, _) = await self.logs(), place_of(position)
        return await logs[partition].at(position) if 0 <= partition < len(logs) else None

    async def entries(
        self, ranges: Sequence[range], *, newest_first: bool = False
    ) -> AsyncGenerator[StreamEntry, None]:
        """The decisions within a range for each partition, in the order of their times."""
        read = Log.backwards if newest_first else Log.within
        sources = [read(*pair) for pair in zip(await self.logs(), ranges, strict=False)]
        async with aclosing(merged(sources, newest_first=newest_first)) as entries:
            async for entry in entries:
                yield entry

    async def find(self, record_id: str) -> tuple[int, DecisionRecord] | None:
        """The record and its position. Raises DocumentLost."""
        entry = await self.find_by_time(record_id) or await self.find_archived(record_id)
        for delay in _WIDER_DELAYS:
            entry = entry or await self.find_by_time(record_id, delay)
        # The archive again, as the record may have been moved meanwhile.
        entry = entry or await self._search(record_id) or await self.find_archived(record_id)
        signed = self.decoder.read(entry) if entry else None
        return (entry.sequence, await self.reader.whole(signed)) if entry and signed else None

    async def find_by_time(
        self, record_id: str, delay: tuple[float, float] = _USUAL_DELAY
    ) -> StreamEntry | None:
        """Look in its stream, at the time that its id tells."""
        partition, started = await self.partitioning.partition_for(record_id), started_of(record_id)
        log = (await self.logs())[partition]
        first, last = [await log.stream.last_before(started / 1000 + each) for each in delay]
        return await self._find_among(log, range(first + 1, last + 1), record_id)

    async def reports(self) -> AsyncIterator[Report]:
        """What the guards have reported of their checks, oldest first."""
        decoder = EntryDecoder(as_report, "the calls")
        async for entry in self.calls.within(await self.calls.extent()):
            if report := decoder.read(entry):
                yield report

    async def _search(self, record_id: str) -> StreamEntry | None:
        """Read each stream that may have it all the same: an id of format 1 tells no time, and
        NATS's clock can be wrong."""
        started = started_of(record_id) / 1000
        for log in await self.logs():
            held = await log.stream.extent()
            ends = [await log.stream.at(end) for end in (held[0], held[-1])] if held else []
            signed = [self.decoder.read(entry) if entry else None for entry in ends]
            times = [each.time / 1000 for each in signed if isinstance(each, CompactRecord)]
            may_have_it = len(times) < 2 or times[0] - _DAY < started < times[1] + _DAY
            if may_have_it and (entry := await self._find_among(log, held, record_id)):
                return entry
        return None

    async def _find_among(self, log: Log, sequences: range, record_id: str) -> StreamEntry | None:
        async with aclosing(log.stream.within(sequences)) as entries:
            async for entry in entries:
                if self._has_id(entry, record_id):
                    return log.placed(entry)
        return None

    async def find_archived(self, record_id: str) -> StreamEntry | None:
        await self.archive.catalog.refresh()
        async with aclosing(self.archive.mentioning(record_id)) as entries:
            async for entry in entries:
                if self._has_id(entry, record_id):
                    return entry
        return None

    def _has_id(self, entry: StreamEntry, record_id: str) -> bool:
        signed = self.decoder.read(entry) if record_id.encode() in entry.data else None
        return signed is not None and signed.id == record_id

    async def _document(self, name: str, record_id: str) -> bytes | None:
        if data := await read_document_bytes(self.store, name):
            return data
        if data := await self.archive.document(name, record_id):
            return data
        await self.archive.catalog.refresh()
        return await self.archive.document(name, record_id)


def _refuse(damage: SegmentDamaged) -> None:
    raise InvalidInput(f"{damage}; see `capneg audit verify`", code="archive_damaged")


async def read_records(
    store: Store, *, newest_first: bool = False
) -> AsyncIterator[tuple[int, DecisionRecord]]:
    """Each record that the audit holds now, with its position."""
    history = History(store)
    entries = history.entries(await history.extents(), newest_first=newest_first)
    async with aclosing(history.reader.read_all(entries)) as records:
        async for found in records:
            yield found


def read_reports(store: Store) -> AsyncIterator[Report]:
    return History(store).reports()


def as_report(entry: StreamEntry) -> Report:
    source = f"the calls at {entry.sequence}"
    frame = decode_stored(entry.data, CallBatch, source).frame
    try:
        return msgspec.json.decode(body_of(frame.encode()), type=Report)
    except UNREADABLE as error:
        raise InvalidInput(str(error), source=source) from None
