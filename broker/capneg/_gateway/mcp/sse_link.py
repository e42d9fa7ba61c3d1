"""A link over the HTTP+SSE of 2024-11-05: one long stream, whose first event says where to post."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Final

import httpx

from capneg._gateway.jsonrpc import Message, encode, read_leniently
from capneg._gateway.mcp.link import Inbox
from capneg._gateway.remote import Remote, stream_events
from capneg._live.web import EVENT_STREAM
from capneg._tasks import end
from capneg_schemas.errors import Unavailable

_SENDING_SECONDS: Final = 30


class SseLink:
    def __init__(self, remote: Remote, inbox: Inbox) -> None:
        self._remote = remote
        self._mailbox: httpx.URL | None = None
        self._is_settled = asyncio.Event()
        self._listening = asyncio.create_task(self._listen(inbox))

    async def send(self, message: Message, headers: Mapping[str, str] | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SENDING_SECONDS):
                await self._is_settled.wait()
                if self._mailbox:
                    async with self._remote.open(
                        "POST", {}, encode(message), self._mailbox
                    ) as sent:
                        if sent.is_success:
                            return
        raise Unavailable("the server does not take messages", code="upstream")

    async def close(self) -> None:
        await end(self._listening)

    async def _listen(self, inbox: Inbox) -> None:
        with contextlib.suppress(Unavailable, httpx.InvalidURL, ValueError):
            async with self._remote.open("GET", {"accept": EVENT_STREAM}) as response:
                async for name, data in stream_events(response):
                    if name == "endpoint":
                        self._mailbox = self._remote.url.join(data.strip())
                        self._is_settled.set()
                    for message in read_leniently(data) if name == "message" else ():
                        inbox.received(message, None)
        self._mailbox = None
        self._is_settled.set()
        inbox.ended(Unavailable("the server's stream has ended", code="upstream"))
