"""An agent's events, read from the streams of decisions, revocations, notices and confirmations.

A worker keeps nothing for a subscriber, whose cursor holds its position in each stream.
"""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from heapq import merge
from typing import Final, NamedTuple

from msgspec.structs import replace

from capneg._clock import now_millis
from capneg_schemas.encoding import decode_stored
from capneg_schemas.instances import address_of, split_address
from capneg_schemas.records import ConfirmationState, DecisionRecord, Notice
from capneg_schemas.wire import Cursor, Event, EventPage, EventType, Follow
from capneg_workers.store.confirmations import as_confirmation, confirmations_of
from capneg_workers.store.grants import Ledger, as_revocation, notices_of, revocations_of
from capneg_workers.store.layout import CONFIRMATIONS, NOTICES, REVOCATIONS
from capneg_workers.store.logs import Log
from capneg_workers.store.records import ANY, decisions_of, sender_of
from capneg_workers.store.registry import Member, Registry
from capneg_workers.store.standing import wakes_of
from capneg_workers.store.streams import EntryDecoder, StreamEntry

_PAGE: Final = 200
_MOST_LIVE: Final = 2000
_OF_CONFIRMATIONS: Final[dict[ConfirmationState, EventType]] = {
    "requested": "confirmation_requested",
    "confirmed": "confirmation_given",
    "refused": "confirmation_refused",
}


class _Source(NamedTuple):
    log: Log
    subjects: list[str]
    read: Callable[[StreamEntry], Awaitable[Event | None]]


class _Reader(NamedTuple):
    """An instance reads its agent's subjects, and is shown only a part of what is there."""

    sender: Member
    is_replica: bool

    def sees(self, event: Event) -> bool:
        sender = self.sender
        if sender.only_provider and not (
            event.provider == sender.only_provider and event.requester == sender.name
        ):
            return False
        if event.grant_id is None or event.type == "rejected" or event.requester != sender.name:
            return True
        is_holder = address_of(event.requester, event.instance) == sender.address
        # A gateway follows the renewals of the grants that it serves, its own agent's too.
        is_served = event.provider == sender.name and self.is_replica
        return is_holder or is_served


