"""The export: JSON Lines with a header, one line for each record, and a seal over all of it.

A record's line holds the very bytes that the broker signed. The seal covers the lines as they are
written, less their endings, so an export survives a change of line endings or of encoding.
"""

import codecs
import contextlib
import hashlib
import io
import itertools
import sys
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from pathlib import Path
from typing import IO, Annotated, Final, Literal, NamedTuple, cast

import msgspec
from msgspec import Meta, Raw, Struct

from capneg._readers import encoding_of
from capneg_ops.audit.keys import keys_of, read_history, seal_of
from capneg_ops.audit.retention import kept_since
from capneg_ops.audit.selection import Selection
from capneg_ops.output import Advance
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.encoding import UNREADABLE, Stored, decode_stored
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.signing import PublicKey
from capneg_workers import DECISIONS, RecordDecoder, Store, StreamEntry, StreamReader

_READ_FIRST: Final = 32

_LONGEST_LINE: Final = 96 << 20
"""Room for the largest message that NATS can be set to carry, in base64."""

_Natural = Annotated[int, Meta(ge=0, lt=1 << 48)]


class Bounds(NamedTuple):
    """The sequences that an export or a verification covers."""

    first: int
    last: int
    kept_since: int
    """No record from after this Unix second belongs before `first`."""


async def read_range(
    store: Store, selection: Selection, seals: tuple[str, ...], advance: Advance
) -> tuple[Bounds, AsyncGenerator[StreamEntry, None]]:
    """The undecoded entries within the selection's times, and the bounds of that range.

    The times are by NATS's clock, so that the ranges of adjacent periods fit together.
    """
    log = StreamReader(store, DECISIONS)
    sequences = await selection.sequences(log)
    # The oldest records may be ageing out right now: begin with those that outlive a first read.
    head = [entry async for entry in log.within(sequences[:_READ_FIRST])]
    oldest, unread = (await log.extent()).start, sequences[_READ_FIRST:]
    first = max(sequences.start, oldest)

    async def entries() -> AsyncGenerator[StreamEntry, None]:
        for entry in head:
            if entry.sequence >= first:
                yield entry
        expected = max(first, unread.start)
        async with aclosing(log.within(range(expected, sequences.stop))) as rest:
            async for entry in rest:
                await _check_not_overtaken(log, range(expected, entry.sequence))
                yield entry
                expected = entry.sequence + 1
                advance(expected - first, sequences.stop - first)
        await _check_not_overtaken(log, range(expected, sequences.stop))

    since = max(await kept_since(store, seals), selection.since or 0)
    return Bounds(first, max(first, sequences.stop) - 1, since), entries()


async def _check_not_overtaken(log: StreamReader, gap: range) -> None:
    if gap and (await log.extent()).start > gap.start:
        problem = "records aged out while they were being read; run it again"
        raise Unavailable(problem, code="store_unavailable")


class ExportHeader(Stored, frozen=True, kw_only=True):
    type: Literal["capneg-audit"]
    issuer: str
    exported_at: int
    selection: Selection
    first: int
    last: int
    kept_since: int
    key_history: str | None

    def __post_init__(self) -> None:
        if not 0 <= self.first - 1 <= self.last < 1 << 62:
            raise ValueError("first and last are not the ends of a range")

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.first, self.last, self.kept_since)


class _RecordLine(Struct, frozen=True, tag="record"):
    sequence: _Natural
    stored_at: _Natural
    subject: str
    signature: str
    record: Raw


class _DamagedLine(Struct, frozen=True, tag="damaged"):
    """A message in the stream that is not a signed record. It is exported as evidence."""

    sequence: _Natural
    stored_at: _Natural
    subject: str
    data: bytes


class _SealLine(Struct, frozen=True, tag="seal"):
    """`frame` is the signature, a line feed, and the digest of all earlier lines."""

    records: int
    frame: str


_LINES: Final = msgspec.json.Decoder(_RecordLine | _DamagedLine | _SealLine)
_RECORDS: Final = msgspec.json.Decoder(_RecordLine)


