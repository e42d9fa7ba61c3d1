"""The calls that wait for the program, and those that it is working on.

The program asks for a call when it is ready to run one, so a call that was cancelled or revoked
while it waited is never handed out. None is handed out twice.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any

from capneg._client import caller
from capneg._gateway.sidecar.bodies import Json, Reply, Work, Yield
from capneg_schemas.errors import CallFailed, Denied, InvalidInput


@dataclass
class _Call:
    work: Work
    streams: bool
    answer: Reply | Yield | None = None
    """What the program has posted and the caller's side has yet to pick up."""


class CallQueue:
    """The serving code bounds how many calls are here, and ends each by its deadline."""

    def __init__(self) -> None:
        self._waiting: dict[str, _Call] = {}
        self._taken: dict[str, _Call] = {}
        self._changed = asyncio.Event()

    def is_busy(self) -> bool:
        return bool(self._waiting or self._taken)

    async def run(self, tool: str, arguments: Json, *, streams: bool) -> AsyncGenerator[Any, None]:
        """Have the program do the running call. Yields its items, or else its one result."""
        whom, key = caller(), secrets.token_hex(16)
        call = self._waiting[key] = _Call(
            Work(key, tool, arguments, whom.name, whom.token), streams
        )
        try:
            self._announce()
            while True:
                await self._until(lambda: call.answer is not None)
                answer, call.answer = call.answer, None
                if not isinstance(answer, Yield):
                    break
                self._announce()
                yield answer.item
        finally:
            self._waiting.pop(key, None)
            self._taken.pop(key, None)
            self._announce()
        if answer and answer.error is not None:
            raise CallFailed(answer.error)
        if answer and not streams:
            yield answer.result

    async def take(self, seconds: float) -> Work | None:
        await self._until(lambda: bool(self._waiting), seconds)
        if (key := next(iter(self._waiting), None)) is None:
            return None
        call = self._taken[key] = self._waiting.pop(key)
        return call.work

    async def answer(self, answer: Reply | Yield) -> None:
        """It waits while an earlier item has not been sent on, which paces the program."""
        call = self._find(answer.call)
        if isinstance(answer, Yield) and not call.streams:
            raise InvalidInput(f"{call.work.tool} does not stream: use v1/reply")
        has_result = isinstance(answer, Reply) and answer.result is not None
        if isinstance(answer, Reply) and has_result and (call.streams or answer.error is not None):
            raise InvalidInput("goes with neither an error nor a stream", field="result")
        await self._until(lambda: call.answer is None or answer.call not in self._taken)
        self._find(answer.call).answer = answer
        if isinstance(answer, Reply):
            del self._taken[answer.call]
        self._announce()

    async def has_ended(self, key: str, seconds: float) -> bool:
        await self._until(lambda: key not in self._taken, seconds)
        return key not in self._taken

    def _find(self, key: str) -> _Call:
        if key not in self._taken:
            problem = "the call is over: it was answered, cancelled or revoked, or ran out of time"
            raise Denied(problem, code="call_ended")
        return self._taken[key]

    async def _until(self, condition: Callable[[], bool], seconds: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._changed.wait()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