@dataclass(frozen=True)
class EventFeed:
    ledger: Ledger
    registry: Registry

    async def follow(self, message: Follow, sender: Member, *, is_replica: bool) -> EventPage:
        epoch = (await self.registry.epochs()).current
        return replace(await self._follow(message, _Reader(sender, is_replica)), epoch=epoch)

    async def cursor_at(self, millis: int, *, confirmations: bool = True) -> Cursor:
        logs = [source.log for source in await self._sources(ANY, confirmations)]
        places = [await log.last_before(millis / 1000) - log.origin for log in logs]
        return _cursor(places, max(0, millis), confirmations)

    async def page(
        self,
        cursor: Cursor,
        agent: str = ANY,
        *,
        decisions: bool = True,
        confirmations: bool = True,
        reader: _Reader | None = None,
    ) -> EventPage:
        """The events of one agent, or of all."""
        confirmations = confirmations and decisions
        if not confirmations:
            cursor = cursor._replace(confirmation=None)
        elif cursor.confirmation is None:
            place = await self.ledger.history.confirmations.last_before(cursor.time / 1000)
            cursor = cursor._replace(confirmation=place)
        sources = await self._sources(agent, confirmations, reader)
        began, start = now_millis(), str(cursor)
        places = await self._places(cursor, len(sources))
        sources = sources if decisions else sources[:2]
        pages = [
            await source.log.page(source.subjects, source.log.origin + after, _PAGE)
            for source, after in zip(sources, places, strict=False)
        ]
        # Past the end of a full page, the other streams could run ahead of what it left unread.
        horizon = min((page.horizon for page in pages if page.horizon), default=None)
        streams = [[(e, number) for e in page.entries] for number, page in enumerate(pages)]
        events, time = [], cursor.time
        for entry, number in merge(*streams[::-1], key=lambda pair: pair[0].time):
            if horizon and entry.time > horizon:
                break
            places[number], time = entry.sequence - sources[number].log.origin, _millis(entry.time)
            if reader and time < reader.sender.reused_at:
                continue
            event = await sources[number].read(entry)
            if event and (reader is None or reader.sees(event)):
                events.append(replace(event, cursor=str(_cursor(places, time, confirmations))))
        for number, page in enumerate(pages):
            origin = sources[number].log.origin
            if not page.entries or page.entries[-1].sequence == origin + places[number]:
                places[number] = page.end - origin
        end = _cursor(places, _millis(horizon) if horizon else began, confirmations)
        return EventPage(tuple(events), start, str(end), more=bool(horizon))

    async def _follow(self, message: Follow, reader: _Reader) -> EventPage:
        if message.only == "live":
            pair = (message.holder, message.agent) if message.holder else (message.address, ANY)
            return await self._live(*pair, reader)
        if message.after is None:
            # The same moment by this worker's clock, if earlier, as the agent's may be ahead.
            since = min(message.since, now_millis() - (message.sent - message.since))
            cursor = await self.cursor_at(since, confirmations=message.confirmations)
        else:
            cursor = Cursor.parse(message.after)
        return await self.page(
            cursor,
            message.agent,
            decisions=message.only is None,
            confirmations=message.confirmations,
            reader=reader,
        )

    async def _places(self, cursor: Cursor, count: int) -> list[int]:
        """In the order of `_sources`."""
        places = (_places_of(cursor) + [0] * count)[:count]
        # A store that has gone back in time uses the lost sequences again.
        if any(cursor.time <= epoch.began for epoch in (await self.registry.epochs()).epochs):
            then = await self.cursor_at(
                cursor.time + 1, confirmations=cursor.confirmation is not None
            )
            return [min(pair) for pair in zip(places, _places_of(then), strict=False)]
        return places

    async def _sources(
        self, agent: str, confirmations: bool, reader: _Reader | None = None
    ) -> list[_Source]:
        """Decisions are read last, so that a grant's revocation never comes before it."""
        history, pairs = self.ledger.history, dict.fromkeys([(agent, ANY), (ANY, agent)])

        async def of_decision(entry: StreamEntry) -> Event | None:
            if (record := await history.reader.read(entry)) is None:
                return None
            # A refusal is for whoever asked, even if that was for a delegate.
            asker = record.ancestors[-1] if record.ancestors and not record.skill else record
            is_asker = (
                asker.address == reader.sender.address if reader else agent == sender_of(record)
            )
            is_told = record.grant_id or agent == ANY or is_asker
            return _decided(record, complete=agent == ANY) if is_told else None

        asked = _Source(history.confirmations, [confirmations_of(*p) for p in pairs], _asked)
        notices = [notices_of(agent, ANY), *([wakes_of(agent)] if confirmations else [])]
        return [
            _Source(history.log(REVOCATIONS), [revocations_of(*p) for p in pairs], _revoked),
            _Source(history.log(NOTICES), notices, _noticed),
            *([asked] if confirmations else []),
            *(
                _Source(log, [decisions_of(*p, partition=number) for p in pairs], of_decision)
                for number, log in enumerate(await history.logs())
            ),
        ]

    async def _live(self, holder: str, provider: str, reader: _Reader) -> EventPage:
        agent, _ = split_address(holder)
        revoked, events = await self.ledger.revoked(agent, provider), []
        async with aclosing(self.ledger.live_grants(agent, provider)) as grants:
            async for _, record in grants:
                is_held = record.address == holder and record.id not in revoked
                if is_held and reader.sees(event := _decided(record, complete=False)):
                    events.append(event)
                if len(events) == _MOST_LIVE:
                    break
        return EventPage(tuple(events), "", "", more=False)


def _places_of(cursor: Cursor) -> list[int]:
    asked = [] if cursor.confirmation is None else [cursor.confirmation]
    return [cursor.revocation, cursor.notice, *asked, cursor.decision, *cursor.partitions]


def _cursor(places: list[int], time: int, confirmations: bool) -> Cursor:
    revocation, notice, *rest = places
    asked = rest.pop(0) if confirmations else None
    return Cursor(rest[0], revocation, notice, time, tuple(rest[1:]), asked)


def _millis(seconds: float) -> int:
    return int(seconds * 1000)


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
        epoch=record.digests.epoch,
        instance=record.instance,
    )


async def _revoked(entry: StreamEntry) -> Event:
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
        instance=revocation.instance,
    )


async def _asked(entry: StreamEntry) -> Event | None:
    """Agents are not told who answered."""
    record = EntryDecoder(as_confirmation, CONFIRMATIONS).read(entry)
    if record is None or not record.is_announced:
        return None
    return Event(
        type=_OF_CONFIRMATIONS[record.state],
        time=record.time / 1000,
        requester=record.holder,
        provider=record.provider,
        grant_id=record.grant_id,
        expires_at=record.expires_at,
        confirmation_id=record.id,
        tool=record.tool,
        instance=record.instance,
    )


async def _noticed(entry: StreamEntry) -> Event | None:
    """Of a change, only the subject is read, so that none can be unreadable."""
    *_, requester, provider = entry.subject.split(".")
    if entry.subject == wakes_of(provider):
        decoder = EntryDecoder(lambda each: decode_stored(each.data, Notice, "a notice"), NOTICES)
        if (notice := decoder.read(entry)) is None:
            return None
        return Event(type="wake", time=entry.time, requester=notice.requester, provider=provider)
    return Event(
        type="capabilities_changed", time=entry.time, requester=requester, provider=provider
    )
