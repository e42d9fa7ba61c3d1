"""Fetch what strangers can make one need, without passing their load on."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from capneg._token_bucket import TokenBucket
from capneg_schemas.errors import Error

T = TypeVar("T")

_log = logging.getLogger("capneg")


class Latest(Generic[T]):
    """A value that is fetched on demand, at a bounded rate.

    Past the rate, callers wait for the next fetch and share it. So no number of them can overload
    the source, or use up another caller's chance of a fresh value.
    """

    def __init__(self, fetch: Callable[[], Awaitable[T]], rate: TokenBucket) -> None:
        self.value: T | None = None
        self.task: asyncio.Task[Error | None] | None = None
        self.failed_at = -math.inf
        self._fetch = fetch
        self._rate = rate
        self._fetched_at = -math.inf
        self._has_begun = True
        self._told: str | None = None

    @property
    def age(self) -> float:
        return time.monotonic() - self._fetched_at

    def within(self, seconds: float) -> T | None:
        return self.value if self.age <= seconds else None

    def begin(self) -> asyncio.Task[Error | None]:
        """The fetch that is under way, or a new one."""
        return self.task if self.task and not self.task.done() else self.anew()

    async def refresh(self) -> Error | None:
        """Wait for a fetch that begins from now on. Returns its failure."""
        return await asyncio.shield(self.anew())

    def anew(self) -> asyncio.Task[Error | None]:
        """A fetch that begins from now on."""
        if self._has_begun or self.task is None:
            self._has_begun, self.task = False, asyncio.create_task(self._run(self.task))
        return self.task

    async def _run(self, earlier: asyncio.Task[Error | None] | None) -> Error | None:
        if earlier and not earlier.done():
            await asyncio.gather(earlier, return_exceptions=True)
        await asyncio.sleep(self._rate.wait())
        self._rate.spend(1)
        self._has_begun, began = True, time.monotonic()
        try:
            self.value, self._fetched_at, self._told = await self._fetch(), began, None
        except Error as error:
            if str(error) != self._told:
                _log.warning("cannot fetch what tokens are checked against: %s", error)
            self._told, self.failed_at = str(error), time.monotonic()
            return error
        self.failed_at = -math.inf
        return None
