"""Stop waiting for a server that does not answer, and find out when it does again.

Only silence counts: an error that the server sends is an answer. The trial call is the breaker's
own, so no agent waits for it, and the breaker closes without any traffic.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from enum import IntEnum
from typing import Final

from capneg_schemas.errors import Unavailable

_SILENCES: Final = 3
_REST_SECONDS: Final = 0.2
_TRIAL_SECONDS: Final = 1.0

_log = logging.getLogger("capneg.worker")


class State(IntEnum):
    CLOSED = 0
    HALF_OPEN = 1
    OPEN = 2


class Breaker:
    def __init__(self, server: str, code: str, is_silence: Callable[[Exception], bool]) -> None:
        self.state = State.CLOSED
        self._server = server
        self._code = code
        self._is_silence = is_silence
        self._silences = 0
        self._recoveries = 0
        self._opened = asyncio.Event()

    def check(self) -> None:
        if self.state is not State.CLOSED:
            raise Unavailable(f"the broker cannot use {self._server}", code=self._code)

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        began = self._recoveries
        try:
            yield
        except Exception as error:
            if not self._is_silence(error):
                self._silences = 0
            elif began == self._recoveries:
                # Otherwise the call belongs to an outage that is over.
                self.note_silence()
            raise
        self._silences = 0

    async def run(self, trial: Callable[[], Awaitable[object]]) -> None:
        """Close the breaker whenever it has opened and `trial` is answered."""
        while True:
            await self._opened.wait()
            _log.warning("%s does not answer, so its breaker is open", self._server)
            while self.state is State.OPEN:
                await asyncio.sleep(_REST_SECONDS)
                self.state = State.HALF_OPEN
                self.state = State.CLOSED if await self._is_answered(trial) else State.OPEN
            self._opened.clear()
            self._silences, self._recoveries = 0, self._recoveries + 1
            _log.warning("%s answers again, so its breaker is closed", self._server)

    def note_silence(self) -> None:
        self._silences += 1
        if self._silences >= _SILENCES and self.state is State.CLOSED:
            self.state = State.OPEN
            self._opened.set()

    async def _is_answered(self, trial: Callable[[], Awaitable[object]]) -> bool:
        try:
            async with asyncio.timeout(_TRIAL_SECONDS):
                await trial()
        except Exception as error:  # noqa: BLE001 - whatever the server said, it did answer
            return not self._is_silence(error)
        return True
