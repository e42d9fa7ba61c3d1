"""A circuit breaker: fail fast while a server does not answer.

Only a timeout or a lost connection counts as a failure; an error that the server sends is an
answer. The breaker makes its own trial calls, so no agent waits for one, and it closes again
without any traffic.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from enum import IntEnum
from typing import Final

from capneg_schemas.errors import Unavailable

_FAILURES_TO_OPEN: Final = 3
_REST_SECONDS: Final = 0.2
_TRIAL_SECONDS: Final = 1.0

_log = logging.getLogger("capneg.worker")


class BreakerState(IntEnum):
    CLOSED = 0
    HALF_OPEN = 1
    OPEN = 2


class CircuitBreaker:
    def __init__(self, server: str, code: str, is_outage: Callable[[Exception], bool]) -> None:
        self.state = BreakerState.CLOSED
        self._server = server
        self._code = code
        self._is_outage = is_outage
        self._failures = 0
        self._first_failed = 0.0
        self._recoveries = 0
        self._opened = asyncio.Event()

    @property
    def failing_seconds(self) -> float:
        """Since the first of the calls that have failed in a row was made."""
        return time.monotonic() - self._first_failed if self._failures else 0

    def check(self) -> None:
        if self.state is not BreakerState.CLOSED:
            raise Unavailable(f"the broker cannot use {self._server}", code=self._code)

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Count how the call inside ends. Only `check` refuses calls."""
        began, called = self._recoveries, time.monotonic()
        try:
            yield
        except Exception as error:
            if not self._is_outage(error):
                self._failures = 0
            elif began == self._recoveries:
                # Otherwise the call belongs to an outage that is over.
                self.note_failure(time.monotonic() - called)
            raise
        self._failures = 0

    async def run(self, trial: Callable[[], Awaitable[object]]) -> None:
        """Close the breaker whenever it has opened and `trial` is answered."""
        while True:
            await self._opened.wait()
            _log.warning("%s does not answer, so its breaker is open", self._server)
            while self.state is BreakerState.OPEN:
                await asyncio.sleep(_REST_SECONDS)
                self.state = BreakerState.HALF_OPEN
                self.state = (
                    BreakerState.CLOSED if await self._is_answered(trial) else BreakerState.OPEN
                )
            self._opened.clear()
            self._failures, self._recoveries = 0, self._recoveries + 1
            _log.warning("%s answers again, so its breaker is closed", self._server)

    def note_failure(self, waited: float = 0) -> None:
        if not self._failures:
            self._first_failed = time.monotonic() - waited
        self._failures += 1
        if self._failures >= _FAILURES_TO_OPEN and self.state is BreakerState.CLOSED:
            self.state = BreakerState.OPEN
            self._opened.set()

    async def _is_answered(self, trial: Callable[[], Awaitable[object]]) -> bool:
        try:
            async with asyncio.timeout(_TRIAL_SECONDS):
                await trial()
        except Exception as error:  # noqa: BLE001 - whatever the server said, it did answer
            return not self._is_outage(error)
        return True
