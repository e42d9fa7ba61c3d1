"""Agents that Redis keeps refusing. A worker lets through twice their rate, and no more.

So a flood goes on being refused by Redis, and whoever is not refused there is soon forgotten.
"""

import time
from dataclasses import dataclass
from typing import Final

from capneg_workers.allowances import Shortfall

_REFUSALS: Final = 32
_KNOWN_SECONDS: Final = 0.5
_LONGEST_GAP: Final = 0.1
_BURST_SECONDS: Final = 0.01


@dataclass(slots=True)
class _Flooder:
    refusals: int = 0
    known_until: float = 0
    has_room_at: float = 0
    gap: float = 0
    next_turn: float = 0


class Flooders:
    def __init__(self) -> None:
        self._known: dict[str, _Flooder] = {}

    def note(self, shortfall: Shortfall) -> None:
        now, name = time.monotonic(), shortfall.allowance.name
        flooder = self._known.get(name)
        if flooder is None or now >= flooder.known_until:
            flooder = self._known[name] = _Flooder()
        flooder.refusals += 1
        flooder.known_until, flooder.has_room_at = now + _KNOWN_SECONDS, now + shortfall.wait
        flooder.gap = min(0.5 / shortfall.allowance.rate.per_second, _LONGEST_GAP)

    def wait_for(self, name: str) -> float:
        """0 if this message of its is to be served."""
        flooder = self._known.get(name)
        if flooder is None or flooder.refusals < _REFUSALS:
            return 0
        if (now := time.monotonic()) >= flooder.known_until:
            del self._known[name]
            return 0
        if now < flooder.next_turn:
            return max(flooder.has_room_at - now, 2 * flooder.gap)
        flooder.next_turn = max(flooder.next_turn, now - _BURST_SECONDS) + flooder.gap
        return 0
