"""Find what has been done to a stretch of records.

A signature shows that a record is the broker's. A record does not know its own sequence, but later
ones of its writer name it by sequence and digest, which pins it and everything before it in place.
"""

import sqlite3
from collections.abc import Iterator
from typing import Final, Literal

from msgspec import Struct

from capneg_ops.audit.selection import CLOCK_MARGIN
from capneg_ops.audit.stretch import Bounds
from capneg_ops.audit.trust import AuditKeys
from capneg_ops.output import clock_time
from capneg_schemas import moments
from capneg_schemas.canonical import digest
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import DecisionRecord
from capneg_schemas.signing import PublicKey
from capneg_workers.ledger import as_record, subject_of
from capneg_workers.log import Entry
from capneg_workers.store import DECISION_SUBJECT

TABLES: Final = """
CREATE TABLE records (sequence INTEGER PRIMARY KEY, digest TEXT, is_sound INTEGER);
CREATE INDEX by_digest ON records (digest);
CREATE TABLE links (sequence INTEGER, digest TEXT, time INTEGER, namer INTEGER,
                    PRIMARY KEY (sequence, digest)) WITHOUT ROWID;
"""

_MOST_LISTED: Final = 100
_AN_EXPORT: Final = 0
"""In place of the sequence of the record that names another."""

Kind = Literal["edited", "missing", "reordered", "copied", "untrusted", "damaged", "seal"]


class Problem(Struct, frozen=True):
    kind: Kind
    sequence: int | None
    message: str


class Findings(Struct, kw_only=True):
    intact: bool = True
    records: int = 0
    first: int
    last: int
    unnamed: int = 0
    """Records that no later one names."""
    problem_count: int = 0
    problems: list[Problem] = []
    notes: list[str] = []


class Verifier:
    """With `has_gaps`, the stretch is a selection, and a missing record is no fault.

    `since` is where it was asked to begin.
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
        self.findings = Findings(first=bounds.first, last=bounds.last)

    def report(self, kind: Kind, sequence: int | None, message: str) -> None:
        self.findings.intact = False
        self.findings.problem_count += 1
        if len(self.findings.problems) < _MOST_LISTED:
            self.findings.problems.append(Problem(kind, sequence, message))

    def take(self, entry: Entry) -> None:
        place, name = entry.sequence, digest(entry.data)
        self.findings.records += 1
        if not self._bounds.first <= place <= self._bounds.last:
            return self.report("damaged", place, "it lies outside the range in the header")
        if self._one("SELECT 1 FROM records WHERE sequence = ?", place):
            return self.report("copied", place, "two records have this sequence")
        if place < self._previous:
            self.report("reordered", place, f"it comes after record {self._previous}")
        self._previous = place
        record = self._authentic(entry)
        if record and (original := self._place_of(name)):
            self.report("copied", place, f"it is a copy of record {original}")
            record = None
        self._tables.execute("INSERT INTO records VALUES (?, ?, ?)", (place, name, bool(record)))
        for link in record.after if record else ():
            self._expect(link.sequence, link.digest, link.time, place)
            if link.sequence >= place:
                self.report("reordered", place, f"it was written after record {link.sequence}")
        return None

    def expect(self, entry: Entry) -> None:
        """A record that an earlier export has."""
        self._expect(entry.sequence, digest(entry.data), int(entry.time * 1000), _AN_EXPORT)

    def finish(self) -> Findings:
        if not self._has_gaps:
            for gap in self._gaps():
                more = f", and so are the next {len(gap) - 1:,}" if len(gap) > 1 else ""
                self.report("missing", gap.start, f"it is gone{more}")
            self._check_ends()
        self._check_links()
        unnamed = "SELECT count(*) FROM records WHERE sequence NOT IN (SELECT sequence FROM links)"
        self.findings.unnamed = self._one(unnamed)
        self.findings.problems.sort(key=lambda each: (each.sequence is None, each.sequence))
        return self.findings

    def _authentic(self, entry: Entry) -> DecisionRecord | None:
        place = entry.sequence
        try:
            record = as_record(entry)
        except InvalidInput as error:
            self.report("damaged", place, f"it cannot be read: {error.problem}")
            return None
        # A worker that lacks the key which a record names signs with another.
        kids = sorted(self._keys, key=lambda kid: kid != record.kid)
        kid = next((k for k in kids if self._keys[k][0].has_signed("record", entry.data)), None)
        if kid is None:
            if record.kid in self._keys:
                self.report("edited", place, "its signature does not fit its content")
            else:
                self.report(
                    "untrusted", place, f"its key {record.kid[:43]} is not known; see --keys"
                )
            return None
        retired = self._keys[kid][1]
        if retired and max(entry.time, record.time / 1000) > retired + CLOCK_MARGIN:
            self.report("untrusted", place, f"its key was retired at {clock_time(retired)}")
            return None
        if entry.subject not in (subject_of(record), DECISION_SUBJECT):
            self.report("edited", place, "it is filed under a subject where no sweep finds it")
        return record

    def _gaps(self) -> Iterator[range]:
        expected = self._bounds.first
        for (place,) in self._tables.execute("SELECT sequence FROM records ORDER BY sequence"):
            if place > expected:
                yield range(expected, place)
            expected = place + 1
        if expected <= self._bounds.last:
            yield range(expected, self._bounds.last + 1)

    def _check_ends(self) -> None:
        first, last, kept_since = self._bounds
        too_young = "SELECT max(sequence) FROM links WHERE sequence < ? AND time > ?"
        young_since = min(max(0, kept_since + CLOCK_MARGIN), 1 << 40) * 1000
        if place := self._one(too_young, first, young_since):
            self.report("missing", place, "it is gone with all before it, too young to age out")
        elif first > 1 and kept_since <= 0:
            self.report("missing", first - 1, "it is gone with all before it, though none ages out")
        elif first > 1 and kept_since != self._since:
            self.findings.notes.append(
                f"{first - 1:,} earlier record{'s are' if first > 2 else ' is'} gone, and taken to "
                f"have aged out: the cut-off is {clock_time(min(kept_since, moments.LAST))}"
            )
        beyond = "SELECT max(sequence) FROM links WHERE sequence > ? AND namer = ?"
        if place := self._one(beyond, last, _AN_EXPORT):
            self.report("missing", last + 1, f"the earlier export goes on up to record {place}")

    def _check_links(self) -> None:
        broken = """SELECT sequence, links.digest, namer FROM links JOIN records USING (sequence)
                    WHERE is_sound AND links.digest != records.digest ORDER BY sequence"""
        for place, name, namer in self._tables.execute(broken):
            witness = "the earlier export" if namer == _AN_EXPORT else f"record {namer}"
            if found := self._place_of(name):
                self.report("reordered", found, f"{witness} says that it was record {place}")
            else:
                self.report("missing", place, f"{witness} names another record in this place")

    def _expect(self, place: int, name: str, time: int | None, namer: int) -> None:
        row = place, name, time, namer
        self._tables.execute("INSERT OR IGNORE INTO links VALUES (?, ?, ?, ?)", row)

    def _place_of(self, name: str) -> int:
        return self._one("SELECT sequence FROM records WHERE digest = ?", name)

    def _one(self, query: str, *values: object) -> int:
        row = self._tables.execute(query, values).fetchone()
        return int(row[0] or 0) if row else 0