async def write_export(
    store: Store,
    operator: OperatorCredentials,
    selection: Selection,
    decoder: RecordDecoder,
    file: IO[str],
    advance: Advance,
) -> int:
    """Returns how many records it wrote."""
    hashed, count = hashlib.sha256(), 0

    def write(line: bytes) -> None:
        hashed.update(line + b"\n")
        file.write(f"{line.decode()}\n")

    history = await read_history(store)
    bounds, entries = await read_range(store, selection, keys_of(operator).seals, advance)
    header = ExportHeader(
        type="capneg-audit",
        issuer=operator.broker.issuer,
        exported_at=int(time.time()),
        selection=selection,
        key_history=history,
        **bounds._asdict(),
    )
    write(msgspec.json.encode(header))
    async with aclosing(entries):
        async for entry in entries:
            if selection.is_by_time_alone or (
                (record := decoder.read(entry)) and selection.has_parties_and_outcome(record)
            ):
                write(_line(entry))
                count += 1
    frame = seal_of(operator).frame("export", [count, hashed.hexdigest()])
    write(msgspec.json.encode(_SealLine(count, frame.decode())))
    return count


def _line(entry: StreamEntry) -> bytes:
    signature, _, body = entry.data.partition(b"\n")
    entry = entry._replace(time=int(entry.time))
    position = entry.sequence, int(entry.time), entry.subject
    try:
        line = msgspec.json.encode(_RecordLine(*position, signature.decode(), Raw(body)))
        if len(line.splitlines()) == 1 and _entry(_RECORDS.decode(line.decode())) == entry:
            return line
    except UNREADABLE:
        pass
    return msgspec.json.encode(_DamagedLine(*position, entry.data))


def _entry(line: _RecordLine | _DamagedLine) -> StreamEntry:
    if isinstance(line, _DamagedLine):
        return StreamEntry(line.sequence, line.stored_at, line.subject, line.data)
    frame = line.signature.encode() + b"\n" + bytes(line.record)
    return StreamEntry(line.sequence, line.stored_at, line.subject, frame)


class ExportReader:
    """Reads an export line by line. Raises InvalidInput if the file has no header."""

    def __init__(self, file: io.BufferedIOBase, source: str) -> None:
        self.source = source
        self._lines = _lines(file, source)
        self._hashed = hashlib.sha256()
        self._count = 0
        self._seal: _SealLine | None = None
        _, first = next(self._lines, (0, b""))
        if b'"capneg-audit"' not in first:
            problem = "does not begin with the header of `capneg audit export`"
            raise InvalidInput(f"{problem}: it is another kind of file, or cut off", source=source)
        self.header = decode_stored(first, ExportHeader, source)
        self._hashed.update(first + b"\n")

    def __iter__(self) -> Iterator[StreamEntry | str]:
        """Each entry, or what is wrong with a line."""
        for number, text in self._lines:
            if self._seal:
                yield f"line {number} comes after the seal; an export has a file to itself"
                return
            try:
                line = _LINES.decode(text)
            except UNREADABLE as error:
                yield f"line {number} is damaged: {error}"
            else:
                if isinstance(line, _SealLine):
                    self._seal = line
                    continue
                yield _entry(line)
            self._hashed.update(text + b"\n")
            self._count += 1

    def fault_of_seal(self, seals: tuple[str, ...]) -> str | None:
        """Call it after reading every line. With no `seals`, the signer is not checked."""
        if self._seal is None:
            return "the export has no seal: its end is cut off"
        frame = self._seal.frame.encode()
        sealed = msgspec.json.encode([self._count, self._hashed.hexdigest()])
        if frame.partition(b"\n")[2] != sealed or self._seal.records != self._count:
            return "the export's lines are not those that were sealed"
        if seals and not any(PublicKey(key).has_signed("export", frame) for key in seals):
            return "the export's seal is not this operator's"
        return None


def _lines(file: io.BufferedIOBase, source: str) -> Iterator[tuple[int, bytes]]:
    """Each line that is not empty, with its number, in UTF-8 and without its ending."""
    start = file.read(64)
    decoder = codecs.getincrementaldecoder(encoding_of(start))(errors="replace")
    chunks = itertools.chain([start], iter(lambda: file.read(1 << 16), b""))
    number, pending = 0, ""
    for text in itertools.chain(map(decoder.decode, chunks), ["\n"]):
        *lines, pending = (pending + text).split("\n")
        for line in lines:
            number += 1
            if stripped := line.strip("\ufeff\r\t "):
                yield number, stripped.encode()
        if len(pending) > _LONGEST_LINE:
            raise InvalidInput(f"line {number + 1} is longer than any record", source=source)


@contextlib.contextmanager
def open_export(path: str) -> Iterator[ExportReader]:
    """`-` is standard input."""
    if path == "-":
        yield ExportReader(cast("io.BufferedIOBase", sys.stdin.buffer), "standard input")
    else:
        with Path(path).open("rb") as file:
            yield ExportReader(file, path)
