"""The Redis commands of one pass of the event loop travel together, and equal ones travel once.

A lone command leaves at once, so this adds no wait to an idle worker.
"""

import asyncio
import contextvars
from typing import Any

from msgspec import Struct
from redis.asyncio import Redis
from redis.asyncio.cluster import RedisCluster

from capneg_workers.breaker import Breaker
from capneg_workers.redis_lines import Command, Lines
from capneg_workers.redis_link import reaching_redis
from capneg_workers.tracing import Tracing


class _Trip:
    def __init__(self) -> None:
        self.askers: dict[tuple[Command, bool], int] = {}
        self.results: dict[tuple[Command, bool], Any] = {}
        self.is_back = asyncio.Event()


class Slip(Struct, frozen=True):
    """A command that is on its way. `place` counts those who sent the same one before."""

    trip: _Trip
    key: tuple[Command, bool]
    place: int
    tracing: Tracing

    async def result(self) -> Any:
        """Raises Unavailable."""
        if not self.tracing.is_on:
            if not self.trip.results:
                await self.trip.is_back.wait()
            return self._read()
        with self.tracing.redis_span(str(self.key[0][0])):
            await self.trip.is_back.wait()
            return self._read()

    def _read(self) -> Any:
        result = self.trip.results[self.key]
        if isinstance(result, BaseException):
            with reaching_redis():
                raise result.with_traceback(None)
        return result


class Trips:
    def __init__(self, redis: Redis, breaker: Breaker, tracing: Tracing) -> None:
        self._redis = redis
        self._lines = Lines(redis)
        self._breaker = breaker
        self._tracing = tracing
        self._boarding: _Trip | None = None
        self._away: set[asyncio.Task[None]] = set()
        self.is_sharded = isinstance(redis, RedisCluster)
        """If so, a script may touch only one key."""

    def send(self, command: Command, *, counted: bool = False) -> Slip:
        """A `counted` command gets one more argument: how many sent it."""
        self._breaker.check()
        if (trip := self._boarding) is None:
            trip = self._boarding = _Trip()
            # It serves many negotiations, so it belongs to the trace of none.
            task = asyncio.create_task(self._travel(trip), context=contextvars.Context())
            self._away.add(task)
            task.add_done_callback(self._away.discard)
        key = command, counted
        place = trip.askers.get(key, 0)
        trip.askers[key] = place + 1
        return Slip(trip, key, place, self._tracing)

    async def _travel(self, trip: _Trip) -> None:
        self._boarding = None
        commands = [
            (*command, count) if counted else command
            for (command, counted), count in trip.askers.items()
        ]
        try:
            results = await self._execute(commands)
        except Exception as error:  # noqa: BLE001 - each asker raises it
            results = [error] * len(commands)
        trip.results = dict(zip(trip.askers, results, strict=True))
        trip.is_back.set()

    async def _execute(self, commands: list[Command]) -> list[Any]:
        if self.is_sharded:
            # Single commands follow a failover, and one node's fault stays with its own keys.
            execute: Any = self._redis.execute_command
            return await asyncio.gather(*(execute(*c) for c in commands), return_exceptions=True)
        with self._breaker.observing():
            return await self._lines.execute(commands)
