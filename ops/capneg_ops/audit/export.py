"""The export: JSON Lines with a header, the changes, the confirmations, the records and their
documents, and a seal over all.

| `type` | Is |
|---|---|
| `capneg-audit` | The first line, an `ExportHeader` |
| `change`, `confirmation` | An `entry` of that log, unless the export is by agent or outcome |
| `document` | A document under its `digest`, before the first record that names it |
| `record` | A `CompactRecord` in its signed bytes, with its `signature` and place in the stream |
| `damaged` | A message that is no frame, as `data` in base64 |
| `seal` | The last line. Its `frame` signs the count of `records` and the earlier lines' SHA-256. |

The seal covers the lines as they are written, less their endings, so an export survives a change of
line endings or of encoding.

A named operator lacks root's seal. The controller writes its header, which says what the export
must hold, and certifies a key for that header alone. So no operator can leave an entry out, and
its credentials cannot seal an export again.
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
from typing import IO, Final, Literal, NamedTuple, cast, get_args

import msgspec
import nats.errors
from cachetools import LRUCache
from msgspec import Raw, Struct
from msgspec.structs import replace

from capneg._readers import encoding_of
from capneg_ops.audit.change_checks import log_digest
from capneg_ops.audit.changes import ENTRY_SUBJECT
from capneg_ops.audit.keys import AuditKeys, keys_of, read_history, seal_of
from capneg_ops.audit.retention import kept_since
from capneg_ops.audit.selection import Selection
from capneg_ops.output import Advance
from capneg_schemas.credentials import OperatorCredentials
from capneg_schemas.encoding import UNREADABLE, Stored, decode_stored, digest, encode
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.operators import ROOT
from capneg_schemas.records import Epoch
from capneg_schemas.signing import PrivateKey, PublicKey, body_of
from capneg_workers import (
    CHANGES,
    DocumentLine,
    DocumentLost,
    History,
    Log,
    RecordDecoder,
    Registry,
    SealLine,
    Store,
    StreamEntry,
    entry_line,
    merged,
    no_controller,
    read_line,
    signed_part,
)

BEGIN_EXPORT: Final = "export"
"""It follows a named operator's prefix in a subject."""

UNKNOWN_SEAL: Final = (
    "the export's seal is not this operator's; after a rotation, give --keys from `audit keys`"
)

_HEADER_SECONDS: Final = 30
_READ_FIRST: Final = 32
_DOCUMENTS_REMEMBERED: Final = 100_000

_LONGEST_LINE: Final = 96 << 20
"""Room for the largest message that NATS can be set to carry, in base64."""

OtherLog = Literal["change", "confirmation"]
_OTHER_LINES: Final = tuple(f'{{"type":"{log}"'.encode() for log in get_args(OtherLog))


class Bounds(NamedTuple):
    """What an export or a verification covers."""

    ranges: list[range]
    """The positions, in each partition."""
    kept_since: int
    """No record from after this Unix second belongs before them."""
    epochs: tuple[Epoch, ...]
    """Those whose loss falls within them."""


class _OpenLog(NamedTuple):
    """The oldest entries may be ageing out right now, so `head` has read those before `rest`."""

    log: Log
    positions: range
    head: list[StreamEntry]
    rest: int

    @classmethod
    async def of(cls, log: Log, selection: Selection) -> "_OpenLog":
        positions = await selection.positions(log)
        head = [entry async for entry in log.within(positions[:_READ_FIRST])]
        first = max(positions.start, (await log.extent()).start)
        held = range(first, max(first, positions.stop))
        return cls(log, held, head, positions[_READ_FIRST:].start)

    async def entries(self, positions: range) -> AsyncGenerator[StreamEntry, None]:
        """`positions` are its own, or those of a later moment."""
        for entry in self.head:
            if entry.sequence in positions:
                yield entry
        expected = max(positions.start, self.rest)
        async with aclosing(self.log.within(range(expected, positions.stop))) as rest:
            async for entry in rest:
                await _check_not_overtaken(self.log, range(expected, entry.sequence))
                yield entry
                expected = entry.sequence + 1
        await _check_not_overtaken(self.log, range(expected, positions.stop))


