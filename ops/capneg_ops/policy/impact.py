"""`policy test`: decide recorded negotiations under another policy, and group what changes.

Each is decided at its own time, but with the sunsets that have passed by the time of the test. A
delegation or an exchange is decided under what its parent would have got. The parties act as they
did: a live answer, a refusal and a hold stand, and what the record cannot say is listed as assumed.
"""

import sqlite3
from collections.abc import Iterator
from functools import lru_cache
from typing import Final, Literal, NamedTuple, get_args

import msgspec
from cachetools import LRUCache, cached
from msgspec import Struct
from msgspec.structs import replace

from capneg import engine
from capneg.engine import Difference
from capneg_ops.audit.selection import Selection
from capneg_ops.policy.suggest.drafts import Use, needs_of_call
from capneg_ops.policy.suggest.statements import Fate, fate_of
from capneg_schemas.decision import Agreement, holds
from capneg_schemas.documents import Policy
from capneg_schemas.encoding import Canonical, canonical, digest, encode
from capneg_schemas.records import Circumstances, DecisionRecord, Parent
from capneg_workers import (
    Approvals,
    DocumentLost,
    History,
    Ledger,
    NoDecision,
    NotReplayable,
    Offers,
    Probes,
    Registry,
    Replayer,
    Store,
    TermsReader,
)

TABLES: Final = """
CREATE TABLE groups (
    change BLOB PRIMARY KEY, rank INTEGER, count INTEGER, ids TEXT,
    denied INTEGER DEFAULT 0, unknown INTEGER DEFAULT 0) WITHOUT ROWID;
CREATE TABLE losses (id INTEGER PRIMARY KEY, key TEXT UNIQUE, loss BLOB);
CREATE TABLE losers (grant_id TEXT PRIMARY KEY, provider TEXT, loss_id INTEGER) WITHOUT ROWID;
"""

_MOST_REASONS: Final = 5
_MOST_IDS: Final = 3

Impact = Literal["break", "narrow", "change", "widen", "untested"]
_IMPACTS: Final[tuple[Impact, ...]] = get_args(Impact)


class AgreementChange(Struct, frozen=True):
    """How an agreement would change. Negotiations with an equal change form a group."""

    effect: Impact
    requester: str
    provider: str
    lost: tuple[str, ...] = ()
    gained: tuple[str, ...] = ()
    other: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()


class ChangeGroup(NamedTuple):
    change: AgreementChange
    size: int
    ids: list[str]
    """The first few."""
    denied_calls: int
    """The recorded calls that were allowed, and would not be."""
    doubtful_calls: int
    """Those whose record says too little of their arguments to tell."""


class RevokedGroup(Struct):
    """Live grants of one pair that would be revoked for one reason."""

    requester: str
    provider: str
    because: str
    count: int = 0
    ids: list[str] = []


class _Loss(Struct, frozen=True):
    """What a grant held, and the less that it would."""

    change: AgreementChange
    held: Agreement
    left: Agreement | None

    def fate_of(self, items: tuple[str, ...]) -> Fate:
        if (left := self.left) is None:
            return "denied"
        uses = [use for use in needs_of_call(items, self.held) if isinstance(use, Use)]
        uses = [use for use in uses if holds(self.held, use.kind, use.item)]
        if not all(holds(left, use.kind, use.item) for use in uses):
            return "denied"
        fates = (fate_of(use.item, items, self.held, left) for use in uses if use.kind == "tool")
        return next((fate for fate in fates if fate != "passes"), "passes")


class _Redecided(NamedTuple):
    agreed: Agreement | None
    reasons: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()


