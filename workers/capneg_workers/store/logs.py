"""A log is a stream together with what the archiver has moved out of it.

The archiver lists a segment in the catalog before it frees the stream. So whatever has left the
stream by the end of a read is in the archive by then, unless it has aged out.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from fnmatch import fnmatchcase
from typing import Final, NamedTuple

from capneg_schemas.errors import Unavailable
from capneg_workers.store.archive import Archive
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import closed_subjects
from capneg_workers.store.partitions import position_of
from capneg_workers.store.streams import StreamEntry, StreamReader, in_chunks

_CHUNK: Final = 256
_ARCHIVED_IN_A_PAGE: Final = 2048


class Page(NamedTuple):
    """The entries up to the position `end`. `horizon` is the time there, unless the log ends."""

    entries: list[StreamEntry]
    end: int
    horizon: float | None


class Log:
    """Every number that it takes or gives is a position, also an entry's `sequence`."""

    def __init__(self, store: Store, archive: Archive, name: str, partition: int = 0) -> None:
        self.name = name
        self.partition = partition
        self.origin = position_of(partition, 0)
        self.stream = StreamReader(store, name)
        self._store = store
        self._archive = archive
        self._checked_epoch = 0

    async def in_stream(self) -> range:
        """The positions to read from the stream itself."""
        with self._store.reaching():
            info = await self._store.jetstream.stream_info(self.name)
        if info.config.subjects == closed_subjects(self.name) and not info.state.last_seq:
            raise Unavailable(f"{self.name} is being made anew", code="store_unavailable")
        first, last = max(1, info.state.first_seq), info.state.last_seq
        held = range(self.origin + first, self.origin + last + 1)
        # The archiver deletes some of the revocations that it has archived, and leaves others.
        has_holes = info.state.messages < len(held)
        segments = await self._archive.segments(self.name) if has_holes else []
        start = min(max(held.start, segments[-1].last + 1), held.stop) if segments else held.start
        return range(start, held.stop)

    async def extent(self) -> range:
        held = await self.in_stream()
        segments = await self._archive.segments(self.name) if held.start > self.origin + 1 else []
        return range(min(held.start, segments[0].first), held.stop) if segments else held

    async def check_is_past_archive(self, epoch: int) -> None:
        """Raises Unavailable if the stream has gone back so far that its next position is taken."""
        if epoch <= self._checked_epoch:
            return
        segments = await self._archive.segments(self.name)
        if segments and segments[-1].last > self.origin + await self.stream.last_sequence():
            problem = f"{self.name} has gone back, and waits for the archiver to move it on"
            raise Unavailable(problem, code="store_unavailable")
        self._checked_epoch = epoch

    async def at(self, position: int) -> StreamEntry | None:
        if position <= self.origin:
            return None
        if entry := await self.stream.at(position - self.origin):
            return self.placed(entry)
        if position >= (await self.in_stream()).start:
            return None
        found = [e async for e in self._archive.read(self.name, range(position, position + 1))]
        return found[0] if found else None

    async def last_before(self, time: float) -> int:
        """The position after which every entry is from that time or later."""
        found = self.origin + await self.stream.last_before(time)
        start = (await self.in_stream()).start
        if found >= start or start == self.origin + 1:
            return found
        archived = await self._archive.last_before(self.name, time)
        return start - 1 if archived is None else min(archived, start - 1)

    async def within(self, positions: range) -> AsyncGenerator[StreamEntry, None]:
        """Oldest first."""
        sequences = range(positions.start - self.origin, positions.stop - self.origin)
        unread = positions.start

        async def moved() -> AsyncGenerator[StreamEntry, None]:
            nonlocal unread
            if unread < (end := min((await self.in_stream()).start, positions.stop)):
                async with aclosing(self._archive.read(self.name, range(unread, end))) as entries:
                    async for entry in entries:
                        yield entry
                        unread = entry.sequence + 1

        async with aclosing(in_chunks(self.stream.within(sequences), _CHUNK)) as chunks:
            async for chunk in chunks:
                for entry in map(self.placed, chunk):
                    if entry.sequence > unread:
                        async for archived in moved():
                            yield archived
                    if entry.sequence >= unread:
                        yield entry
                        unread = entry.sequence + 1
        if unread < positions.stop:
            async for archived in moved():
                yield archived

    async def backwards(self, positions: range) -> AsyncGenerator[StreamEntry, None]:
        """Newest first. The first few come at once, as they are often all that is wanted."""
        newest, positions = positions[-32:], positions[:-32]
        for entry in filter(None, await asyncio.gather(*map(self.at, reversed(newest)))):
            yield entry
        while positions:
            window, positions = positions[-_CHUNK:], positions[:-_CHUNK]
            for entry in reversed([entry async for entry in self.within(window)]):
                yield entry

    async def page(self, subjects: Sequence[str], after: int, count: int) -> Page:
        """Up to `count` entries on those subjects. It takes a bounded time, so it may have none."""
        held = await self.in_stream()
        last = held.stop - 1
        found: dict[int, StreamEntry] = {}
        if after + 1 < held.start and (page := await self._archived_page(subjects, after, held)):
            return _cut(page, count)
        for subject in subjects if after < last else ():
            entries = await self.stream.first(count + 1, subject, after - self.origin)
            found |= {e.sequence: e for e in map(self.placed, entries) if e.sequence <= last}
        now = await self.in_stream() if after < last else held
        has_moved = now.start > max(held.start, after + 1)
        if has_moved and (page := await self._archived_page(subjects, after, now)):
            return _cut(page, count)
        return _cut(Page(sorted(found.values()), last, None), count)

    async def _archived_page(self, subjects: Sequence[str], after: int, held: range) -> Page | None:
        segments = await self._archive.segments(self.name)
        segment = next((s for s in segments if after < s.last and s.first < held.start), None)
        if segment is None:
            return None
        present = (await self._archive.index(segment)).subjects
        wanted = {each for each in present if any(_is_on(each, s) for s in subjects)}
        start = max(after + 1, segment.first)
        window = range(start, segment.last + 1)[:_ARCHIVED_IN_A_PAGE]
        entries = [e async for e in self._archive.read(self.name, window)] if wanted else []
        if not entries:
            return Page([], segment.last, segment.last_time)
        return Page([e for e in entries if e.subject in wanted], window[-1], entries[-1].time)

    def placed(self, entry: StreamEntry) -> StreamEntry:
        """An entry of the stream itself, with its position."""
        return entry._replace(sequence=self.origin + entry.sequence) if self.origin else entry


def _is_on(subject: str, pattern: str) -> bool:
    """As in NATS, `*` stands for one token."""
    return subject.count(".") == pattern.count(".") and fnmatchcase(subject, pattern)


def _cut(page: Page, count: int) -> Page:
    if len(page.entries) <= count:
        return page
    last = page.entries[count - 1]
    return Page(page.entries[:count], last.sequence, last.time)
