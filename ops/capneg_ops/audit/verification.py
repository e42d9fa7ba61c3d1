"""Find edited, missing and reordered records, in the store and its archive or in an export.

A signature shows that a record is the broker's. A record does not know its own sequence, but later
ones of its writer name it by sequence and digest, which pins it and everything before it in place.
"""

import hashlib
import itertools
import sqlite3
from array import array
from collections.abc import Iterable, Iterator
from contextlib import aclosing
from typing import Final, Literal

from msgspec import Struct

from capneg_ops.audit.change_checks import ChangeVerifier, Fault, gaps, unrecorded_changes
from capneg_ops.audit.export import (
    UNKNOWN_SEAL,
    Bounds,
    ExportHeader,
    OtherEntry,
    open_export,
    read_log,
    read_range,
)
from capneg_ops.audit.keys import AuditKeys, read_history
from capneg_ops.audit.selection import CLOCK_MARGIN, Selection, scratch_database
from capneg_ops.audit.sources import exported_records
from capneg_ops.output import Advance, clock_time
from capneg_schemas.documents import LAST_MOMENT
from capneg_schemas.encoding import digest
from capneg_schemas.errors import InvalidInput
from capneg_schemas.operators import ROOT
from capneg_schemas.records import DecisionRecord
from capneg_schemas.signing import PublicKey
from capneg_workers import (
    CHANGES,
    REVOCATIONS,
    Blob,
    ByteRange,
    DocumentLost,
    History,
    RecordReader,
    SegmentDamaged,
    StreamEntry,
    as_confirmation,
    place_of,
    position_of,
    signed_part,
    subject_of,
)

_TABLES: Final = """
CREATE TABLE records (sequence INTEGER PRIMARY KEY, digest TEXT, is_sound INTEGER);
CREATE INDEX by_digest ON records (digest);
CREATE TABLE links (sequence INTEGER, digest TEXT, time INTEGER, namer INTEGER,
                    PRIMARY KEY (sequence, digest)) WITHOUT ROWID;
"""

_MOST_LISTED: Final = 100
_AN_EXPORT: Final = 0
"""A link's `namer`, if an earlier export vouches for the record and no later record does."""

Kind = Literal[
    "edited", "missing", "reordered", "copied", "untrusted", "damaged", "seal", "gap", "unrecorded"
]
"""docs/incidents.md says what each means, and docs/security.md what verifying cannot find."""


class Problem(Struct, frozen=True):
    kind: Kind
    sequence: int | None
    message: str


class VerificationResult(Struct, kw_only=True):
    intact: bool = True
    records: int = 0
    first: int
    last: int
    unnamed: int = 0
    """Records that no later one names."""
    changes: int = 0
    sealed_by: str | None = None
    """Of an export."""
    problem_count: int = 0
    problems: list[Problem] = []
    notes: list[str] = []


