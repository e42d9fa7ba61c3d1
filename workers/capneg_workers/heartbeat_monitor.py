"""Which replicas have been silent, as this worker has observed on the bus.

Dropping a replica can widen its provider's offer, so Redis cannot be the evidence: its writer can
put back an old heartbeat, signature and all. Every worker therefore listens to all heartbeats and
advertisements, outside the queue group. It checks no signature, since NATS lets an agent publish
only under its own name, and a false sign of life can only keep that agent's offer narrow.
"""

import math
import time
from collections import defaultdict
from typing import Final

import msgspec
import nats.errors
from nats.aio.msg import Msg

from capneg._bus import Bus
from capneg_schemas import subjects
from capneg_schemas.canonical import UNREADABLE
from capneg_schemas.messages import PRESENCE_SECONDS, Replica
from capneg_schemas.signing import body_of
from capneg_workers.offers import MAX_REPLICAS, Replicas

_EVERY_REPLICA: Final = "*"
"""Stands for the sender once an agent has named more replicas than are remembered."""

_Times = defaultdict[str, dict[str, float]]
"""When each replica of each provider was last heard."""


class _Sender(msgspec.Struct):
    replica: Replica = ""


_SENDER: Final = msgspec.json.Decoder(_Sender)


class HeartbeatMonitor:
    def __init__(self) -> None:
        self._bus: Bus | None = None
        self._listening_since = math.inf
        self._recent: _Times = defaultdict(dict)
        self._earlier: _Times = defaultdict(dict)
        self._turned_at = time.monotonic()

    async def listen(self, bus: Bus) -> None:
        for kind in ("advertise", "heartbeat"):
            await bus.hear(subjects.from_agent("*", kind), "", self._note)
        await bus.flush()
        self._bus = bus
        self.start_over()

    def start_over(self) -> None:
        """After a reconnection: any replica may have spoken meanwhile."""
        self._listening_since = time.monotonic()

    async def silent(self, provider: str, suspects: Replicas) -> Replicas:
        """Those that sent nothing for their whole lifetime, while this worker was listening."""
        now = time.monotonic()
        if not (suspects and self._bus and self._bus.is_connected):
            return {}
        try:
            # So that no heartbeat is still waiting to be read.
            await self._bus.flush()
        except nats.errors.Error:
            return {}
        return {
            replica: held
            for replica, held in suspects.items()
            if now - self._last_heard(provider, replica) > held.lifetime
        }

    def _last_heard(self, provider: str, replica: str) -> float:
        known = (times.get(provider, {}) for times in (self._recent, self._earlier))
        heard = (each.get(name, -math.inf) for each in known for name in (replica, _EVERY_REPLICA))
        return max(self._listening_since, *heard)

    def _note(self, message: Msg) -> None:
        try:
            replica = _SENDER.decode(body_of(message.data)).replica
        except UNREADABLE:
            return
        now = time.monotonic()
        if now - self._turned_at > 2 * PRESENCE_SECONDS:
            self._recent, self._earlier, self._turned_at = defaultdict(dict), self._recent, now
        if sender := subjects.sender(message.subject):
            heard = self._recent[sender[0]]
            has_room = replica in heard or len(heard) < 2 * MAX_REPLICAS
            heard[replica if has_room else _EVERY_REPLICA] = now
