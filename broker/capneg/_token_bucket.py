"""A rate limit within one process."""

import time


class TokenBucket:
    """It starts with `burst` tokens, and refills to that at `per_second`."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second = per_second
        self._burst = burst
        self._full_at = 0.0

    def wait(self, tokens: float = 1) -> float:
        """The seconds until it holds that many. With 0, until it is out of debt."""
        missing = max(0, self._full_at - time.monotonic()) * self._per_second
        return max(0, missing + tokens - self._burst) / self._per_second

    def take(self, tokens: float = 1) -> bool:
        """Spend them if it holds that many."""
        if self.wait(tokens):
            return False
        self.spend(tokens)
        return True

    def spend(self, tokens: float) -> None:
        """Even into debt, for work whose cost is known only afterwards. Below 0, it refunds."""
        self._full_at = max(self._full_at, time.monotonic()) + tokens / self._per_second
