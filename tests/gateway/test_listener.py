"""Which requests a listener takes, and what it keeps of them."""

import asyncio
import contextlib
import re

import pytest
from starlette.responses import Response, StreamingResponse
from starlette.routing import request_response

from capneg._gateway import Listener
from tests.support.waiting import PATIENCE

MAX_UNFINISHED_BYTES = 16 << 10
POST = b"POST / HTTP/1.1\r\nhost: a\r\n"
CHUNKED = POST + b"transfer-encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n"
LAST = POST + b"connection: close\r\ncontent-length: 4\r\n\r\nlast"
LONG = b"a" * (2 * MAX_UNFINISHED_BYTES)


async def echo(request):
    body = await request.body()
    return Response(b"<%d%s>" % (len(body), dict(request.scope["headers"]).get(b"mark", b"")))


async def answers(data, after_a_request=False):
    listener = Listener(("127.0.0.1", 0))
    async with listener.serving(request_response(echo)), asyncio.timeout(PATIENCE):
        reader, writer = await asyncio.open_connection("127.0.0.1", listener.port)
        with contextlib.closing(writer):
            if after_a_request:
                writer.write(POST + b"\r\n")
                await reader.readuntil(b"<0>")
            writer.write(data)
            return await reader.read()


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(POST + b"a: " + LONG, id="endless header"),
        pytest.param(POST + b"a: b\r\n" * (MAX_UNFINISHED_BYTES // 4), id="endless headers"),
        pytest.param(b"GET /" + LONG, id="endless path"),
        b"GET / HTTP/1.1\r\n\r\n",
        POST + b"host: b\r\n\r\n",
        POST + b"content-length: 1\r\ncontent-length: 2\r\n\r\n",
        POST + b"content-length: 1\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n",
        CHUNKED.replace(b"chunked", b"gzip, chunked") + b"\r\n" + LAST,
        POST + b"a: b\0c\r\n\r\n",
        b"CONNECT a:1 HTTP/1.1\r\nhost: a\r\n\r\n",
    ],
)
async def test_a_bad_request_is_refused(data):
    assert (await answers(data, after_a_request=True)).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize(
    ("data", "seen"),
    [
        pytest.param(POST + b"content-length: 655360\r\n\r\n" + 20 * LONG, b"655360", id="long"),
        (
            POST + b"connection: upgrade\r\nupgrade: h2c\r\nmark: m\r\ncontent-length: 1\r\n\r\nx",
            b"1m",
        ),
        pytest.param(POST + b"mark: a\r\n mark: b\r\n\r\n", b"0a mark: b", id="folded header"),
        (CHUNKED + b"mark: trailer\r\n\r\n", b"1"),
        (CHUNKED + b"connection: upgrade\r\nupgrade: h2c\r\n\r\n", b"1"),
    ],
)
async def test_a_body_arrives_whole_and_so_does_the_next_request(data, seen):
    assert re.findall(rb"<([^>]+)>", await answers(data + LAST)) == [seen, b"4"]


@pytest.mark.parametrize(
    ("rest", "answered"),
    [
        pytest.param(b"\0", 1, id="bad head"),
        pytest.param(CHUNKED + b"\0\r\n\r\n", 1, id="bad body"),
        pytest.param((POST + b"\r\n") * 100 + b"\0", 101, id="after many"),
    ],
)
async def test_a_refusal_is_not_given_as_the_answer_to_an_earlier_request(rest, answered):
    statuses = re.findall(rb"HTTP/1.1 (\d+)", await answers(POST + b"\r\n" + rest))
    assert statuses == [b"200"] * answered + [b"400"]


async def test_a_stream_ends_when_its_client_leaves_with_a_request_waiting_behind_it():
    has_ended = asyncio.Event()

    async def pieces():
        try:
            while True:
                yield b"piece"
                await asyncio.sleep(0.01)
        finally:
            has_ended.set()

    async def stream(request):
        return StreamingResponse(pieces())

    listener = Listener(("127.0.0.1", 0))
    async with listener.serving(request_response(stream)), asyncio.timeout(PATIENCE):
        reader, writer = await asyncio.open_connection("127.0.0.1", listener.port)
        with contextlib.closing(writer):
            writer.write(2 * (POST + b"\r\n"))
            await reader.readuntil(b"piece")
        await has_ended.wait()
