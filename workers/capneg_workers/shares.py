"""How many of a lane's slots one agent may hold.

Each message in hand lengthens a pass of the event loop, and a negotiation takes about ten passes.
So while others ask, a heavy agent gets only as many slots as keep the passes short. That is a few
where the CPU is the limit, and many where the servers are far away. Up to half of the time, it
also starts nothing while a newcomer is served.
"""

import time
from typing import Final

_SHORT_PASS_SECONDS: Final = 0.0008
WAY_SECONDS: Final = 0.01
_COMPANY_SECONDS: Final = 1.0


class Shares:
    def __init__(self, slots: int) -> None:
        # A quarter is kept from any one agent, whose requests may all be slow.
        self._most = slots - slots // 4
        self._light = max(1, slots // 8)
        self._least = max(1, slots // 64)
        self._paced = float(self._least)
        self._newcomers = [("", -_COMPANY_SECONDS)] * 2
        self._refused: dict[str, float] = {}
        self._way: tuple[str, float] | None = None
        self._next_way = 0.0

    def note_newcomer(self, agent: str) -> None:
        """It had nothing else in the lane."""
        if self._floods(agent):
            return
        if agent != self._newcomers[1][0]:
            self._newcomers[0] = self._newcomers[1]
        self._newcomers[1] = agent, time.monotonic()

    def give_way(self, newcomer: str) -> bool:
        """Whether heavy agents now wait for it, until `note_done` or for `WAY_SECONDS`."""
        now = time.monotonic()
        if now < self._next_way or self._floods(newcomer):
            return False
        self._way, self._next_way = (newcomer, now), now + 2 * WAY_SECONDS
        return True

    def note_done(self, agent: str) -> None:
        if self._way and self._way[0] == agent:
            now = time.monotonic()
            self._next_way = min(self._next_way, now + (now - self._way[1]))
            self._way = None

    def note_refusal(self, agent: str) -> None:
        """Nobody is paced for the sake of an agent that floods."""
        self._refused[agent] = time.monotonic()

    def note_pass(self, seconds: float) -> None:
        if seconds > _SHORT_PASS_SECONDS:
            self._paced = max(self._least, self._paced * 0.9)
        else:
            self._paced = min(self._most, self._paced + 0.05)

    def allow(self, agent: str, held: int, wanted: int) -> bool:
        """Whether it may have one more. `wanted` counts all its messages, queued ones too."""
        if held >= self._most:
            return False
        if wanted <= self._light:
            return True
        if self._way and time.monotonic() < self._way[1] + WAY_SECONDS:
            return False
        if held + 1 <= self._paced:
            return True
        other, seen = self._newcomers[agent != self._newcomers[1][0]]
        return time.monotonic() >= seen + _COMPANY_SECONDS or self._floods(other)

    def _floods(self, agent: str) -> bool:
        return time.monotonic() < self._refused.get(agent, -_COMPANY_SECONDS) + _COMPANY_SECONDS
