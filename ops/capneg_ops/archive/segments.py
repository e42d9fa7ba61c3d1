"""Make a segment: a sealed export of a part of one log, compressed in blocks, and its index.

The blocks are gzip members, so `zcat` gives the whole export.
"""

import gzip
from dataclasses import dataclass
from typing import Final

import msgspec
from msgspec import Raw

from capneg_ops.audit.export import ExportHeader, Sealer
from capneg_ops.audit.selection import Selection
from capneg_schemas.credentials import ArchiverCredentials
from capneg_schemas.encoding import digest, encode
from capneg_schemas.signing import PrivateKey
from capneg_workers import (
    DECISIONS,
    Blob,
    Block,
    DocumentLine,
    Files,
    Segment,
    SegmentIndex,
    StreamEntry,
    entry_line,
    key_of,
    started_of,
)

_SEGMENT_BYTES: Final = 64 << 20
_BLOCK_BYTES: Final = 256 << 10
"""Both before compression."""


@dataclass(frozen=True)
class SegmentFiles:
    segment: Segment
    content: bytes
    index: bytes


class _Lines:
    """One block, before it is compressed. `last` is None in a block of documents."""

    def __init__(self) -> None:
        self.lines: list[bytes] = []
        self.keys: list[str] = []
        self.size = 0
        self.last: StreamEntry | None = None

    def add(self, line: bytes, name: str | None) -> None:
        self.lines.append(line)
        self.keys += [key_of(name)] if name else []
        self.size += len(line)


def stem_of(name: str) -> str:
    """The same for the files of every attempt to archive a log from one position, in one epoch."""
    return ".".join(name.split(".")[:3])


class SegmentBuilder:
    def __init__(self, stream: str) -> None:
        self.entries: list[StreamEntry] = []
        self.documents: set[str] = set()
        self.document_bytes = 0
        self.lenders: set[Files] = set()
        self._stream = stream
        self._has_records = stream.startswith(DECISIONS)
        self._blocks: list[_Lines] = []
        self._open_documents, self._open_entries = _Lines(), _Lines()
        self._started: list[int] = []
        self._size = 0

    @property
    def is_full(self) -> bool:
        return self._size >= _SEGMENT_BYTES

    def add_document(self, name: str, data: bytes) -> None:
        """Before the first entry that names it."""
        self.documents.add(name)
        self._open_documents.add(msgspec.json.encode(DocumentLine(name, Raw(data))), name)
        self._size += len(data)
        self.document_bytes += len(data)
        if self._open_documents.size >= _BLOCK_BYTES:
            self._blocks.append(self._open_documents)
            self._open_documents = _Lines()

    def add_entry(self, entry: StreamEntry, record_id: str | None) -> None:
        self.entries.append(entry)
        self._started += [started_of(record_id)] if record_id else []
        self._open_entries.add(entry_line(entry, is_record=self._has_records), record_id)
        self._open_entries.last = entry
        self._size += len(entry.data)
        if self._open_entries.size >= _BLOCK_BYTES:
            self._close_blocks()

    def finish(
        self, credentials: ArchiverCredentials, epoch: int, key_history: str | None
    ) -> SegmentFiles:
        """There must be an entry."""
        self._close_blocks()
        first, last = self.entries[0], self.entries[-1]
        header = ExportHeader(
            type="capneg-audit" if self._has_records else "capneg-messages",
            issuer=credentials.issuer,
            exported_at=int(last.time),
            selection=Selection(since=int(first.time)),
            first=first.sequence,
            last=last.sequence,
            kept_since=int(first.time),
            key_history=key_history,
            is_segment=True,
        )
        sealer, content = Sealer(), bytearray()
        content += _compressed(sealer.line(msgspec.json.encode(header)))
        entries: list[Block] = []
        documents: list[Block] = []
        for each in self._blocks:
            data = _compressed(b"".join(map(sealer.line, each.lines)))
            end = (each.last.sequence, each.last.time) if each.last else (0, 0.0)
            block = Block(len(content), len(data), digest(data), *end, " ".join(each.keys))
            (entries if each.last else documents).append(block)
            content += data
        content += _compressed(sealer.seal(len(self.entries), PrivateKey(credentials.seal)))
        subjects = tuple(sorted({entry.subject for entry in self.entries}))
        index = _compressed(encode(SegmentIndex(tuple(entries), tuple(documents), subjects)))

        whole = digest(bytes(content))
        name = f"{self._stream}.{first.sequence:015}.{epoch}.{key_of(whole)}"
        segment = Segment(
            stream=self._stream,
            first=first.sequence,
            last=last.sequence,
            count=len(self.entries),
            first_time=first.time,
            last_time=last.time,
            last_entry=digest(last.data),
            started=(min(self._started, default=1), max(self._started, default=0)),
            content=Blob(f"{name}.jsonl.gz", len(content), whole),
            index=Blob(f"{name}.index.gz", len(index), digest(index)),
            lenders=tuple(self.lenders),
        )
        return SegmentFiles(segment, bytes(content), index)

    def _close_blocks(self) -> None:
        self._blocks += [each for each in (self._open_documents, self._open_entries) if each.lines]
        self._open_documents, self._open_entries = _Lines(), _Lines()


def _compressed(data: bytes) -> bytes:
    return gzip.compress(data, compresslevel=6, mtime=0)
