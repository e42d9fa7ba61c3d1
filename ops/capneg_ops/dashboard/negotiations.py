"""The audit, newest first. One call reads a bounded part of it, however long it is."""

import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, Final, NamedTuple

from cachetools import LRUCache

from capneg_ops.dashboard.search import Search, newest_on
from capneg_schemas.decision import Finding
from capneg_schemas.errors import InvalidInput
from capneg_schemas.records import DecisionRecord
from capneg_workers import (
    ANY,
    History,
    RecordDecoder,
    Store,
    StreamEntry,
    by_partition,
    decisions_of,
    merged,
    place_of,
    redact,
    sender_of,
    signed_part,
)

PAGE: Final = 50
MOST_SCANNED: Final = 2000
"""The most records that one search reads."""
READING_SECONDS: Final = 0.5
"""After so long, a call answers with what it has, since records can be large."""

_CAPACITY: Final = 16 << 20
_LONGEST_TEXT: Final = 200


class _RecordSummary(NamedTuple):
    row: dict[str, Any]
    text: str
    """What a search looks in."""
    parties: tuple[str, ...] = ()


async def read_page(
    entries: AsyncGenerator[StreamEntry, None],
    rows_of: Callable[[StreamEntry], Awaitable[list[dict[str, Any]]]],
) -> dict[str, Any]:
    """The reply's `older` is the `before` of the next page, or null on the last."""
    rows: list[dict[str, Any]] = []
    read, last, deadline = 0, None, time.monotonic() + READING_SECONDS
    async with aclosing(entries):
        async for entry in entries:
            if read and (len(rows) >= PAGE or read == MOST_SCANNED or time.monotonic() >= deadline):
                return {"rows": rows, "older": last, "read": read}
            rows += await rows_of(entry)
            read, last = read + 1, entry.sequence
    return {"rows": rows, "older": None, "read": read}


class NegotiationList:
    def __init__(self, store: Store) -> None:
        self._history = History(store, RecordDecoder())
        self._known: LRUCache[tuple[int, float], _RecordSummary] = LRUCache(
            _CAPACITY, getsizeof=lambda summary: 1024 + len(summary.text)
        )

    async def page(self, search: Search, outcome: str, before: int | None) -> dict[str, Any]:
        async def rows_of(entry: StreamEntry) -> list[dict[str, Any]]:
            row, text, parties = await self._summary(entry)
            return [row] if outcome in ("", row["outcome"]) and search.fits(parties, text) else []

        extents = await self._history.extents()
        if search.id:
            entries = self._with_id(search.id)
        else:
            ranges = extents if before is None else await self._older(extents, before)
            entries = await self._candidates(search, outcome, ranges)
        return await read_page(entries, rows_of) | {"total": sum(map(len, extents))}

    async def _with_id(self, record_id: str) -> AsyncGenerator[StreamEntry, None]:
        found = await self._history.find(record_id)
        if found and (entry := await self._history.at(found[0])):
            yield entry

    async def _candidates(
        self, search: Search, outcome: str, ranges: list[range]
    ) -> AsyncGenerator[StreamEntry, None]:
        """A record's subject has its agents and whether it is a refusal, so those need no scan."""
        kind = "refused" if outcome == "rejected" else ANY
        if not search.agents and kind == ANY:
            return self._history.entries(ranges, newest_first=True)
        agent, sources = next(iter(search.agents), ANY), []
        for number, (log, held) in enumerate(zip(await self._history.logs(), ranges, strict=False)):
            pairs = {(agent, ANY), (ANY, agent)}
            subjects = [decisions_of(*pair, kind, partition=number) for pair in pairs]
            sources.append(newest_on(log, subjects, held))
        return merged(sources, newest_first=True)

    async def _older(self, extents: list[range], before: int) -> list[range]:
        """The positions of the records that are older than the one at that position."""
        entry = await self._history.at(before) if len(extents) > 1 else None
        stops = [
            await log.last_before(entry.time) + 1
            if entry and number != place_of(before)[0]
            else before
            for number, log in enumerate(await self._history.logs())
        ]
        return [range(e.start, min(e.stop, stop)) for e, stop in zip(extents, stops, strict=False)]

    async def _summary(self, entry: StreamEntry) -> _RecordSummary:
        # With the time, as a store that has gone back uses a position again.
        if (summary := self._known.get(key := (entry.sequence, entry.time))) is None:
            summary = await _summarise(self._history, entry)
            with contextlib.suppress(ValueError):  # It is larger than the whole cache.
                self._known[key] = summary
        return summary


def before_newest(ends: list[int], count: int, floors: list[int]) -> list[int]:
    """In each partition, the position before its share of the newest `count` records.

    It is not before the partition's floor, unless the store has gone back to before that.
    """
    lowest, share = by_partition(floors), count // len(ends)
    found = []
    for end in ends:
        partition, last = place_of(end)
        floor = lowest.get(partition, 0)
        found.append(end - last + max(0, last - share, floor if floor <= last else 0))
    return found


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
    texts += [record.skill, record.instance]
    for finding in record.decision.findings:
        texts += [finding.item, finding.rule, None if finding.severity == "ok" else finding.code]
    if agreed := record.decision.agreed:
        texts += [*agreed.tools, *agreed.skills, *agreed.features]
    return "\n".join(map(redact, dict.fromkeys(filter(None, texts)))).casefold()


async def _summarise(history: History, entry: StreamEntry) -> _RecordSummary:
    try:
        record = await history.reader.whole(signed_part(entry))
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
        "instance": record.instance,
        "provider": record.provider,
        "kind": kind_of(record),
        "terms": shortened(terms_of(record)),
        "code": trouble.code if trouble else "",
        "item": shortened(redact(trouble.item)) if trouble else "",
    }
    parties = record.requester, record.provider, sender_of(record)
    return _RecordSummary(row, searched_text(record), parties)


def _first_trouble(record: DecisionRecord) -> Finding | None:
    findings = record.decision.findings if record.outcome != "agreed" else ()
    ranked = (f for severity in ("error", "warn") for f in findings if f.severity == severity)
    return next(ranked, None)


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"
