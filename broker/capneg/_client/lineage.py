"""A lease that was forked is still one lease, whose grants several processes renew.

Each process learns of the others' grants from the `renews` of the agent's events, so an order that
revokes any of them ends the lease everywhere, even if the process that got that grant is gone.
That means reading all of the agent's decisions, which a lease that was never forked is spared.
"""

import contextlib
from typing import Final

from capneg._client.channel import Channel
from capneg._client.clock import Moment
from capneg._client.events import follow_changes
from capneg_schemas.errors import Denied
from capneg_schemas.instances import address_of
from capneg_schemas.records import ORDERED
from capneg_schemas.wire import Event

_MOST_KNOWN: Final = 20_000


class Lineage:
    """A child goes on from its copy of the parent's, so this has no lock, task or connection."""

    def __init__(self, provider: str, grants: dict[str, int], since: float) -> None:
        """`grants` has the expiry of each by its id, oldest first. Others came after `since`."""
        self._provider = provider
        self._grants = grants
        self._orders: dict[str, Event] = {}
        """One can come ahead of its grant, as they are stored apart."""
        self._since = Moment()
        self._since.wall = min(self._since.wall, since)
        self._cursor: str | None = None

    @property
    def latest(self) -> str:
        return next(reversed(self._grants))

    def standing_at(self, now: float) -> list[str]:
        return [key for key, end in self._grants.items() if now < end and key not in self._orders]

    async def follow(self, channel: Channel, *, stop_at_present: bool = False) -> None:
        """Raises `Denied` at an order. If it is cancelled, the next call goes on from there."""
        following = follow_changes(channel, self._since, after=self._cursor, decisions=True)
        async with contextlib.aclosing(following) as pages:
            async for page in pages:
                for event in page.events:
                    holder = address_of(event.requester, event.instance)
                    if (holder, event.provider) == (channel.address, self._provider):
                        self.note(event)
                for grant_id, order in self._orders.items():
                    if grant_id in self._grants:
                        raise Denied(f"the grant is revoked: {order.reason}", code="revoked")
                self._cursor = page.cursor
                self._forget()
                if stop_at_present and not page.more:
                    return

    def note(self, event: Event) -> None:
        if not event.grant_id:
            return
        if event.cause in ORDERED:
            self._orders[event.grant_id] = event
        # Another agent asked for a grant that has a parent, and has no say in this one's leases.
        elif event.type == "renewed" and event.renews in self._grants and not event.parent:
            self._grants[event.grant_id] = event.expires_at or 0

    def _forget(self) -> None:
        for known in (self._grants, self._orders):
            while len(known) > _MOST_KNOWN:
                del known[next(iter(known))]
