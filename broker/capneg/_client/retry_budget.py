"""How fast all of one agent's calls together may send again."""

import asyncio
import random
import time
from typing import Final

_AT_ONCE: Final = 100
_SECONDS_EACH: Final = 0.05
_LOOK_AGAIN_SECONDS: Final = (0.05, 0.5)


class RetryBudget:
    def __init__(self) -> None:
        self._whole_at = 0.0

    async def take(self, within: float) -> bool:
        """Wait for a turn, or return False if none comes in so many seconds.

        No turn is booked ahead, as the answers to calls under way will add more.
        """
        end = time.monotonic() + within
        while not self.take_now():
            if (left := end - time.monotonic()) <= 0:
                return False
            await asyncio.sleep(min(random.uniform(*_LOOK_AGAIN_SECONDS), left))
        return True

    def take_now(self) -> bool:
        now = time.monotonic()
        owed = max(0, self._whole_at - now) + _SECONDS_EACH
        if owed > _AT_ONCE * _SECONDS_EACH:
            return False
        self._whole_at = now + owed
        return True

    def earn(self, turns: int = 1) -> None:
        """An answer shows that the broker has room."""
        self._whole_at -= turns * _SECONDS_EACH
