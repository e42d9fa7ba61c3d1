"""Free what nothing needs any more: documents in JetStream, and files in the archive."""

import asyncio
import contextlib
import math
from typing import Final

from capneg_ops.archive.mover import Mover
from capneg_ops.archive.segments import stem_of
from capneg_ops.archive.storage import Storage
from capneg_ops.jetstream import purge_through
from capneg_schemas.compact import CompactRecord
from capneg_schemas.errors import InvalidInput
from capneg_schemas.grant import LONGEST_LIFE
from capneg_schemas.records import Roster, StoredDocument
from capneg_workers import (
    AGE_MARGIN,
    DOCUMENTS,
    REWRITE_SECONDS,
    ROSTERS,
    AuditCapacity,
    Log,
    Store,
    StreamReader,
    document_key,
    latest_values,
    stream_of,
)

_HOUR: Final = 3600
_WRITES_AT_ONCE: Final = 32


async def free_documents(store: Store, mover: Mover) -> None:
    """Purge the documents that only archived records name, as each segment holds its own.

    A record names no document that was written more than `REWRITE_SECONDS` before it. So of those
    older than that before the oldest record in JetStream, only some are needed: those of rosters
    and of carried grants. They are written again, which puts them at the end of the bucket.
    """
    documents = StreamReader(store, stream_of(DOCUMENTS))
    held = await documents.extent()
    newest = await documents.at(held[-1]) if held else None
    if newest is None:
        return
    times = [newest.time]
    for log in await mover.history.logs():
        for oldest in await log.stream.first(1, ">", 0):
            if not isinstance(mover.history.decoder.read(oldest), CompactRecord):
                return  # Workers of format 1 wrote their documents less often.
            times.append(oldest.time)
    cut = await documents.last_before(min(times) - REWRITE_SECONDS - AGE_MARGIN)
    if cut < held.start:
        return
    needed = sorted(await _still_needed(store, mover))
    for start in range(0, len(needed), _WRITES_AT_ONCE):
        names = needed[start : start + _WRITES_AT_ONCE]
        await asyncio.gather(*(_write_again(store, name, cut) for name in names))
    await store.sync(stream_of(DOCUMENTS))
    await purge_through(store, stream_of(DOCUMENTS), cut)


async def _still_needed(store: Store, mover: Mover) -> set[str]:
    needed: set[str] = set()
    for roster in (await latest_values(store, ROSTERS, Roster)).values():
        needed.update(roster.offered, roster.offered_before)
    reader = mover.history.reader
    async for entry in mover.ledger.carried():
        if signed := reader.decoder.read(entry):
            needed |= await reader.documents_of(signed)
    return needed


async def _write_again(store: Store, name: str, cut: int) -> None:
    with contextlib.suppress(InvalidInput):
        stored, revision = await store.load(DOCUMENTS, document_key(name), StoredDocument)
        if stored and revision <= cut:
            await store.put(DOCUMENTS, document_key(name), stored)


async def kept_for(store: Store, log: Log) -> float:
    """The seconds for which the log's segments are kept: its stream's age.

    An age that was lowered with NATS's own tools may be meant to relieve the stream alone, so it
    deletes nothing from the archive.
    """
    age = (await AuditCapacity.of(store, log.name)).max_age
    return age if age >= LONGEST_LIFE or (age > _HOUR and age % _HOUR == AGE_MARGIN) else math.inf


async def expire_segments(
    store: Store, mover: Mover, storage: Storage, log: Log, now: float
) -> None:
    if not (listed := await mover.listed(log)):
        return
    horizon = now - await kept_for(store, log)
    for each in listed:
        if each.segment.last_time >= horizon:
            return
        await mover.unlist(each)
        await storage.delete(each.segment.content.name)
        await storage.delete(each.segment.index.name)


async def delete_unlisted(store: Store, mover: Mover, storage: Storage, now: float) -> None:
    """An unlisted file is left from an attempt that was cut short, or has what the store lost when
    it went back in time. The first kind goes if an attempt soon after it is listed, and both when
    they have aged out."""
    written = await storage.written_at()
    for log in (*await mover.history.logs(), mover.history.calls):
        segments = [each.segment for each in await mover.listed(log)]
        listed = {blob.name for each in segments for blob in (each.content, each.index)}
        finished = {stem_of(name): written.get(name, 0) for name in listed}
        horizon = now - await kept_for(store, log)
        for name, time in written.items():
            # A dot begins the name of a file that was still being written.
            is_ours = name.removeprefix(".").startswith(f"{log.name}.") and ".gz" in name
            is_redone = abs(finished.get(stem_of(name.removeprefix(".")), math.inf) - time) < _HOUR
            is_spent = is_redone or time < horizon
            if is_ours and is_spent and name not in listed:
                await storage.delete(name)
