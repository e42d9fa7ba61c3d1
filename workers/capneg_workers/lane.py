"""A bounded number of messages in hand, and a queue for the rest."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from nats.aio.msg import Msg

from capneg_workers.fair_queue import FairQueue

Serve = Callable[[Msg, float], Coroutine[Any, Any, None]]
"""It is given the seconds for which the message was queued."""


class Lane:
    """`capacity` is the queue's, in bytes. No message counts for less than `least_size`."""

    def __init__(self, serve: Serve, slots: int, capacity: int, least_size: int) -> None:
        self._serve = serve
        self._slots = slots
        # A quarter is kept from any one agent, whose requests may all be slow.
        self._share = slots - slots // 4
        self._least_size = least_size
        self._queue: FairQueue[tuple[Msg, float]] = FairQueue(capacity)
        self._in_hand: set[asyncio.Task[None]] = set()
        self._held: Counter[str] = Counter()

    def add(self, agent: str, message: Msg) -> None:
        """The queue may then be overfull: follow with `shed` or `wait_for_room`."""
        if len(self._in_hand) < self._slots and self._may_go(agent):
            self._start(agent, message, 0)
        else:
            size = max(len(message.data), self._least_size)
            self._queue.put(agent, (message, time.monotonic()), size)

    def shed(self, newcomer: str) -> list[Msg]:
        refused = []
        while self._queue.is_overfull:
            refused.append(self._queue.push_out(newcomer)[0])
        return refused

    async def wait_for_room(self) -> None:
        while self._queue.is_overfull:
            await asyncio.wait(self._in_hand, return_when=asyncio.FIRST_COMPLETED)

    async def finish(self) -> None:
        while self._in_hand:
            await asyncio.wait(self._in_hand)

    def abandon(self) -> set[asyncio.Task[None]]:
        """Start nothing more. Returns what is in hand."""
        self._slots = 0
        return self._in_hand

    def _may_go(self, agent: str) -> bool:
        return self._held[agent] < self._share

    def _start(self, agent: str, message: Msg, waited: float) -> None:
        task = asyncio.create_task(self._serve(message, waited))
        self._in_hand.add(task)
        self._held[agent] += 1
        task.add_done_callback(partial(self._done, agent))

    def _done(self, agent: str, task: asyncio.Task[None]) -> None:
        self._in_hand.discard(task)
        self._held[agent] -= 1
        if not self._held[agent]:
            del self._held[agent]
        while len(self._in_hand) < self._slots and (turn := self._queue.take(self._may_go)):
            name, (message, since) = turn
            self._start(name, message, time.monotonic() - since)
