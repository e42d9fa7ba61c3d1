"""Find edited, missing and reordered records, in the stream or in an export.

A signature shows that a record is the broker's. A record does not know its own sequence, but later
ones of its writer name it by sequence and digest, which pins it and everything before it in place.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import aclosing
from typing import Final, Literal

from msgspec import Struct

from capneg_ops.audit.export import Bounds, open_export, read_range
from capneg_ops.audit.keys import AuditKeys, read_history
from capneg_ops.audit.selection import CLOCK_MARGIN, Selection, scratch_database
from capneg_ops.output import Advance, clock_time
from capneg_schemas.documents import LAST_MOMENT
from capneg_schemas.encoding import digest
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import DecisionRecord
from capneg_schemas.signing import PublicKey
from capneg_workers import Store, StreamEntry, as_record, subject_of

_TABLES: Final = """
CREATE TABLE records (sequence INTEGER PRIMARY KEY, digest TEXT, is_sound INTEGER);
CREATE INDEX by_digest ON records (digest);
CREATE TABLE links (sequence INTEGER, digest TEXT, time INTEGER, namer INTEGER,
                    PRIMARY KEY (sequence, digest)) WITHOUT ROWID;
"""

_MOST_LISTED: Final = 100
_AN_EXPORT: Final = 0
"""A link's `namer`, if an earlier export vouches for the record and no later record does."""

Kind = Literal["edited", "missing", "reordered", "copied", "untrusted", "damaged", "seal"]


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
        keys: AuditKeys,
        bounds: Bounds,
        *,
        has_gaps: bool = False,
        since: int | None = None,
    ) -> None:
        self._tables = tables
        self._keys = {
            (key := PublicKey(k.key)).thumbprint: (key, k.retired_at) for k in keys.broker
        }
        self._bounds = bounds
        self._has_gaps = has_gaps
        self._since = since
        self._previous = 0
        self.result = VerificationResult(first=bounds.first, last=bounds.last)

    def report(self, kind: Kind, sequence: int | None, message: str) -> None:
        self.result.intact = False
        self.result.problem_count += 1
        if len(self.result.problems) < _MOST_LISTED:
            self.result.problems.append(Problem(kind, sequence, message))

    def check(self, entry: StreamEntry) -> None:
        sequence, name = entry.sequence, digest(entry.data)
        self.result.records += 1
        if not self._bounds.first <= sequence <= self._bounds.last:
            return self.report("damaged", sequence, "it lies outside the range in the header")
        if self._one("SELECT 1 FROM records WHERE sequence = ?", sequence):
            return self.report("copied", sequence, "two records have this sequence")
        if sequence < self._previous:
            self.report("reordered", sequence, f"it comes after record {self._previous}")
        self._previous = sequence
        record = self._authentic(entry)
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
        if not self._has_gaps:
            for gap in self._gaps():
                more = f", and so are the next {len(gap) - 1:,}" if len(gap) > 1 else ""
                self.report("missing", gap.start, f"it is gone{more}")
            self._check_ends()
        self._check_links()
        unnamed = "SELECT count(*) FROM records WHERE sequence NOT IN (SELECT sequence FROM links)"
        self.result.unnamed = self._one(unnamed)
        self.result.problems.sort(key=lambda each: (each.sequence is None, each.sequence))
        return self.result

    def _authentic(self, entry: StreamEntry) -> DecisionRecord | None:
        sequence = entry.sequence
        try:
            record = as_record(entry)
        except InvalidInput as error:
            self.report("damaged", sequence, f"it cannot be read: {error.problem}")
            return None
        # A worker that lacks the key which a record names signs with another.
        kids = sorted(self._keys, key=lambda kid: kid != record.kid)
        kid = next((k for k in kids if self._keys[k][0].has_signed("record", entry.data)), None)
        if kid is None:
            if record.kid in self._keys:
                self.report("edited", sequence, "its signature does not fit its content")
            else:
                self.report(
                    "untrusted", sequence, f"its key {record.kid[:43]} is not known; see --keys"
                )
            return None
        retired = self._keys[kid][1]
        if retired and max(entry.time, record.time / 1000) > retired + CLOCK_MARGIN:
            self.report("untrusted", sequence, f"its key was retired at {clock_time(retired)}")
            return None
        if entry.subject != subject_of(record):
            self.report("edited", sequence, "it is filed under a subject where no sweep finds it")
        return record

    def _gaps(self) -> Iterator[range]:
        expected = self._bounds.first
        for (sequence,) in self._tables.execute("SELECT sequence FROM records ORDER BY sequence"):
            if sequence > expected:
                yield range(expected, sequence)
            expected = sequence + 1
        if expected <= self._bounds.last:
            yield range(expected, self._bounds.last + 1)

    def _check_ends(self) -> None:
        first, last, kept_since = self._bounds
        too_young = "SELECT max(sequence) FROM links WHERE sequence < ? AND time > ?"
        young_since = min(max(0, kept_since + CLOCK_MARGIN), 1 << 40) * 1000
        if sequence := self._one(too_young, first, young_since):
            self.report("missing", sequence, "it is gone with all before it, too young to age out")
        elif first > 1 and kept_since <= 0:
            self.report("missing", first - 1, "it is gone with all before it, though none ages out")
        elif first > 1 and kept_since != self._since:
            self.result.notes.append(
                f"{first - 1:,} earlier record{'s are' if first > 2 else ' is'} gone, and taken to "
                f"have aged out: the cut-off is {clock_time(min(kept_since, LAST_MOMENT))}"
            )
        beyond = "SELECT max(sequence) FROM links WHERE sequence > ? AND namer = ?"
        if sequence := self._one(beyond, last, _AN_EXPORT):
            self.report("missing", last + 1, f"the earlier export goes on up to record {sequence}")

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


