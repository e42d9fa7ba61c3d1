"""How fast all of one agent's calls together may retry after the broker has told them to wait."""

import time
from typing import Final

_AT_ONCE: Final = 100
_SECONDS_EACH: Final = 0.05


class RetryBudget:
    def __init__(self) -> None:
        self._whole_at = 0.0

    def reserve(self, earliest: float, latest: float) -> float | None:
        """The seconds to wait for a turn, or None if there is none between the two."""
        now = time.monotonic()
        owed = max(0, self._whole_at - now) + _SECONDS_EACH
        wait = max(earliest, owed - _AT_ONCE * _SECONDS_EACH)
        if wait > latest:
            return None
        self._whole_at = now + owed
        return wait

    def earn(self) -> None:
        """An answer shows that the broker has room."""
        self._whole_at -= _SECONDS_EACH
