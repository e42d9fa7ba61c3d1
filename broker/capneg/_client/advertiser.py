"""Keep one descriptor advertised: a heartbeat, and the whole of it again if the broker lost it."""

import asyncio
import contextlib
import logging
import os
import random
import secrets
from typing import Any, NamedTuple

from msgspec import Raw

from capneg._client.channel import Channel
from capneg._client.consultant import Callbacks, Consultant
from capneg._client.retry import with_retries
from capneg._tasks import end
from capneg_schemas.canonical import Canonical
from capneg_schemas.documents import Descriptor
from capneg_schemas.errors import Error
from capneg_schemas.messages import Advertise, Heartbeat, Withdraw, presence_seconds
from capneg_schemas.replies import Standing

_log = logging.getLogger("capneg")


class _Offer(NamedTuple):
    descriptor: Canonical[Descriptor]
    callbacks: Callbacks
    generation: int


class Advertiser:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._consultant = Consultant(channel)
        self._id = secrets.token_urlsafe(9)
        self._turn = asyncio.Lock()
        self._generation = 0
        self._offer: _Offer | None = None
        self._beating: asyncio.Task[None] | None = None

    @property
    def _replica(self) -> str:
        """Children that each connect their copy of one agent are separate replicas."""
        return f"{self._id}{os.getpid()}"

    async def advertise(
        self, descriptor: Canonical[Descriptor], callbacks: Callbacks, timeout: float
    ) -> None:
        self._channel.check_process()
        async with self._turn:
            # If this fails, the old offer lapses: its owner has said that it is out of date.
            await end(self._beating)
            self._generation += 1
            self._offer = offer = _Offer(descriptor, callbacks, self._generation)
            await self._consultant.serve(descriptor.value, callbacks)
            await with_retries(lambda seconds: self._send(offer, seconds), timeout)
            self._beating = asyncio.create_task(self._beat(offer))

    async def withdraw(self) -> None:
        async with self._turn:
            await end(self._beating)
            offer, self._offer = self._offer, None
            if offer:
                # If this is lost, the advertisement lapses by itself.
                with contextlib.suppress(Error):
                    await self._refer(Withdraw, offer, 1)
            await self._consultant.stop()

    async def _beat(self, offer: _Offer) -> None:
        lifetime = presence_seconds(offer.descriptor.value)
        patience = max(lifetime / 5, 0.5)
        trouble = None
        while True:
            await asyncio.sleep(lifetime * (random.uniform(0, 0.1) + (0 if trouble else 0.2)))
            try:
                if (await self._refer(Heartbeat, offer, patience)).generation != offer.generation:
                    await self._send(offer, patience)
                trouble = None
            except Error as error:
                if error.code != trouble:
                    _log.warning("%s's heartbeat failed: %s", self._channel.name, error)
                trouble = error.code

    async def _send(self, offer: _Offer, timeout: float) -> Standing:
        return await self._channel.ask(
            Advertise,
            Standing,
            timeout,
            replica=self._replica,
            generation=offer.generation,
            descriptor=Raw(offer.descriptor.json),
            answers=offer.callbacks.on_query is not None,
            approves=offer.callbacks.approve is not None,
        )

    async def _refer(
        self, kind: type[Heartbeat | Withdraw], offer: _Offer, timeout: float
    ) -> Standing:
        which: dict[str, Any] = {"generation": offer.generation, "digest": offer.descriptor.digest}
        return await self._channel.ask(kind, Standing, timeout, replica=self._replica, **which)
