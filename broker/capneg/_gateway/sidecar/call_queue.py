"""The calls that wait for the program, and those that it is working on.

The program asks for a call when it is ready to run one, so a call that was cancelled or revoked
while it waited is never handed out. None is handed out twice.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any, Final

from capneg._client import caller
from capneg._gateway.sidecar.bodies import Json, Reply, Work, Yield
from capneg_schemas.errors import CallFailed, Denied, InvalidInput, Unavailable

ABSENT_SECONDS: Final = 30
"""How long after its last request a program that holds no call is taken to be gone."""
SILENT_SECONDS: Final = 300
"""How long the program may hold a call with no word about it."""


@dataclass
class _Call:
    work: Work
    streams: bool
    answer: Reply | Yield | None = None
    """What the program has posted and the caller's side has yet to pick up."""
    heard_at: float = field(default_factory=time.monotonic)


class CallQueue:
    """The serving code bounds how many calls are here, and ends each by its deadline."""

    def __init__(self, is_draining: Callable[[], bool]) -> None:
        self._is_draining = is_draining
        self._polls = 0
        self._heard_at = time.monotonic()
        self._waiting: dict[str, _Call] = {}
        self._taken: dict[str, _Call] = {}
        self._changed = asyncio.Event()

    def is_busy(self) -> bool:
        return bool(self._waiting or self._taken)

    def hear(self) -> None:
        self._heard_at = time.monotonic()

    def check_attended(self) -> None:
        """Raise `Unavailable`, with the code for which a caller tries the other replicas."""
        if self._is_draining():
            raise Unavailable("the provider's sidecar is stopping", code="closed")
        if self._is_absent():
            raise Unavailable("the provider's program is not taking calls", code="closed")

    async def run(self, tool: str, arguments: Json, *, streams: bool) -> AsyncGenerator[Any, None]:
        """Have the program do the running call. Yields its items, or else its one result."""
        whom, key = caller(), secrets.token_hex(16)
        call = self._waiting[key] = _Call(
            Work(key, tool, arguments, whom.address, whom.token), streams
        )
        try:
            self._announce()
            while True:
                while not await self._until(lambda: call.answer is not None, ABSENT_SECONDS / 10):
                    self._check_not_abandoned(call)
                answer, call.answer = call.answer, None
                if not isinstance(answer, Yield):
                    break
                self._announce()
                yield answer.item
                call.heard_at = time.monotonic()
        finally:
            self._waiting.pop(key, None)
            self._taken.pop(key, None)
            self._announce()
        if answer and answer.error is not None:
            raise CallFailed(answer.error)
        if answer and not streams:
            yield answer.result

    async def take(self, seconds: float) -> Work | None:
        self._polls += 1
        try:
            if not await self._until(lambda: bool(self._waiting), seconds):
                return None
        finally:
            self._polls -= 1
            self.hear()
        key = next(iter(self._waiting))
        call = self._taken[key] = self._waiting.pop(key)
        call.heard_at = time.monotonic()
        return call.work

    async def answer(self, answer: Reply | Yield) -> None:
        """It waits while an earlier item has not been sent on, which paces the program."""
        self.hear()
        call = self._find(answer.call)
        if isinstance(answer, Yield) and not call.streams:
            raise InvalidInput(f"{call.work.tool} does not stream: use v1/reply")
        may_have_result = isinstance(answer, Reply) and answer.error is None and not call.streams
        if isinstance(answer, Reply) and answer.result is not None and not may_have_result:
            raise InvalidInput("goes with neither an error nor a stream", field="result")
        await self._until(lambda: call.answer is None or answer.call not in self._taken)
        self._find(answer.call).answer = answer
        if isinstance(answer, Reply):
            del self._taken[answer.call]
        self._announce()

    async def has_ended(self, key: str, seconds: float) -> bool:
        self.hear()
        if call := self._taken.get(key):
            call.heard_at = time.monotonic() + seconds
        return await self._until(lambda: key not in self._taken, seconds)

    def _is_absent(self) -> bool:
        is_quiet = time.monotonic() > self._heard_at + ABSENT_SECONDS
        return is_quiet and not (self._polls or self._taken)

    def _check_not_abandoned(self, call: _Call) -> None:
        is_taken = call.work.id in self._taken
        if time.monotonic() > call.heard_at + SILENT_SECONDS if is_taken else self._is_absent():
            step = "answer" if is_taken else "take"
            raise CallFailed(f"the provider's program did not {step} the call", code="abandoned")

    def _find(self, key: str) -> _Call:
        if key not in self._taken:
            problem = "the call is over: it was answered, cancelled or revoked, or ran out of time"
            raise Denied(problem, code="call_ended")
        return self._taken[key]

    async def _until(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._changed.wait()
        return condition()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
