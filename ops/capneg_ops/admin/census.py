"""Count each agent's live instances, and pace its new ones.

A process that has died cannot say so, and its grants may still be in use, so it keeps its place
until its credentials expire. New instances are therefore paced, to a rate at which those alone can
never take all the places. Controllers share both counts through the store, a second late.
"""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass, field
from typing import Final
from weakref import WeakValueDictionary

from cachetools import LRUCache

from capneg_schemas.errors import Unavailable
from capneg_schemas.instances import MAX_INSTANCES, Instance
from capneg_workers import INSTANCES, Store, StreamReader, instances_after, stream_of

_BURST: Final = 1000
_SECONDS_APART: Final = 1.0
"""Between an agent's new instances, once it has used up its burst."""
_LONGEST_WAIT: Final = 5
_STALE_SECONDS: Final = 1
_MOST_AGENTS: Final = 5000


@dataclass
class _Tally:
    live: dict[str, Instance] = field(default_factory=dict)
    refilled_at: float = 0
    """When the whole burst is free again, in Unix seconds."""
    epoch: int | None = None
    seen: int = 0
    read_at: float = -math.inf
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)

    def note(self, instance: Instance, *, is_new: bool) -> None:
        is_paced = is_new and not instance.only_provider and instance.is_live(time.time())
        if is_paced and instance.id not in self.live:
            self.refilled_at = max(self.refilled_at, instance.joined_at) + _SECONDS_APART
        self.live[instance.id] = instance


class Census:
    """It reads only what was written since its last look."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tallies: LRUCache[str, _Tally] = LRUCache(_MOST_AGENTS)
        self._queues: WeakValueDictionary[tuple[str, ...], asyncio.Lock] = WeakValueDictionary()

    async def live(self, agent: str) -> list[Instance]:
        return list((await self._tally(agent)).live.values())

    async def make_room(self, instance: Instance, *, is_new: bool) -> None:
        """Raises `Unavailable`. One that had lapsed is not paced, nor is one of a gateway's."""
        agent, tally = instance.agent, await self._tally(instance.agent)
        if is_new and not instance.only_provider:
            await self._take_turn(instance, tally)
        if instance.id not in tally.live and len(tally.live) >= MAX_INSTANCES:
            problem = (
                f"{agent} has {MAX_INSTANCES:,} instances, and can have no more until the "
                "credentials of one expire"
            )
            wait = min(each.expires_at for each in tally.live.values()) - time.time()
            raise Unavailable(problem, code="too_many_instances", retry_after=max(wait, 1))
        tally.note(instance, is_new=is_new)

    async def _take_turn(self, instance: Instance, tally: _Tally) -> None:
        """A subject has one place in its agent's queue, so a busy one cannot starve another."""
        own, shared = (
            self._queues.setdefault(key, asyncio.Lock())
            for key in ((instance.agent, instance.trust, instance.subject), (instance.agent,))
        )
        try:
            async with asyncio.timeout(_LONGEST_WAIT), own, shared:
                wait = tally.refilled_at - (_BURST - 1) * _SECONDS_APART - time.time()
                if wait > 0 and instance.id not in tally.live:
                    await asyncio.sleep(wait)
        except TimeoutError:
            problem = f"new instances of {instance.agent} join too often"
            raise Unavailable(problem, code="rate_limited") from None

    async def _tally(self, agent: str) -> _Tally:
        store, tally = self._store, self._tallies.setdefault(agent, _Tally())
        async with tally.reading:
            if time.monotonic() - tally.read_at < _STALE_SECONDS:
                return tally
            last = await StreamReader(store, stream_of(INSTANCES)).last_sequence()
            if store.epoch != tally.epoch or last < tally.seen:
                tally.epoch, tally.seen, tally.live, tally.refilled_at = store.epoch, 0, {}, 0
            async with contextlib.aclosing(instances_after(store, agent, tally.seen)) as written:
                async for instance, is_new in written:
                    tally.note(instance, is_new=is_new)
            now = time.time()
            tally.live = {id_: each for id_, each in tally.live.items() if each.is_live(now)}
            # Only places that are still held count against the burst.
            tally.refilled_at = min(tally.refilled_at, now + len(tally.live) * _SECONDS_APART)
            tally.seen, tally.read_at = last, time.monotonic()
        return tally
