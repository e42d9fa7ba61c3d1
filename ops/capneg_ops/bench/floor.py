"""The floor: what a negotiation's transport, signatures and storage cost, with no negotiation.

It is written plainly on purpose, with one task for each request. Neither tune it nor slow it.
"""

import asyncio
import os
from typing import Final, NamedTuple, Self

from nacl.signing import SigningKey
from nats.aio.client import Client
from nats.aio.msg import Msg
from redis.asyncio import Redis

from capneg_ops.bench.load import Round, closed_loop, connect_plain, open_loop
from capneg_schemas.credentials import BusAccess

STREAM: Final = "floor"
SUBJECTS: Final = ["floor.>", "$JS.>", "_INBOX.>"]

_REQUESTS: Final = "floor.request"
_RECORDS: Final = "floor.record"
_BYTES: Final = 600
_PATIENCE_SECONDS: Final = 30
_SCRIPT: Final = """
local count = redis.call('INCR', KEYS[1])
if count == 1 then redis.call('PEXPIRE', KEYS[1], 1000) end
return count
"""


class FloorSettings(NamedTuple):
    bus: BusAccess
    redis_url: str
    worker_seed: bytes
    client_seed: bytes


class FloorWorker:
    def __init__(self, bus: Client, settings: FloorSettings) -> None:
        self._jetstream = bus.jetstream(timeout=_PATIENCE_SECONDS)
        # A stall at a fixed arrival rate puts more in flight than the default pool allows.
        redis = Redis.from_url(settings.redis_url, max_connections=10_000)
        self._count = redis.register_script(_SCRIPT)
        self._key = SigningKey(settings.worker_seed)
        self._client_key = SigningKey(settings.client_seed).verify_key
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    async def start(cls, settings: FloorSettings) -> Self:
        bus = await connect_plain(settings.bus)
        worker = cls(bus, settings)
        await bus.subscribe(_REQUESTS, "workers", worker._receive)
        await worker._jetstream.add_stream(name=STREAM, subjects=[_RECORDS], storage="file")
        return worker

    async def _receive(self, message: Msg) -> None:
        task = asyncio.create_task(self._answer(message))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, message: Msg) -> None:
        body = self._client_key.verify(message.data)
        await self._count(["floor:count"])
        signed = bytes(self._key.sign(body))
        await self._jetstream.publish(_RECORDS, signed)
        await message.respond(signed)


class FloorClient:
    def __init__(self, bus: Client, settings: FloorSettings) -> None:
        self._bus = bus
        self._key = SigningKey(settings.client_seed)
        self._worker_key = SigningKey(settings.worker_seed).verify_key
        self._body = os.urandom(_BYTES)

    @classmethod
    async def start(cls, settings: FloorSettings) -> Self:
        return cls(await connect_plain(settings.bus), settings)

    async def keep_busy(self, in_flight: int, seconds: float) -> Round:
        return await closed_loop(self._ask, in_flight, seconds)

    async def keep_pace(self, rate: float, seconds: float) -> Round:
        return await open_loop(self._ask, rate, seconds)

    async def _ask(self) -> None:
        signed = bytes(self._key.sign(self._body))
        reply = await self._bus.request(_REQUESTS, signed, _PATIENCE_SECONDS)
        self._worker_key.verify(reply.data)