async def read_range(
    history: History, selection: Selection, keys: AuditKeys, advance: Advance
) -> tuple[Bounds, AsyncGenerator[StreamEntry, None]]:
    """The undecoded entries within the selection's times, and the bounds of that range.

    The times are by NATS's clock, so that the ranges of adjacent periods fit together.
    """
    bounds, parts = await _open_range(history, selection, keys)
    return bounds, _entries(parts, bounds, advance)


async def _open_range(
    history: History, selection: Selection, keys: AuditKeys
) -> tuple[Bounds, list[_OpenLog]]:
    parts = [await _OpenLog.of(log, selection) for log in await history.logs()]
    since = max(await kept_since(history.store, keys), selection.since or 0)
    epochs = tuple(
        each
        for each in (await Registry(history.store).epochs()).epochs
        if since * 1000 <= each.began and each.lost_since < (selection.until or 1 << 50) * 1000
    )
    return Bounds([part.positions for part in parts], since, epochs), parts


async def _entries(
    parts: list[_OpenLog], bounds: Bounds, advance: Advance
) -> AsyncGenerator[StreamEntry, None]:
    if len(parts) != len(bounds.ranges):
        raise Unavailable("partitions were just added; run it again", code="store_unavailable")
    done, total = 0, sum(map(len, bounds.ranges))
    async with aclosing(merged(list(map(_OpenLog.entries, parts, bounds.ranges)))) as found:
        async for entry in found:
            yield entry
            advance(done := done + 1, total)


async def read_log(
    log: Log, selection: Selection
) -> tuple[range, AsyncGenerator[StreamEntry, None]]:
    opened = await _OpenLog.of(log, selection)
    return opened.positions, opened.entries(opened.positions)


async def _check_not_overtaken(log: Log, gap: range) -> None:
    if gap and (await log.extent()).start > gap.start:
        problem = "records aged out while they were being read; run it again"
        raise Unavailable(problem, code="store_unavailable")


class OtherEntry(NamedTuple):
    """An entry of a log other than the decisions."""

    log: OtherLog
    entry: StreamEntry


class _OtherLine(Struct, frozen=True):
    type: OtherLog
    entry: Raw


def _other_line(log: OtherLog, entry: StreamEntry) -> bytes:
    line = entry_line(entry, is_record=entry.subject == ENTRY_SUBJECT)
    return msgspec.json.encode(_OtherLine(log, Raw(line)))


def _read_line(text: bytes) -> StreamEntry | DocumentLine | SealLine | OtherEntry:
    if not text.startswith(_OTHER_LINES):
        return read_line(text)
    line = msgspec.json.decode(text, type=_OtherLine)
    if not isinstance(entry := read_line(bytes(line.entry)), StreamEntry):
        raise msgspec.DecodeError(f"it holds no {line.type}")
    return OtherEntry(line.type, entry)


class ExportHeader(Stored, frozen=True, kw_only=True):
    """`first` and `last` are positions in one partition, and `partitions` has those of others.

    `others` has the first and the last position of each further log that it holds.
    """

    format: int = 2
    type: Literal["capneg-audit", "capneg-messages"]
    issuer: str
    exported_at: int
    selection: Selection
    first: int
    last: int
    partitions: tuple[tuple[int, int], ...] = ()
    kept_since: int
    key_history: str | None
    epochs: tuple[Epoch, ...] = ()
    is_segment: bool = False
    others: dict[OtherLog, tuple[int, int]] = {}
    changes_digest: str | None = None
    """With a certificate. A policy is not signed, so one could stand in for any change."""
    certificate: str | None = None
    """A `_Certificate` under root's seal, if a named operator has made it."""

    def __post_init__(self) -> None:
        ranges = *self.bounds.ranges, *map(self.positions_of, self.others)
        if not all(0 <= each.start - 1 < each.stop <= 1 << 62 for each in ranges):
            raise ValueError("first and last are not the ends of a range")

    def positions_of(self, log: OtherLog) -> range:
        first, last = self.others.get(log, (1, 0))
        return range(first, last + 1)

    @property
    def bounds(self) -> Bounds:
        ends = (self.first, self.last), *self.partitions
        return Bounds(
            [range(first, last + 1) for first, last in ends], self.kept_since, self.epochs
        )


