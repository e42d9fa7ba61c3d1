"""No agent's documents and decisions may take more than a quarter of a worker, for long."""

import asyncio
import time
from collections.abc import Callable
from typing import Final, TypeVar

from capneg_schemas.errors import Unavailable

_ORDINARY_SECONDS: Final = 0.005
"""So much of each piece of work is free: the rate limits are for that."""
_SHARE: Final = 0.25
_AT_ONCE_SECONDS: Final = 10

T = TypeVar("T")


class Costs:
    def __init__(self) -> None:
        self._whole_at: dict[str, float] = {}

    def here(self, agent: str, work: Callable[[], T]) -> T:
        """Raises Unavailable if the agent has had its share."""
        if whole_at := self._whole_at.get(agent):
            wait = whole_at - time.monotonic() - _AT_ONCE_SECONDS / _SHARE
            if wait > 0:
                message = f"{agent} makes more costly requests than a worker has time for"
                raise Unavailable(message, code="rate_limited", retry_after=wait)
        began = time.thread_time()
        try:
            return work()
        finally:
            if (extra := time.thread_time() - began - _ORDINARY_SECONDS) > 0:
                owed_from = max(self._whole_at.get(agent, 0), time.monotonic())
                self._whole_at[agent] = owed_from + extra / _SHARE

    async def in_thread(self, agent: str, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(self.here, agent, work)
