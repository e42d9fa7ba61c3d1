"""What the audit shows, in a temporary database, so that its length costs disk and not memory.

Grants that were decided alike are one case, and calls that are alike are one row.
"""

import hashlib
import sqlite3
from collections.abc import Iterator
from typing import Final, NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from capneg.engine import Party
from capneg.engine._rules import NEEDS_APPROVAL
from capneg_schemas.canonical import encode
from capneg_schemas.decision import Agreement
from capneg_schemas.messages import CLOCK_SKEW_SECONDS, Report
from capneg_schemas.records import DecisionRecord

_TABLES: Final = """
    CREATE TABLE reporters (provider TEXT PRIMARY KEY, lost INT, lost_until INT);
    CREATE TABLE calls (
        grant_id TEXT, provider TEXT, result TEXT, items BLOB, count INT,
        PRIMARY KEY (grant_id, provider, result, items)) WITHOUT ROWID;
    CREATE TABLE grants (id TEXT PRIMARY KEY, provider TEXT, case_id INT) WITHOUT ROWID;
    CREATE INDEX grants_of_case ON grants (case_id);
    CREATE TABLE cases (
        id INTEGER PRIMARY KEY, key BLOB UNIQUE, inputs BLOB, time INT, example TEXT, grants INT,
        is_needed INT DEFAULT 0);
    CREATE TABLE needs (
        case_id INT, kind TEXT, item BLOB, PRIMARY KEY (case_id, kind, item)) WITHOUT ROWID;
    CREATE TABLE descriptors (digest TEXT PRIMARY KEY, json BLOB);
"""


class Inputs(Struct, frozen=True):
    """All that a grant was decided on, but the policy and the time; and what it held."""

    requester: Party
    provider: Party
    request: Raw
    descriptor: str
    skill: str | None
    parent: int | None
    """The case of the grant that was delegated or exchanged, if the audit still has it."""
    unapproved: tuple[str, ...]
    agreed: Agreement


class Case(NamedTuple):
    id: int
    inputs: Inputs
    time: int
    """Of its first grant, in Unix milliseconds."""
    example: str
    grants: int


class Calls(NamedTuple):
    result: str
    """`allowed`, `denied` or `observed`."""
    items: tuple[str, ...]
    times: int


