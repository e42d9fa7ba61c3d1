"""What an agent knows of the time, although neither of its machine's clocks can be trusted.

The wall clock can be set wrong, and the monotonic clock stops while the machine sleeps. From here,
a sleep looks just like a wall clock that was set forward, until the broker is asked: it accepts a
message only if its time is about right.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Final

_LOOK_SECONDS: Final = 0.25
_LEAST_JUMP_SECONDS: Final = 1


class Moment:
    """An instant by both clocks."""

    def __init__(self) -> None:
        self.wall, self._monotonic = time.time(), time.monotonic()

    @property
    def jump(self) -> float:
        """The seconds that the wall clock has gained on the monotonic one since."""
        return (time.time() - self.wall) - (time.monotonic() - self._monotonic)

    def earliest_millis(self) -> int:
        """When it was. A wall clock that has been set back since was ahead then."""
        jump = self.jump
        return int(1000 * (self.wall + (jump if jump < -_LEAST_JUMP_SECONDS else 0)))


class Clock:
    """Bounds on the present, which differ only after a jump that the broker has not confirmed."""

    def __init__(self) -> None:
        self._confirmed = Moment()

    def confirm(self, sent: Moment) -> None:
        """The broker has accepted a message that was sent then."""
        self._confirmed = sent

    def earliest(self) -> float:
        """For what cannot be undone, such as giving up on a grant."""
        return time.time() - max(0, self._confirmed.jump)

    def latest(self) -> float:
        """For whether a grant is still good."""
        return time.time() - min(0, self._confirmed.jump)


async def jumps() -> AsyncIterator[bool]:
    """Yields often: whether the machine has just woken, or its clock was set."""
    last = Moment()
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        has_jumped, last = abs(last.jump) > _LEAST_JUMP_SECONDS, Moment()
        yield has_jumped
