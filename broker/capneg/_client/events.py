"""An agent's events.

The broker records all but two kinds, which are made here: `expiring`, and `revoked` for a grant of
an earlier epoch, whose record the store may have lost.
"""

import asyncio
import logging
import random
import time
from collections.abc import AsyncGenerator, Iterator
from heapq import heappop, heappush
from typing import Any, Final

from cachetools import TLRUCache
from msgspec.structs import replace

from capneg._client.channel import Channel
from capneg._client.clock import Moment
from capneg._client.retry import DEFAULT_TIMEOUT, may_pass, with_retries
from capneg._tasks import pause
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.instances import address_of
from capneg_schemas.wire import CLOCK_SKEW_SECONDS, Cursor, Event, EventPage, Follow

_POLL_SECONDS: Final = (2.5, 3.5)
_WRONG_CLOCK_SECONDS: Final = 1
_LONGEST_NOTICE_SECONDS: Final = 60
_MOST_KNOWN: Final = 50_000
_KNOWN_PAST_EXPIRY_SECONDS: Final = 60

_log = logging.getLogger("capneg")


async def follow(channel: Channel, after: str | None, since: Moment) -> AsyncGenerator[Event, None]:
    """Yield the events after a cursor, or else since a moment, until the agent is closed."""
    with channel.notifications.watch("bell.decision", "bell.change") as wake:
        await channel.subscribe_to("bell.decision", "bell.change")
        live = await _next_page(channel, wake, since, only="live")
        start = Cursor.parse(after).time if after else since.earliest_millis()
        timers, known = _ExpiryTimers(channel.address, start), _KnownGrants(channel)
        for event in live.events if live else ():
            known.note(event)
            timers.note(event)
        while page := await _next_page(channel, wake, since, after=after, confirmations=True):
            # Read now, as the caller may take long. The broker has just accepted this clock, but it
            # may have been set since.
            latest = Cursor.parse(page.cursor).time / 1000 + CLOCK_SKEW_SECONDS
            now, position = min(time.time(), latest), page.start
            for event in page.events:
                for expiring in timers.due(event.time, position):
                    yield expiring
                if event.confirmation_id:
                    yield event
                elif known.note(event):
                    timers.note(event)
                    yield event
                position = event.cursor
            after = page.cursor
            if not page.more:
                for revoked in known.void(page, now):
                    timers.note(revoked)
                    yield revoked
                for expiring in timers.due(now, after):
                    yield expiring
                await pause(min(random.uniform(*_POLL_SECONDS), timers.next - time.time()), wake)


async def follow_changes(
    channel: Channel, since: Moment, *, after: str | None = None, decisions: bool = False
) -> AsyncGenerator[EventPage, None]:
    """Yield the pages, even empty ones, of revocations and changes of capabilities.

    With `decisions` they have those too, but no decision ends a wait for the next page.
    """
    only = None if decisions else "changes"
    with channel.notifications.watch("bell.change") as wake:
        await channel.subscribe_to("bell.change")
        while page := await _next_page(channel, wake, since, after=after, only=only):
            yield page
            after = page.cursor
            if not page.more:
                await pause(random.uniform(*_POLL_SECONDS), wake)


async def _next_page(
    channel: Channel, wake: asyncio.Event, since: Moment, **fields: Any
) -> EventPage | None:
    """Waits out any outage, and a wrong clock. Returns None once the channel is closed."""

    async def ask(seconds: float) -> EventPage:
        return await channel.ask(
            Follow, EventPage, seconds, since=since.earliest_millis(), **fields
        )

    has_warned = False
    while channel.is_open:
        try:
            return await with_retries(ask, DEFAULT_TIMEOUT)
        except Unavailable:
            continue
        except InvalidInput as error:
            if not channel.is_open:
                break
            if not may_pass(error):
                raise
            if not has_warned:
                _log.warning("%s's events are held up: %s", channel.name, error)
            has_warned = True
            await pause(_WRONG_CLOCK_SECONDS, wake)
    return None


class _KnownGrants:
    """The last word on each unexpired grant, so that each is said to be revoked once."""

    def __init__(self, channel: Channel) -> None:
        self._last: TLRUCache[str, Event] = TLRUCache(
            _MOST_KNOWN,
            ttu=lambda _id, event, _now: (event.expires_at or 0) + _KNOWN_PAST_EXPIRY_SECONDS,
            timer=channel.clock.earliest,
        )
        self._oldest_epoch = 0
        """No grant that still stands is of an earlier one."""

    def note(self, event: Event) -> bool:
        """False if it revokes a grant that is already said to be revoked."""
        if event.grant_id is None or event.expires_at is None:
            return True
        with self._last.timer:
            last = self._last.get(event.grant_id)
        if last and last.type == "revoked":
            return event.type != "revoked"
        self._last[event.grant_id] = event
        if event.type != "revoked":
            self._oldest_epoch = min(self._oldest_epoch, event.epoch)
        return True

    def void(self, page: EventPage, now: float) -> Iterator[Event]:
        """A `revoked` event for each live grant of an epoch before the page's."""
        if page.epoch <= self._oldest_epoch:
            return
        self._oldest_epoch = page.epoch
        with self._last.timer:
            standing = [each for each in self._last.values() if each.type != "revoked"]
        for grant in standing:
            if grant.epoch < page.epoch and now < (grant.expires_at or 0):
                revoked = Event(
                    type="revoked",
                    time=now,
                    requester=grant.requester,
                    provider=grant.provider,
                    grant_id=grant.grant_id,
                    expires_at=grant.expires_at,
                    cause="policy",
                    reason="the broker's store went back in time",
                    cursor=page.cursor,
                    instance=grant.instance,
                )
                self.note(revoked)
                yield revoked


class _ExpiryTimers:
    """Makes an `expiring` event for each grant of the holder, unless it is revoked or renewed."""

    def __init__(self, holder: str, since: int) -> None:
        self._holder = holder
        self._since = since
        self._grants: dict[str, Event] = {}
        self._times: list[tuple[int, str]] = []

    @property
    def next(self) -> float:
        return self._times[0][0] / 1000 if self._times else float("inf")

    def note(self, event: Event) -> None:
        self._grants.pop(event.renews or "", None)
        grant_id, expires_at = event.grant_id or "", event.expires_at
        is_own = address_of(event.requester, event.instance) == self._holder
        if event.type == "revoked":
            self._grants.pop(grant_id, None)
        elif expires_at and is_own and grant_id not in self._grants:
            due = int(
                1000 * (expires_at - min(_LONGEST_NOTICE_SECONDS, (expires_at - event.time) / 5))
            )
            if due > self._since:
                self._grants[grant_id] = event
                heappush(self._times, (due, grant_id))

    def due(self, until: float, position: str) -> Iterator[Event]:
        while self.next <= until:
            due, grant_id = heappop(self._times)
            if event := self._grants.pop(grant_id, None):
                # If another is due at the same time, stop 1 ms short, so that resuming finds it.
                shared = bool(self._times) and self._times[0][0] == due
                cursor = Cursor.parse(position)._replace(time=due - shared)
                yield replace(event, type="expiring", time=due / 1000, cursor=str(cursor))
