"""Move the oldest entries of a log to the archive.

1. Write the segment and its index.
2. Carry the records of the grants that are still live.
3. List the segment in the catalog.
4. Purge what the catalog lists from the stream.

Each step is on disk before the next begins, and the catalog alone says how far the archive goes.
So the archiver can be killed anywhere: it repeats steps 1 to 3, or goes on with step 4.
"""

import asyncio
import contextlib
import functools
import logging
from contextlib import aclosing
from typing import Final

from cachetools import LRUCache
from nats.js import api

from capneg_ops.archive.segments import SegmentBuilder, SegmentFiles
from capneg_ops.archive.storage import Storage
from capneg_ops.archive.upgrade import remake
from capneg_ops.audit.keys import read_history
from capneg_ops.jetstream import delete_message, on_stream, purge_through
from capneg_schemas.credentials import ArchiverCredentials
from capneg_schemas.encoding import digest
from capneg_schemas.errors import Unavailable
from capneg_schemas.signing import PrivateKey
from capneg_workers import (
    DECISIONS,
    REVOCATIONS,
    SEGMENT_SUBJECT,
    SEGMENTS,
    DocumentLost,
    Files,
    Ledger,
    Listed,
    Log,
    Registry,
    Segment,
    Store,
    StreamEntry,
    in_chunks,
)

_READ_AT_ONCE: Final = 64
_LENDS_FROM_BYTES: Final = 8 << 20
_LENDS_SECONDS: Final = 3600
"""A segment holds its own documents. But one with so many lends them to the segments of the next
hour, or a few agents with large agreements would have them all copied again and again."""
_MOST_LENT: Final = 200_000

_log = logging.getLogger("capneg.archiver")


