"""The MCP client's transports: a child's pipes on either event loop, and HTTP's connections."""

import asyncio
import contextlib
import os
import socket
from types import SimpleNamespace
from unittest import mock

import pytest
import uvloop
from starlette.responses import JSONResponse, Response
from starlette.routing import request_response

from capneg._gateway.web import EventStream, Listener
from capneg._upstream import (
    Destination,
    HttpClient,
    McpClient,
    StreamableHttpTransport,
    read_message,
    result,
)
from capneg._upstream.mcp.stdio import StdioTransport
from capneg_schemas.errors import Unavailable
from tests.support.waiting import PATIENCE, eventually


class Replicas(Destination):
    """It moves to the next server when one is down, and to the next key when one is refused."""

    def __init__(self, *servers, keys=("good",)):
        self.servers, self.keys = list(servers), list(keys)

    async def server(self):
        return self.servers[0]

    async def credentials(self, server, method):
        return {"x-key": self.keys[0]}

    async def recover(self, server, credentials, failure):
        left = self.keys if getattr(failure, "status", None) == 401 else self.servers
        return len(left) > 1 and bool(left.pop(0))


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

    listener = Listener(("127.0.0.1", 0))
    receiver = SimpleNamespace(received=lambda message, _: replies.put_nowait(message))
    async with listener.serving(request_response(handle)), contextlib.AsyncExitStack() as exits:
        exits.push_async_callback((http := HttpClient(listener.url)).aclose)
        transport = StreamableHttpTransport(Replicas(http), receiver, "2025-11-25")
        exits.enter_context(
            mock.patch("capneg._upstream.mcp.http_session._LINGER_SECONDS", 2 * PATIENCE)
        )
        for number in range(2):
            await transport.send({"jsonrpc": "2.0", "id": number, "method": "ping"})
            assert await asyncio.wait_for(replies.get(), PATIENCE) == result(number, {})
            may_end.release()
            await asyncio.gather(*transport._session._tasks)
    assert (len(ports), replies.qsize()) == (1, 0)


@contextlib.asynccontextmanager
async def replica(name):
    """Its `ask` puts a question to the client, and returns the answer."""
    heard, answers = [], asyncio.Queue()

    async def ask(number):
        yield {"jsonrpc": "2.0", "id": 0, "method": "roots/list", "params": {"from": name}}
        yield result(number, await answers.get())

    async def handle(request):
        if request.headers["x-key"] != "good":
            return Response(status_code=401)
        if request.method != "POST":
            heard.extend({request.method} - {"GET"})
            return Response(status_code=405)
        message = await request.json()
        heard.append(method := message.get("method"))
        if method == "initialize":
            greeting = result(message["id"], {"protocolVersion": "2025-11-25"})
            return JSONResponse(greeting, headers={"mcp-session-id": name})
        assert request.headers["mcp-session-id"] == name
        if method == "ask":
            return EventStream(ask(message["id"]))
        if "result" in message and message["id"] == 0:
            answers.put_nowait(message["result"])
        return Response(status_code=202)

    listener = Listener(("127.0.0.1", 0))
    async with (
        listener.serving(request_response(handle)),
        contextlib.aclosing(HttpClient(listener.url)) as http,
    ):
        yield http, heard


def client_of(destination, on_message=None):
    async def connect(receiver):
        return StreamableHttpTransport(destination, receiver, "2025-11-25")

    return contextlib.aclosing(McpClient(connect, PATIENCE, on_message))


async def test_a_request_that_did_not_run_is_sent_again_while_there_is_something_new_to_try():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = HttpClient(f"http://127.0.0.1:{closed.getsockname()[1]}")
        async with replica("a") as (up, heard):
            async with client_of(Replicas(down, up, keys=["stale", "good"])) as client:
                await client.request("initialize", {})
            assert heard == ["initialize", "DELETE"]
            for destination, cause in [
                (Replicas(up, keys=["stale", "bad"]), "HTTP 401"),
                (Replicas(down), "cannot be reached"),
            ]:
                async with client_of(destination) as client:
                    with pytest.raises(Unavailable, match=cause):
                        await client.request("initialize", {})


async def test_a_session_moves_with_its_destination_and_an_open_call_ends_where_it_began():
    questions = asyncio.Queue()
    async with (
        asyncio.timeout(PATIENCE),
        replica("old") as (old, heard_by_old),
        replica("new") as (new, heard_by_new),
        client_of(replicas := Replicas(old, new), lambda m, _: questions.put_nowait(m)) as client,
    ):
        await client.request("initialize", {})
        calls, asked = [], []
        for _ in range(2):
            calls.append(asyncio.create_task(client.request("ask", {})))
            asked.append(await questions.get())
            replicas.servers = [new]
        assert "DELETE" not in heard_by_old
        for question in asked:
            await client.send(result(question["id"], question["params"]))
        assert await asyncio.gather(*calls) == [{"from": "old"}, {"from": "new"}]
        await eventually(lambda: "DELETE" in heard_by_old)
        assert heard_by_new == ["initialize", "notifications/initialized", "ask", None]
