"""What the audit shows, in a temporary database, so that its length costs disk and not memory.

Grants that were decided on the same inputs are one scenario, and equal calls are one row.
"""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Final, NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from capneg import engine
from capneg._clock import now_millis
from capneg._readers import read_document
from capneg.engine import NEEDS_APPROVAL, ExchangeContext, Party, Rules
from capneg_schemas.decision import Agreement
from capneg_schemas.documents import Descriptor, Policy, Request, Requirements
from capneg_schemas.encoding import encode
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.records import DecisionRecord
from capneg_schemas.wire import CLOCK_SKEW_SECONDS, Report
from capneg_workers import DocumentLost, History, RecordDecoder, Store

_TABLES: Final = """
    CREATE TABLE reporters (provider TEXT PRIMARY KEY, lost INT, lost_until INT);
    CREATE TABLE calls (
        grant_id TEXT, provider TEXT, result TEXT, items BLOB, count INT,
        PRIMARY KEY (grant_id, provider, result, items)) WITHOUT ROWID;
    CREATE TABLE grants (id TEXT PRIMARY KEY, provider TEXT, scenario_id INT) WITHOUT ROWID;
    CREATE INDEX grants_of_scenario ON grants (scenario_id);
    CREATE TABLE scenarios (
        id INTEGER PRIMARY KEY, key BLOB UNIQUE, inputs BLOB, time INT, example TEXT, grants INT,
        is_needed INT DEFAULT 0);
    CREATE TABLE needs (
        scenario_id INT, kind TEXT, item BLOB, PRIMARY KEY (scenario_id, kind, item)) WITHOUT ROWID;
    CREATE TABLE descriptors (digest TEXT PRIMARY KEY, json BLOB);
"""


class ScenarioInputs(Struct, frozen=True):
    """All that a grant was decided on, but the policy and the time; and what it held."""

    requester: Party
    provider: Party
    request: Raw
    descriptor: str
    skill: str | None
    parent: int | None
    """The scenario of the grant that was delegated or exchanged, if the audit still has it."""
    unapproved: tuple[str, ...]
    agreed: Agreement


class Scenario(NamedTuple):
    id: int
    inputs: ScenarioInputs
    time: int
    """Of its first grant, in Unix milliseconds."""
    example: str
    grants: int


