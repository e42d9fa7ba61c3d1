"""Let one of several processes do a job, and another take over when it stops.

A claim only saves work. For a moment two processes may both think that they hold it, so the job
must be safe to do twice.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Coroutine
from typing import Any, Final

from capneg._tasks import end
from capneg_schemas.encoding import Stored
from capneg_schemas.errors import InvalidInput, Unavailable
from capneg_workers.store.jetstream import Store
from capneg_workers.store.layout import STATUS

RENEW_SECONDS: Final = 2
_LAPSE_SECONDS: Final = 5


class _Holder(Stored, frozen=True):
    name: str = ""


class JobClaim:
    def __init__(self, store: Store, job: str) -> None:
        self._store = store
        self._key = f"claim.{job}"
        self._me = _Holder(secrets.token_hex(8))
        self._seen = 0, 0.0
        """The last revision that was read, and since when: no two clocks are compared."""

    async def run(self, job: Callable[[], Coroutine[Any, Any, None]]) -> bool:
        """Do the job. False if another process is doing it, or takes over, which cancels it."""
        if not await self._take():
            return False
        task = asyncio.create_task(job())
        try:
            while not (await asyncio.wait([task], timeout=RENEW_SECONDS))[0]:
                if not await self._take():
                    return False
        finally:
            await end(task)
        with contextlib.suppress(Unavailable):
            holder, revision = await self._read()
            if holder == self._me:
                await self._store.swap(STATUS, self._key, _Holder(), revision)
        task.result()
        return True

    async def _take(self) -> bool:
        """True if JetStream fails, too: the job may be what frees its disk."""
        with contextlib.suppress(Unavailable):
            holder, revision = await self._read()
            if revision != self._seen[0]:
                self._seen = revision, time.monotonic()
            has_lapsed = time.monotonic() - self._seen[1] > _LAPSE_SECONDS
            is_free = holder in (None, _Holder(), self._me) or has_lapsed
            return is_free and await self._store.swap(STATUS, self._key, self._me, revision)
        return True

    async def _read(self) -> tuple[_Holder | None, int]:
        with contextlib.suppress(InvalidInput):
            return await self._store.load(STATUS, self._key, _Holder)
        await self._store.put(STATUS, self._key, _Holder())
        return None, 0