class ImpactAnalysis:
    """Compares each record with what `policy` makes of it. Sunsets up to `at` have passed."""

    def __init__(
        self,
        history: History,
        tables: sqlite3.Connection,
        policy: Canonical[Policy],
        in_force: Canonical[Policy] | None,
        at: int,
    ) -> None:
        self._history = history
        self._replayer = Replayer(history.reader, history.store)
        self._tables = tables
        self._policy = policy
        self._in_force = in_force
        self._without_sunsets = _without_sunsets(in_force.value, at) if in_force else None
        self._at = at
        self._grants: LRUCache[tuple[str, str], _Redecided] = LRUCache(3000)
        self.counts: dict[str, int] = dict.fromkeys(("unchanged", *_IMPACTS), 0)

    async def add(self, record: DecisionRecord) -> None:
        try:
            before, after = await self._before(record), await self._under(self._policy, record)
            change = self._change(record, before, after)
            if change and (held := record.decision.agreed) and (change.lost or not after.agreed):
                self._note_loss(record, _Loss(change, held, after.agreed))
        except NotReplayable as cause:
            change = AgreementChange(
                "untested", record.requester, record.provider, reasons=(str(cause),)
            )
        self.counts[change.effect if change else "unchanged"] += 1
        if change:
            self._tables.execute(
                """INSERT INTO groups (change, rank, count, ids) VALUES (?, ?, 1, ?)
                   ON CONFLICT (change) DO UPDATE SET count = count + 1,
                   ids = CASE WHEN count < ? THEN ids || ' ' || excluded.ids ELSE ids END""",
                (encode(change), _IMPACTS.index(change.effect), record.id, _MOST_IDS),
            )

    def _note_loss(self, record: DecisionRecord, loss: _Loss) -> None:
        data = encode(loss)
        ((loss_id,),) = self._tables.execute(
            "INSERT INTO losses (key, loss) VALUES (?, ?) "
            "ON CONFLICT (key) DO UPDATE SET key = key RETURNING id",
            (digest(data), data),
        )
        loser = record.id, record.provider, loss_id
        self._tables.execute("INSERT OR IGNORE INTO losers VALUES (?, ?, ?)", loser)

    async def add_calls(self) -> None:
        """After the records. Only a grant's own provider is believed about its calls."""
        if not self._tables.execute("SELECT 1 FROM losers").fetchone():
            return

        @lru_cache(maxsize=256)
        def judged(loss_id: int, items: tuple[str, ...]) -> tuple[bool, bool, bytes]:
            ((data,),) = self._tables.execute("SELECT loss FROM losses WHERE id = ?", (loss_id,))
            loss = msgspec.json.decode(data, type=_Loss)
            fate = loss.fate_of(items)
            return fate == "denied", fate == "unknown", encode(loss.change)

        query = "SELECT loss_id FROM losers WHERE grant_id = ? AND provider = ?"
        update = "UPDATE groups SET denied = denied + ?, unknown = unknown + ? WHERE change = ?"
        async for report in self._history.reports():
            for call in (call for call in report.calls if call.denied is None):
                if found := self._tables.execute(query, (call.grant_id, report.agent)).fetchone():
                    self._tables.execute(update, judged(found[0], call.items))

    def groups(self) -> Iterator[ChangeGroup]:
        """The gravest first, and then the largest."""
        query = (
            "SELECT change, count, ids, denied, unknown FROM groups "
            "ORDER BY rank, count DESC, change"
        )
        for data, count, ids, *calls in self._tables.execute(query):
            change = msgspec.json.decode(data, type=AgreementChange)
            yield ChangeGroup(change, count, ids.split(), *calls)

    async def _before(self, record: DecisionRecord) -> Agreement | None:
        """The agreement to compare with, so that only the candidate policy makes a difference."""
        if self._in_force and self._without_sunsets:
            # What a sunset in force takes away is not the candidate's doing.
            left = (await self._under(self._in_force, record)).agreed
            is_its_own = record.digests.policy == self._in_force.digest
            if is_its_own or left != (await self._under(self._without_sunsets, record)).agreed:
                return left
        if record.engine == engine.VERSION:
            return record.decision.agreed
        # What a newer engine decides otherwise is not the policy's doing.
        try:
            return (await self._replayer.replay(record)).verdict.decision.agreed
        except NoDecision:
            return None

    async def _under(self, policy: Canonical[Policy], record: DecisionRecord) -> _Redecided:
        try:
            parent = await self._parent(policy, record) if record.ancestors else None
            replayed = await self._replayer.decide(record, policy, parent, self._at)
        except NoDecision as cause:
            result = _Redecided(None, (str(cause),))
        else:
            decision = replayed.verdict.decision
            errors = (f"{f.item}: {f.message}" for f in decision.findings if f.severity == "error")
            reasons = tuple(dict.fromkeys(errors))[:_MOST_REASONS]
            result = _Redecided(decision.agreed, reasons, replayed.assumed)
        if record.grant_id:
            self._grants[policy.digest, record.id] = result
        return result

    async def _parent(self, policy: Canonical[Policy], child: DecisionRecord) -> Parent:
        """The parent grant as the policy would have issued it."""
        if (recorded := (child.circumstances or Circumstances()).parent) is None:
            raise NotReplayable("its record lacks its parent grant")
        issued = recorded.expires_at - recorded.agreed.ttl_seconds
        result = self._grants.get((policy.digest, child.ancestors[-1].grant_id))
        if result is None:
            if parent := await self._find_parent(child):
                result = await self._under(policy, parent)
            elif policy.digest == child.digests.policy:
                return recorded
            else:
                raise NotReplayable("the record of its parent grant has aged out")
        if (agreed := result.agreed) is None:
            raise NoDecision("its parent grant would be refused")
        if issued + agreed.ttl_seconds <= child.time // 1000:
            raise NoDecision("its parent grant would have expired")
        if child.skill and child.skill not in agreed.skills:
            raise NoDecision(f"its parent grant would lack skill {child.skill}")
        return Parent(agreed, issued + agreed.ttl_seconds)

    async def _find_parent(self, child: DecisionRecord) -> DecisionRecord | None:
        try:
            found = await self._history.find(child.ancestors[-1].grant_id)
        except DocumentLost as error:
            raise NotReplayable(f"its parent grant cannot be read: {error}") from None
        return found[1] if found and found[1].ancestors == child.ancestors[:-1] else None

    def _change(
        self, record: DecisionRecord, before: Agreement | None, after: _Redecided
    ) -> AgreementChange | None:
        pair, assumed = (record.requester, record.provider), after.assumed
        if after.agreed is None:
            return (
                AgreementChange("break", *pair, reasons=after.reasons, assumed=assumed)
                if before
                else None
            )
        if before is None:
            gained = ("a grant, where it was refused", *engine.contents(after.agreed))
            return AgreementChange("widen", *pair, gained=gained, assumed=assumed)
        if before == after.agreed:
            return None
        found = _difference(before, after.agreed)
        if not any(found):
            return None
        is_mixed = found.other or (found.lost and found.gained)
        effect: Impact = "change" if is_mixed else "narrow" if found.lost else "widen"
        return AgreementChange(effect, *pair, *found, assumed=assumed)


