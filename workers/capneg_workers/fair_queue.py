"""A bounded queue in which agents take turns, and whoever has most waiting gives way."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class FairQueue(Generic[T]):
    def __init__(self, capacity: int) -> None:
        self._capacity = self._room = capacity
        self._lines: OrderedDict[str, deque[tuple[T, int]]] = OrderedDict()
        self._sizes: Counter[str] = Counter()
        self._most = 0
        """No agent takes more room than this."""

    @property
    def is_empty(self) -> bool:
        return not self._lines

    @property
    def is_overfull(self) -> bool:
        return self._room < 0

    def has_no_room_for(self, agent: str, size: int) -> bool:
        """It is full, and the agent has no less than an equal share."""
        return size > self._room and (self._sizes[agent] + size) * len(self._lines) > self._capacity

    def put(self, agent: str, item: T, size: int) -> None:
        self._lines.setdefault(agent, deque()).append((item, size))
        self._sizes[agent] += size
        self._room -= size
        self._most = max(self._most, self._sizes[agent])

    def waiting(self, agent: str) -> int:
        return len(self._lines.get(agent, ()))

    def take(self, may_go: Callable[[str], bool]) -> tuple[str, T] | None:
        """The oldest of the agent whose turn it is."""
        if not self._lines:
            return None
        agent = next(filter(may_go, self._lines), None)
        if agent is None:
            return None
        self._lines.move_to_end(agent)
        return agent, self._removed(agent, *self._lines[agent].popleft())

    def push_out(self, newcomer: str) -> T:
        """The newest of the agent that takes most room; among equals, the newcomer's."""
        agent = newcomer
        if self._sizes[agent] < self._most:
            self._most = max(self._sizes.values())
        if self._sizes[agent] < self._most:
            agent = next(name for name, size in self._sizes.items() if size == self._most)
        return self._removed(agent, *self._lines[agent].pop())

    def _removed(self, agent: str, item: T, size: int) -> T:
        self._room += size
        self._sizes[agent] -= size
        if not self._lines[agent]:
            del self._lines[agent], self._sizes[agent]
        return item
