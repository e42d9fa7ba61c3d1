"""Carry a request to the next server, and its answer back: one message, or a stream of them."""

import asyncio
import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Final

import httpx
from starlette.requests import Request
from starlette.responses import Response

from capneg._gateway.a2a.protocol import (
    EXTENSION_HEADERS,
    FORWARDED_HEADER,
    error_reply,
    headers_for,
)
from capneg._gateway.permit import Permit
from capneg._gateway.web import EventStream, json_response
from capneg._tasks import end
from capneg._upstream import (
    CARD_PATHS,
    HttpClient,
    HttpResponse,
    Id,
    Message,
    encode,
    failure,
    read_leniently,
)
from capneg_schemas.errors import Denied, Error, Unavailable
from capneg_schemas.instances import split_address

Replies = AsyncGenerator[Message, None]

CARD_SECONDS: Final = 30
"""How often the agent's card is read, and so how long a client may keep the gateway's."""

BAD_GATEWAY: Final = (502, 503, 504)
"""What a reverse proxy answers for a server that is gone."""

_FIRST_EVENT_SECONDS: Final = 1.0
_HEAD_SECONDS: Final = 2.0


class NoJsonRpc(Unavailable):
    """The server answered with something else, such as a reverse proxy's page."""

    code = "upstream"


class Relay(ABC):
    """For one call. Its attributes are those of the latest response, once its head has come."""

    def __init__(self, version: str, extensions: Sequence[str]) -> None:
        self.version = version
        self._extensions = extensions
        self.status = 200
        self.is_stream = False
        self.activated: dict[str, str] = {}
        self.was_held_back = False
        """Whether a gateway says that its agent has received nothing of the call."""

    @abstractmethod
    def replies(self, body: bytes, *, streams: bool = False) -> Replies:
        """Post the body. It yields at least one reply, or raises."""

    async def reply(self, body: bytes) -> Message:
        async with contextlib.aclosing(self.replies(body)) as replies:
            return await anext(replies)

    async def respond(self, replies: Replies, request_id: Id | None, *, streams: bool) -> Response:
        """An error is raised until the response has begun, and then is the stream's last event.

        A stream begins without its first event if that is slow, so that keep-alives can go out.
        """

        async def events() -> Replies:
            first = asyncio.ensure_future(anext(replies))
            try:
                await asyncio.wait([first], timeout=_FIRST_EVENT_SECONDS if streams else None)
                if not self.is_stream:
                    # The head may yet name the extensions that the agent has activated.
                    await asyncio.wait([first], timeout=_HEAD_SECONDS)
                # This is taken below. That starts the generator, so closing it cleans up.
                yield first.result() | {"id": request_id} if first.done() else {}
                try:
                    yield await first | {"id": request_id}
                    async for reply in replies:
                        yield reply | {"id": request_id}
                except Error as error:
                    yield error_reply(request_id, error, self.version)
            finally:
                if not first.done():
                    await end(first)
                await replies.aclose()

        stream = events()
        prompt = await anext(stream)
        if streams and (self.is_stream or not prompt):
            return EventStream(stream, self.activated)
        await stream.aclose()
        return json_response(prompt, 200, self.activated)

    async def _post(
        self,
        http: HttpClient,
        url: httpx.URL,
        headers: Mapping[str, str],
        body: bytes,
        *,
        streams: bool,
    ) -> Replies:
        headers = {**headers, **headers_for(self.version, self._extensions, streams=streams)}
        caller = split_address(headers.get("capneg-caller", ""))[0] or None
        async with http.open("POST", headers, body, url, caller=caller) as response:
            self.status, self.is_stream = response.status, response.is_event_stream
            self.was_held_back = response.header(FORWARDED_HEADER) == "no"
            stated = {name: response.header(name) for name in EXTENSION_HEADERS}
            self.activated = {name: v for name, v in stated.items() if v and v.isascii()}
            has_answered = False
            async for message in _events(response) if self.is_stream else response.messages():
                reply = _as_reply(message)
                if reply and (response.is_success or "error" in reply):
                    has_answered = True
                    yield reply
        if not has_answered:
            raise NoJsonRpc(f"the agent answered HTTP {self.status}, with no JSON-RPC reply")


def _as_reply(message: Message) -> Message | None:
    """With either a result or an error. Some servers write both, and the unused one as null."""
    if message.get("method") is not None:
        return None
    if message.get("error") is not None:
        return {"jsonrpc": "2.0", "id": message.get("id"), "error": message["error"]}
    if "id" in message or "result" in message:
        return {"jsonrpc": "2.0", "id": message.get("id"), "result": message.get("result")}
    return None


async def _events(response: HttpResponse) -> Replies:
    """A2A gives an event's name no meaning, but agents send their failures as `error`."""
    async for name, data in response.events():
        messages = read_leniently(data)
        if name == "error" and not any("error" in (_as_reply(m) or ()) for m in messages):
            raise Unavailable("the agent's stream has failed", code="upstream")
        for message in messages:
            yield message


async def while_granted(permit: Permit, replies: Replies) -> Replies:
    """Raises `Denied` as soon as the permit lapses, even while the agent is silent."""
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


def card_response(request: Request, card: Message) -> Response:
    """HTTP 304 for a client that has this card already."""
    tag = f'"{hashlib.sha256(encode(card)).hexdigest()[:32]}"'
    headers = {"etag": tag, "cache-control": f"max-age={CARD_SECONDS}"}
    known = ",".join(request.headers.getlist("if-none-match")).split(",")
    if {tag, "*"} & {each.strip().removeprefix("W/") for each in known}:
        return Response(status_code=304, headers=headers)
    return json_response(card, 200, headers)


def not_served() -> Response:
    problem = f"only POST / and GET {CARD_PATHS[0]} are served"
    return json_response(failure(None, Denied(problem, code="not_found")), 404)
