"""Negotiations that start in one pass of the event loop share a message, and so its signatures.

A bundle only saves work. Whatever it does not settle is sent again alone.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Final

from msgspec import Raw

from capneg._tasks import end
from capneg_schemas.errors import Error, InvalidInput, Unavailable
from capneg_schemas.messages import MAX_BUNDLED, Negotiate
from capneg_schemas.replies import Bundled, Reply
from capneg_schemas.signing import encode_quickly

LARGEST_REQUEST: Final = 2 << 10

_PAUSE_SECONDS: Final = 60

_Member = tuple[Negotiate, asyncio.Future[Reply | Unavailable | None]]


class Bundler:
    def __init__(self, ask: Callable[[tuple[Raw, ...], float], Awaitable[Bundled]]) -> None:
        self._ask = ask
        self._gathering: dict[float, list[_Member]] = {}
        self._sending: set[asyncio.Task[None]] = set()
        self._paused_until = 0.0

    async def ask(self, message: Negotiate, timeout: float) -> Reply | None:
        """None if the message has to go alone. Raises Unavailable."""
        if time.monotonic() < self._paused_until:
            return None
        loop, members = asyncio.get_running_loop(), self._gathering.get(timeout)
        if members is None or len(members) == MAX_BUNDLED:
            members = self._gathering[timeout] = []
            task = loop.create_task(self._send(members, timeout))
            self._sending.add(task)
            task.add_done_callback(lambda _: self._settle(task, members, timeout))
        members.append((message, loop.create_future()))
        if isinstance(outcome := await members[-1][1], Unavailable):
            raise type(outcome)(str(outcome), code=outcome.code, retry_after=outcome.retry_after)
        return outcome

    async def stop(self) -> None:
        await end(*self._sending)

    async def _send(self, members: list[_Member], timeout: float) -> None:
        self._close(members, timeout)
        members = [member for member in members if not member[1].done()]
        if len(members) < 2:
            return
        outcomes: list[Reply | Unavailable | None] = []
        try:
            bodies = tuple([Raw(encode_quickly(message)) for message, _ in members])
            outcomes += (await self._ask(bodies, timeout)).replies
        except Unavailable as error:
            outcomes += [error] * len(members)
        except Error as error:
            # A broker of an earlier release knows no bundles.
            if isinstance(error, InvalidInput) and error.code == "malformed":
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
        for (_, answer), outcome in zip(members, outcomes, strict=False):
            if not answer.done():
                answer.set_result(outcome)

    def _settle(self, task: asyncio.Task[None], members: list[_Member], timeout: float) -> None:
        self._sending.discard(task)
        self._close(members, timeout)
        for _, answer in members:
            if not answer.done():
                answer.set_result(None)

    def _close(self, members: list[_Member], timeout: float) -> None:
        if self._gathering.get(timeout) is members:
            del self._gathering[timeout]
