"""Share entries of work among a provider's replicas, through the broker.

Most are written a moment later, and only as they then are. So no reply waits for that, and a task
that has ended by then costs the broker nothing.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Final, Self

from capneg._client import Agent, ask_broker
from capneg._gateway.advertiser import keep_trying
from capneg._tasks import end
from capneg_schemas import wire
from capneg_schemas.errors import Error
from capneg_schemas.wire import Terms, Work

Entry = Terms | Work | None
"""None for work that has ended."""

SAVE_AFTER_SECONDS: Final = 1.0
_SYNC_SECONDS: Final = 3.0
_CLOSING_SECONDS: Final = 3.0
_SAVES_AT_ONCE: Final = 8

_log = logging.getLogger("capneg")


class SharedWork:
    """`learn` is told of each entry that any replica has saved, unless a later one waits here."""

    def __init__(self, agent: Agent, learn: Callable[[str, Entry], None]) -> None:
        self._agent = agent
        self._learn = learn
        self._position = {"after": 0, "epoch": 0}
        self._syncing = asyncio.Lock()
        self._unsaved: dict[str, dict[str, Entry]] = {}
        """By holder, so that one that is past its quota holds up no other."""
        self._new: set[str] = set()
        """The keys of those of them that the broker has never been sent."""
        self._savers: set[asyncio.Task[None]] = set()
        self._closing = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._following = asyncio.create_task(self._keep_in_sync())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closing.set()
        try:
            if self._savers:
                await asyncio.wait(self._savers, timeout=_CLOSING_SECONDS)
        finally:
            await end(self._following, *self._savers)

    async def save(self, holder: str, key: str, entry: Entry) -> None:
        unsaved = self._unsaved.get(holder, {})
        if key in unsaved:
            unsaved[key] = entry
        self._new.discard(key)
        await ask_broker(self._agent, wire.SaveWork, wire.Done, key=key, entry=entry)
        if key in unsaved and unsaved[key] is entry:
            del unsaved[key]

    async def flush(self, holder: str, key: str) -> None:
        """Save it now, if it is waiting."""
        if key in (unsaved := self._unsaved.get(holder, {})):
            await self.save(holder, key, unsaved[key])

    def drop(self, holder: str, key: str) -> None:
        """Do not save it, if it is waiting."""
        self._new.discard(key)
        self._unsaved.get(holder, {}).pop(key, None)

    def save_soon(self, holder: str, key: str, entry: Entry, *, is_new: bool = False) -> None:
        if holder not in self._unsaved:
            self._unsaved[holder] = {}
            self._savers.add(saver := asyncio.create_task(self._save_each(holder)))
            saver.add_done_callback(self._savers.discard)
        unsaved = self._unsaved[holder]
        if is_new and key not in unsaved:
            self._new.add(key)
        unsaved[key] = entry
        if entry is None and key in self._new:
            self.drop(holder, key)

    async def _save_each(self, holder: str) -> None:
        unsaved, turns = self._unsaved[holder], asyncio.Semaphore(_SAVES_AT_ONCE)

        async def save_in_turn(key: str) -> None:
            async with turns:
                await keep_trying(lambda: self._flush_if_it_fits(holder, key), Error)

        while unsaved:
            # Taken first, so that each has waited the whole time.
            due = list(unsaved)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), SAVE_AFTER_SECONDS)
            await asyncio.gather(*map(save_in_turn, due))
        del self._unsaved[holder]

    async def _flush_if_it_fits(self, holder: str, key: str) -> None:
        try:
            await self.flush(holder, key)
        except Error as error:
            if error.code != "too_large":
                raise
            _log.warning("no other replica can end some work of %s: %s", holder, error)
            self.drop(holder, key)

    async def sync(self) -> None:
        async with self._syncing:
            has_more = True
            while has_more:
                page = await ask_broker(self._agent, wire.ListWork, wire.WorkPage, **self._position)
                waiting = {key for unsaved in self._unsaved.values() for key in unsaved}
                for key, entry in page.entries.items():
                    if key not in waiting:
                        self._learn(key, entry)
                self._position, has_more = {"after": page.after, "epoch": page.epoch}, page.more

    async def _keep_in_sync(self) -> None:
        while True:
            # The guard tells of a broker that is away.
            with contextlib.suppress(Error):
                await self.sync()
            await asyncio.sleep(_SYNC_SECONDS)
