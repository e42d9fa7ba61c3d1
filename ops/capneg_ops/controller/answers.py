"""The controller's answer to one message of a named operator."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from typing import Final

import nats.errors

from capneg._nats import Bus
from capneg._tasks import end
from capneg_ops.admin.orders import ACKNOWLEDGE, HEARTBEAT_SECONDS, LAST
from capneg_schemas.encoding import encode
from capneg_schemas.errors import Error, Unavailable
from capneg_workers import FAILURE, Failure

RECEIVED: Final = "received."
"""After an operator's prefix, it begins the subject that acknowledges a part."""
_PATIENCE_SECONDS: Final = 60


class Answer:
    """`inbox` is known to be the sender's own, or is empty. `prefix` is that of its subjects."""

    def __init__(self, bus: Bus, inbox: str, prefix: str) -> None:
        self._bus = bus
        self._inbox = inbox
        self._prefix = prefix

    async def reply(self, data: bytes, headers: dict[str, str] | None = None) -> None:
        if self._inbox:
            with contextlib.suppress(OSError, nats.errors.Error):
                await self._bus.publish(self._inbox, data, headers=headers)

    async def fail(self, error: Error) -> None:
        await self.reply(encode(Failure.of(error)), {FAILURE: "1"})

    @contextlib.asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """Meanwhile the operator hears that the controller is alive."""

        async def beat() -> None:
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                await self.reply(b"")

        beating = asyncio.create_task(beat())
        try:
            yield
        finally:
            await end(beating)

    async def send(self, data: bytes) -> None:
        """Each part waits until the one before has arrived, so none is lost unnoticed."""
        for start in range(0, len(data), self._part_size):
            subject = RECEIVED + secrets.token_hex(8)
            received = await self._bus.subscribe(f"{self._prefix}.{subject}")
            try:
                await self.reply(data[start : start + self._part_size], {ACKNOWLEDGE: subject})
                await received.next_msg(_PATIENCE_SECONDS)
            except TimeoutError:
                problem = f"a part of the answer was not taken within {_PATIENCE_SECONDS} s"
                raise Unavailable(problem) from None
            finally:
                await received.unsubscribe()

    async def finish(self, data: bytes) -> None:
        await self.send(data[: -self._part_size])
        await self.reply(data[-self._part_size :], {LAST: "1"})

    @property
    def _part_size(self) -> int:
        return self._bus.max_payload // 2
