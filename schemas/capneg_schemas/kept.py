"""The results of a pure function, kept within a bound in bytes, since agents choose the keys."""

from _thread import allocate_lock
from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Kept(dict[K, V]):
    """`kept[key]` is `make(key)`. A hit is one look-up, from any thread; when full, it starts anew.

    `weigh` gives no less than the bytes that a key and its value can come to hold.
    """

    def __init__(self, make: Callable[[K], V], weigh: Callable[[K], int], capacity: int) -> None:
        self._make = make
        self._weigh = weigh
        self._capacity = self._room = capacity
        self._lock = allocate_lock()

    def __missing__(self, key: K) -> V:
        value, size = self._make(key), self._weigh(key)
        if size <= self._capacity:
            with self._lock:
                if size > self._room:
                    self.clear()
                    self._room = self._capacity
                self._room -= size
                self[key] = value
        return value