async def revocations(
    store: Store, policy: Canonical[Policy], selection: Selection
) -> list[RevokedGroup]:
    """What setting the policy now would revoke, by the workers' own check."""
    registry = Registry(store)
    reader = TermsReader(registry, Offers(store), Approvals(store), Probes(store, registry))
    terms, ledger = await reader.current_terms(candidate=policy), Ledger(store)
    revoked = await ledger.revoked()
    reasons: dict[str, str] = {}
    selected: dict[str, tuple[str, str, list[str]]] = {}
    async for _, record in ledger.live_grants():
        ancestors = [each.grant_id for each in record.ancestors]
        if any(each in revoked for each in (record.id, *ancestors)):
            continue
        if violation := await terms.violation_in(record):
            reasons[record.id] = violation.detail or violation.reason
        if (violation or ancestors) and selection.has(record):
            selected[record.id] = record.requester, record.provider, ancestors
    groups: dict[tuple[str, str, str], RevokedGroup] = {}
    for grant_id, (requester, provider, ancestors) in sorted(selected.items()):
        inherited = "the grant that it comes from" if reasons.keys() & ancestors else None
        if because := reasons.get(grant_id, inherited):
            key = requester, provider, because
            group = groups.setdefault(key, RevokedGroup(*key))
            group.count += 1
            group.ids = [*group.ids, grant_id][:_MOST_IDS]
    return [groups[key] for key in sorted(groups)]


@cached(
    LRUCache(1 << 18, getsizeof=lambda found: 256 + len(encode(found))),
    key=lambda before, after: digest(encode([before, after])),
)
def _difference(before: Agreement, after: Agreement) -> Difference:
    return engine.difference(before, after)


def _without_sunsets(policy: Policy, until: int) -> Canonical[Policy] | None:
    """The policy without the sunsets up to that time, or None if it has none."""
    rules = tuple(
        replace(r, deprecated=tuple(d for d in r.deprecated if not d.sunset or d.sunset > until))
        for r in policy.rules
    )
    return None if rules == policy.rules else canonical(replace(policy, rules=rules))
