"""A bounded number of messages in hand, and a queue for the rest."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from capneg_workers.arrivals import Arrival
from capneg_workers.fair_queue import FairQueue
from capneg_workers.shares import WAY_SECONDS, Shares

Serve = Callable[[Arrival, float], Coroutine[Any, Any, None]]
"""It is given the seconds for which the message was queued."""
_Turn = tuple[Arrival, float, float]
"""A message, how long it was queued, and when it got its slot."""

_log = logging.getLogger("capneg.worker")


class Lane:
    """`capacity` is the queue's, in bytes. No message counts for less than `least_size`."""

    def __init__(self, serve: Serve, slots: int, capacity: int, least_size: int) -> None:
        self._serve = serve
        self._slots = slots
        self.shares = Shares(slots)
        self._least_size = least_size
        self._queue: FairQueue[tuple[Arrival, float]] = FairQueue(capacity)
        self._runners: list[asyncio.Task[None]] = []
        self._idle: list[asyncio.Future[_Turn]] = []
        self._in_hand = 0
        self._is_empty = asyncio.Event()
        self._held: dict[str, int] = {}

    def add(self, arrival: Arrival) -> Sequence[Arrival]:
        """Returns those for which there is no room."""
        agent = arrival.agent
        if not self._queue.waiting(agent):
            if not (held := self._held.get(agent, 0)):
                self.shares.note_newcomer(agent)
            if self._in_hand < self._slots and self.shares.allow(agent, held, held + 1):
                if not held and not self._queue.is_empty and self.shares.give_way(agent):
                    asyncio.get_running_loop().call_later(1.2 * WAY_SECONDS, self._fill)
                self._start(arrival, None)
                return ()
        size = max(len(arrival.frame or arrival.body), self._least_size)
        if self._queue.has_no_room_for(agent, size):
            return (arrival,)
        self._queue.put(agent, (arrival, time.monotonic()), size)
        refused = []
        while self._queue.is_overfull:
            refused.append(self._queue.push_out(agent)[0])
        return refused

    async def finish(self) -> None:
        while self._in_hand:
            await self._is_empty.wait()

    def abandon(self) -> list[asyncio.Task[None]]:
        """Start nothing more. Returns the tasks that are to be ended."""
        self._slots = 0
        return self._runners

    def _may_go(self, agent: str) -> bool:
        held = self._held.get(agent, 0)
        return self.shares.allow(agent, held, held + self._queue.waiting(agent))

    def _start(self, arrival: Arrival, since: float | None) -> None:
        self._in_hand += 1
        self._held[arrival.agent] = self._held.get(arrival.agent, 0) + 1
        self._is_empty.clear()
        now = time.monotonic()
        turn = arrival, 0 if since is None else now - since, now
        if self._idle:
            self._idle.pop().set_result(turn)
        else:
            self._runners.append(asyncio.create_task(self._run(*turn)))

    async def _run(self, arrival: Arrival, waited: float, began: float) -> None:
        """A slot keeps its task, as making one costs as much as reading a message."""
        loop = asyncio.get_running_loop()
        while True:
            self.shares.note_pass(time.monotonic() - began)
            try:
                await self._serve(arrival, waited)
            except Exception:  # noqa: BLE001 - the slot must not be lost
                _log.exception("a %s message met a fault in capneg", arrival.kind)
            self._idle.append(turn := loop.create_future())
            self._done(arrival.agent)
            del arrival
            if turn.done():
                # A message that is refused waits for nothing, and others must get their turn.
                await asyncio.sleep(0)
            arrival, waited, began = await turn

    def _done(self, agent: str) -> None:
        self._in_hand -= 1
        if still := self._held.pop(agent) - 1:
            self._held[agent] = still
        self.shares.note_done(agent)
        self._fill()
        if not self._in_hand:
            self._is_empty.set()

    def _fill(self) -> None:
        while self._in_hand < self._slots and (turn := self._queue.take(self._may_go)):
            self._start(*turn[1])
