"""The audit, newest first. One call reads a bounded part of it, however long it is."""

import asyncio
import contextlib
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any, Final, NamedTuple

from cachetools import LRUCache

from capneg_schemas.decision import Finding
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.records import DecisionRecord
from capneg_workers import (
    ANY,
    DECISIONS,
    Store,
    StreamEntry,
    StreamReader,
    as_record,
    decisions_of,
    redact,
)

PAGE: Final = 50
MOST_SCANNED: Final = 2000
"""The most records that one search reads."""
REFUSALS_AMONG: Final = 5000
READING_SECONDS: Final = 0.5
"""After so long, a call answers with what it has, since records can be large."""

_READ_AHEAD: Final = 25
_CAPACITY: Final = 16 << 20
_LONGEST_TEXT: Final = 200
_TOP: Final = 8


class _RecordSummary(NamedTuple):
    row: dict[str, Any]
    text: str
    """What a search looks in."""


class NegotiationList:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._log = StreamReader(store, DECISIONS)
        self._known: LRUCache[int, _RecordSummary] = LRUCache(
            _CAPACITY, getsizeof=lambda summary: 1024 + len(summary.text)
        )

    async def page(self, words: Sequence[str], outcome: str, before: int | None) -> dict[str, Any]:
        """The reply's `older` is the `before` of the next page, or null on the last."""
        with self._store.reaching():
            state = (await self._store.jetstream.stream_info(DECISIONS)).state
        first = max(1, state.first_seq)
        start = state.last_seq if before is None else min(state.last_seq, before - 1)
        sequences = range(start, max(first - 1, start - MOST_SCANNED), -1)
        rows: list[dict[str, Any]] = []
        read, deadline = 0, time.monotonic() + READING_SECONDS
        while read < len(sequences) and len(rows) < PAGE:
            for found in await asyncio.gather(*map(self._at, sequences[read : read + _READ_AHEAD])):
                if len(rows) < PAGE:
                    read += 1
                    if found and _fits(found, words, outcome):
                        rows.append(found.row)
            if time.monotonic() >= deadline:
                break
        older = sequences[read - 1] if read and sequences[read - 1] > first else None
        return {"rows": rows, "older": older, "read": read, "total": state.messages}

    async def _at(self, sequence: int) -> _RecordSummary | None:
        if known := self._known.get(sequence):
            return known
        entry = await self._log.at(sequence)
        if entry is None:
            return None
        summary = _summarise(entry)
        with contextlib.suppress(ValueError):  # It is larger than the whole cache.
            self._known[sequence] = summary
        return summary


class _Refusal(NamedTuple):
    sequence: int
    time: float
    code: str
    item: str


class RefusalCounts:
    """Why negotiations were refused, each counted once, under its first error."""

    def __init__(self, store: Store) -> None:
        self._log = StreamReader(store, DECISIONS)
        self._recent: deque[_Refusal] = deque(maxlen=REFUSALS_AMONG)
        self._after = 0
        self._reading: asyncio.Task[Unavailable | None] | None = None

    async def top(self, since: float) -> dict[str, Any]:
        """If it is not `complete`, the reading goes on for a later call."""
        floor = await self._log.last_sequence() - REFUSALS_AMONG
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read(floor))
        reading = self._reading
        await asyncio.wait([reading], timeout=READING_SECONDS)
        if reading.done() and (error := reading.result()):
            raise error
        counted = [each for each in self._recent if each.sequence > floor and each.time >= since]
        rows = []
        for code, count in Counter(each.code for each in counted).most_common(_TOP):
            items = Counter(each.item for each in counted if each.code == code)
            item = items.most_common(1)[0][0]
            rows.append({"code": code, "count": count, "item": item, "items": len(items)})
        return {
            "rows": rows,
            "total": len(counted),
            "among": REFUSALS_AMONG,
            "complete": reading.done(),
        }

    async def _read(self, floor: int) -> Unavailable | None:
        """A failure is returned and not raised, as nobody may be left to await this task."""
        subject = decisions_of(ANY, ANY, "refused")
        try:
            async with aclosing(self._log.read(subject, max(floor, self._after))) as entries:
                async for entry in entries:
                    self._after, row = entry.sequence, _summarise(entry).row
                    self._recent.append(
                        _Refusal(entry.sequence, entry.time, row["code"], row["item"])
                    )
                    # Refusals may come faster than they are read.
                    if entry.sequence >= floor + REFUSALS_AMONG:
                        break
                    await asyncio.sleep(0)
        except Unavailable as error:
            return error
        return None


def kind_of(record: DecisionRecord) -> str | None:
    if record.ancestors:
        return "exchange" if record.skill else "delegation"
    return "renewal" if record.renews else None


def terms_of(record: DecisionRecord) -> str:
    """What was agreed, in a line."""
    agreed = record.decision.agreed
    if agreed is None:
        return ""
    paths = {"read": agreed.scope.read.within, "write": agreed.scope.write.within}
    # The paths are exact only with every list and exception, so a line just says that there are.
    access = [f"{name} access" for name, within in paths.items() if within]
    return ", ".join(map(redact, [*agreed.skills, *agreed.tools, *agreed.features, *access]))


def searched_text(record: DecisionRecord) -> str:
    texts = [record.id, record.requester, record.provider, record.outcome, kind_of(record)]
    texts.append(record.skill)
    for finding in record.decision.findings:
        texts += [finding.item, finding.rule, None if finding.severity == "ok" else finding.code]
    if agreed := record.decision.agreed:
        texts += [*agreed.tools, *agreed.skills, *agreed.features]
    return "\n".join(map(redact, dict.fromkeys(filter(None, texts)))).casefold()


def _summarise(entry: StreamEntry) -> _RecordSummary:
    try:
        record = as_record(entry)
    except InvalidInput as error:
        row = {"sequence": entry.sequence, "time": entry.time, "outcome": "unreadable"}
        return _RecordSummary(
            row | {"code": "unreadable", "item": shortened(redact(error.problem))}, "unreadable"
        )
    trouble = _first_trouble(record)
    row = {
        "sequence": entry.sequence,
        "time": record.time / 1000,
        "outcome": record.outcome,
        "id": record.id,
        "requester": record.requester,
        "provider": record.provider,
        "kind": kind_of(record),
        "terms": shortened(terms_of(record)),
        "code": trouble.code if trouble else "",
        "item": shortened(redact(trouble.item)) if trouble else "",
    }
    return _RecordSummary(row, searched_text(record))


def _first_trouble(record: DecisionRecord) -> Finding | None:
    findings = record.decision.findings if record.outcome != "agreed" else ()
    ranked = (f for severity in ("error", "warn") for f in findings if f.severity == severity)
    return next(ranked, None)


def _fits(summary: _RecordSummary, words: Sequence[str], outcome: str) -> bool:
    return outcome in ("", summary.row["outcome"]) and all(word in summary.text for word in words)


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"
