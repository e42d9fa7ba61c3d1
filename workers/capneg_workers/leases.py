"""Use what was read from JetStream for one lease at most.

So whoever writes a change and then waits out a lease knows that no worker still acts on what it
replaced, and there is no notice that could be missed.
"""

import asyncio
import math
import random
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, Generic, NamedTuple, TypeVar

from capneg_schemas.errors import InvalidInput, Unavailable

LEASE_SECONDS: Final = 1.0
RECENT_SECONDS: Final = 0.2
"""The last part of a lease. It is left for what was worked out from the value."""

_USED_SECONDS: Final = LEASE_SECONDS - RECENT_SECONDS
_RENEWAL_POINT: Final = (0.8, 0.95)

T = TypeVar("T")


def is_recent(began: float) -> bool:
    """If so, all that `Leases` has given since that moment is still within its lease."""
    return time.monotonic() < began + RECENT_SECONDS


class _Reading(NamedTuple, Generic[T]):
    ends: float
    task: asyncio.Task[T]


@dataclass(slots=True)
class _Lease(Generic[T]):
    value: T
    ends: float
    renews: float


class Leases(Generic[T]):
    """Callers share one read of each key for a lease. An absence or a failure is not kept.

    A key in use is read again before its lease ends, so that a busy worker never waits for it.
    """

    def __init__(
        self, read: Callable[[str], Coroutine[Any, Any, T]], seconds: float = _USED_SECONDS
    ) -> None:
        self._read = read
        self._seconds = seconds
        self._leases: dict[str, _Lease[T]] = {}
        self._readings: dict[str, _Reading[T]] = {}

    async def get(self, key: str, *, fresh: bool = False) -> T:
        now, lease = time.monotonic(), self._leases.get(key)
        if lease and now < lease.ends and not fresh:
            if now >= lease.renews:
                lease.renews = math.inf
                self._start(key, now)
            return lease.value
        self._leases.pop(key, None)
        reading = self._readings.get(key)
        if reading is None or reading.ends <= now or fresh:
            reading = self._start(key, now)
        try:
            return await asyncio.shield(reading.task)
        except InvalidInput as error:
            # The fault is the broker's own, not that of the agent whose message led here.
            raise Unavailable(str(error), code="store_unavailable") from error

    def forget(self, key: str) -> None:
        """A read that is under way is not kept either."""
        self._leases.pop(key, None)
        self._readings.pop(key, None)

    def forget_all(self) -> None:
        self._leases.clear()
        self._readings.clear()

    def _start(self, key: str, now: float) -> _Reading[T]:
        reading = _Reading(now + self._seconds, asyncio.create_task(self._read(key)))
        reading.task.add_done_callback(partial(self._keep, key, reading))
        self._readings[key] = reading
        return reading

    def _keep(self, key: str, reading: _Reading[T], task: asyncio.Task[T]) -> None:
        has_failed = task.cancelled() or task.exception() is not None
        if self._readings.get(key) is not reading:
            return
        del self._readings[key]
        if has_failed:
            return
        if (value := task.result()) is None:
            self._leases.pop(key, None)
        else:
            early = self._seconds * (1 - random.uniform(*_RENEWAL_POINT))
            self._leases[key] = _Lease(value, reading.ends, reading.ends - early)
