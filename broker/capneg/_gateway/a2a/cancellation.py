"""Cancel a lease's running tasks when the provider or an operator revokes it.

A holder that gives up its own grant keeps its tasks: it can cancel them, and may come back for
them under another grant.
"""

import asyncio
import logging
from collections import defaultdict
from typing import Final, Self

from cachetools import FIFOCache

from capneg._gateway.a2a.results import Event as TaskEvent
from capneg._gateway.a2a.upstream import A2aUpstream
from capneg._gateway.gate import GrantPermit
from capneg._gateway.renewals import KnownGrant, Renewals
from capneg._tasks import end
from capneg_schemas.errors import Error
from capneg_schemas.wire import Event

_MOST_OF_ONE_HOLDER: Final = 10_000
_CAUSES: Final = ("provider", "operator")

_log = logging.getLogger("capneg")


class RunningTasks:
    """Those that a message began or continued here, and that were under way when last seen."""

    def __init__(self, renewals: Renewals, upstream: A2aUpstream) -> None:
        self._renewals = renewals
        self._upstream = upstream
        self._running: defaultdict[str, FIFOCache[str, KnownGrant]] = defaultdict(
            lambda: FIFOCache(_MOST_OF_ONE_HOLDER)
        )
        self._to_cancel: asyncio.Queue[str] = asyncio.Queue()

    async def __aenter__(self) -> Self:
        self._renewals.listeners.append(self._hear)
        self._cancelling = asyncio.create_task(self._cancel_each())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._renewals.listeners.remove(self._hear)
        await end(self._cancelling)

    def start(self, permit: GrantPermit, event: TaskEvent) -> None:
        """`event` is from the reply to a message."""
        running = self._running[permit.holder]
        if not (event.task and event.is_under_way) or permit.observe:
            return
        if permit.revoked_by in _CAUSES:
            self._to_cancel.put_nowait(event.task)
        else:
            running[event.task] = permit.presented

    def note(self, holder: str, event: TaskEvent) -> None:
        if event.task and event.status and not event.is_under_way:
            self._running[holder].pop(event.task, None)

    def _hear(self, event: Event) -> None:
        running = self._running.get(event.requester)
        if not (running and event.grant_id and event.cause in _CAUSES):
            return
        stated = event.requester, event.grant_id, event.expires_at or 0, event.epoch
        lease = _lease_of(self._renewals.note(*stated))
        for task in [task for task, grant in running.items() if _lease_of(grant) == lease]:
            del running[task]
            self._to_cancel.put_nowait(task)

    async def _cancel_each(self) -> None:
        while True:
            task = await self._to_cancel.get()
            try:
                await self._upstream.ask_about(task, "cancel")
            except Error as error:
                _log.warning("task %r may outlast its revoked grant: %s", task[:200], error)


def _lease_of(grant: KnownGrant) -> str:
    return grant.lease or grant.id
