"""The export: JSON Lines with a header, one line for each record, and a seal over all of it.

A record's line holds the very bytes that the broker signed. The seal covers the lines as they are
written, less their endings, so an export survives a change of line endings or of encoding.
"""

import codecs
import hashlib
import io
import itertools
import time
from collections.abc import Iterator
from contextlib import aclosing
from typing import IO, Annotated, Final, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from capneg._readers.files import encoding_of
from capneg_ops.audit.selection import Selection
from capneg_ops.audit.stretch import Bounds, read_stretch
from capneg_ops.audit.trust import keys_of, read_history, seal_of
from capneg_ops.progress import Advance
from capneg_schemas.canonical import UNREADABLE
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.errors import InvalidInput
from capneg_schemas.signing import PublicKey
from capneg_schemas.stored import Stored, decode_stored
from capneg_workers.ledger import as_record
from capneg_workers.log import Entry
from capneg_workers.store import Store

_LONGEST_LINE: Final = 96 << 20
"""Room for the largest message that NATS can be set to carry, in base64."""

_Whole = Annotated[int, Meta(ge=0, lt=1 << 48)]


class Header(Stored, frozen=True, kw_only=True):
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


class _Record(Struct, frozen=True, tag="record"):
    sequence: _Whole
    stored_at: _Whole
    subject: str
    signature: str
    record: Raw


class _Damaged(Struct, frozen=True, tag="damaged"):
    """A message in the stream that is no frame. It is evidence too."""

    sequence: _Whole
    stored_at: _Whole
    subject: str
    data: bytes


class _Seal(Struct, frozen=True, tag="seal"):
    """`frame` is the signature, a line feed, and the digest of all earlier lines."""

    records: int
    frame: str


_LINES: Final = msgspec.json.Decoder(_Record | _Damaged | _Seal)
_RECORDS: Final = msgspec.json.Decoder(_Record)


async def write_export(
    store: Store,
    operator: OperatorCredentials,
    selection: Selection,
    file: IO[str],
    advance: Advance,
) -> int:
    """Returns how many records it wrote."""
    hashed, count = hashlib.sha256(), 0

    def write(line: bytes) -> None:
        hashed.update(line + b"\n")
        file.write(f"{line.decode()}\n")

    history = await read_history(store)
    bounds, entries = await read_stretch(store, selection, keys_of(operator).seals, advance)
    header = Header(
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
            if selection.is_by_time_alone or selection.has_parties_and_outcome(as_record(entry)):
                write(_line(entry))
                count += 1
    frame = seal_of(operator).frame("export", [count, hashed.hexdigest()])
    write(msgspec.json.encode(_Seal(count, frame.decode())))
    return count


def _line(entry: Entry) -> bytes:
    signature, _, body = entry.data.partition(b"\n")
    entry = entry._replace(time=int(entry.time))
    place = entry.sequence, int(entry.time), entry.subject
    try:
        line = msgspec.json.encode(_Record(*place, signature.decode(), Raw(body)))
        if len(line.splitlines()) == 1 and _entry(_RECORDS.decode(line.decode())) == entry:
            return line
    except UNREADABLE:
        pass
    return msgspec.json.encode(_Damaged(*place, entry.data))


def _entry(line: _Record | _Damaged) -> Entry:
    if isinstance(line, _Damaged):
        return Entry(line.sequence, line.stored_at, line.subject, line.data)
    frame = line.signature.encode() + b"\n" + bytes(line.record)
    return Entry(line.sequence, line.stored_at, line.subject, frame)


class Export:
    """An export that is being read. Raises InvalidInput if the file is none."""

    def __init__(self, file: io.BufferedIOBase, source: str) -> None:
        self.source = source
        self._lines = _lines(file, source)
        self._hashed = hashlib.sha256()
        self._count = 0
        self._seal: _Seal | None = None
        _, first = next(self._lines, (0, b""))
        if b'"capneg-audit"' not in first:
            problem = "does not begin with the header of `capneg audit export`"
            raise InvalidInput(f"{problem}: it is another kind of file, or cut off", source=source)
        self.header = decode_stored(first, Header, source)
        self._hashed.update(first + b"\n")

    def __iter__(self) -> Iterator[Entry | str]:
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
                if isinstance(line, _Seal):
                    self._seal = line
                    continue
                yield _entry(line)
            self._hashed.update(text + b"\n")
            self._count += 1

    def fault_of_seal(self, seals: tuple[str, ...]) -> str | None:
        """Once it has been read. Without `seals`, anyone could have made the seal."""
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
    """In UTF-8, without their endings and the empty ones."""
    start = file.read(4)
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
