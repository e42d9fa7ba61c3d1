"""How many of a lane's slots one agent may hold.

Each message in hand lengthens a pass of the event loop, and a negotiation takes about ten passes.
So while others ask, a heavy agent gets only as many slots as keep the passes short. That is a few
where the CPU is the limit, and many where the servers are far away.
"""

import time
from typing import Final

_SHORT_PASS_SECONDS: Final = 0.0008
_COMPANY_SECONDS: Final = 1.0


class Shares:
    def __init__(self, slots: int) -> None:
        # A quarter is kept from any one agent, whose requests may all be slow.
        self._most = slots - slots // 4
        self._light = max(1, slots // 8)
        self._paced = 1.0
        self._newcomers = [("", -_COMPANY_SECONDS)] * 2

    def note_newcomer(self, agent: str) -> None:
        """It had nothing else in the lane."""
        if agent != self._newcomers[1][0]:
            self._newcomers[0] = self._newcomers[1]
        self._newcomers[1] = agent, time.monotonic()

    def note_pass(self, seconds: float) -> None:
        if seconds > _SHORT_PASS_SECONDS:
            self._paced = max(1, self._paced * 0.9)
        else:
            self._paced = min(self._most, self._paced + 0.05)

    def allow(self, agent: str, held: int, wanted: int) -> bool:
        """Whether it may have one more. `wanted` counts all its messages, queued ones too."""
        if held >= self._most:
            return False
        if wanted <= self._light or held + 1 <= self._paced:
            return True
        _, seen = self._newcomers[agent != self._newcomers[1][0]]
        return time.monotonic() >= seen + _COMPANY_SECONDS
