"""Keep the results of pure functions, within a bound on their bytes."""

import hashlib
from collections.abc import Callable
from functools import wraps
from typing import Final, TypeVar

import msgspec

K = TypeVar("K")
V = TypeVar("V")

_ENTRY_BYTES: Final = 200
_OBJECTS_BYTES: Final = 2 << 20

exact_key: Final = msgspec.msgpack.Encoder().encode
"""Bytes for a memo's key. Unlike `==`, they tell `1` from `True`, and keep the order of keys."""


def fingerprint(value: object) -> bytes:
    """A short `exact_key`."""
    return hashlib.sha256(exact_key(value)).digest()


class Memo(dict[K, V]):
    """A dict that is emptied when it is full.

    It is for results that take microseconds, where a cache that keeps an order, and so needs a
    lock between threads, would cost as much as it saves.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = self._room = capacity

    def keep(self, key: K, value: V, size: int) -> V:
        """`size` is the bytes of both. A value that would crowd out the others is not kept."""
        if size <= self._capacity // 4:
            self._room -= size + _ENTRY_BYTES
            if self._room < 0:
                self._room = self._capacity - size - _ENTRY_BYTES
                self.clear()
            self[key] = value
        return value


def per_document(work: Callable[[K], V]) -> Callable[[K], V]:
    """Like `cached_property`, for a function of a frozen document that is defined elsewhere.

    The result is kept in the document, and so goes when that does.
    """
    name = f"{work.__module__}.{work.__qualname__}"

    @wraps(work)
    def result(document: K) -> V:
        kept: dict[str, V] = document.__dict__
        if name not in kept:
            kept[name] = work(document)
        return kept[name]

    return result


def per_object(work: Callable[[K], tuple[V, int]]) -> Callable[[K], V]:
    """For a function of a frozen value that cannot be hashed, such as a part of a cached decision.

    `work` also gives the length of the value's JSON, as a measure of what is kept.
    """
    memo: Memo[int, tuple[K, V]] = Memo(_OBJECTS_BYTES)

    def result(value: K) -> V:
        if known := memo.get(id(value)):
            return known[1]
        found, size = work(value)
        # While the value is kept, no other can have its id.
        return memo.keep(id(value), (value, found), size)[1]

    return result
