"""Read the archive: the segments that the archiver has moved out of the logs.

A segment is an export, compressed in blocks so that any one can be read alone. JetStream has the
catalog of segments, which names each one's index by digest, as the index does each block. The bytes
come from the archiver, over NATS, so no reader needs the folder or the object store's credentials.
"""

import asyncio
import gzip
from bisect import bisect_left
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Annotated, Final, NamedTuple

import msgspec
import nats.errors
from cachetools import LRUCache
from msgspec import Meta, Struct
from nats.aio.msg import Msg
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from capneg_schemas.encoding import Stored, decode_stored, digest
from capneg_schemas.errors import Unavailable
from capneg_schemas.signing import body_of
from capneg_schemas.wire import Count
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import SEGMENTS
from capneg_workers.store.lines import DocumentLine, read_line
from capneg_workers.store.partitions import started_of
from capneg_workers.store.streams import EntryDecoder, StreamEntry, StreamReader

ARCHIVE_SUBJECT: Final = "capneg-store.v1.archive"
"""The archiver answers a `ByteRange` here, with the bytes or with one of these headers."""
MISSING: Final = "capneg-missing"
FAILED: Final = "capneg-failed"
MOST_BYTES: Final = 256 << 10
KEY_LENGTH: Final = 8
"""An index knows ids and documents by so many hexadecimal digits. A false match costs a read."""

_TIMEOUT_SECONDS: Final = 15
_ABSENT_SECONDS: Final = 5
_BLOCKS_KEPT: Final = 8 << 20
_INDEXES_KEPT: Final = 8


class ByteRange(Struct, frozen=True):
    name: Annotated[str, Meta(pattern=r"^capneg-[\w.-]+\.gz$(?!\n)")]
    offset: Count
    size: Count


class Blob(Struct, frozen=True):
    """A file of the archive."""

    name: str
    size: int
    digest: str


class Files(Struct, frozen=True):
    content: Blob
    index: Blob


class Segment(Stored, frozen=True, kw_only=True):
    """It stands for all of a log from the position `first` to `last`. Times are NATS's."""

    stream: str
    first: int
    last: int
    count: int
    first_time: float
    last_time: float
    last_entry: str
    """Its digest, which tells whether the stream still has the same history."""
    started: tuple[int, int]
    """The least and the greatest `started_of` among its records' ids."""
    content: Blob
    index: Blob
    lenders: tuple[Files, ...] = ()
    """Of earlier segments that hold some of its documents. They stay for as long as it does."""


class Block(Struct, frozen=True, array_like=True):
    """A gzip member of a segment. `keys` has those of its ids and its documents, between spaces."""

    offset: int
    size: int
    digest: str
    last: int
    last_time: float
    keys: str


class SegmentIndex(Stored, frozen=True):
    """`subjects` are all that the entries have."""

    entries: tuple[Block, ...]
    documents: tuple[Block, ...]
    subjects: tuple[str, ...]


class Listed(NamedTuple):
    """A segment, and its signed entry in the catalog."""

    segment: Segment
    entry: StreamEntry


class SegmentDamaged(Exception):
    """The message says how, after the file's name."""

    def __init__(self, name: str, problem: str, *, is_missing: bool = False) -> None:
        super().__init__(f"the archive's file {name} {problem}")
        self.is_missing = is_missing


def key_of(name: str) -> str:
    """Of an id or a digest."""
    return name.rpartition(":")[2][:KEY_LENGTH]


def _as_listed(entry: StreamEntry) -> Listed:
    return Listed(decode_stored(body_of(entry.data), Segment, f"segment {entry.sequence}"), entry)


class Catalog:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._reader = StreamReader(store, SEGMENTS)
        self._lock = asyncio.Lock()
        self._state: tuple[int, int, int] | None = None
        self._count = 0
        self._last: StreamEntry | None = None
        self.decoder = EntryDecoder(_as_listed, "the catalog of segments")
        self.listed: list[Listed] = []
        """As of the last `refresh`, oldest first."""

    async def refresh(self) -> None:
        async with self._lock:
            with self._store.reaching():
                state = (await self._store.jetstream.stream_info(SEGMENTS)).state
            if (now := (state.last_seq, state.messages, state.bytes)) == self._state:
                return
            await self._read_on()
            # Segments have expired, or the store has gone back in time.
            if self._count != state.messages or not await self._has_its_last():
                self.listed, self._count, self._last = [], 0, None
                await self._read_on()
            self._state = now

    def of(self, stream: str) -> list[Segment]:
        return [each.segment for each in self.listed if each.segment.stream == stream]

    async def _read_on(self) -> None:
        entries = [
            e async for e in self._reader.read(">", self._last.sequence if self._last else 0)
        ]
        self.listed = [*self.listed, *filter(None, map(self.decoder.read, entries))]
        self._count += len(entries)
        self._last = entries[-1] if entries else self._last

    async def _has_its_last(self) -> bool:
        if (known := self._last) is None:
            return True
        found = await self._reader.at(known.sequence)
        return found is not None and found.data == known.data


