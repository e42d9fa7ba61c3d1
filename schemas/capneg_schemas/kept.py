"""Caches that are bounded in bytes, since agents choose the keys."""

from _thread import allocate_lock
from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Bounded(dict[K, V]):
    """A hit is one look-up, from any thread. When it is full, it starts anew."""

    def __init__(self, capacity: int) -> None:
        self._capacity = self._room = capacity
        self._lock = allocate_lock()

    def keep(self, key: K, value: V, size: int) -> None:
        """`size` is no less than the bytes that the key and the value can come to hold."""
        if size <= self._capacity:
            with self._lock:
                if size > self._room:
                    self.clear()
                    self._room = self._capacity
                self._room -= size
                self[key] = value

    def spend(self, size: int) -> None:
        """Count the bytes that a value has grown by since it was kept."""
        with self._lock:
            self._room -= size
            if self._room < 0:
                self.clear()
                self._room = self._capacity


class Kept(Bounded[K, V]):
    """`kept[key]` is `make(key)`, and takes no more than `weigh(key)` bytes."""

    def __init__(self, make: Callable[[K], V], weigh: Callable[[K], int], capacity: int) -> None:
        super().__init__(capacity)
        self._make = make
        self._weigh = weigh

    def __missing__(self, key: K) -> V:
        value = self._make(key)
        self.keep(key, value, self._weigh(key))
        return value
