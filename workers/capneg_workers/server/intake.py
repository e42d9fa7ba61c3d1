"""Queue messages so that a busy agent cannot starve the others, and shed what does not fit.

Each group of messages has a lane with its own slots and its own queue, so a flood of negotiations
delays no revocation. Within a lane, agents take turns, and each may hold only some of the slots.

All of this goes by the subject, before the sender is authenticated. NATS lets an agent publish only
under its own name, and a message whose type differs from its subject is refused later. An agent's
instances share its turns.

A message needs many passes of the event loop, and each pass lasts as long as all the work in it. So
a flood gets little of any one: its refusals are spread over several, and its turns are rationed.
"""

import asyncio
import logging
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Final, Generic, TypeVar

from nats.aio.msg import Msg

from capneg._tasks import end
from capneg_schemas import wire
from capneg_schemas.instances import split_address
from capneg_schemas.signing import body_of
from capneg_schemas.wire import AFTER, MAX_TRACE_STATE, TRACE_PARENT, TRACE_STATE, Failed
from capneg_workers.server.dispatch import Dispatcher
from capneg_workers.server.incoming import IncomingMessage, timeout_of
from capneg_workers.server.replies import OVERLOADED, Replier, failure
from capneg_workers.services.rate_limits import RateLimiter
from capneg_workers.telemetry.metrics import Metrics

KINDS_BY_LANE: Final = {
    # A `bundle` is no message, but the client that gets `malformed` for one sends its parts.
    "negotiation": ("negotiate", "query", "bind", "decline", "find", "bundle"),
    "provider": ("advertise", "withdraw", "answer", "approve", "refuse"),
    "heartbeat": ("heartbeat",),
    "background": ("follow", "report", "give_up", "list_holders"),
    "probes": ("list_probed", "inspect", "record_probe", "report_miss"),
    "ownership": ("claim", "look_up", "count_tasks", "save_work", "list_work"),
    "authorization": ("authorize", "list_budgets"),
    "guard": ("confirm", "list_keys", "load", "check_grant"),
    "revocation": ("revoke",),
}

_LANE_OF: Final = {kind: lane for lane, kinds in KINDS_BY_LANE.items() for kind in kinds}
_HEADERS_READ: Final[tuple[str, ...]] = (AFTER, TRACE_PARENT, TRACE_STATE)

# A queue's size is in bytes, and a message counts for at least one of these.
_NEGOTIATION_BYTES: Final = 64 << 10
_OTHER_BYTES: Final = _NEGOTIATION_BYTES // 8
_REVOCATION_BYTES: Final = 1 << 10
_REVOCATION_QUEUE_BYTES: Final = 32 << 20

_LEAST_CAP: Final = 8
_REFUSALS_IN_A_PASS: Final = 4
_FLOOD_DEPTH: Final = 128
"""An agent with more messages than this in a lane's queue is flooding it."""
_PASSES_BETWEEN_TURNS: Final = 16
"""For such an agent. Passes are short while the worker waits, so slow storage costs it nothing."""
_PASSES_BESIDE_OTHERS: Final = 3
"""For a shorter backlog, as at a flood's start, while an agent that has none is being served."""
_HEARTBEAT_SLOTS: Final = 512
"""They spend their time waiting for each other, to share a round trip to Redis."""

_log = logging.getLogger("capneg.worker")

T = TypeVar("T")


