"""An agent's events, read from the streams of decisions, revocations and notices.

A worker keeps nothing for a subscriber, whose cursor holds its position in each stream.
"""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from heapq import merge
from typing import Final, NamedTuple

from msgspec.structs import replace

from capneg._clock import now_millis
from capneg_schemas.records import DecisionRecord
from capneg_schemas.wire import Cursor, Event, EventPage, Follow
from capneg_workers.store.audit import ANY, decisions_of, sender_of
from capneg_workers.store.grants import Ledger, as_revocation, notices_of, revocations_of
from capneg_workers.store.registry import Registry
from capneg_workers.store.streams import StreamEntry, StreamReader

_PAGE: Final = 200
_MOST_LIVE: Final = 2000


class _Source(NamedTuple):
    """A stream of events. `field` names its position in a cursor."""

    field: str
    log: StreamReader
    subjects: list[str]
    read: Callable[[StreamEntry], Event | None]


@dataclass(frozen=True)
class EventFeed:
    ledger: Ledger
    registry: Registry

    async def follow(self, message: Follow) -> EventPage:
        epoch = (await self.registry.epochs()).current
        return replace(await self._follow(message), epoch=epoch)

    async def _follow(self, message: Follow) -> EventPage:
        if message.only == "live":
            return await self._live(message.agent)
        if message.after is None:
            # The same moment by this worker's clock, if earlier, as the agent's may be ahead.
            since = min(message.since, now_millis() - (message.sent - message.since))
            cursor = await self.cursor_at(since)
        else:
            cursor = Cursor.parse(message.after)
        return await self.page(cursor, message.agent, decisions=message.only is None)

    async def cursor_at(self, millis: int) -> Cursor:
        logs = (self.ledger.decisions, self.ledger.revocations, self.ledger.notices)
        decision, revocation, notice = [await log.last_before(millis / 1000) for log in logs]
        return Cursor(decision, revocation, notice, max(0, millis))

    async def page(self, cursor: Cursor, agent: str = ANY, *, decisions: bool = True) -> EventPage:
        """The events of one agent, or of all."""
        sources = self._sources(agent)[: None if decisions else -1]
        began, start = now_millis(), str(cursor)
        reads = [await _read(source, getattr(cursor, source.field)) for source in sources]
        # Past the end of a full page, the other streams could run ahead of what it left unread.
        full = [entries[-1].time for entries, last in reads if last is None]
        horizon = min(full, default=float("inf"))
        events = []
        streams = [
            [(e, s) for e in entries] for s, (entries, _) in zip(sources, reads, strict=True)
        ]
        for entry, source in merge(*streams[::-1], key=lambda pair: pair[0].time):
            if entry.time > horizon:
                break
            cursor = cursor._replace(**{source.field: entry.sequence}, time=int(entry.time * 1000))
            if event := source.read(entry):
                events.append(replace(event, cursor=str(cursor)))
        if not full:
            ends = {s.field: last or 0 for s, (_, last) in zip(sources, reads, strict=True)}
            cursor = cursor._replace(**ends, time=began)
        return EventPage(tuple(events), start, str(cursor), more=bool(full))

    def _sources(self, agent: str) -> list[_Source]:
        """Decisions are read last, so that a grant's revocation never comes before it."""
        pairs = dict.fromkeys([(agent, ANY), (ANY, agent)])

        def of_decision(entry: StreamEntry) -> Event | None:
            if (record := self.ledger.decoder.read(entry)) is None:
                return None
            is_told = record.grant_id or agent in (ANY, sender_of(record))
            return _decided(record, complete=agent == ANY) if is_told else None

        ledger = self.ledger
        return [
            _Source(
                "revocation",
                ledger.revocations,
                [revocations_of(*p) for p in pairs],
                _revoked,
            ),
            _Source("notice", ledger.notices, [notices_of(agent, ANY)], _changed),
            _Source("decision", ledger.decisions, [decisions_of(*p) for p in pairs], of_decision),
        ]

    async def _live(self, agent: str) -> EventPage:
        revoked, events = await self.ledger.revoked(agent), []
        async with aclosing(self.ledger.live_grants(agent)) as grants:
            async for _, record in grants:
                if record.id not in revoked:
                    events.append(_decided(record, complete=False))
                if len(events) == _MOST_LIVE:
                    break
        return EventPage(tuple(events), "", "", more=False)


async def _read(source: _Source, after: int) -> tuple[list[StreamEntry], int | None]:
    """The next entries, and the stream's end if they reach it."""
    last = await source.log.last_sequence()
    found: dict[int, StreamEntry] = {}
    for subject in source.subjects if after < last else ():
        entries = await source.log.first(_PAGE + 1, subject, after)
        found |= {entry.sequence: entry for entry in entries if entry.sequence <= last}
    return sorted(found.values())[:_PAGE], None if len(found) > _PAGE else last


def _decided(record: DecisionRecord, *, complete: bool) -> Event:
    findings = record.decision.findings if complete else record.disclosed
    errors = (f"{each.item}: {each.message}" for each in findings if each.severity == "error")
    return Event(
        type="rejected" if not record.grant_id else "renewed" if record.renews else "agreed",
        time=record.time / 1000,
        requester=record.requester,
        provider=record.provider,
        grant_id=record.id,
        expires_at=record.expires_at,
        reason=next(errors, "")[:300] or None,
        renews=record.renews,
        parent=record.ancestors[-1].grant_id if record.ancestors else None,
    )


def _revoked(entry: StreamEntry) -> Event:
    revocation = as_revocation(entry)
    return Event(
        type="revoked",
        time=revocation.time / 1000,
        requester=revocation.requester,
        provider=revocation.provider,
        grant_id=revocation.grant_id,
        expires_at=revocation.expires_at,
        cause=revocation.cause,
        reason=revocation.reason,
    )


def _changed(entry: StreamEntry) -> Event:
    """Only the notice's subject is read, so no notice can be unreadable."""
    *_, requester, provider = entry.subject.split(".")
    return Event(
        type="capabilities_changed", time=entry.time, requester=requester, provider=provider
    )
