"""A link over HTTP keeps its connection, however the server frames its replies."""

import asyncio
import contextlib
from types import SimpleNamespace
from unittest import mock

from capneg._gateway.jsonrpc import read_message, result
from capneg._gateway.mcp import http_link
from capneg._gateway.remote import Remote
from capneg._gateway.web import EventStream, Listener
from tests.support.waiting import PATIENCE


async def test_a_reply_is_passed_on_before_its_stream_ends_and_the_connection_is_used_again():
    ports, replies, may_end = set(), asyncio.Queue(), asyncio.Semaphore(0)

    async def events(number):
        yield result(number, {})
        await may_end.acquire()

    async def handle(request):
        ports.add(request.client.port)
        return EventStream(events(read_message(await request.body())["id"]))

    async def route(_method):
        return remote, {}

    listener = Listener(("127.0.0.1", 0))
    inbox = SimpleNamespace(received=lambda message, _: replies.put_nowait(message))
    link = http_link.HttpLink(route, inbox, "2025-11-25")
    async with listener.serving(handle), contextlib.AsyncExitStack() as exits:
        exits.push_async_callback((remote := Remote(listener.url)).close)
        exits.enter_context(mock.patch.object(http_link, "_LINGER_SECONDS", 2 * PATIENCE))
        for number in range(2):
            await link.send({"jsonrpc": "2.0", "id": number, "method": "ping"})
            asking = link._requests[number]
            assert await asyncio.wait_for(replies.get(), PATIENCE) == result(number, {})
            may_end.release()
            await asking
    assert (len(ports), replies.qsize()) == (1, 0)
