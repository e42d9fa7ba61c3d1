"""Keep one descriptor advertised: a heartbeat, and the whole of it again if the broker lost it."""

import asyncio
import contextlib
import logging
import math
import random

from msgspec import Raw

from capneg._client.channel import Channel
from capneg._client.retry import with_retries
from capneg._clock import now_millis
from capneg_schemas.canonical import Canonical
from capneg_schemas.documents import Descriptor
from capneg_schemas.errors import Error, Unavailable
from capneg_schemas.messages import (
    PRESENCE_SECONDS,
    Advertise,
    Heartbeat,
    Standing,
    Withdraw,
    presence_seconds,
)

_log = logging.getLogger("capneg")


class Advertiser:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._turn = asyncio.Lock()
        self._generation = 0
        self._standing: Standing | None = None
        self._beating: asyncio.Task[None] | None = None

    async def advertise(self, descriptor: Canonical[Descriptor], timeout: float) -> None:
        async def claim(seconds: float) -> Standing:
            self._generation = max(self._generation + 1, now_millis())
            standing = await self._send(descriptor, seconds)
            if (standing.generation, standing.digest) != (self._generation, descriptor.digest):
                self._generation = standing.generation
                raise Unavailable("another process advertises under this name", code="superseded")
            return standing

        async with self._turn:
            # If this fails, the old offer lapses: its owner has said that it is out of date.
            await self._stop_beating()
            self._standing = await with_retries(claim, timeout)
            self._beating = asyncio.create_task(self._beat(descriptor))

    async def withdraw(self) -> None:
        async with self._turn:
            await self._stop_beating()
            standing, self._standing = self._standing, None
            if standing:
                # If this is lost, the advertisement lapses by itself.
                with contextlib.suppress(Error):
                    await self._refer(Withdraw, standing.digest, standing.generation, 1)

    async def _stop_beating(self) -> None:
        task, self._beating = self._beating, None
        if task:
            task.cancel()
            await asyncio.wait([task])

    async def _beat(self, descriptor: Canonical[Descriptor]) -> None:
        """Once another process has replaced the offer, it comes back only after the broker has
        been without one for so long that the other must be gone, and not merely forgotten."""
        lifetime = presence_seconds(descriptor.value)
        patience = lifetime / 5
        beats_to_defer = math.ceil(PRESENCE_SECONDS / patience)
        trouble = None
        deference = 0
        while True:
            await asyncio.sleep(lifetime * (random.uniform(0, 0.1) + (0 if trouble else 0.2)))
            try:
                held = await self._refer(Heartbeat, descriptor.digest, self._generation, patience)
                if held.generation >= self._generation:
                    deference = 0 if held.digest == descriptor.digest else beats_to_defer
                elif deference:
                    deference -= 1
                else:
                    await self._send(descriptor, patience)
                trouble = None
            except Error as error:
                deference = beats_to_defer if deference else 0
                if error.code != trouble:
                    _log.warning("%s's heartbeat failed: %s", descriptor.value.agent, error)
                trouble = error.code

    async def _send(self, descriptor: Canonical[Descriptor], timeout: float) -> Standing:
        return await self._channel.ask(
            Advertise,
            Standing,
            timeout,
            generation=self._generation,
            descriptor=Raw(descriptor.json),
        )

    async def _refer(
        self, kind: type[Heartbeat | Withdraw], digest: str, generation: int, timeout: float
    ) -> Standing:
        return await self._channel.ask(
            kind, Standing, timeout, generation=generation, digest=digest
        )
