"""Carry a request to the next server, and its answer back: one message, or a stream of them."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping

import httpx
from starlette.responses import Response

from capneg._gateway.a2a.dialects import EXTENSION_HEADERS
from capneg._gateway.incoming import Incoming
from capneg._gateway.jsonrpc import Id, Message, failure, read_leniently
from capneg._gateway.permit import Permit
from capneg._gateway.remote import Remote, read_messages, stream_events
from capneg._gateway.web import EventStream, json_response
from capneg._tasks import end
from capneg_schemas.errors import Error, Unavailable

Replies = AsyncGenerator[Message, None]


class Relay:
    """What it says of the answer holds once the first reply has come."""

    def __init__(self, remote: Remote, url: httpx.URL, headers: Mapping[str, str]) -> None:
        self._remote = remote
        self._url = url
        self._headers = headers
        self.status = 200
        self.is_stream = False
        self.activated: dict[str, str] = {}

    async def replies(self, body: bytes) -> Replies:
        """At least one."""
        async with self._remote.open("POST", self._headers, body, self._url) as response:
            self.status, self.is_stream = response.status, response.is_event_stream
            stated = {name: response.header(name) for name in EXTENSION_HEADERS}
            self.activated = {name: v for name, v in stated.items() if v and v.isascii()}
            has_answered = False
            async for message in (_events if self.is_stream else read_messages)(response):
                if "method" not in message and (response.is_success or "error" in message):
                    has_answered = True
                    yield message
        if not has_answered:
            problem = f"the agent answered HTTP {self.status}, with no JSON-RPC reply"
            raise Unavailable(problem, code="upstream")

    async def reply(self, body: bytes) -> Message:
        async with contextlib.aclosing(self.replies(body)) as replies:
            return await anext(replies)

    async def respond(self, replies: Replies, request_id: Id | None, *, streams: bool) -> Response:
        """An error ahead of the first reply is raised. A later one is the stream's last event."""

        async def events() -> Replies:
            async with contextlib.aclosing(replies):
                first = await anext(replies) | {"id": request_id}
                # Once to be looked at here. Having begun, the generator cleans up when closed.
                yield first
                yield first
                try:
                    async for reply in replies:
                        yield reply | {"id": request_id}
                except Error as error:
                    yield failure(request_id, error)

        stream = events()
        first = await anext(stream)
        if streams and self.is_stream:
            return EventStream(stream, self.activated)
        await stream.aclose()
        return json_response(first, 200, self.activated)


async def _events(response: Incoming) -> Replies:
    """A2A gives an event's name no meaning, but agents send their failures as `error`."""
    async for name, data in stream_events(response):
        messages = read_leniently(data)
        if name == "error" and not any("error" in m and "method" not in m for m in messages):
            raise Unavailable("the agent's stream has failed", code="upstream")
        for message in messages:
            yield message


async def while_standing(permit: Permit, replies: Replies) -> Replies:
    """Raises `Denied` as soon as the grant lapses, even while the agent is silent."""
    lapse, step = asyncio.create_task(permit.lapse()), None
    try:
        while True:
            permit.confirm()
            step = asyncio.ensure_future(anext(replies, None))
            await asyncio.wait([step, lapse], return_when=asyncio.FIRST_COMPLETED)
            if lapse.done():
                raise lapse.result()
            if (reply := step.result()) is None:
                return
            permit.confirm()
            yield reply
    finally:
        await end(lapse, step)
        await replies.aclose()
