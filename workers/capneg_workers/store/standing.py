"""The offers that providers leave for while they are away, and the events that wake them.

A standing offer is part of its provider's roster in JetStream, and only the provider's own signed
messages write one. Redis holds just the index for `find`, which is rebuilt from the rosters.
"""

import asyncio
import contextlib
from typing import Final

from cachetools import LRUCache

from capneg._clock import now_millis
from capneg_schemas.encoding import encode
from capneg_schemas.records import Notice, Roster, StandingOffer
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import NOTICE_SUBJECT, ROSTERS
from capneg_workers.store.offers import NoOffer, Offers
from capneg_workers.store.presence import REFRESH_SECONDS, DiscoveryIndex
from capneg_workers.store.redis import KEY_PREFIX, RedisStore
from capneg_workers.store.registry import Registry
from capneg_workers.store.streams import latest_values

_WAKE_MILLIS: Final = 10_000
"""A provider gets at most one event in each such period of its absence."""
_MOST_REMEMBERED: Final = 4096


def wakes_of(provider: str) -> str:
    """One token longer than the subject of any pair's notices."""
    return f"{NOTICE_SUBJECT}.wake.to.{provider}"


class WakeEvents:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._last: LRUCache[str, str] = LRUCache(_MOST_REMEMBERED)

    async def add(self, requester: str, provider: str, offer: StandingOffer) -> bool:
        """False if this period has its event already, from any worker."""
        period = f"wake.{provider}.{offer.since}.{(now_millis() - offer.since) // _WAKE_MILLIS}"
        if self._last.get(provider) == period:
            return False
        notice = encode(Notice(requester, provider))
        stored = await self._store.append(wakes_of(provider), notice, period)
        self._last[provider] = period
        return not stored.duplicate


class StandingIndex:
    """Keeps in the discovery index the providers that send no heartbeats to do so."""

    def __init__(
        self,
        store: Store,
        redis: RedisStore,
        registry: Registry,
        offers: Offers,
        index: DiscoveryIndex,
    ) -> None:
        self._store = store
        self._redis = redis
        self._registry = registry
        self._offers = offers
        self._index = index
        self._turn = asyncio.Lock()

    async def refresh(self) -> None:
        """Index them again if that is due, or if Redis has lost the index."""
        policy, epochs = await self._registry.policy(), await self._registry.epochs()
        key = f"{KEY_PREFIX}:standing-indexed:{policy.digest[-16:]}:{epochs.current}"
        async with self._turn:
            if await self._redis.call("EXISTS", key):
                return
            for roster in (await latest_values(self._store, ROSTERS, Roster)).values():
                if standing := roster.standing_at(now_millis()):
                    with contextlib.suppress(NoOffer):
                        offer = await self._offers.offer(standing.offered, policy)
                        await self._index.add(offer.descriptor)
            await self._redis.call("SET", key, 1, "EX", REFRESH_SECONDS)