class Mover:
    """`now` is always the earlier of this machine's time and NATS's."""

    def __init__(self, store: Store, storage: Storage, credentials: ArchiverCredentials) -> None:
        self.ledger = Ledger(store)
        self.history = self.ledger.history
        self._store = store
        self._storage = storage
        self._credentials = credentials
        self._registry = Registry(store)
        self.seal = PrivateKey(credentials.seal)
        self._is_sealed = functools.cache(functools.partial(self.seal.public.has_signed, "segment"))
        self._attempts: dict[str, tuple[tuple[int, int], SegmentBuilder, SegmentFiles]] = {}
        self._lent: LRUCache[str, Segment] = LRUCache(_MOST_LENT)

    async def logs(self) -> list[Log]:
        """All that can have segments."""
        history = self.history
        return [
            *await history.logs(),
            history.calls,
            history.confirmations,
            history.log(REVOCATIONS),
        ]

    async def listed(self, log: Log) -> list[Listed]:
        """Only those under this archiver's seal: nothing is purged or deleted on another's word."""
        catalog = self.history.archive.catalog
        await catalog.refresh()
        own = (each for each in catalog.listed if each.segment.stream == log.name)
        return [each for each in own if self._is_sealed(each.entry.data)]

    async def archive(self, log: Log, through: int, now: float) -> bool:
        """Steps 1 to 3 for one segment, which ends at that position or before.

        Returns False if there was nothing to archive.
        """
        listed, after = await self.listed(log), await self._archived_through(log)
        epoch = (await self._registry.epochs(fresh=True)).current
        # An attempt that failed is repeated as it was, or each would leave its files behind.
        start, builder, files = self._attempts.get(log.name) or (None, None, None)
        if not (builder and files and start == (after, epoch)):
            builder = await self._read(log, range(after + 1, through + 1), listed)
            if not builder.entries:
                return False
            key_history = await read_history(self._store)
            files = await asyncio.to_thread(builder.finish, self._credentials, epoch, key_history)
            self._attempts[log.name] = (after, epoch), builder, files
        await self._write(files)
        if log.name.startswith(DECISIONS):
            await self.ledger.carry(log.partition, builder.entries, now)
        await self._list(files)
        del self._attempts[log.name]
        if builder.document_bytes > _LENDS_FROM_BYTES:
            self._lent.update(dict.fromkeys(builder.documents, files.segment))
        return True

    async def free(self, log: Log, now: float) -> None:
        """Step 4."""
        if (last := await self._ahead_of(log) or await self.safe_to_free(log)) is None:
            return
        if (await on_stream(self._store, "INFO", log.name))["config"].get("deny_purge"):
            await remake(
                self._store, self.seal, log, lambda through: self.archive(log, through, now)
            )
        else:
            await purge_through(self._store, log.name, last - log.origin)
            # Or a power cut could leave the stream empty, and counting from 1 again.
            await self._store.sync(log.name)

    async def unlist(self, listed: Listed) -> None:
        await delete_message(self._store, SEGMENTS, listed.entry.sequence)

    async def safe_to_free(self, log: Log) -> int | None:
        """The last position that the archive holds, if the stream still reaches back to it."""
        listed, held = await self.listed(log), await log.stream.extent()
        while listed and (last := (segment := listed[-1].segment).last - log.origin) >= held.start:
            entry = await log.stream.at(last)
            if digest(entry.data) == segment.last_entry if entry else last in held:
                # Whoever listed it may have died before it was synced. And NATS 2.9 serves wrong
                # messages from a file that a power cut has left shorter than what was purged.
                await self._store.sync(SEGMENTS, log.name)
                return segment.last
            _log.warning(
                "%s has gone back to before the end of %s, which stays but is unlisted",
                log.name,
                segment.content.name,
            )
            await self.unlist(listed.pop())
        return None

    async def _archived_through(self, log: Log) -> int:
        """What is listed under another seal is archived again, if the stream still has it."""
        catalog, after = self.history.archive.catalog, log.origin
        first = log.origin + (await log.stream.extent()).start
        for each in [each for each in catalog.listed if each.segment.stream == log.name]:
            is_sealed = self._is_sealed(each.entry.data)
            # Revocations leave their stream one by one.
            if is_sealed or log.name == REVOCATIONS:
                after = max(after, each.segment.last)
            elif each.segment.first >= first:
                await self.unlist(each)
        return after

    async def _ahead_of(self, log: Log) -> int | None:
        """The archive's last position, if the stream has gone back to before that and holds nothing
        else. Workers write nothing to it until it has been purged up to there."""
        listed = await self.listed(log)
        held = await log.stream.extent() if listed else range(0)
        if not listed or (last := listed[-1].segment.last) < log.origin + held.stop:
            return None
        if held and (entry := await log.stream.at(held[-1])):
            place = range(log.origin + entry.sequence, log.origin + held.stop)
            if [e.data async for e in self.history.archive.read(log.name, place)] != [entry.data]:
                return None
        config = (await on_stream(self._store, "INFO", log.name))["config"]
        return None if config.get("deny_purge") else last

    async def _read(self, log: Log, positions: range, listed: list[Listed]) -> SegmentBuilder:
        builder, lenders = SegmentBuilder(log.name), {each.segment for each in listed}
        sequences = range(positions.start - log.origin, positions.stop - log.origin)
        async with aclosing(in_chunks(log.stream.within(sequences), _READ_AT_ONCE)) as chunks:
            async for chunk in chunks:
                entries = list(map(log.placed, chunk))
                ids: list[str | None] = [None] * len(entries)
                if log.name.startswith(DECISIONS):
                    ids = await asyncio.gather(
                        *(self._add_documents(builder, e, lenders) for e in entries)
                    )
                for entry, record_id in zip(entries, ids, strict=True):
                    builder.add_entry(entry, record_id)
                if builder.is_full:
                    break
        return builder

    async def _add_documents(
        self, builder: SegmentBuilder, entry: StreamEntry, lenders: set[Segment]
    ) -> str | None:
        """Returns the record's id. What cannot be read is archived as it is, for `audit verify`."""
        reader = self.history.reader
        if (signed := reader.decoder.read(entry)) is None:
            return None
        for name in await reader.documents_of(signed) - builder.documents:
            lender = self._lent.get(name)
            if lender and lender in lenders and entry.time < lender.last_time + _LENDS_SECONDS:
                builder.lenders.add(Files(lender.content, lender.index))
                continue
            with contextlib.suppress(DocumentLost):
                data = await reader.document(name, signed.id)
                if name not in builder.documents:
                    builder.add_document(name, data)
        return signed.id

    async def _write(self, files: SegmentFiles) -> None:
        segment = files.segment
        for blob, data in (segment.content, files.content), (segment.index, files.index):
            await self._storage.put(blob.name, data)
            # Some servers and credentials take a write, and then cannot serve a range of it.
            middle = len(data) // 2
            if await self._storage.get(blob.name, middle, 64) != data[middle : middle + 64]:
                problem = f"{blob.name} does not read back from {self._storage.location}"
                raise Unavailable(problem, code="store_unavailable")

    async def _list(self, files: SegmentFiles) -> None:
        """Of two archivers that began at the same position, the second fails here."""
        segment = files.segment
        frame = self.seal.frame("segment", segment)
        subject = f"{SEGMENT_SUBJECT}.{segment.stream}.{segment.first}"
        headers = {api.Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: "0"}
        try:
            with self._store.reaching():
                await self._store.jetstream.publish(subject, frame, headers=headers)
        except Unavailable as error:
            problem = f"{segment.content.name} could not be listed: {error}"
            raise Unavailable(problem, code=error.code) from error
        _log.info("archived %d entries in %s", segment.count, segment.content.name)
