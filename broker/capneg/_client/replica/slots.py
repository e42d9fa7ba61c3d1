"""Bound how many calls run at once, with holders taking turns."""

import asyncio
from collections import Counter, OrderedDict, deque


class Slots:
    """A holder with a running call leaves the last quarter free, since calls can take minutes."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._reserved = size // 4
        self._running: Counter[str] = Counter()
        self._lines: OrderedDict[str, deque[asyncio.Future[None]]] = OrderedDict()

    def take(self, holder: str) -> bool:
        """If one is free for it now."""
        if holder in self._lines or not self._has_room(holder):
            return False
        self._occupy(holder)
        return True

    async def wait(self, holder: str) -> None:
        turn = asyncio.get_running_loop().create_future()
        line = self._lines.setdefault(holder, deque())
        line.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release(holder)
            elif turn in line:
                line.remove(turn)
                if not line:
                    del self._lines[holder]
            raise

    def release(self, holder: str) -> None:
        self._free += 1
        self._running[holder] -= 1
        if not self._running[holder]:
            del self._running[holder]
        while self._lines and (ready := list(filter(self._has_room, self._lines))):
            chosen = min(ready, key=self._running.__getitem__)
            line = self._lines[chosen]
            turn = line.popleft()
            self._lines.move_to_end(chosen)
            if not line:
                del self._lines[chosen]
            if not turn.done():
                self._occupy(chosen)
                turn.set_result(None)

    def _has_room(self, holder: str) -> bool:
        return self._free > (self._reserved if holder in self._running else 0)

    def _occupy(self, holder: str) -> None:
        self._free -= 1
        self._running[holder] += 1
