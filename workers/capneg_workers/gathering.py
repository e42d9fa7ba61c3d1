"""Work that nobody waits for, done at once by an idle worker and in batches by a busy one."""

import asyncio
import time
from collections.abc import Callable
from typing import Final, Generic, TypeVar

GATHERING_SECONDS: Final = 0.01

T = TypeVar("T")


class Gathering(Generic[T]):
    def __init__(self, handle: Callable[[list[T]], None]) -> None:
        self._handle = handle
        self._items: list[T] = []
        self._next = 0.0

    def add(self, item: T) -> None:
        if not self._items:
            delay = max(0, self._next - time.monotonic())
            asyncio.get_running_loop().call_later(delay, self.flush)
        self._items.append(item)

    def flush(self) -> None:
        items, self._items = self._items, []
        self._next = time.monotonic() + GATHERING_SECONDS
        if items:
            self._handle(items)
