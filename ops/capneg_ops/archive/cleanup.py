"""Free what nothing needs any more: in JetStream, and in the archive."""

import asyncio
import contextlib
import math
from itertools import takewhile
from typing import Final

from capneg_ops.archive.mover import Mover
from capneg_ops.archive.segments import stem_of
from capneg_ops.archive.storage import Storage
from capneg_ops.jetstream import delete_message, on_stream, purge_through
from capneg_schemas.compact import CompactRecord
from capneg_schemas.errors import InvalidInput
from capneg_schemas.grant import LONGEST_LIFE
from capneg_schemas.records import Roster, StoredDocument
from capneg_workers import (
    AGE_MARGIN,
    DECISIONS,
    DOCUMENTS,
    GRANTS,
    REVOCATIONS,
    REWRITE_SECONDS,
    ROSTERS,
    SPANS,
    AuditCapacity,
    Ledger,
    Listed,
    Log,
    Store,
    StreamEntry,
    StreamReader,
    as_it_was,
    as_revocation,
    document_key,
    in_chunks,
    in_partition,
    latest_values,
    may_be_honoured,
    names_a_grant,
    stream_of,
)

MOST_IN_A_STREAM: Final = 128 << 20
EVERY_SECONDS: Final = 600

_HOUR: Final = 3600
_WRITES_AT_ONCE: Final = 32


async def free_carried(store: Store, ledger: Ledger, partition: int, now: float) -> None:
    """Purge the start of a partition's carried grants, as far as most of it has expired.

    The live ones among them are written again at the end first.
    """
    stream, decoder, seen = ledger.carried(partition), ledger.decoder, set()

    def is_needed(entry: StreamEntry) -> bool:
        """Not a second copy, which an archiver that was cut short leaves."""
        signed = decoder.read(as_it_was(entry))
        if signed is None or signed.id in seen or not may_be_honoured(signed.expires_at, now):
            return False
        seen.add(signed.id)
        return True

    async def write_again(entry: StreamEntry) -> None:
        with store.reaching():
            await store.jetstream.publish(entry.subject, entry.data)

    gain = best = cut = 0
    async for entry in stream.within(await stream.extent()):
        gain += -1 if is_needed(entry) else 1
        best, cut = (gain, entry.sequence) if gain > best else (best, cut)
    if not cut:
        return
    seen.clear()
    async for chunk in in_chunks(stream.within(range(1, cut + 1)), _WRITES_AT_ONCE):
        await asyncio.gather(*map(write_again, filter(is_needed, chunk)))
    await store.sync(name := in_partition(GRANTS, partition))
    await purge_through(store, name, cut)


async def free_revocations(store: Store, mover: Mover, now: float) -> None:
    """Once there are many, archive them, and delete those whose grants have expired.

    They go one by one: NATS 2.9 can move a reader past live ones when it purges by subject.
    """
    info, log = await on_stream(store, "INFO", REVOCATIONS), mover.history.log(REVOCATIONS)
    if info["state"]["bytes"] < MOST_IN_A_STREAM or info["config"].get("deny_delete"):
        return
    await mover.safe_to_free(log)
    # Subscribers have read them by then, and need not ask the archive.
    through = await log.stream.last_before(now - SPANS[0])
    while await mover.archive(log, through, now):
        pass
    # Never the newest, which is the witnesses' mark.
    sealed, last = await mover.listed(log), await mover.safe_to_free(log)
    archived = range(sealed[0].segment.first, last) if last else range(0)
    async for chunk in in_chunks(log.stream.within(archived), _WRITES_AT_ONCE):
        spent = (
            entry.sequence
            for entry in chunk
            if names_a_grant(entry.subject)
            and not may_be_honoured(as_revocation(entry).expires_at, now)
        )
        await asyncio.gather(*(delete_message(store, REVOCATIONS, each) for each in spent))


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
    needed = sorted(await needed_documents(store, mover.ledger))
    for start in range(0, len(needed), _WRITES_AT_ONCE):
        names = needed[start : start + _WRITES_AT_ONCE]
        await asyncio.gather(*(_write_again(store, name, cut) for name in names))
    await store.sync(stream_of(DOCUMENTS))
    await purge_through(store, stream_of(DOCUMENTS), cut)


async def needed_documents(store: Store, ledger: Ledger) -> set[str]:
    needed: set[str] = set()
    for roster in (await latest_values(store, ROSTERS, Roster)).values():
        needed.update(roster.offered, roster.offered_before)
        needed.update(roster.standing.offered if roster.standing else ())
    reader = ledger.history.reader
    for log in await ledger.history.logs():
        async for entry in ledger.read_carried(log.partition):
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
    age = (
        await AuditCapacity.of(store, DECISIONS if log.name == REVOCATIONS else log.name)
    ).max_age
    return age if age >= LONGEST_LIFE or (age > _HOUR and age % _HOUR == AGE_MARGIN) else math.inf


async def expire_segments(
    store: Store, mover: Mover, storage: Storage, log: Log, now: float
) -> None:
    sealed = await mover.listed(log)
    listed = [
        each for each in mover.history.archive.catalog.listed if each.segment.stream == log.name
    ]
    horizon = now - await kept_for(store, log) if listed else 0
    if not listed or listed[0].segment.last_time >= horizon:
        return
    kept = _names([each for each in listed if each.segment.last_time >= horizon])
    for each in takewhile(lambda each: each.segment.last_time < horizon, listed):
        await mover.unlist(each)
        # The files of a lender, or of a segment under an earlier seal, go later as unlisted ones.
        for blob in (each.segment.content, each.segment.index) if each in sealed else ():
            if blob.name not in kept:
                await storage.delete(blob.name)


async def check_files(store: Store, mover: Mover, storage: Storage, now: float) -> list[str]:
    """Delete the files that are not listed and no longer needed. Returns those that are missing.

    An unlisted file is left from an attempt that was cut short, or has what the store lost when
    it went back in time. The first kind goes if an attempt soon after it is listed, and both when
    they have aged out.
    """
    catalog = mover.history.archive.catalog
    await catalog.refresh()
    before, written = _names(catalog.listed), await storage.written_at()
    for log in await mover.logs():
        sealed = _names(await mover.listed(log))
        finished = {stem_of(name): written.get(name, 0) for name in sealed}
        horizon = now - await kept_for(store, log)
        for name in written.keys() - _names(catalog.listed):
            # A dot begins the name of a file that was still being written.
            plain, time = name.removeprefix("."), written[name]
            is_redone = abs(finished.get(stem_of(plain), math.inf) - time) < _HOUR
            if plain.startswith(f"{log.name}.") and ".gz" in name and (is_redone or time < horizon):
                await storage.delete(name)
    return sorted((before & _names(catalog.listed)) - written.keys())


def _names(listed: list[Listed]) -> set[str]:
    pairs = [(f.content, f.index) for each, _ in listed for f in each.lenders]
    pairs += [(each.content, each.index) for each, _ in listed]
    return {blob.name for pair in pairs for blob in pair}