class Archive:
    """What is damaged is passed over, if `on_damage` does not raise."""

    def __init__(self, store: Store, on_damage: Callable[[SegmentDamaged], None]) -> None:
        self.catalog = Catalog(store)
        self._store = store
        self._on_damage = on_damage
        self._indexes: LRUCache[str, SegmentIndex] = LRUCache(_INDEXES_KEPT)
        self._blocks: LRUCache[str, bytes] = LRUCache(_BLOCKS_KEPT, len)
        self._documents: LRUCache[str, dict[str, bytes]] = LRUCache(4)
        self._lock = asyncio.Lock()

    async def segments(self, stream: str) -> list[Segment]:
        await self.catalog.refresh()
        return self.catalog.of(stream)

    async def read(self, stream: str, positions: range) -> AsyncGenerator[StreamEntry, None]:
        for segment in await self.segments(stream):
            if segment.last >= positions.start and segment.first < positions.stop:
                async with aclosing(self._read(segment, positions)) as entries:
                    async for entry in entries:
                        yield entry

    async def last_before(self, stream: str, time: float) -> int | None:
        """As for a stream. None if all that is archived is from before then."""
        for segment in await self.segments(stream):
            if segment.first_time >= time:
                return segment.first - 1
            if segment.last_time >= time:
                before = segment.first - 1
                for block in (await self.index(segment)).entries:
                    if block.last_time >= time:
                        entries = await self._entries(segment, block)
                        return max((e.sequence for e in entries if e.time < time), default=before)
                    before = block.last
                return before
        return None

    async def mentioning(self, record_id: str) -> AsyncGenerator[StreamEntry, None]:
        """Among the segments known so far, the entries that have this id in them."""
        for segment in self._around(record_id):
            for block in (await self.index(segment)).entries:
                if key_of(record_id) in block.keys:
                    for entry in await self._entries(segment, block):
                        if record_id.encode() in entry.data:
                            yield entry

    async def document(self, name: str, record_id: str) -> bytes | None:
        """From those of the segments known so far that can hold the record, and their lenders."""
        around = self._around(record_id)
        sources: list[Segment | Files] = [*around, *(f for each in around for f in each.lenders)]
        for segment in sources:
            for block in (await self.index(segment)).documents:
                if key_of(name) in block.keys:
                    if (found := self._documents.get(block.digest)) is None:
                        lines = map(read_line, await self._lines(segment, block))
                        found = self._documents[block.digest] = {
                            each.digest: bytes(each.document)
                            for each in lines
                            if isinstance(each, DocumentLine)
                        }
                    if name in found:
                        return found[name]
        return None

    async def index(self, segment: Segment | Files) -> SegmentIndex:
        """It is empty if it is damaged."""
        blob = segment.index
        async with self._lock:
            if (index := self._indexes.get(blob.digest)) is None:
                try:
                    data = await self._checked(ByteRange(blob.name, 0, blob.size), blob.digest)
                except SegmentDamaged as error:
                    self._on_damage(error)
                    return SegmentIndex((), (), ())
                index = self._indexes[blob.digest] = decode_stored(data, SegmentIndex, blob.name)
        return index

    async def chunks(self, wanted: ByteRange) -> AsyncGenerator[bytes, None]:
        """Fewer bytes if the file ends sooner. Raises SegmentDamaged if it is missing."""
        end = wanted.offset + wanted.size
        for offset in range(wanted.offset, end, MOST_BYTES):
            yield await self._ask(ByteRange(wanted.name, offset, min(MOST_BYTES, end - offset)))

    def _around(self, record_id: str) -> list[Segment]:
        started, segments = started_of(record_id), (each.segment for each in self.catalog.listed)
        found = [each for each in segments if each.started[0] <= started <= each.started[1]]
        return sorted(found, key=lambda each: each.index.digest not in self._indexes)

    async def _read(self, segment: Segment, positions: range) -> AsyncGenerator[StreamEntry, None]:
        blocks = (await self.index(segment)).entries
        for block in blocks[bisect_left(blocks, positions.start, key=lambda each: each.last) :]:
            for entry in await self._entries(segment, block):
                if entry.sequence in positions:
                    yield entry
            if block.last + 1 >= positions.stop:
                return
            await asyncio.sleep(0)

    async def _entries(self, segment: Segment, block: Block) -> list[StreamEntry]:
        lines = map(read_line, await self._lines(segment, block))
        return [each for each in lines if isinstance(each, StreamEntry)]

    async def _lines(self, segment: Segment | Files, block: Block) -> list[bytes]:
        async with self._lock:
            if (data := self._blocks.get(block.digest)) is None:
                place = ByteRange(segment.content.name, block.offset, block.size)
                try:
                    data = await self._checked(place, block.digest)
                except SegmentDamaged as error:
                    self._on_damage(error)
                    return []
                if len(data) < _BLOCKS_KEPT:
                    self._blocks[block.digest] = data
        return data.split(b"\n")[:-1]

    async def _checked(self, wanted: ByteRange, expected: str) -> bytes:
        data = b"".join([chunk async for chunk in self.chunks(wanted)])
        if digest(data) != expected:
            raise SegmentDamaged(wanted.name, "has been changed")
        return gzip.decompress(data)

    async def _ask(self, wanted: ByteRange) -> bytes:
        request, bus = msgspec.json.encode(wanted), self._store.bus
        # An archiver that is starting, or being restarted, does not answer yet.
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(nats.errors.NoRespondersError),
            wait=wait_fixed(0.1),
            stop=stop_after_delay(_ABSENT_SECONDS),
            reraise=True,
        )
        try:
            reply: Msg = await retrying(bus.request, ARCHIVE_SUBJECT, request, _TIMEOUT_SECONDS)
        except (OSError, nats.errors.Error) as error:
            problem = "older records are in the archive, and no `capneg archiver` answers for it"
            raise Unavailable(problem, code="store_unavailable") from error
        headers = reply.headers or {}
        if MISSING in headers:
            raise SegmentDamaged(wanted.name, f"is not in {headers[MISSING]}", is_missing=True)
        if FAILED in headers:
            problem = f"the archiver cannot read {wanted.name}: {headers[FAILED]}"
            raise Unavailable(problem, code="store_unavailable")
        return reply.data
