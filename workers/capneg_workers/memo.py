"""A least-recently-used cache that is bounded in size rather than in entries."""

from collections import OrderedDict
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Memo(Generic[K, V]):
    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def get(self, key: K) -> V | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: K, value: V, size: int) -> None:
        if key in self._entries:
            self._room += self._entries.pop(key)[1]
        self._entries[key] = value, size
        self._room -= size
        while self._room < 0:
            self._room += self._entries.popitem(last=False)[1][1]
