"""Try a policy on recorded negotiations: what would each have got, at its own time?"""

import sqlite3
from collections.abc import Iterator
from contextlib import aclosing
from typing import Final, Literal, NamedTuple, get_args

import msgspec
from msgspec import Struct

from capneg import engine
from capneg.engine import Difference
from capneg_ops.audit.selection import CLOCK_MARGIN
from capneg_schemas.canonical import Canonical, encode
from capneg_schemas.decision import Agreement
from capneg_schemas.policy import Policy
from capneg_schemas.records import DecisionRecord, Parent
from capneg_workers.ledger import as_record, decisions_of
from capneg_workers.log import Log
from capneg_workers.memo import Memo
from capneg_workers.replay import NoDecision, NotReplayable, Replayer, circumstances_of
from capneg_workers.store import DECISIONS, Store

TABLES: Final = """
CREATE TABLE groups (change BLOB PRIMARY KEY, rank INTEGER, count INTEGER, ids TEXT) WITHOUT ROWID;
"""

_MOST_REASONS: Final = 5
_MOST_IDS: Final = 3

Effect = Literal["break", "narrow", "change", "widen", "untested"]
EFFECTS: Final[tuple[Effect, ...]] = get_args(Effect)


class Change(Struct, frozen=True):
    """Negotiations are grouped where all of this is equal."""

    effect: Effect
    requester: str
    provider: str
    lost: tuple[str, ...] = ()
    gained: tuple[str, ...] = ()
    other: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()


class Group(NamedTuple):
    change: Change
    size: int
    ids: list[str]
    """The first few."""


class _Result(NamedTuple):
    agreed: Agreement | None
    reasons: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()


class Trial:
    def __init__(self, store: Store, tables: sqlite3.Connection, policy: Canonical[Policy]) -> None:
        self._log = Log(store, DECISIONS)
        self._replayer = Replayer(store)
        self._tables = tables
        self._policy = policy
        self._grants: Memo[str, _Result] = Memo(1000)
        self._differences: Memo[bytes, Difference] = Memo(1 << 18)
        self.counts: dict[str, int] = dict.fromkeys(("unchanged", *EFFECTS), 0)

    async def take(self, record: DecisionRecord) -> None:
        try:
            change = self._change(record, await self._before(record), await self._after(record))
        except NotReplayable as cause:
            change = Change("untested", record.requester, record.provider, reasons=(str(cause),))
        self.counts[change.effect if change else "unchanged"] += 1
        if change:
            self._tables.execute(
                """INSERT INTO groups VALUES (?, ?, 1, ?) ON CONFLICT (change) DO UPDATE SET
                   count = count + 1,
                   ids = CASE WHEN count < ? THEN ids || ' ' || excluded.ids ELSE ids END""",
                (encode(change), EFFECTS.index(change.effect), record.id, _MOST_IDS),
            )

    def groups(self) -> Iterator[Group]:
        """The gravest first, and then the largest."""
        query = "SELECT change, count, ids FROM groups ORDER BY rank, count DESC, change"
        for change, count, ids in self._tables.execute(query):
            yield Group(msgspec.json.decode(change, type=Change), count, ids.split())

    async def _before(self, record: DecisionRecord) -> Agreement | None:
        if record.engine == engine.VERSION:
            return record.decision.agreed
        # What a newer engine decides otherwise is not the policy's doing.
        try:
            return (await self._replayer.replay(record)).verdict.decision.agreed
        except NoDecision:
            return None

    async def _after(self, record: DecisionRecord) -> _Result:
        try:
            parent = await self._parent(record) if record.ancestors else None
            replayed = await self._replayer.decide(record, self._policy, parent)
        except NoDecision as cause:
            result = _Result(None, (str(cause),))
        else:
            decision = replayed.verdict.decision
            errors = (f"{f.item}: {f.message}" for f in decision.findings if f.severity == "error")
            reasons = tuple(dict.fromkeys(errors))[:_MOST_REASONS]
            result = _Result(decision.agreed, reasons, replayed.assumed)
        if record.grant_id:
            self._grants.put(record.id, result, 1)
        return result

    async def _parent(self, child: DecisionRecord) -> Parent:
        """The parent grant as the policy on trial would have issued it."""
        if (recorded := circumstances_of(child).parent) is None:
            raise NotReplayable("its record lacks its parent grant")
        issued = recorded.expires_at - recorded.agreed.ttl_seconds
        result = self._grants.get(child.ancestors[-1].grant_id)
        agreed = (result or await self._after(await self._find_parent(child, issued))).agreed
        if agreed is None:
            raise NoDecision("its parent grant would be refused")
        if issued + agreed.ttl_seconds <= child.time // 1000:
            raise NoDecision("its parent grant would have expired")
        if child.skill and child.skill not in agreed.skills:
            raise NoDecision(f"its parent grant would lack skill {child.skill}")
        return Parent(agreed, issued + agreed.ttl_seconds)

    async def _find_parent(self, child: DecisionRecord, issued: int) -> DecisionRecord:
        ancestor = child.ancestors[-1]
        subject = decisions_of(ancestor.holder, child.requester if child.skill else child.provider)
        start = await self._log.last_before(issued - CLOCK_MARGIN)
        async with aclosing(self._log.read(subject, start)) as entries:
            async for entry in entries:
                if entry.time > issued + CLOCK_MARGIN:
                    break
                if ancestor.grant_id.encode() in entry.data:
                    record = as_record(entry)
                    if record.id == ancestor.grant_id and record.ancestors == child.ancestors[:-1]:
                        return record
        raise NotReplayable("the record of its parent grant has aged out")

    def _change(
        self, record: DecisionRecord, before: Agreement | None, after: _Result
    ) -> Change | None:
        pair, assumed = (record.requester, record.provider), after.assumed
        if after.agreed is None:
            return (
                Change("break", *pair, reasons=after.reasons, assumed=assumed) if before else None
            )
        if before is None:
            gained = ("a grant, where it was refused", *engine.contents(after.agreed))
            return Change("widen", *pair, gained=gained, assumed=assumed)
        if before == after.agreed:
            return None
        key = encode([before, after.agreed])
        if (found := self._differences.get(key)) is None:
            found = engine.difference(before, after.agreed)
            self._differences.put(key, found, 256 + len(key))
        if not any(found):
            return None
        is_mixed = found.other or (found.lost and found.gained)
        effect: Effect = "change" if is_mixed else "narrow" if found.lost else "widen"
        return Change(effect, *pair, *found, assumed=assumed)
