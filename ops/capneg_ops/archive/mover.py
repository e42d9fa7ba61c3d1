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
import logging
from contextlib import aclosing
from typing import Final

from nats.js import api

from capneg_ops.archive.segments import SegmentBuilder, SegmentFiles
from capneg_ops.archive.storage import Storage
from capneg_ops.archive.upgrade import remake
from capneg_ops.audit.keys import read_history
from capneg_ops.jetstream import on_stream, purge_through
from capneg_schemas.credentials import ArchiverCredentials
from capneg_schemas.encoding import digest
from capneg_schemas.errors import Unavailable
from capneg_schemas.signing import PrivateKey
from capneg_workers import (
    CALLS,
    GRANTS,
    SEGMENT_SUBJECT,
    SEGMENTS,
    SPANS,
    DocumentLost,
    Ledger,
    Listed,
    Log,
    Registry,
    Store,
    StreamEntry,
    in_chunks,
)

_READ_AT_ONCE: Final = 64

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

    async def listed(self, log: Log) -> list[Listed]:
        catalog = self.history.archive.catalog
        await catalog.refresh()
        return [each for each in catalog.listed if each.segment.stream == log.name]

    async def archive(self, log: Log, through: int, now: float) -> bool:
        """Steps 1 to 3 for one segment, which ends at that position or before.

        Returns False if there was nothing to archive.
        """
        listed = await self.listed(log)
        after = max([log.origin, *(each.segment.last for each in listed[-1:])])
        builder = await self._read(log, range(after + 1, through + 1))
        if not builder.entries:
            return False
        epoch = (await self._registry.epochs(fresh=True)).current
        key_history = await read_history(self._store)
        files = await asyncio.to_thread(builder.finish, self._credentials, epoch, key_history)
        await self._write(files)
        if log.name != CALLS:
            await self.ledger.carry(builder.entries, now)
            await self._store.sync(*(f"{GRANTS}-{span}" for span in SPANS))
        await self._list(files)
        return True

    async def free(self, log: Log, now: float) -> None:
        """Step 4."""
        if (last := await self._archived_in_stream(log)) is None:
            return
        # Whoever listed it may have died before it was synced.
        await self._store.sync(SEGMENTS)
        if (await on_stream(self._store, "INFO", log.name))["config"].get("deny_purge"):
            await remake(self._store, log, lambda through: self.archive(log, through, now))
        else:
            await purge_through(self._store, log.name, last - log.origin)
            # Or a power cut could leave the stream empty, and counting from 1 again.
            await self._store.sync(log.name)

    async def unlist(self, listed: Listed) -> None:
        request = {"seq": listed.entry.sequence, "no_erase": True}
        await on_stream(self._store, "MSG.DELETE", SEGMENTS, request)

    async def _archived_in_stream(self, log: Log) -> int | None:
        """The last position that both the archive and the stream hold."""
        listed, held = await self.listed(log), await log.in_stream()
        while listed and (segment := listed[-1].segment).last >= held.start:
            entry = await log.stream.at(segment.last - log.origin)
            if entry and digest(entry.data) == segment.last_entry:
                return segment.last
            if (await log.in_stream()).start > segment.last:
                break  # Another archiver has freed it meanwhile.
            _log.warning(
                "%s has gone back to before the end of %s, which stays but is unlisted",
                log.name,
                segment.content.name,
            )
            await self.unlist(listed.pop())
        return None

    async def _read(self, log: Log, positions: range) -> SegmentBuilder:
        builder = SegmentBuilder(log.name)
        sequences = range(positions.start - log.origin, positions.stop - log.origin)
        async with aclosing(in_chunks(log.stream.within(sequences), _READ_AT_ONCE)) as chunks:
            async for chunk in chunks:
                entries = list(map(log.placed, chunk))
                ids: list[str | None] = [None] * len(entries)
                if log.name != CALLS:
                    ids = await asyncio.gather(*(self._add_documents(builder, e) for e in entries))
                for entry, record_id in zip(entries, ids, strict=True):
                    builder.add_entry(entry, record_id)
                if builder.is_full:
                    break
        return builder

    async def _add_documents(self, builder: SegmentBuilder, entry: StreamEntry) -> str | None:
        """Returns the record's id. What cannot be read is archived as it is, for `audit verify`."""
        reader = self.history.reader
        if (signed := reader.decoder.read(entry)) is None:
            return None
        for name in await reader.documents_of(signed) - builder.documents:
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
        frame = PrivateKey(self._credentials.seal).frame("segment", segment)
        subject = f"{SEGMENT_SUBJECT}.{segment.stream}.{segment.first}"
        headers = {api.Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: "0"}
        try:
            with self._store.reaching():
                await self._store.jetstream.publish(subject, frame, headers=headers)
        except Unavailable as error:
            problem = f"{segment.content.name} could not be listed: {error}"
            raise Unavailable(problem, code=error.code) from error
        _log.info("archived %d entries in %s", segment.count, segment.content.name)
