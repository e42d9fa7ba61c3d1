"""Carry a request to the next server, and its answer back: one message, or a stream of them."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping

import httpx
from starlette.responses import Response

from capneg._gateway.a2a.protocol import EXTENSION_HEADERS
from capneg._gateway.permit import Permit
from capneg._gateway.web import EventStream, json_response
from capneg._tasks import end
from capneg._upstream import (
    CARD_PATHS,
    HttpClient,
    HttpResponse,
    Id,
    Message,
    failure,
    read_leniently,
)
from capneg_schemas.errors import Denied, Error, Unavailable

Replies = AsyncGenerator[Message, None]


class Relay:
    """For one call. `status`, `is_stream` and `activated` are set once the first reply has come."""

    def __init__(self, http: HttpClient, url: httpx.URL, headers: Mapping[str, str]) -> None:
        self._http = http
        self._url = url
        self._headers = headers
        self.status = 200
        self.is_stream = False
        self.activated: dict[str, str] = {}

    async def replies(self, body: bytes) -> Replies:
        """Post the body. It yields at least one reply, or raises."""
        caller = self._headers.get("capneg-caller")
        async with self._http.open(
            "POST", self._headers, body, self._url, caller=caller
        ) as response:
            self.status, self.is_stream = response.status, response.is_event_stream
            stated = {name: response.header(name) for name in EXTENSION_HEADERS}
            self.activated = {name: v for name, v in stated.items() if v and v.isascii()}
            has_answered = False
            async for message in _events(response) if self.is_stream else response.messages():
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
                # The first is taken below. That starts the generator, so closing it cleans up.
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


async def _events(response: HttpResponse) -> Replies:
    """A2A gives an event's name no meaning, but agents send their failures as `error`."""
    async for name, data in response.events():
        messages = read_leniently(data)
        if name == "error" and not any("error" in m and "method" not in m for m in messages):
            raise Unavailable("the agent's stream has failed", code="upstream")
        for message in messages:
            yield message


async def while_granted(permit: Permit, replies: Replies) -> Replies:
    """Raises `Denied` as soon as the grant lapses, even while the agent is silent."""
    lapse, step = asyncio.create_task(permit.lapse()), None
    try:
        while True:
            await permit.confirm()
            step = asyncio.ensure_future(anext(replies, None))
            await asyncio.wait([step, lapse], return_when=asyncio.FIRST_COMPLETED)
            if lapse.done():
                raise lapse.result()
            if (reply := step.result()) is None:
                return
            await permit.confirm()
            yield reply
    finally:
        await end(lapse, step)
        await replies.aclose()


def not_served() -> Response:
    problem = f"only POST / and GET {CARD_PATHS[0]} are served"
    return json_response(failure(None, Denied(problem, code="not_found")), 404)
