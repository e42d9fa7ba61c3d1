"""An agent's events. The broker records all but `expiring`, which is timed here."""

import random
import time
from collections.abc import AsyncGenerator, Iterator
from heapq import heappop, heappush
from typing import Any, Final

from msgspec.structs import replace

from capneg._client.channel import Channel
from capneg._client.retry import DEFAULT_TIMEOUT, with_retries
from capneg._tasks import pause
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_schemas.wire import Cursor, Event, EventPage, Follow

_POLL_SECONDS: Final = (2.5, 3.5)
_LONGEST_NOTICE_SECONDS: Final = 60


async def follow(channel: Channel, after: str | None, since: int) -> AsyncGenerator[Event, None]:
    """Yield the events after a cursor, or else since a time, until the agent is closed."""
    timers = _ExpiryTimers(channel.name, Cursor.parse(after).time if after else since)
    with channel.notifications.watch("bell.decision", "bell.change") as wake:
        await channel.subscribe_to("bell.decision", "bell.change")
        live = await _next_page(channel, only="live")
        for event in live.events if live else ():
            timers.note(event)
        while page := await _next_page(channel, after=after, since=since):
            position = page.start
            for event in page.events:
                for expiring in timers.due(event.time, position):
                    yield expiring
                timers.note(event)
                yield event
                position = event.cursor
            after = page.cursor
            if not page.more:
                for expiring in timers.due(time.time(), after):
                    yield expiring
                await pause(min(random.uniform(*_POLL_SECONDS), timers.next - time.time()), wake)


async def follow_changes(channel: Channel, since: int) -> AsyncGenerator[Event, None]:
    """Like `follow`, with only revocations and changes of capabilities."""
    with channel.notifications.watch("bell.change") as wake:
        await channel.subscribe_to("bell.change")
        after = None
        while page := await _next_page(channel, after=after, since=since, only="changes"):
            for event in page.events:
                yield event
            after = page.cursor
            if not page.more:
                await pause(random.uniform(*_POLL_SECONDS), wake)


async def _next_page(channel: Channel, **fields: Any) -> EventPage | None:
    """Waits out any outage. Returns None once the channel is closed."""
    while channel.is_open:
        try:
            return await with_retries(
                lambda seconds: channel.ask(Follow, EventPage, seconds, **fields), DEFAULT_TIMEOUT
            )
        except Unavailable:
            continue
        except InvalidInput:
            if channel.is_open:
                raise
    return None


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
        if event.type == "revoked":
            self._grants.pop(grant_id, None)
        elif expires_at and event.requester == self._holder and grant_id not in self._grants:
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