async def verify_stream(
    store: Store, trusted: AuditKeys, advance: Advance, against: str | None
) -> VerificationResult:
    """`against` is the path of an earlier export, whose records must still be there."""
    with scratch_database(_TABLES) as tables:
        trusted = trusted.with_history(await read_history(store))
        bounds, entries = await read_range(store, Selection(), trusted.seals, advance)
        verifier = ChainVerifier(tables, trusted, bounds)
        async with aclosing(entries):
            async for entry in entries:
                verifier.check(entry)
        return _finish(verifier, trusted, against)


def verify_export(
    path: str, trusted: AuditKeys, advance: Advance, against: str | None
) -> VerificationResult:
    with scratch_database(_TABLES) as tables, open_export(path) as export:
        header, has_gaps = export.header, not export.header.selection.is_by_time_alone
        trusted = trusted.with_history(header.key_history)
        verifier = ChainVerifier(
            tables, trusted, header.bounds, has_gaps=has_gaps, since=header.selection.since
        )
        for entry in export:
            if isinstance(entry, StreamEntry):
                verifier.check(entry)
                advance(entry.sequence + 1 - header.first, header.last + 1 - header.first)
            else:
                verifier.report("damaged", None, entry)
        if fault := export.fault_of_seal(trusted.seals):
            verifier.report("seal", None, fault)
        notes = verifier.result.notes
        if has_gaps:
            notes.append("it is a selection, so a gap in the stream would not show")
        if not trusted.seals:
            notes.append(
                "a JWKS cannot tell who sealed it, so it may have been cut and sealed anew; "
                "the keys from `capneg audit keys` can"
            )
        return _finish(verifier, trusted, against)


def _finish(verifier: ChainVerifier, trusted: AuditKeys, against: str | None) -> VerificationResult:
    if against is not None:
        with open_export(against) as earlier:
            for entry in earlier:
                if not isinstance(entry, StreamEntry):
                    raise InvalidInput(entry, source=earlier.source)
                verifier.expect(entry)
            if fault := earlier.fault_of_seal(trusted.seals):
                raise InvalidInput(fault, source=earlier.source)
    return verifier.finish()
