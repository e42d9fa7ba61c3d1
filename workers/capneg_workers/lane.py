"""A bounded number of messages in hand, and a queue for the rest."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, Final

from capneg_workers.admission import Arrival
from capneg_workers.fair_queue import FairQueue

Serve = Callable[[Arrival, float], Coroutine[Any, Any, None]]
"""It is given the seconds for which the message was queued."""

_COMPANY_SECONDS: Final = 1.0


class Lane:
    """`capacity` is the queue's, in bytes. No message counts for less than `least_size`."""

    def __init__(self, serve: Serve, slots: int, capacity: int, least_size: int) -> None:
        self._serve = serve
        self._slots = slots
        # A quarter is kept from any one agent, whose requests may all be slow.
        self._share = slots - slots // 4
        # Each message in hand slows the others, so one that asks for more gets far less.
        self._flooders_share = max(1, slots // 32)
        self._least_size = least_size
        self._queue: FairQueue[tuple[Arrival, float]] = FairQueue(capacity)
        self._in_hand: set[asyncio.Task[None]] = set()
        self._held: dict[str, int] = {}
        self._latest = ""
        self._shared_until = 0.0

    def add(self, arrival: Arrival) -> Sequence[Arrival]:
        """Returns those for which there is no room."""
        agent = arrival.agent
        if agent != self._latest:
            self._latest, self._shared_until = agent, time.monotonic() + _COMPANY_SECONDS
        if len(self._in_hand) < self._slots and self._may_skip_queue(agent):
            self._start(arrival, 0)
            return ()
        size = max(len(arrival.frame), self._least_size)
        self._queue.put(agent, (arrival, time.monotonic()), size)
        refused = []
        while self._queue.is_overfull:
            refused.append(self._queue.push_out(agent)[0])
        return refused

    async def finish(self) -> None:
        while self._in_hand:
            await asyncio.wait(self._in_hand)

    def abandon(self) -> set[asyncio.Task[None]]:
        """Start nothing more. Returns what is in hand."""
        self._slots = 0
        return self._in_hand

    def _may_skip_queue(self, agent: str) -> bool:
        held = self._held.get(agent, 0)
        return not held or (held < self._share and not self._queue.waiting(agent))

    def _may_go(self, agent: str) -> bool:
        held = self._held.get(agent, 0)
        if held < self._flooders_share:
            return True
        is_flooding = held + self._queue.waiting(agent) > self._share
        return held < self._share and not (is_flooding and time.monotonic() < self._shared_until)

    def _start(self, arrival: Arrival, waited: float) -> None:
        task = asyncio.create_task(self._serve(arrival, waited))
        self._in_hand.add(task)
        self._held[arrival.agent] = self._held.get(arrival.agent, 0) + 1
        task.add_done_callback(partial(self._done, arrival.agent))

    def _done(self, agent: str, task: asyncio.Task[None]) -> None:
        self._in_hand.discard(task)
        if still := self._held.pop(agent) - 1:
            self._held[agent] = still
        while len(self._in_hand) < self._slots and (turn := self._queue.take(self._may_go)):
            arrival, since = turn[1]
            self._start(arrival, time.monotonic() - since)
