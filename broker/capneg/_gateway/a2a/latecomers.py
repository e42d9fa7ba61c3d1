"""Wait for an agent's first reply even after its call has ended, as only that names the task."""

import asyncio
import contextlib
import logging
from typing import Final

from capneg._gateway.a2a.relay import Replies
from capneg._gateway.jsonrpc import Message
from capneg._tasks import end

SECONDS: Final = 900.0
MOST: Final = 256
MOST_OF_ONE_HOLDER: Final = 64

_log = logging.getLogger("capneg")


class Latecomers:
    def __init__(self) -> None:
        self._awaited: dict[asyncio.Task[Message], str] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def outlasting(self, holder: str, replies: Replies) -> Replies:
        """If cancelled ahead of the first reply, that one is still read, and goes to nobody."""
        first = asyncio.ensure_future(anext(replies))
        try:
            await asyncio.wait([first])
        except asyncio.CancelledError:
            holders = list(self._awaited.values())
            has_room = len(holders) < MOST and holders.count(holder) < MOST_OF_ONE_HOLDER
            if has_room:
                self._awaited[first] = holder
            task = asyncio.create_task(self._finish(holder, first, replies, SECONDS * has_room))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            raise
        async with contextlib.aclosing(replies):
            yield first.result()
            async for reply in replies:
                yield reply

    async def _finish(
        self, holder: str, first: asyncio.Task[Message], replies: Replies, seconds: float
    ) -> None:
        await asyncio.wait([first], timeout=seconds)
        if not first.done():
            _log.warning("gave up on the reply to %s: its task will be nobody's", holder)
        self._awaited.pop(first, None)
        await end(first)
        await replies.aclose()

    async def aclose(self) -> None:
        await end(*self._awaited)
        await asyncio.gather(*self._tasks, return_exceptions=True)
