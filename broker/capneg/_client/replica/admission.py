"""Bound what one holder has in hand at a replica, over all its processes.

A call that may not fit waits at its caller, and only its reservation waits here. So arguments cross
the bus once, and no caller polls.
"""

import asyncio
from typing import Final

from capneg._client.sessions import Session
from capneg_schemas.frames import Ready

_MOST_CALLS: Final = 1024
_MOST_BYTES: Final = 64 << 20
_MOST_BYTES_ON_THE_WAY: Final = 2 << 20
"""From one process, and one call more. NATS drops a connection that falls far behind."""


class Allowance:
    """An agent's. Its processes and instances take turns at the room that comes free."""

    def __init__(self) -> None:
        self.calls = 0
        self.line: dict[Reservations, None] = {}
        self._bytes = 0
        self._offering: asyncio.Task[None] | None = None

    def take(self, size: int) -> bool:
        if self.calls >= _MOST_CALLS or self._bytes + size > _MOST_BYTES:
            return False
        self.calls, self._bytes = self.calls + 1, self._bytes + size
        return True

    def release(self, size: int) -> None:
        self.calls, self._bytes = self.calls - 1, self._bytes - size
        self.offer()

    def offer(self) -> None:
        if self.line and not self._offering:
            self._offering = asyncio.create_task(self._offer())

    async def _offer(self) -> None:
        try:
            while first := next((each for each in self.line if each.may_send), None):
                number, size = next(iter(first.waiting.items()))
                if not self.take(size):
                    return
                first.ready[number] = first.waiting.pop(number)
                del self.line[first]
                if first.waiting:
                    self.line[first] = None
                await first.session.send(Ready(number))
        finally:
            self._offering = None


class Reservations:
    """One session's: the size of each, by its id."""

    def __init__(self, allowance: Allowance, session: Session) -> None:
        self.session = session
        self.waiting: dict[int, int] = {}
        self.ready: dict[int, int] = {}
        self._allowance = allowance

    def __len__(self) -> int:
        return len(self.waiting) + len(self.ready)

    def __contains__(self, number: int) -> bool:
        return number in self.waiting or number in self.ready

    @property
    def may_send(self) -> bool:
        is_held_back = self.session.is_overdue or self.session.peer.is_wasteful
        return not is_held_back and sum(self.ready.values()) < _MOST_BYTES_ON_THE_WAY

    def add(self, number: int, size: int) -> None:
        self.waiting[number] = size
        self._allowance.line[self] = None
        self._allowance.offer()

    def use(self, number: int, size: int) -> int | None:
        """The bytes that were kept, which the call must release. None if they are too few."""
        if self.ready.get(number, -1) < size:
            return None
        self._allowance.offer()
        return self.ready.pop(number)

    def cancel(self, *numbers: int) -> None:
        for number in numbers:
            self.waiting.pop(number, None)
            if number in self.ready:
                self._allowance.release(self.ready.pop(number))
        if not self.waiting:
            self._allowance.line.pop(self, None)