class ChainVerifier:
    """Checks each entry's signature as it comes, and the links between them at the end.

    With `has_gaps` the entries were filtered, so a missing one is no fault. `since` is the time
    that the export was asked to begin at.
    """

    def __init__(
        self,
        tables: sqlite3.Connection,
        reader: RecordReader,
        keys: AuditKeys,
        bounds: Bounds,
        *,
        has_gaps: bool = False,
        since: int | None = None,
    ) -> None:
        self._tables = tables
        self._reader = reader
        self._keys = {
            (key := PublicKey(k.key)).thumbprint: (key, k.retired_at) for k in keys.broker
        }
        self._bounds = bounds
        self._has_gaps = has_gaps
        self._since = since
        self._previous: dict[int, int] = {}
        self.result = VerificationResult(
            first=bounds.ranges[0].start, last=bounds.ranges[0].stop - 1
        )

    def report(self, kind: Kind, sequence: int | None, message: str) -> None:
        self.result.intact = False
        self.result.problem_count += 1
        if len(self.result.problems) < _MOST_LISTED:
            self.result.problems.append(Problem(kind, sequence, message))

    def report_all(self, faults: Iterable[Fault]) -> None:
        for kind, message in faults:
            self.report(kind, None, message)

    async def check(self, entry: StreamEntry) -> None:
        sequence, name = entry.sequence, digest(entry.data)
        self.result.records += 1
        if not any(sequence in each for each in self._bounds.ranges):
            return self.report("damaged", sequence, "it lies outside the range in the header")
        if self._one("SELECT 1 FROM records WHERE sequence = ?", sequence):
            return self.report("copied", sequence, "two records have this sequence")
        partition, _ = place_of(sequence)
        if sequence < (previous := self._previous.get(partition, 0)):
            self.report("reordered", sequence, f"it comes after record {previous}")
        self._previous[partition] = sequence
        record = await self._authentic(entry)
        if record and (original := self._sequence_of(name)):
            self.report("copied", sequence, f"it is a copy of record {original}")
            record = None
        self._tables.execute("INSERT INTO records VALUES (?, ?, ?)", (sequence, name, bool(record)))
        for link in record.after if record else ():
            self._expect(link.sequence, link.digest, link.time, sequence)
            if link.sequence >= sequence:
                self.report("reordered", sequence, f"it was written after record {link.sequence}")
        return None

    def expect(self, entry: StreamEntry) -> None:
        """Require an entry of an earlier export to be here, unchanged."""
        self._expect(entry.sequence, digest(entry.data), int(entry.time * 1000), _AN_EXPORT)

    def finish(self) -> VerificationResult:
        for positions in () if self._has_gaps else self._bounds.ranges:
            for gap in self._gaps(positions):
                more = f", and so are the next {len(gap) - 1:,}" if len(gap) > 1 else ""
                self.report("missing", gap.start, f"it is gone{more}")
            self._check_ends(positions)
        for each in self._bounds.epochs:
            since, began = (
                clock_time(min(t / 1000, LAST_MOMENT)) for t in (each.lost_since, each.began)
            )
            period = f"from {since} to {began}" if each.lost_since else f"before {began}"
            lost = f"what it was given {period} may be lost"
            self.report("gap", None, f"the store went back in time ({each.cause}): {lost}")
        self._check_links()
        unnamed = "SELECT count(*) FROM records WHERE sequence NOT IN (SELECT sequence FROM links)"
        self.result.unnamed = self._one(unnamed)
        self.result.problems.sort(key=lambda each: (each.sequence is None, each.sequence))
        return self.result

    async def _authentic(self, entry: StreamEntry) -> DecisionRecord | None:
        sequence = entry.sequence
        try:
            signed = signed_part(entry)
        except InvalidInput as error:
            self.report("damaged", sequence, f"it cannot be read: {error.problem}")
            return None
        record, loss = None, None
        try:
            record = await self._reader.whole(signed)
        except DocumentLost as error:
            loss = error
        # A worker that lacks the key which a record names signs with another.
        kids = sorted(self._keys, key=lambda kid: not record or kid != record.kid)
        kid = next((k for k in kids if self._keys[k][0].has_signed("record", entry.data)), None)
        if kid is None and record and record.kid not in self._keys:
            problem = f"its key {record.kid[:43]} is not known; see --keys"
            self.report("untrusted", sequence, problem)
        elif kid is None:
            self.report("edited", sequence, "its signature does not fit its content")
        elif record is None:
            self.report("edited" if loss and loss.is_altered else "damaged", sequence, str(loss))
        elif (end := self._keys[kid][1]) and max(
            entry.time, record.time / 1000
        ) > end + CLOCK_MARGIN:
            self.report("untrusted", sequence, f"its key was retired at {clock_time(end)}")
        else:
            if entry.subject != subject_of(record, place_of(sequence)[0]):
                problem = "it is filed under a subject where no sweep finds it"
                self.report("edited", sequence, problem)
            return record
        return None

    def _gaps(self, positions: range) -> Iterator[range]:
        expected = positions.start
        query = (
            "SELECT sequence FROM records WHERE sequence >= ? AND sequence < ? ORDER BY sequence"
        )
        for (sequence,) in self._tables.execute(query, (positions.start, positions.stop)):
            if sequence > expected:
                yield range(expected, sequence)
            expected = sequence + 1
        if expected < positions.stop:
            yield range(expected, positions.stop)

    def _check_ends(self, positions: range) -> None:
        first, kept_since = positions.start, self._bounds.kept_since
        partition, gone = place_of(first - 1)
        links = "SELECT max(sequence) FROM links WHERE sequence >= ? AND sequence < ? AND "
        young_since = min(max(0, kept_since + CLOCK_MARGIN), 1 << 40) * 1000
        if sequence := self._one(f"{links} time > ?", first - gone, first, young_since):
            self.report("missing", sequence, "it is gone with all before it, too young to age out")
        elif gone and kept_since <= 0:
            self.report("missing", first - 1, "it is gone with all before it, though none ages out")
        elif gone and kept_since != self._since:
            self.result.notes.append(
                f"{gone:,} earlier record{'s are' if gone > 1 else ' is'} gone, and taken to "
                f"have aged out: the cut-off is {clock_time(min(kept_since, LAST_MOMENT))}"
            )
        beyond = positions.stop, position_of(partition + 1, 0)
        if sequence := self._one(f"{links} namer = ?", *beyond, _AN_EXPORT):
            problem = f"the earlier export goes on up to record {sequence}"
            self.report("missing", positions.stop, problem)

    def _check_links(self) -> None:
        broken = """SELECT sequence, links.digest, namer FROM links JOIN records USING (sequence)
                    WHERE is_sound AND links.digest != records.digest ORDER BY sequence"""
        for sequence, name, namer in self._tables.execute(broken):
            witness = "the earlier export" if namer == _AN_EXPORT else f"record {namer}"
            if found := self._sequence_of(name):
                self.report("reordered", found, f"{witness} says that it was record {sequence}")
            else:
                self.report("missing", sequence, f"{witness} names another record in this place")

    def _expect(self, sequence: int, name: str, time: int | None, namer: int) -> None:
        row = sequence, name, time, namer
        self._tables.execute("INSERT OR IGNORE INTO links VALUES (?, ?, ?, ?)", row)

    def _sequence_of(self, name: str) -> int:
        return self._one("SELECT sequence FROM records WHERE digest = ?", name)

    def _one(self, query: str, *values: object) -> int:
        row = self._tables.execute(query, values).fetchone()
        return int(row[0] or 0) if row else 0


