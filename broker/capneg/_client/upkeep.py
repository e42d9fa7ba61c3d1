"""Work that goes on while the program blocks its event loop: heartbeats, revocations, call records.

It runs on one thread for the process, over a second connection for each agent. That is opened when
the work first needs it, and closed when the last of it ends. The agent's own connection stays on
the program's loop, so that a call crosses no thread.
"""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Final, TypeVar
from weakref import WeakKeyDictionary

from capneg._client.channel import Channel
from capneg._tasks import end
from capneg._threads import await_on, background_loop

_LOOK_SECONDS: Final = 1

T = TypeVar("T")

_log = logging.getLogger("capneg")


def upkeep_loop() -> asyncio.AbstractEventLoop:
    return background_loop("upkeep")


class Upkeep:
    """An agent's second connection. Only work that it runs may use `channel` and `connect`."""

    def __init__(self, own: Channel) -> None:
        self.channel = own.unopened_copy()
        self.channel.clock = own.clock
        self.pid = os.getpid()
        self._lock = asyncio.Lock()
        self._users = 0

    async def connect(self) -> Channel:
        async with self._lock:
            if not self.channel.is_open:
                await self.channel.open()
        return self.channel

    async def run(self, work: Callable[[Channel], Coroutine[Any, Any, T]]) -> T:
        """Do one thing over the connection, from any event loop."""

        async def connected() -> T:
            async with self.in_use():
                return await work(await self.connect())

        return await await_on(upkeep_loop(), connected())

    @contextlib.asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                async with self._lock:
                    if not self._users:
                        await self.channel.close()


_upkeeps: Final[WeakKeyDictionary[Channel, Upkeep]] = WeakKeyDictionary()


def upkeep_of(own: Channel) -> Upkeep:
    """Call it on the agent's own loop."""
    if own not in _upkeeps or _upkeeps[own].pid != os.getpid():
        _upkeeps[own] = Upkeep(own)
    return _upkeeps[own]


class Job:
    """Runs from now on, until it is stopped or the event loop that started it is closed."""

    def __init__(self, own: Channel, work: Callable[[Upkeep], Coroutine[Any, Any, None]]) -> None:
        self._wake = asyncio.Event()
        # Not from a task: the program may block before its loop has run one.
        supervising = self._supervise(upkeep_of(own), work, asyncio.get_running_loop())
        self._ended = asyncio.run_coroutine_threadsafe(supervising, upkeep_loop())

    async def stop(self) -> None:
        """From any event loop. Once it returns, the work sends nothing more."""
        if sys.is_finalizing():  # Its thread has been stopped.
            return
        upkeep_loop().call_soon_threadsafe(self._wake.set)
        await asyncio.shield(asyncio.wrap_future(self._ended))

    async def _supervise(
        self,
        upkeep: Upkeep,
        work: Callable[[Upkeep], Coroutine[Any, Any, None]],
        owner: asyncio.AbstractEventLoop,
    ) -> None:
        async with upkeep.in_use():
            task = asyncio.create_task(work(upkeep))
            await asyncio.sleep(0)  # Work that is cancelled before it has begun skips its clean-up.
            while not (self._wake.is_set() or owner.is_closed() or task.done()):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), _LOOK_SECONDS)
            if task.done():
                _log.error("%s's upkeep failed", upkeep.channel.name, exc_info=task.exception())
            await end(task)


async def stop(*jobs: Job | None) -> None:
    await asyncio.gather(*(job.stop() for job in jobs if job))