class Evidence:
    def __init__(self) -> None:
        # With no name, SQLite keeps it in a private file that goes with the connection.
        self._db = sqlite3.connect("")
        self._db.executescript("PRAGMA journal_mode = OFF;" + _TABLES)
        self.calls = 0
        self.calls_begin: int | None = None
        """If older call records are gone, the Unix millisecond from which they are complete."""

    def close(self) -> None:
        self._db.close()

    def add_report(self, report: Report) -> None:
        until = report.sent + CLOCK_SKEW_SECONDS * 1000 if report.lost else 0
        self._db.execute(
            "INSERT INTO reporters VALUES (?, ?, ?) ON CONFLICT (provider) DO UPDATE SET "
            "lost = lost + excluded.lost, lost_until = max(lost_until, excluded.lost_until)",
            (report.agent, report.lost, until),
        )
        self.calls += len(report.calls)
        rows = (
            (
                call.grant_id,
                report.agent,
                "allowed" if call.denied is None else "observed" if call.observed else "denied",
                encode(call.items if call.denied is None else ()),
            )
            for call in report.calls
            if call.grant_id
        )
        self._db.executemany(
            "INSERT INTO calls VALUES (?, ?, ?, ?, 1) ON CONFLICT (grant_id, provider, result, "
            "items) DO UPDATE SET count = count + 1",
            rows,
        )

    def add_record(self, record: DecisionRecord) -> None:
        """Oldest first, so that a parent's case comes before its children's."""
        agreed, descriptor = record.decision.agreed, record.digests.descriptor
        if not (record.grant_id and agreed and descriptor):
            return
        parent = record.ancestors[-1].grant_id if record.ancestors else ""
        found = self._db.execute("SELECT case_id FROM grants WHERE id = ?", (parent,)).fetchone()
        waiting = (each.item for each in record.decision.findings if each.code == NEEDS_APPROVAL)
        inputs = Inputs(
            Party(record.requester, record.requester_labels),
            Party(record.provider, record.provider_labels),
            record.request,
            descriptor,
            record.skill,
            found[0] if found else None,
            tuple(item.removeprefix("tool:") for item in waiting),
            replace(agreed, ttl_seconds=0),
        )
        data = encode(inputs)
        ((case_id,),) = self._db.execute(
            "INSERT INTO cases (key, inputs, time, example, grants) VALUES (?, ?, ?, ?, 1) "
            "ON CONFLICT (key) DO UPDATE SET grants = grants + 1 RETURNING id",
            (hashlib.sha256(data).digest(), data, record.time, record.id),
        )
        grant = (record.grant_id, record.provider, case_id)
        self._db.execute("INSERT OR IGNORE INTO grants VALUES (?, ?, ?)", grant)

    def has_descriptor(self, digest: str) -> bool:
        query = "SELECT 1 FROM descriptors WHERE digest = ?"
        return self._db.execute(query, (digest,)).fetchone() is not None

    def add_descriptor(self, digest: str, data: bytes) -> None:
        self._db.execute("INSERT OR IGNORE INTO descriptors VALUES (?, ?)", (digest, data))

    def descriptor(self, digest: str) -> bytes:
        query = "SELECT json FROM descriptors WHERE digest = ?"
        return bytes(self._db.execute(query, (digest,)).fetchone()[0])

    def case(self, case_id: int) -> Case:
        query = "SELECT id, inputs, time, example, grants FROM cases WHERE id = ?"
        return _case(*self._db.execute(query, (case_id,)).fetchone())

    def cases(self, *, needed: bool | None = None) -> Iterator[Case]:
        query = (
            "SELECT id, inputs, time, example, grants FROM cases "
            "WHERE is_needed = coalesce(?, is_needed) ORDER BY id"
        )
        return (_case(*row) for row in self._db.execute(query, (needed,)))

    def calls_of(self, case_id: int) -> Iterator[Calls]:
        """Only a grant's own provider is believed about it."""
        rows = self._db.execute(
            "SELECT result, items, sum(count) FROM grants CROSS JOIN calls "
            "ON grant_id = id AND calls.provider = grants.provider "
            "WHERE case_id = ? GROUP BY result, items",
            (case_id,),
        )
        for result, items, times in rows:
            yield Calls(result, msgspec.json.decode(items, type=tuple[str, ...]), times)

    def gap_in(self, case: Case) -> str | None:
        """Why its grants may have had calls that the audit does not show."""
        query = "SELECT lost_until FROM reporters WHERE provider = ?"
        found = self._db.execute(query, (case.inputs.provider.name,)).fetchone()
        if found is None:
            return "no_reports"
        return "lost_calls" if case.time <= max(found[0], self.calls_begin or 0) else None

    @property
    def lost(self) -> int:
        return int(self._db.execute("SELECT total(lost) FROM reporters").fetchone()[0])

    def mark_needed(self, case_id: int) -> bool:
        """Whether that is news."""
        query = "UPDATE cases SET is_needed = 1 WHERE id = ? AND NOT is_needed"
        return self._db.execute(query, (case_id,)).rowcount > 0

    def add_need(self, case_id: int, kind: str, item: str) -> None:
        row = (case_id, kind, item.encode())
        self._db.execute("INSERT OR IGNORE INTO needs VALUES (?, ?, ?)", row)

    def needs_of(self, case_id: int) -> Iterator[tuple[str, str]]:
        rows = self._db.execute("SELECT kind, item FROM needs WHERE case_id = ?", (case_id,))
        return ((kind, item.decode()) for kind, item in rows)


def _case(case_id: int, inputs: bytes, time: int, example: str, grants: int) -> Case:
    return Case(case_id, msgspec.json.decode(inputs, type=Inputs), time, example, grants)