async def verify_store(
    history: History,
    selection: Selection,
    trusted: AuditKeys,
    advance: Advance,
    against: str | None,
) -> VerificationResult:
    """Only the selection's times count. `against` is the path of an earlier export, whose records
    must still be there."""
    with scratch_database(_TABLES) as tables:
        trusted = trusted.with_history(await read_history(history.store))
        bounds, entries = await read_range(history, selection, trusted, advance)
        verifier = ChainVerifier(tables, history.reader, trusted, bounds, since=selection.since)
        await _check_segments(history, selection, trusted, verifier)
        async with aclosing(entries):
            async for entry in entries:
                await verifier.check(entry)
        positions, entries = await read_log(history.log(CHANGES), selection)
        # No change ages out, so none may be missing from the start.
        changes = ChangeVerifier(
            trusted, positions if selection.since else range(1, positions.stop)
        )
        async with aclosing(entries):
            async for entry in entries:
                verifier.report_all(changes.check(entry))
        for problem in () if selection.until else await unrecorded_changes(history.store, trusted):
            verifier.report("unrecorded", None, problem)
        verifier.report_all(changes.finish())
        return _finish(verifier, changes, trusted, against)


async def _check_segments(
    history: History, selection: Selection, trusted: AuditKeys, verifier: ChainVerifier
) -> None:
    """Every file that the catalog lists. A segment that left the catalog shows as a gap."""
    catalog, keys = history.archive.catalog, list(map(PublicKey, trusted.archivers))
    since, until = selection.since or 0, selection.until or LAST_MOMENT
    await catalog.refresh()
    for sequence in catalog.decoder.skipped:
        verifier.report("damaged", None, f"message {sequence} of the catalog is no segment")
    for segment, entry in catalog.listed:
        if segment.last_time < since or segment.first_time >= until:
            continue
        if not any(key.has_signed("segment", entry.data) for key in keys):
            problem = f"{segment.content.name} is not listed under this operator's seal"
            verifier.report("seal", None, problem)
        for blob in (segment.content, segment.index):
            try:
                await _check_file(history, blob)
            except SegmentDamaged as error:
                verifier.report("missing" if error.is_missing else "edited", None, str(error))
    for log in (history.calls, history.confirmations, history.log(REVOCATIONS)):
        held = await log.in_stream()
        archived = [range(s.first, s.last + 1) for s in await history.archive.segments(log.name)]
        for earlier, later in itertools.pairwise([*archived, held]):
            if earlier.stop < later.start:
                problem = f"messages {earlier.stop} to {later.start - 1} of {log.name} are gone"
                verifier.report("missing", None, problem)