class _Application(Struct, frozen=True):
    selection: Selection
    key: str


class _Certificate(Struct, frozen=True):
    """The key may seal an export with this header, in that operator's name."""

    name: str
    key: str
    header: ExportHeader


async def _open_export(
    history: History, operator: OperatorCredentials, selection: Selection
) -> tuple[ExportHeader, list[_OpenLog], dict[OtherLog, _OpenLog]]:
    key_history = await read_history(history.store)
    keys = keys_of(operator).with_history(key_history)
    bounds, parts = await _open_range(history, selection, keys)
    (first, last), *others = [(each.start, each.stop - 1) for each in bounds.ranges]
    logs: dict[OtherLog, Log] = {
        "change": history.log(CHANGES),
        "confirmation": history.confirmations,
    }
    # An export of one agent's records may be meant for that agent's owners.
    wanted = logs if selection.is_by_time_alone else {}
    further = {name: await _OpenLog.of(log, selection) for name, log in wanted.items()}
    header = ExportHeader(
        type="capneg-audit",
        issuer=operator.broker.issuer,
        exported_at=int(time.time()),
        selection=selection,
        first=first,
        last=last,
        partitions=tuple(others),
        kept_since=bounds.kept_since,
        key_history=key_history,
        epochs=bounds.epochs,
        others={n: (log.positions.start, log.positions.stop - 1) for n, log in further.items()},
    )
    return header, parts, further


async def certified_header(
    store: Store, root: OperatorCredentials, name: str, request: bytes
) -> bytes:
    """The controller's answer to `BEGIN_EXPORT` from the current operator of that name."""
    try:
        asked = msgspec.json.decode(request, type=_Application)
        key = PublicKey(asked.key).text
    except (ValueError, *UNREADABLE) as error:
        raise InvalidInput(str(error)[:200], source="the request for an export") from None
    header, _, further = await _open_export(History(store, RecordDecoder()), root, asked.selection)
    if log := further.get("change"):
        digests = {each.sequence: digest(each.data) async for each in log.entries(log.positions)}
        header = replace(header, changes_digest=log_digest(digests))
    certificate = seal_of(root).frame("exporter", _Certificate(name, key, header))
    return encode(replace(header, certificate=certificate.decode()))


async def _ask_for_header(store: Store, selection: Selection, key: PublicKey) -> ExportHeader:
    request = encode(_Application(selection, key.text))
    try:
        reply = await store.bus.request(BEGIN_EXPORT, request, _HEADER_SECONDS)
    except (OSError, nats.errors.Error):
        raise no_controller() from None
    return msgspec.json.decode(reply.data, type=ExportHeader)


class Sealer:
    """Every line of an export passes through it."""

    def __init__(self) -> None:
        self._hashed = hashlib.sha256()

    def line(self, text: bytes) -> bytes:
        """With its ending."""
        self._hashed.update(text := text + b"\n")
        return text

    def sealed(self, records: int) -> list[int | str]:
        return [records, self._hashed.hexdigest()]

    def seal(self, records: int, key: PrivateKey) -> bytes:
        frame = key.frame("export", self.sealed(records))
        return self.line(msgspec.json.encode(SealLine(records, frame.decode())))