class Intake:
    """Each lane serves `concurrency` messages at once, and queues `backlog` negotiations' bytes."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        replier: Replier,
        rate_limiter: RateLimiter,
        metrics: Metrics,
        concurrency: int,
        backlog: int,
    ) -> None:
        self._dispatcher = dispatcher
        self._replier = replier
        self._rate_limiter = rate_limiter
        self._metrics = metrics
        self._refused = 0
        queue_bytes = backlog * _NEGOTIATION_BYTES
        sizes = dict.fromkeys(KINDS_BY_LANE, (queue_bytes, _OTHER_BYTES)) | {
            "negotiation": (queue_bytes, _NEGOTIATION_BYTES),
            "revocation": (_REVOCATION_QUEUE_BYTES, _REVOCATION_BYTES),
        }
        self._lanes = {name: Lane(self._serve, concurrency, *size) for name, size in sizes.items()}
        self._lanes["heartbeat"] = Lane(self._serve, _HEARTBEAT_SLOTS, *sizes["heartbeat"])

    async def accept(self, message: Msg) -> None:
        """The callback of the worker's subscriptions. It does not wait for the handler."""
        address, kind = wire.sender(message.subject) or ("", "")
        if not address or (message.reply and not wire.is_in_inbox(address, message.reply)):
            self._metrics.count_bad_message("bad_subject")
            return
        frame, given, headers = message.data, message.headers, {}
        if given:
            # Cut short, as no queue counts their size.
            headers = {n: given[n][: MAX_TRACE_STATE + 1] for n in _HEADERS_READ if n in given}
        (agent, instance), identity = split_address(address), (address, frame[:32])
        incoming = IncomingMessage(
            agent, instance, kind, message.reply, frame, body_of(frame), headers, identity
        )
        if not self._replier.expect(incoming):
            return
        lane = _LANE_OF[kind]
        if lane == "negotiation" and (refusal := self._local_refusal(agent)):
            await self._shed(incoming, refusal)
            return
        for refused in self._lanes[lane].add(incoming):
            self._metrics.count_shed(lane, "queue_full")
            await self._shed(refused, OVERLOADED)

    async def finish(self) -> None:
        """Wait until every accepted message is served."""
        for lane in self._lanes.values():
            await lane.finish()

    async def abandon(self) -> None:
        await end(*(task for lane in self._lanes.values() for task in lane.abandon()))

    async def _serve(self, incoming: IncomingMessage, waited: float) -> None:
        lane = _LANE_OF[incoming.kind]
        # A revocation is carried out even if its sender has stopped waiting.
        if waited and lane != "revocation" and waited > timeout_of(incoming.body):
            self._metrics.count_shed(lane, "deadline")
            await self._replier.reply(incoming, None)
        elif waited and lane == "negotiation" and (refusal := self._local_refusal(incoming.agent)):
            await self._shed(incoming, refusal)
        else:
            await self._replier.reply(incoming, await self._dispatcher.dispatch(incoming, waited))

    def _local_refusal(self, agent: str) -> Failed | None:
        error = self._rate_limiter.local_refusal(agent)
        return failure(error) if error else None

    async def _shed(self, incoming: IncomingMessage, refusal: Failed) -> None:
        self._metrics.count_failure(refusal.code, incoming.agent)
        await self._replier.shed(incoming, refusal)
        self._refused += 1
        if self._refused % _REFUSALS_IN_A_PASS == 0:
            await asyncio.sleep(0)


