"""The MCP client's transports: a child's pipes on either event loop, and HTTP's connections."""

import asyncio
import contextlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import uvloop
from starlette.routing import request_response

from capneg._gateway.web import EventStream, Listener
from capneg._upstream import HttpClient, StreamableHttpTransport, read_message, result
from capneg._upstream.mcp.stdio import StdioTransport
from capneg_schemas.errors import Unavailable
from tests.support.waiting import PATIENCE


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_child_gets_real_pipes_and_no_other_descriptor_and_its_end_is_noticed(run):
    async def talk(script):
        heard = asyncio.Queue()
        receiver = SimpleNamespace(
            received=lambda m, _: heard.put_nowait(m), ended=heard.put_nowait
        )
        transport = await StdioTransport.start(["sh", "-c", script], receiver)
        async with asyncio.timeout(PATIENCE):
            await transport.send(large)
            assert await heard.get() == large
            assert str(await heard.get()) == "the server has ended"
            with pytest.raises(Unavailable, match="stopped reading"):
                await transport.send(large)
        await transport.aclose()
        with pytest.raises(ChildProcessError):
            os.waitpid(transport._child.pid, os.WNOHANG)

    large = {"jsonrpc": "2.0", "method": "x" * 300_000}
    with open(os.devnull) as other:  # noqa: PTH123
        os.set_inheritable(other.fileno(), True)
        run(talk(f"test ! -e /dev/fd/{other.fileno()} && head -n 1 /dev/stdin > /dev/stdout"))


async def test_a_reply_is_passed_on_before_its_stream_ends_and_the_connection_is_used_again():
    ports, replies, may_end = set(), asyncio.Queue(), asyncio.Semaphore(0)

    async def events(number):
        yield result(number, {})
        await may_end.acquire()

    async def handle(request):
        ports.add(request.client.port)
        return EventStream(events(read_message(await request.body())["id"]))

    async def destination(_method):
        return http, {}

    listener = Listener(("127.0.0.1", 0))
    receiver = SimpleNamespace(received=lambda message, _: replies.put_nowait(message))
    transport = StreamableHttpTransport(destination, receiver, "2025-11-25")
    async with listener.serving(request_response(handle)), contextlib.AsyncExitStack() as exits:
        exits.push_async_callback((http := HttpClient(listener.url)).aclose)
        exits.enter_context(mock.patch("capneg._upstream.mcp.http._LINGER_SECONDS", 2 * PATIENCE))
        for number in range(2):
            await transport.send({"jsonrpc": "2.0", "id": number, "method": "ping"})
            asking = transport._requests[number]
            assert await asyncio.wait_for(replies.get(), PATIENCE) == result(number, {})
            may_end.release()
            await asking
    assert (len(ports), replies.qsize()) == (1, 0)