async def write_export(
    history: History,
    operator: OperatorCredentials,
    selection: Selection,
    file: IO[str],
    advance: Advance,
) -> int:
    """Returns how many records it wrote."""
    sealer, reader, count = Sealer(), history.reader, 0
    written: LRUCache[str, bool] = LRUCache(_DOCUMENTS_REMEMBERED)

    def write(line: bytes) -> None:
        file.write(sealer.line(line).decode())

    async def write_documents(entry: StreamEntry) -> None:
        try:
            signed = signed_part(entry)
        except InvalidInput:
            return  # It is exported as it is.
        for name in sorted(await reader.documents_of(signed)):
            try:
                if not written.get(name):
                    data = await reader.document(name, signed.id)
                    write(msgspec.json.encode(DocumentLine(name, Raw(data))))
            except DocumentLost as error:
                reader.decoder.skip(entry.sequence, f"cannot be replayed: {error}")
            written[name] = True

    header, parts, further = await _open_export(history, operator, selection)
    if operator.named:
        key = PrivateKey.generate()
        header = await _ask_for_header(history.store, selection, key.public)
    else:
        key = seal_of(operator)
    write(msgspec.json.encode(header))
    for name, log in further.items():
        async with aclosing(log.entries(header.positions_of(name))) as source:
            async for entry in source:
                write(_other_line(name, entry))
    async with aclosing(_entries(parts, header.bounds, advance)) as entries:
        async for entry in entries:
            if selection.is_by_time_alone or (
                (record := await reader.read(entry)) and selection.has_parties_and_outcome(record)
            ):
                await write_documents(entry)
                write(entry_line(entry))
                count += 1
    file.write(sealer.seal(count, key).decode())
    return count


class ExportReader:
    """Reads an export line by line. Raises InvalidInput if the file has no header."""

    def __init__(self, file: io.BufferedIOBase, source: str) -> None:
        self.source = source
        self._lines = _lines(file, source)
        self._sealer = Sealer()
        self._count = 0
        self._seal: SealLine | None = None
        _, first = next(self._lines, (0, b""))
        if b'"capneg-audit"' not in first:
            if first.startswith(b"\x1f"):
                problem = "is compressed; give it through `zcat` and `-`"
                raise InvalidInput(problem, source=source)
            problem = "does not begin with the header of `capneg audit export`"
            raise InvalidInput(f"{problem}: it is another kind of file, or cut off", source=source)
        self.header = decode_stored(first, ExportHeader, source, formats=(1, 2))
        self._sealer.line(first)

    def __iter__(self) -> Iterator[StreamEntry | DocumentLine | OtherEntry | str]:
        """Each entry and document, or what is wrong with a line."""
        for number, text in self._lines:
            if self._seal:
                yield f"line {number} comes after the seal; an export has a file to itself"
                return
            try:
                line = _read_line(text)
            except UNREADABLE as error:
                yield f"line {number} is damaged: {error}"
            else:
                if isinstance(line, SealLine):
                    self._seal = line
                    continue
                self._count += isinstance(line, StreamEntry)
                yield line
            self._sealer.line(text)

    def fault_of_seal(self, trusted: AuditKeys | None) -> str | None:
        """Call it after reading every line. Without a trusted seal, the signer is not checked."""
        if self._seal is None:
            return "the export has no seal: its end is cut off"
        frame = self._seal.frame.encode()
        sealed = msgspec.json.encode(self._sealer.sealed(self._count))
        if frame.partition(b"\n")[2] != sealed or self._seal.records != self._count:
            return "the export's lines are not those that were sealed"
        if trusted and trusted.seals and not self.signer(trusted):
            return UNKNOWN_SEAL
        return None

    def signer(self, trusted: AuditKeys) -> str | None:
        """The name of the operator that has sealed it, or `the archiver`, if the keys can tell."""
        frame, header = self._seal.frame.encode() if self._seal else b"", self.header
        seals = trusted.seals_at(header.exported_at)
        name, keys = (
            ("the archiver", trusted.archivers) if header.is_segment else (ROOT.name, seals)
        )
        certificate = (header.certificate or "").encode()
        if not header.is_segment and any(
            PublicKey(s).has_signed("exporter", certificate) for s in seals
        ):
            certified = msgspec.json.decode(body_of(certificate), type=_Certificate)
            if certified.header == replace(header, certificate=None):
                name, keys = certified.name, (certified.key,)
        return name if any(PublicKey(key).has_signed("export", frame) for key in keys) else None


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
