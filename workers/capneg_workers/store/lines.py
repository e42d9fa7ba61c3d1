"""The lines of an export, and of a segment of the archive: one JSON object each.

A record's line holds the very bytes that the broker signed.
"""

from typing import Annotated, Final

import msgspec
from msgspec import Meta, Raw, Struct

from capneg_schemas.encoding import UNREADABLE
from capneg_workers.store.streams import StreamEntry

_MILLION: Final = 1_000_000

_Natural = Annotated[int, Meta(ge=0, lt=1 << 53)]


class _EntryLine(Struct, frozen=True, kw_only=True):
    sequence: _Natural
    stored_at: _Natural
    microseconds: _Natural = 0
    subject: str


class _RecordLine(_EntryLine, frozen=True, kw_only=True, tag="record"):
    signature: str
    record: Raw


class _MessageLine(_EntryLine, frozen=True, kw_only=True, tag="message"):
    """A report of calls, or a revocation."""

    message: Raw


class _DamagedLine(_EntryLine, frozen=True, kw_only=True, tag="damaged"):
    """A message that is not what its stream should hold. It is kept as evidence."""

    data: bytes


class DocumentLine(Struct, frozen=True, tag="document"):
    """It comes before the first record that names it."""

    digest: str
    document: Raw


class SealLine(Struct, frozen=True, tag="seal"):
    """`frame` is the signature, a line feed, and the digest of all earlier lines."""

    records: int
    frame: str


_LINES: Final = msgspec.json.Decoder(
    _RecordLine | _MessageLine | _DamagedLine | DocumentLine | SealLine
)


def entry_line(entry: StreamEntry, *, is_record: bool = True) -> bytes:
    seconds, microseconds = divmod(round(entry.time * _MILLION), _MILLION)
    place = _EntryLine(
        sequence=entry.sequence, stored_at=seconds, microseconds=microseconds, subject=entry.subject
    )
    fields = msgspec.structs.asdict(place)
    signature, _, body = entry.data.partition(b"\n")
    try:
        line = msgspec.json.encode(
            _RecordLine(**fields, signature=signature.decode(), record=Raw(body))
            if is_record
            else _MessageLine(**fields, message=Raw(entry.data))
        )
        read = read_line(line.decode().encode())
        is_same = isinstance(read, StreamEntry) and read._replace(time=entry.time) == entry
        if is_same and len(line.splitlines()) == 1:
            return line
    except UNREADABLE:
        pass
    return msgspec.json.encode(_DamagedLine(**fields, data=entry.data))


def read_line(text: bytes) -> StreamEntry | DocumentLine | SealLine:
    """Raises one of `UNREADABLE`."""
    line: _RecordLine | _MessageLine | _DamagedLine | DocumentLine | SealLine = _LINES.decode(text)
    match line:
        case _RecordLine():
            data = line.signature.encode() + b"\n" + bytes(line.record)
        case _MessageLine():
            data = bytes(line.message)
        case _DamagedLine():
            data = line.data
        case _:
            return line
    time = line.stored_at + line.microseconds / _MILLION
    return StreamEntry(line.sequence, time, line.subject, data)