class Lane:
    """Serves up to `slots` messages at once, and queues the rest.

    `serve` gets a message and the seconds for which it was queued. `capacity` is the queue's, in
    bytes, and no message counts for less than `least_size`.
    """

    def __init__(
        self,
        serve: Callable[[IncomingMessage, float], Coroutine[Any, Any, None]],
        slots: int,
        capacity: int,
        least_size: int,
    ) -> None:
        self._serve = serve
        self._slots = slots
        # Every message being served slows the others, as they share one event loop. So an agent
        # gets a small part of a large lane, and never all of a small one.
        self._slots_per_agent = min(max(slots // 8, _LEAST_CAP), slots - slots // 4)
        self._least_size = least_size
        self._queue: FairQueue[tuple[IncomingMessage, float]] = FairQueue(capacity)
        self._running: set[asyncio.Task[None]] = set()
        self._held: dict[str, int] = {}
        self._resting: set[str] = set()
        """The agents with a backlog that have just had a turn."""

    def add(self, incoming: IncomingMessage) -> list[IncomingMessage]:
        """Returns the messages that are shed for lack of room, which may include this one."""
        agent = incoming.agent
        if len(self._running) < self._slots and self._may_start(agent):
            self._start(incoming, 0)
            return []
        size = max(len(incoming.frame), self._least_size)
        if self._queue.has_no_room_for(agent, size):
            return [incoming]
        self._queue.put(agent, (incoming, time.monotonic()), size)
        shed = []
        while self._queue.is_overfull:
            shed.append(self._queue.push_out(agent)[0])
        return shed

    async def finish(self) -> None:
        while self._running or self._resting:
            await (asyncio.wait(self._running) if self._running else asyncio.sleep(0))

    def abandon(self) -> list[asyncio.Task[None]]:
        """Start nothing more. Returns the tasks that are still running."""
        self._slots = 0
        return list(self._running)

    def _may_start(self, agent: str) -> bool:
        return self._held.get(agent, 0) < self._slots_per_agent and agent not in self._resting

    def _start(self, incoming: IncomingMessage, waited: float) -> None:
        task = asyncio.create_task(self._serve(incoming, waited))
        task.add_done_callback(partial(self._release, incoming.agent))
        self._running.add(task)
        self._held[incoming.agent] = self._held.get(incoming.agent, 0) + 1

    def _release(self, agent: str, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (fault := task.exception()):
            _log.error("a message from %s met a fault in capneg", agent, exc_info=fault)
        self._running.remove(task)
        if held := self._held.pop(agent) - 1:
            self._held[agent] = held
        self._start_queued()

    def _start_queued(self) -> None:
        while len(self._running) < self._slots and (turn := self._queue.take(self._may_start)):
            agent, (incoming, queued_at) = turn
            self._start(incoming, time.monotonic() - queued_at)
            if passes := self._passes_to_rest(agent):
                self._resting.add(agent)
                self._rest(agent, passes)

    def _passes_to_rest(self, agent: str) -> int:
        depth_of = self._queue.depth_of
        if (depth := depth_of(agent)) > _FLOOD_DEPTH:
            return _PASSES_BETWEEN_TURNS
        crowds_others = depth > self._slots_per_agent and not all(map(depth_of, self._held))
        return _PASSES_BESIDE_OTHERS if crowds_others else 0

    def _rest(self, agent: str, passes: int) -> None:
        if passes:
            asyncio.get_running_loop().call_soon(self._rest, agent, passes - 1)
        else:
            self._resting.remove(agent)
            self._start_queued()


class FairQueue(Generic[T]):
    """A bounded queue in which agents take turns. When it is full, the largest user is shed."""

    def __init__(self, capacity: int) -> None:
        self._capacity = self._room = capacity
        self._queues: OrderedDict[str, deque[tuple[T, int]]] = OrderedDict()
        self._sizes: Counter[str] = Counter()
        self._most = 0
        """An upper bound on any one agent's size, which spares most searches for the largest."""

    @property
    def is_overfull(self) -> bool:
        return self._room < 0

    def depth_of(self, agent: str) -> int:
        return len(self._queues.get(agent, ()))

    def has_no_room_for(self, agent: str, size: int) -> bool:
        """Whether the queue is full, and the agent has at least an equal share of it."""
        return (
            size > self._room and (self._sizes[agent] + size) * len(self._queues) > self._capacity
        )

    def put(self, agent: str, item: T, size: int) -> None:
        self._queues.setdefault(agent, deque()).append((item, size))
        self._sizes[agent] += size
        self._room -= size
        self._most = max(self._most, self._sizes[agent])

    def take(self, may_go: Callable[[str], bool]) -> tuple[str, T] | None:
        """Remove the oldest item of the next agent in turn that `may_go`."""
        agent = next(filter(may_go, self._queues), None)
        if agent is None:
            return None
        self._queues.move_to_end(agent)
        return agent, self._removed(agent, *self._queues[agent].popleft())

    def push_out(self, newcomer: str) -> T:
        """Remove the newest item of the agent that takes most room; in a tie, the newcomer's."""
        agent = newcomer
        if self._sizes[agent] < self._most:
            self._most = max(self._sizes.values())
        if self._sizes[agent] < self._most:
            agent = next(name for name, size in self._sizes.items() if size == self._most)
        return self._removed(agent, *self._queues[agent].pop())

    def _removed(self, agent: str, item: T, size: int) -> T:
        self._room += size
        self._sizes[agent] -= size
        if not self._queues[agent]:
            del self._queues[agent], self._sizes[agent]
        return item
