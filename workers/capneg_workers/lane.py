"""A bounded number of messages in hand, and a queue for the rest."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Final

from capneg_workers.arrivals import Arrival
from capneg_workers.fair_queue import FairQueue

Serve = Callable[[Arrival, float], Coroutine[Any, Any, None]]
"""It is given the seconds for which the message was queued."""

_COMPANY_SECONDS: Final = 1.0

_log = logging.getLogger("capneg.worker")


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
        self._runners: list[asyncio.Task[None]] = []
        self._idle: list[asyncio.Future[tuple[Arrival, float]]] = []
        self._in_hand = 0
        self._is_empty = asyncio.Event()
        self._held: dict[str, int] = {}
        self._latest = ""
        self._shared_until = 0.0

    def add(self, arrival: Arrival) -> Sequence[Arrival]:
        """Returns those for which there is no room."""
        agent = arrival.agent
        if agent != self._latest:
            self._latest, self._shared_until = agent, time.monotonic() + _COMPANY_SECONDS
        if self._in_hand < self._slots and self._may_skip_queue(agent):
            self._start(arrival, 0)
            return ()
        size = max(len(arrival.frame or arrival.body), self._least_size)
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
        self._in_hand += 1
        self._held[arrival.agent] = self._held.get(arrival.agent, 0) + 1
        self._is_empty.clear()
        if self._idle:
            self._idle.pop().set_result((arrival, waited))
        else:
            self._runners.append(asyncio.create_task(self._run(arrival, waited)))

    async def _run(self, arrival: Arrival, waited: float) -> None:
        """A slot keeps its task, as making one costs as much as reading a message."""
        loop = asyncio.get_running_loop()
        while True:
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
            arrival, waited = await turn

    def _done(self, agent: str) -> None:
        self._in_hand -= 1
        if still := self._held.pop(agent) - 1:
            self._held[agent] = still
        while self._in_hand < self._slots and (turn := self._queue.take(self._may_go)):
            arrival, since = turn[1]
            self._start(arrival, time.monotonic() - since)
        if not self._in_hand:
            self._is_empty.set()
