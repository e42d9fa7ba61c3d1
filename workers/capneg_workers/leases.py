"""Use what was read from JetStream for one lease at most.

So whoever writes a change and then waits out a lease knows that no worker still acts on what it
replaced, and there is no notice that could be missed.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, Final, Generic, TypeVar

from capneg_schemas.errors import InvalidInput, Unavailable

LEASE_SECONDS: Final = 1.0

T = TypeVar("T")


class Leases(Generic[T]):
    """Callers share one read of each key for a lease. An absence or a failure is not kept."""

    def __init__(self, read: Callable[[str], Coroutine[Any, Any, T]]) -> None:
        self._read = read
        self._leases: dict[str, tuple[float, asyncio.Task[T]]] = {}

    async def get(self, key: str, *, fresh: bool = False) -> T:
        now = time.monotonic()
        lease = self._leases.get(key)
        if lease is None or lease[0] <= now or fresh:
            lease = self._leases[key] = now + LEASE_SECONDS, asyncio.create_task(self._read(key))
        found = None
        try:
            return (found := await asyncio.shield(lease[1]))
        except InvalidInput as error:
            # The fault is the broker's own, not that of the agent whose message led here.
            raise Unavailable(str(error), code="store_unavailable") from error
        finally:
            if found is None and self._leases.get(key) is lease:
                del self._leases[key]
