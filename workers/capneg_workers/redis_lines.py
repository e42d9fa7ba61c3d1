"""Pipelines on connections that stay out of the pool for a second at a time.

redis-py's own spends several times a round trip's cost on the pool, and on a timer for each step.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import hiredis
from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import RedisError, ResponseError

from capneg_workers.redis_link import PATIENCE_SECONDS

Command = tuple[str | bytes | int, ...]

_MOST_KEPT: Final = 4
_KEPT_SECONDS: Final = 1
"""The pool then has its say again, such as that sentinels have named another master."""


class _Line(NamedTuple):
    connection: AbstractConnection
    due: float


class Lines:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._idle: list[_Line] = []

    async def execute(self, commands: Sequence[Command]) -> list[Any]:
        """An error that Redis answers a command with stands in its place."""
        line = await self._take()
        connection, results = line.connection, list[Any]()
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                packed = b"".join(map(hiredis.pack_command, commands))  # type: ignore[arg-type]
                await connection.send_packed_command(packed, check_health=False)
                for _ in commands:
                    try:
                        results.append(await connection.read_response(timeout=math.inf))
                    except ResponseError as error:
                        results.append(error)
        except BaseException:
            # Replies that are still to come would be taken for those of the next commands.
            await connection.disconnect(nowait=True)
            await self._give_back(line)
            raise
        if len(self._idle) < _MOST_KEPT:
            self._idle.append(line)
        else:
            await self._give_back(line)
        return results

    async def _take(self) -> _Line:
        while self._idle:
            line = self._idle.pop()
            if time.monotonic() < line.due and await _is_quiet(line.connection):
                return line
            await self._give_back(line)
        connection = await self._redis.connection_pool.get_connection()  # type: ignore[no-untyped-call]
        connection.socket_timeout = None
        return _Line(connection, time.monotonic() + _KEPT_SECONDS)

    async def _give_back(self, line: _Line) -> None:
        line.connection.socket_timeout = PATIENCE_SECONDS
        await self._redis.connection_pool.release(line.connection)


async def _is_quiet(connection: AbstractConnection) -> bool:
    try:
        return connection.is_connected and not await connection.can_read()
    except RedisError:
        return False
