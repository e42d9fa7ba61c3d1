"""How much room the audit takes, in JetStream and in the archive."""

import time
from typing import Final

from msgspec import Struct

from capneg_ops.audit.retention import kept_for
from capneg_ops.output import clock_time
from capneg_schemas.records import ArchiverStatus
from capneg_workers import ARCHIVER, DECISIONS, STATUS, AuditCapacity, History, Store

_SILENT_SECONDS: Final = 60


class ArchiveUsage(Struct, frozen=True):
    """`disk` is the fullest that the archiver watches. `problem` says why nothing is archived."""

    segments: int
    records: int
    bytes: int
    location: str | None
    disk: str | None
    free_bytes: int | None
    problem: str | None


class Usage(Struct, frozen=True):
    """`records` and `bytes` are those in the streams of decisions. A null limit is none."""

    keep_seconds: int | None
    size_bytes: int | None
    partitions: int
    records: int
    bytes: int
    full: bool
    archive: ArchiveUsage


async def usage_of(store: Store) -> Usage:
    history = History(store)
    rooms = [await AuditCapacity.of(store, log.name) for log in await history.logs()]
    await history.archive.catalog.refresh()
    segments = [each.segment for each in history.archive.catalog.listed]
    status, _ = await store.load(STATUS, ARCHIVER, ArchiverStatus)
    archive = ArchiveUsage(
        segments=len(segments),
        records=sum(each.count for each in segments if each.stream.startswith(DECISIONS)),
        bytes=sum(each.content.size + each.index.size for each in segments),
        location=status.location if status else None,
        disk=status.disk if status and status.total else None,
        free_bytes=status.free if status and status.total else None,
        problem=_problem(status),
    )
    return Usage(
        keep_seconds=kept_for(rooms[0]) or None,
        size_bytes=rooms[0].size or None,
        partitions=len(rooms),
        records=sum(each.records for each in rooms),
        bytes=sum(each.used for each in rooms),
        full=any(each.is_full for each in rooms),
        archive=archive,
    )


def _problem(status: ArchiverStatus | None) -> str | None:
    if status is None:
        return "no archiver has run; start `capneg archiver`"
    if status.time < time.time() - _SILENT_SECONDS:
        return f"no archiver has run since {clock_time(status.time)}; start `capneg archiver`"
    return status.error
