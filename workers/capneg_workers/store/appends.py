"""Append to streams in groups: the writes of one pass of the event loop share a deadline.

nats-py's `publish` spends most of its time on a timeout for each write, and its `publish_async`
never reports a write that JetStream has refused.
"""

import asyncio
import itertools
from typing import Any, Final

import msgspec
import nats.errors
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import APIError, NoStreamResponseError

from capneg._nats import Bus


class Ack(msgspec.Struct, frozen=True):
    seq: int = 0
    duplicate: bool = False
    error: dict[str, Any] | None = None


_ACK: Final = msgspec.json.Decoder(Ack)
_MESSAGE_ID: Final = api.Header.MSG_ID.value


class Appender:
    def __init__(self, bus: Bus, seconds: float) -> None:
        self._bus = bus
        self._seconds = seconds
        self._inbox = ""
        self._numbers = itertools.count()
        self._waiting: dict[str, asyncio.Future[Msg]] = {}
        self._group: list[str] = []

    async def append(self, subject: str, data: bytes, message_id: str | None = None) -> Ack:
        """Raises what nats-py's `JetStreamContext.publish` does."""
        if not self._inbox:
            inbox = self._bus.new_inbox()
            await self._bus.subscribe(f"{inbox}.*", cb=self._acknowledge)
            self._inbox = inbox
        loop, reply_to = asyncio.get_running_loop(), f"{self._inbox}.{next(self._numbers)}"
        if not self._group:
            loop.call_soon(self._close_group)
        self._group.append(reply_to)
        answered = self._waiting[reply_to] = loop.create_future()
        try:
            headers = {_MESSAGE_ID: message_id} if message_id else None
            await self._bus.publish(subject, data, reply_to, headers)
            reply = await answered
        finally:
            del self._waiting[reply_to]
        if not reply.data:
            raise NoStreamResponseError
        if (ack := _ACK.decode(reply.data)).error:
            APIError.from_error(ack.error)
        return ack

    async def _acknowledge(self, reply: Msg) -> None:
        if (answered := self._waiting.get(reply.subject)) and not answered.done():
            answered.set_result(reply)

    def _close_group(self) -> None:
        group, self._group = self._group, []
        asyncio.get_running_loop().call_later(self._seconds, self._time_out, group)

    def _time_out(self, group: list[str]) -> None:
        for answered in filter(None, map(self._waiting.get, group)):
            if not answered.done():
                answered.set_exception(nats.errors.TimeoutError())
