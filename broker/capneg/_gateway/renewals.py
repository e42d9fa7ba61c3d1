"""Which of a provider's grants renews which, as the broker's events tell.

A token does not say that it is a renewal, and a holder that waits on a stream sends no new one. So
the gateway follows its own events, and work goes on under a lease of any client's.
"""

import asyncio
import contextlib
from dataclasses import dataclass, field
from typing import Final, Self

from cachetools import TLRUCache

from capneg._client import Agent, earliest_time, load_agreement
from capneg._tasks import end
from capneg_schemas.decision import Agreement
from capneg_schemas.errors import Error
from capneg_schemas.instances import address_of
from capneg_schemas.wire import Event

_MOST_OF_ONE_HOLDER: Final = 10_000
_MOST_OVERLAPPING: Final = 32
_KNOWN_PAST_EXPIRY_SECONDS: Final = 120
_RETRY_SECONDS: Final = 0.5
_EVENT_SECONDS: Final = 5.0
"""An event comes at once, or with the next poll if its notification is lost."""


@dataclass(slots=True)
class KnownGrant:
    id: str
    expires_at: int
    epoch: int
    lease: str
    """The id of the first grant known of those that it renews, or else its own."""
    overlapping: dict[str, "KnownGrant"] = field(default_factory=dict)
    """The latest grants of its lease, oldest first. All grants of a lease share one dict."""
    agreed: Agreement | None = None
    is_loading: bool = False


class Renewals:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        # By holder's address, so that none can push out another's, or claim to renew it.
        self._grants: dict[str, TLRUCache[str, KnownGrant]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._news = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._since = earliest_time(self._agent)
        self._tasks |= set(map(asyncio.create_task, (self._follow(), self._forget())))
        return self

    async def __aexit__(self, *_: object) -> None:
        await end(*self._tasks)

    def note(self, holder: str, grant_id: str, expires_at: int, epoch: int) -> KnownGrant:
        """A grant that is presented, whose event may be yet to come."""
        if holder not in self._grants:
            self._grants[holder] = TLRUCache(
                _MOST_OF_ONE_HOLDER,
                ttu=lambda _id, grant, _now: grant.expires_at + _KNOWN_PAST_EXPIRY_SECONDS,
                timer=lambda: earliest_time(self._agent),
            )
        grants = self._grants[holder]
        if (grant := grants.get(grant_id)) is None:
            grant = grants[grant_id] = KnownGrant(grant_id, expires_at, epoch, "")
        return grant

    async def lease_of(self, grant: KnownGrant, issued_at: int) -> str:
        """The same for all grants of a lease. It waits for the grant's event, if any is due."""
        if issued_at >= int(self._since):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_EVENT_SECONDS):
                    while not grant.lease:
                        await self._news.wait()
        grant.lease = grant.lease or grant.id
        return grant.lease

    def agreement(self, grant: KnownGrant) -> Agreement | None:
        """None until it has been fetched, which the first call starts."""
        if grant.agreed is None and not grant.is_loading:
            grant.is_loading = True
            task = asyncio.create_task(self._load(grant))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return grant.agreed

    async def _load(self, grant: KnownGrant) -> None:
        try:
            grant.agreed = await load_agreement(self._agent, grant.id)
        except Error:
            await asyncio.sleep(_RETRY_SECONDS)
        grant.is_loading = False

    async def _follow(self) -> None:
        cursor = None
        while True:
            # A refusal by the broker must not end the watch for good.
            with contextlib.suppress(Error):
                async with contextlib.aclosing(self._agent.events(after=cursor)) as events:
                    async for event in events:
                        cursor = event.cursor
                        if event.provider == self._agent.name and event.grant_id:
                            self._hear(event.grant_id, event)
            await asyncio.sleep(_RETRY_SECONDS)

    def _hear(self, grant_id: str, event: Event) -> None:
        if event.type in ("agreed", "renewed"):
            holder = address_of(event.requester, event.instance)
            grant = self.note(holder, grant_id, event.expires_at or 0, event.epoch)
            # Another agent asked for one that has a parent, and has no say in this one's leases.
            renews = None if event.parent else event.renews
            earlier = self._grants[holder].get(renews or "")
            if earlier and earlier is not grant:
                earlier.lease = earlier.lease or earlier.id
                self._join(earlier, grant)
            grant.lease = grant.lease or (earlier.lease if earlier else renews or grant_id)
            self._news.set()
            self._news.clear()

    def _join(self, earlier: KnownGrant, renewal: KnownGrant) -> None:
        grants = renewal.overlapping = earlier.overlapping
        grants |= {earlier.id: earlier, renewal.id: renewal}
        now = earliest_time(self._agent)
        for place, grant in enumerate(reversed(list(grants.values()))):
            if place >= _MOST_OVERLAPPING or grant.expires_at <= now:
                del grants[grant.id]

    async def _forget(self) -> None:
        while True:
            await asyncio.sleep(_KNOWN_PAST_EXPIRY_SECONDS)
            self._grants = {holder: grants for holder, grants in self._grants.items() if grants}
