"""Wake whoever waits for news. A bell only saves waiting: each listener also asks on a timer."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Final

from capneg_schemas.subjects import Bell

_KEY_LENGTH: Final = 22


class Bells:
    def __init__(self) -> None:
        self._listeners: dict[tuple[Bell | None, str], set[asyncio.Event]] = defaultdict(set)

    @contextlib.contextmanager
    def hearing(self, *bells: Bell, about: str = "") -> Iterator[asyncio.Event]:
        """The event is also set when the connection returns or closes."""
        rung = asyncio.Event()
        places = [(bell, about[:_KEY_LENGTH]) for bell in bells or [None]]
        for place in places:
            self._listeners[place].add(rung)
        try:
            yield rung
        finally:
            for place in places:
                self._listeners[place].discard(rung)
                if not self._listeners[place]:
                    del self._listeners[place]

    def ring(self, bell: Bell, about: str) -> None:
        for rung in self._listeners.get((bell, about[:_KEY_LENGTH]), ()):
            rung.set()

    def ring_all(self) -> None:
        for listeners in self._listeners.values():
            for rung in listeners:
                rung.set()