class CallCount(NamedTuple):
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
        """Oldest first, so that a parent's scenario comes before its children's."""
        agreed, descriptor = record.decision.agreed, record.digests.descriptor
        if not (record.grant_id and agreed and descriptor):
            return
        parent = record.ancestors[-1].grant_id if record.ancestors else ""
        found = self._db.execute(
            "SELECT scenario_id FROM grants WHERE id = ?", (parent,)
        ).fetchone()
        waiting = (each.item for each in record.decision.findings if each.code == NEEDS_APPROVAL)
        inputs = ScenarioInputs(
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
        ((scenario_id,),) = self._db.execute(
            "INSERT INTO scenarios (key, inputs, time, example, grants) VALUES (?, ?, ?, ?, 1) "
            "ON CONFLICT (key) DO UPDATE SET grants = grants + 1 RETURNING id",
            (hashlib.sha256(data).digest(), data, record.time, record.id),
        )
        grant = (record.grant_id, record.provider, scenario_id)
        self._db.execute("INSERT OR IGNORE INTO grants VALUES (?, ?, ?)", grant)

    def has_descriptor(self, digest: str) -> bool:
        query = "SELECT 1 FROM descriptors WHERE digest = ?"
        return self._db.execute(query, (digest,)).fetchone() is not None

    def add_descriptor(self, digest: str, data: bytes) -> None:
        self._db.execute("INSERT OR IGNORE INTO descriptors VALUES (?, ?)", (digest, data))

    def descriptor(self, digest: str) -> bytes:
        query = "SELECT json FROM descriptors WHERE digest = ?"
        return bytes(self._db.execute(query, (digest,)).fetchone()[0])

    def scenario(self, scenario_id: int) -> Scenario:
        query = "SELECT id, inputs, time, example, grants FROM scenarios WHERE id = ?"
        return _scenario(*self._db.execute(query, (scenario_id,)).fetchone())

    def scenarios(self, *, needed: bool | None = None) -> Iterator[Scenario]:
        query = (
            "SELECT id, inputs, time, example, grants FROM scenarios "
            "WHERE is_needed = coalesce(?, is_needed) ORDER BY id"
        )
        return (_scenario(*row) for row in self._db.execute(query, (needed,)))

    def calls_of(self, scenario_id: int) -> Iterator[CallCount]:
        """Only a grant's own provider is believed about it."""
        rows = self._db.execute(
            "SELECT result, items, sum(count) FROM grants CROSS JOIN calls "
            "ON grant_id = id AND calls.provider = grants.provider "
            "WHERE scenario_id = ? GROUP BY result, items",
            (scenario_id,),
        )
        for result, items, times in rows:
            yield CallCount(result, msgspec.json.decode(items, type=tuple[str, ...]), times)

    def gap_in(self, scenario: Scenario) -> str | None:
        """Why its grants may have had calls that the audit does not show."""
        query = "SELECT lost_until FROM reporters WHERE provider = ?"
        found = self._db.execute(query, (scenario.inputs.provider.name,)).fetchone()
        if found is None:
            return "no_reports"
        return "lost_calls" if scenario.time <= max(found[0], self.calls_begin or 0) else None

    @property
    def lost(self) -> int:
        return int(self._db.execute("SELECT total(lost) FROM reporters").fetchone()[0])

    def mark_needed(self, scenario_id: int) -> bool:
        """Returns False if it was marked already."""
        query = "UPDATE scenarios SET is_needed = 1 WHERE id = ? AND NOT is_needed"
        return self._db.execute(query, (scenario_id,)).rowcount > 0

    def add_need(self, scenario_id: int, kind: str, item: str) -> None:
        row = (scenario_id, kind, item.encode())
        self._db.execute("INSERT OR IGNORE INTO needs VALUES (?, ?, ?)", row)

    def needs_of(self, scenario_id: int) -> Iterator[tuple[str, str]]:
        rows = self._db.execute(
            "SELECT kind, item FROM needs WHERE scenario_id = ?", (scenario_id,)
        )
        return ((kind, item.decode()) for kind, item in rows)


def _scenario(scenario_id: int, inputs: bytes, time: int, example: str, grants: int) -> Scenario:
    return Scenario(
        scenario_id, msgspec.json.decode(inputs, type=ScenarioInputs), time, example, grants
    )


async def gather(store: Store, evidence: Evidence, decoder: RecordDecoder) -> None:
    """Read the calls and the decisions of the audit into the evidence."""
    history = History(store, decoder)
    # The calls come first: then the grant of each is on record by the time it is looked for.
    async for report in history.reports():
        evidence.add_report(report)
    if (first := (await history.calls.extent()).start) > 1:
        oldest = await history.calls.at(first)
        evidence.calls_begin = int(oldest.time * 1000) if oldest else now_millis()
    async for _, record in history.reader.read_all(history.entries(await history.extents())):
        digest = record.digests.descriptor
        if record.grant_id and digest and not evidence.has_descriptor(digest):
            try:
                evidence.add_descriptor(digest, await history.reader.document(digest, record.id))
            except DocumentLost:
                problem = f"the store has lost the descriptor {digest} of the decision {record.id}"
                raise Unavailable(problem, code="store_unavailable") from None
        evidence.add_record(record)


class WinningTier(NamedTuple):
    agreed: Agreement
    tier: int
    require: Requirements
    """What that tier requires."""


class Redecider:
    """Decides scenarios again as a worker would, under another policy.

    `policy_for` gives a policy with at least the rules that bear on a scenario.
    """

    def __init__(self, evidence: Evidence, policy_for: Callable[[Scenario], Policy]) -> None:
        self._evidence = evidence
        self._policy_for = policy_for
        self._offer = lru_cache(maxsize=16)(self._read_offer)
        self.of = lru_cache(maxsize=64)(self._decide)

    def _read_offer(self, digest: str) -> Descriptor:
        return read_document(self._evidence.descriptor(digest), Descriptor, digest).value

    def _decide(self, scenario_id: int) -> WinningTier | None:
        """None if it is rejected, or the grant that it comes from is."""
        scenario, *ancestors = lineage(self._evidence, scenario_id)
        inputs, policy, now = scenario.inputs, self._policy_for(scenario), scenario.time // 1000
        try:
            request = read_document(bytes(inputs.request), Request, scenario.example).value
            request = engine.expand(request, policy, "request")
            offer = engine.expand(self._offer(inputs.descriptor), policy, "descriptor")
        except InvalidInput:
            return None
        holders = tuple(each.inputs.requester for each in ancestors)
        parent = self.of(ancestors[0].id) if ancestors else None
        if ancestors and parent is None:
            return None
        exchange_context = None if inputs.skill is None else ExchangeContext(inputs.skill, holders)
        if exchange_context:
            if parent and exchange_context.skill not in parent.agreed.skills:
                return None
            request = engine.following(request, offer)
        elif parent:
            depths = (Rules(policy, each, inputs.provider).delegation_depth for each in holders)
            narrowed = engine.meet(offer, engine.as_offer(parent.agreed, offer, now + offer.ttl))
            if narrowed is None or len(holders) > min(depths):
                return None
            offer = narrowed
        unapproved = frozenset(inputs.unapproved)
        rules = Rules(
            policy,
            inputs.requester,
            inputs.provider,
            unapproved=unapproved,
            exchange_context=exchange_context,
            parent=parent.agreed if parent else None,
            # A suggestion keeps every `require_verified`, and must allow what was granted under it.
            verified=engine.assume_verified(offer),
        )
        decision = engine.judge(request, offer, rules, now).decision
        if decision.agreed is None or decision.tier is None:
            return None
        tier, _ = list(engine.tiers(request))[decision.tier]
        return WinningTier(decision.agreed, decision.tier, tier.require)


def lineage(evidence: Evidence, scenario_id: int) -> list[Scenario]:
    """The scenario, its parent, and so on."""
    scenarios = [evidence.scenario(scenario_id)]
    while (parent := scenarios[-1].inputs.parent) is not None:
        scenarios.append(evidence.scenario(parent))
    return scenarios
