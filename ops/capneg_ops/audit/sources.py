"""Where a command reads records from: the broker, or an export."""

import contextlib
import sqlite3
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Final, Protocol

from capneg_ops.audit.export import ExportReader, OtherEntry, open_export
from capneg_ops.audit.selection import Selection, not_found, scratch_database, selected_records
from capneg_ops.output import Advance, no_progress
from capneg_schemas.errors import Error, InvalidInput
from capneg_schemas.records import DecisionRecord
from capneg_workers import DocumentLine, History, RecordDecoder, RecordReader, StreamEntry

_TABLES: Final = "CREATE TABLE documents (digest TEXT PRIMARY KEY, json BLOB)"

Records = AsyncGenerator[tuple[int, DecisionRecord], None]


class RecordSource(Protocol):
    reader: RecordReader

    def select(self, selection: Selection, advance: Advance = no_progress) -> Records:
        """Oldest first, each with its position."""

    async def find(self, record_id: str) -> tuple[int, DecisionRecord]:
        """Raises if it is not there."""


class StoredRecords:
    def __init__(self, history: History) -> None:
        self.reader = history.reader
        self._history = history

    def select(self, selection: Selection, advance: Advance = no_progress) -> Records:
        return selected_records(self._history, selection, advance)

    async def find(self, record_id: str) -> tuple[int, DecisionRecord]:
        if found := await self._history.find(record_id):
            return found
        if damage := self._history.decoder.skipped_files:
            raise Error(f"{min(damage)}, and may have held it", code="archive_damaged")
        raise not_found(record_id)


class ExportedRecords:
    """It can be read once. Its documents wait on disk for the records that name them."""

    def __init__(
        self, export: ExportReader, tables: sqlite3.Connection, decoder: RecordDecoder | None
    ) -> None:
        self.export = export
        self.reader = RecordReader(self._document, decoder)
        self._tables = tables

    def lines(self) -> Iterator[StreamEntry | OtherEntry | str]:
        """Each entry, or what is wrong with a line."""
        for line in self.export:
            if isinstance(line, DocumentLine):
                row = line.digest, bytes(line.document)
                self._tables.execute("INSERT OR IGNORE INTO documents VALUES (?, ?)", row)
            else:
                yield line

    async def select(self, selection: Selection, advance: Advance = no_progress) -> Records:
        done, total = 0, sum(map(len, self.export.header.bounds.ranges))
        for line in self.lines():
            if isinstance(line, str):
                raise InvalidInput(line, source=self.export.source)
            if isinstance(line, OtherEntry):
                continue
            if (record := await self.reader.read(line)) and selection.has(record):
                yield line.sequence, record
            advance(done := done + 1, total)
        if fault := self.export.fault_of_seal(None):
            raise InvalidInput(fault, source=self.export.source)

    async def find(self, record_id: str) -> tuple[int, DecisionRecord]:
        async with aclosing(self.select(Selection())) as records:
            async for position, record in records:
                if record.id == record_id:
                    return position, record
        raise not_found(record_id)

    async def _document(self, name: str, _: str) -> bytes | None:
        if self.export.header.format == 1:
            raise InvalidInput("is not in an export of format 1; leave out --from")
        query = "SELECT json FROM documents WHERE digest = ?"
        found = self._tables.execute(query, (name,)).fetchone()
        return bytes(found[0]) if found else None


@contextlib.contextmanager
def exported_records(path: str, decoder: RecordDecoder | None = None) -> Iterator[ExportedRecords]:
    """`-` is standard input."""
    with open_export(path) as export, scratch_database(_TABLES) as tables:
        yield ExportedRecords(export, tables, decoder)