async def _check_file(history: History, blob: Blob) -> None:
    hashed = hashlib.sha256()
    # One byte more, which is there only if something was added.
    async for chunk in history.archive.chunks(ByteRange(blob.name, 0, blob.size + 1)):
        hashed.update(chunk)
    if f"sha256:{hashed.hexdigest()}" != blob.digest:
        raise SegmentDamaged(blob.name, "has been changed")


async def verify_export(
    path: str, trusted: AuditKeys, advance: Advance, against: str | None
) -> VerificationResult:
    with scratch_database(_TABLES) as tables, exported_records(path) as source:
        header = source.export.header
        has_gaps, since = not header.selection.is_by_time_alone, header.selection.since
        trusted = trusted.with_history(header.key_history)
        verifier = ChainVerifier(
            tables, source.reader, trusted, header.bounds, has_gaps=has_gaps, since=since
        )
        total = sum(map(len, header.bounds.ranges))
        positions = header.positions_of("change")
        changes = ChangeVerifier(trusted, positions if since else range(1, positions.stop))
        confirmations = array("q")
        for line in source.lines():
            if isinstance(line, StreamEntry):
                await verifier.check(line)
                advance(verifier.result.records, total)
            elif isinstance(line, str):
                verifier.report("damaged", None, line)
            elif line.log == "change":
                verifier.report_all(changes.check(line.entry))
            else:
                confirmations.append(line.entry.sequence)
                try:
                    as_confirmation(line.entry)
                except InvalidInput as error:
                    verifier.report("damaged", None, str(error))
        for gap in gaps(header.positions_of("confirmation"), sorted(confirmations)):
            verifier.report(
                "missing", None, f"confirmations {gap.start} to {gap.stop - 1} are gone"
            )
        if fault := source.export.fault_of_seal(trusted):
            verifier.report("seal", None, fault)
        else:
            verifier.result.sealed_by = source.export.signer(trusted)
        verifier.report_all(changes.expect_digest(header.changes_digest))
        verifier.report_all(changes.finish(is_seal_known=fault != UNKNOWN_SEAL))
        verifier.result.notes += _notes_on(header, verifier.result.sealed_by, trusted)
        return _finish(verifier, changes, trusted, against)


def _notes_on(header: ExportHeader, signer: str | None, trusted: AuditKeys) -> Iterator[str]:
    if signer not in (None, ROOT.name) and not header.is_segment:
        yield (
            f"it is sealed by the operator {signer}, not by root: only {signer} vouches for "
            "what its confirmations say, and for the times of storage"
        )
        if header.selection.since or header.selection.until:
            yield f"it holds only the period that {signer} chose; see its first line"
    if header.is_segment:
        yield "it is one segment of the archive, under the archiver's seal"
    if not header.selection.is_by_time_alone:
        yield "it is a selection, so a gap in the stream, or a record left out, would not show"
    if not trusted.seals:
        yield (
            "a JWKS cannot tell who sealed it, so it may have been cut and sealed anew, and "
            "its changes forged; the keys from `capneg audit keys` can"
        )


def _finish(
    verifier: ChainVerifier, changes: ChangeVerifier, trusted: AuditKeys, against: str | None
) -> VerificationResult:
    verifier.result.changes = changes.count
    if against is not None:
        with open_export(against) as earlier:
            for entry in earlier:
                if isinstance(entry, str):
                    raise InvalidInput(entry, source=earlier.source)
                if isinstance(entry, StreamEntry):
                    verifier.expect(entry)
                elif isinstance(entry, OtherEntry) and entry.log == "change":
                    verifier.report_all(changes.expect(entry.entry))
            if fault := earlier.fault_of_seal(trusted):
                raise InvalidInput(fault, source=earlier.source)
    return verifier.finish()
