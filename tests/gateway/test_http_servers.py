"""The habits of MCP servers over HTTP, as the client that every gateway uses meets them."""

import asyncio
import contextlib
import gzip
import itertools
import json
import time

import pytest
from starlette.responses import JSONResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import request_response

from capneg._gateway.web import Listener
from capneg._upstream import INITIALIZED, MAX_MESSAGE_BYTES, HttpUpstream, result
from capneg._upstream.mcp import http_session
from capneg_schemas.errors import Unavailable
from tests.readers.test_live_http import hosting
from tests.support.waiting import PATIENCE, eventually

REVISION = "2025-11-25"
DONE = {"content": []}
NEWS = {"jsonrpc": "2.0", "method": "notifications/message"}


def error(request_id, text="no such session", code=-32000):
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": text}}


def event(message):
    return f"data: {json.dumps(message)}\n\n"


def stream(*parts, status=200):
    """A part is text to send, a queue of such parts, or an event to wait for."""

    async def body():
        for part in parts:
            if isinstance(part, asyncio.Queue):
                while text := await part.get():
                    yield text
            elif isinstance(part, asyncio.Event):
                await part.wait()
            else:
                yield part

    return StreamingResponse(body(), status, media_type="Text/Event-Stream; charset=utf-8")


class Server:
    """A strict server with sessions. A test replaces the methods that have a habit."""

    def __init__(self):
        self.sessions, self.names = set(), map(str, itertools.count())
        self.requests, self.heard, self.gets = [], [], []
        self.capabilities = {"tools": {}}
        self.told = asyncio.Queue()
        """What the client passes on of the server's own messages."""

    async def handle(self, request):
        self.requests.append(request)
        if request.method == "GET":
            self.gets.append(request.headers.get("last-event-id"))
            return self.get(request)
        name = request.headers.get("mcp-session-id")
        if request.method == "DELETE":
            return self.delete(name)
        assert request.headers["accept"] == "application/json, text/event-stream"
        message = await request.json()
        if message.get("method") == "initialize":
            assert not {"mcp-session-id", "mcp-protocol-version"} & set(request.headers)
            return self.initialize(message)
        if name not in self.sessions:
            return self.unknown(message)
        assert request.headers["mcp-protocol-version"] == REVISION
        self.heard.append(message.get("method"))
        if "id" not in message or "method" not in message:
            return self.notified(message)
        if message["method"] == "tools/call":
            return self.call(message["id"])
        if message["method"] == "ping":
            return self.ping(message["id"])
        return JSONResponse(result(message["id"], {"tools": [{"name": "a"}]}))

    def greeting(self, message):
        hello = {"protocolVersion": REVISION, "capabilities": self.capabilities}
        return result(message["id"], hello)

    def initialize(self, message):
        self.sessions.add(name := next(self.names))
        headers = {"mcp-session-id": name, "set-cookie": f"replica={name}; Path=/"}
        return JSONResponse(self.greeting(message), headers=headers)

    def get(self, request):
        return Response(status_code=405)

    def delete(self, name):
        self.sessions.discard(name)
        return Response()

    def unknown(self, message):
        return Response(status_code=404)

    def notified(self, message):
        return Response(status_code=202)

    def ping(self, number):
        return JSONResponse(result(number, {}))

    def call(self, number):
        return JSONResponse(result(number, DONE))


@pytest.fixture
async def server():
    server, listener = Server(), Listener(("127.0.0.1", 0))

    async def handle(request):
        return await server.handle(request)

    async def connect():
        client = server.upstream.client(REVISION, lambda m, _: server.told.put_nowait(m))
        exits.push_async_callback(client.aclose)
        await client.request("initialize", {"protocolVersion": REVISION})
        await client.send(INITIALIZED)
        return client

    async with listener.serving(request_response(handle)), contextlib.AsyncExitStack() as exits:
        url, given = f"{listener.url}/mcp", {"Cookie": "key=given"}
        server.upstream = HttpUpstream(url, given, PATIENCE, is_local=None)
        exits.push_async_callback(server.upstream.aclose)
        server.connect = connect
        yield server


async def call(client):
    """As a gateway forwards it. Gives the result, or the error."""
    pending = client.new_request()
    await client.send({"jsonrpc": "2.0", "id": pending.number, "method": "tools/call"})
    reply = await asyncio.wait_for(pending.take(lambda: True), PATIENCE)
    return reply.get("result", reply.get("error"))


@pytest.mark.parametrize(
    "framing",
    [
        "\ufeffdata: REPLY\n\n",
        "id: 1\ndata:\n\n: hello\n\nevent: message\ndata:REPLY\n\n",
        "event: ping\r\ndata: {}\r\n\r\nevent:\r\ndata: REPLY\r\n\r\n",
        "data: a log line\r\rdata:\rdata: REPLY\r\r",
        "retry: soon\ndata: REPLY\n\r\n",
        event(error(None)) + event(error("other")) + event(result(999, {})) + "data: REPLY\n\n",
        "data: [REPLY, REPLY]\n\n",
    ],
)
async def test_a_reply_is_found_in_a_stream_that_stays_open(server, framing):
    def answer(number):
        return stream(*framing.replace("REPLY", json.dumps(result(number, DONE))), asyncio.Event())

    server.call = answer
    assert await call(await server.connect()) == DONE


async def test_a_compressed_reply_with_its_id_as_text(server):
    headers = {"content-encoding": "GZIP", "content-type": "Application/JSON; charset=UTF-8"}
    server.call = lambda number: Response(
        gzip.compress(json.dumps(result(str(number), DONE)).encode()), headers=headers
    )
    assert await call(await server.connect()) == DONE


async def test_a_calls_stream_is_resumed_as_often_and_as_late_as_the_server_asks(server):
    def get(request):
        times.append(time.monotonic())
        return {
            "a": stream(f"id: b\nretry: 1\n{event(NEWS)}", 'id: cut\ndata: {"jsonrpc'),
            "b": stream("id: c\n\n"),
            "c": stream(event(result(2, DONE))),
        }.get(request.headers.get("last-event-id"), Response(status_code=405))

    times, server.get = [], get
    server.call = lambda _: stream("id: a\nretry: 100\ndata:\n\n")
    client, started = await server.connect(), time.monotonic()
    assert await call(client) == DONE
    assert (server.gets, server.heard.count("tools/call")) == ([None, "a", "b", "c"], 1)
    assert times[1] - started >= 0.1
    assert (server.told.get_nowait(), server.told.empty()) == (NEWS, True)


@pytest.mark.parametrize(
    ("sent", "cause"), [("id: a\n\n", "cannot be resumed"), (event(NEWS), "with no reply")]
)
async def test_a_call_whose_stream_is_lost_fails_and_does_not_run_again(
    server, monkeypatch, sent, cause
):
    def answer(_):
        server.sessions.clear()
        return stream(sent)

    monkeypatch.setattr(http_session, "_RESUMING_PAUSE", 0.001)
    server.call, server.get = answer, lambda _: Response(status_code=404)
    assert cause in (await call(await server.connect()))["message"]
    assert server.heard.count("tools/call") == 1


async def test_the_servers_own_stream_is_resumed_and_begun_anew_if_that_is_refused(server):
    answers = [stream(f"id: a\nretry: 1\n{event(NEWS)}"), Response(status_code=400)]
    server.get = lambda _: answers.pop(0) if answers else stream(event(NEWS), asyncio.Event())
    await server.connect()
    assert [await asyncio.wait_for(server.told.get(), PATIENCE) for _ in range(2)] == [NEWS] * 2
    assert server.gets == [None, "a", None]


@pytest.mark.parametrize("status", [200, 204, 400, 404, 405])
async def test_any_answer_to_a_notification_a_get_or_a_delete_will_do(server, status):
    server.notified = server.get = server.delete = lambda _: Response(status_code=status)
    client = await server.connect()
    await asyncio.wait_for(client._transport._session._listening, PATIENCE)
    assert await call(client) == DONE
    await client.aclose()
    assert (len(server.sessions), len(server.gets)) == (1, 1)


async def test_a_reply_may_come_on_the_servers_own_stream_if_it_has_one(server):
    def accept(number):
        events.put_nowait(event(result(number, DONE)))
        return Response(status_code=202)

    events, server.call = asyncio.Queue(), accept
    assert "HTTP 202, with no reply" in (await call(await server.connect()))["message"]
    events, server.get = asyncio.Queue(), lambda _: stream(events)
    assert await call(await server.connect()) == DONE


@pytest.mark.parametrize(
    "unknown",
    [
        lambda _: Response("Not Found", 404),
        lambda _: Response("Invalid or missing session ID", 400),
        lambda _: JSONResponse(error(None), 400),
        lambda message: JSONResponse(error(message.get("id"), code=-32600), 400),
    ],
)
async def test_a_lost_session_is_opened_again_once_and_each_call_runs_once(server, unknown):
    server.unknown, server.capabilities = unknown, {"tools": {"listChanged": True}}
    client = await server.connect()
    for method, uri in [("subscribe", "a"), ("subscribe", "b"), ("unsubscribe", "a")]:
        await client.request(f"resources/{method}", {"uri": uri})
    server.sessions.clear()
    server.heard.clear()
    assert await asyncio.gather(*(call(client) for _ in range(3))) == [DONE] * 3
    heard = [method for method in server.heard if method != "ping"]
    assert heard == [INITIALIZED["method"], "resources/subscribe", *["tools/call"] * 3]
    assert server.told.get_nowait()["method"] == "notifications/tools/list_changed"


async def test_a_call_that_ran_is_not_sent_again_for_looking_like_one_that_did_not(server):
    for answer in (JSONResponse({"detail": "no"}, 400), RedirectResponse("/mcp?job=1", 302)):
        server.call = server.ping = lambda _, answer=answer: answer
        server.heard.clear()
        assert f"HTTP {answer.status_code}" in (await call(await server.connect()))["message"]
        assert server.heard.count("tools/call") == 1


async def test_a_server_that_keeps_no_session_is_not_asked_for_ever(server):
    client = await server.connect()
    server.sessions = type("Forgetful", (set,), {"add": lambda *_: None})()
    assert "HTTP 404" in (await call(client))["message"]
    assert next(server.names) == "2"


@pytest.mark.parametrize("status", [200, 400, 404, 500])
@pytest.mark.parametrize("has_id", [True, False])
async def test_a_calls_error_is_passed_on_whatever_its_status(server, status, has_id):
    server.call = lambda number: JSONResponse(error(number if has_id else None), status)
    assert await call(await server.connect()) == error(None)["error"]
    assert (server.heard.count("tools/call"), len(server.sessions)) == (1, 1)


async def test_each_session_has_cookies_of_its_own(server):
    for client in [await server.connect(), await server.connect()]:
        await call(client)
    sent = {(r.headers.get("mcp-session-id"), r.headers["cookie"]) for r in server.requests}
    own = {(name, f"key=given; replica={name}") for name in "01"}
    assert sent == {(None, "key=given"), *own}


@pytest.mark.parametrize("status", [302, 307])
async def test_a_redirect_is_followed_with_the_cookie_that_it_sets(server, status):
    async def redirect(request):
        if request.url.path == "/mcp":
            return RedirectResponse("/mcp/", status, headers={"set-cookie": "via=redirect"})
        assert "via=redirect" in request.headers["cookie"]
        return await Server.handle(server, request)

    server.handle = redirect
    assert await call(await server.connect()) == DONE


async def test_a_request_during_the_handshake_is_answered_in_its_session(server):
    def initialize(message):
        server.sessions.add("s")
        ping = {"jsonrpc": "2.0", "id": 0, "method": "ping"}
        response = stream(event(ping), answered, event(server.greeting(message)))
        response.headers["mcp-session-id"] = "s"
        return response

    async def handle(request):
        if request.method == "POST" and await request.json() == result(0, {}):
            assert request.headers["mcp-session-id"] == "s"
            answered.set()
            return Response(status_code=202)
        return await Server.handle(server, request)

    answered, server.initialize, server.handle = asyncio.Event(), initialize, handle
    assert await call(await server.connect()) == DONE


@pytest.mark.environment
async def test_many_silent_calls_neither_time_out_nor_wait_for_each_other(server, monkeypatch):
    client, may_end = await server.connect(), asyncio.Event()
    monkeypatch.setattr(http_session, "SENDING_SECONDS", 0.001)
    server.call = lambda number: stream(may_end, event(result(number, DONE)))
    calls = asyncio.gather(*(call(client) for _ in range(300)))
    await eventually(lambda: server.heard.count("tools/call") == 300)
    may_end.set()
    assert await calls == [DONE] * 300


@pytest.mark.environment
@pytest.mark.parametrize("way", ["json", "own stream", "shared stream"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: json.dumps("a" * (MAX_MESSAGE_BYTES + (1 << 20))), "larger than 32 MiB"),
        (lambda: "[" * 200 + "]" * 200, "128 levels"),
        (lambda: "[" * 100_000 + "]" * 100_000, "128 levels"),
    ],
)
async def test_a_reply_past_a_limit_fails_only_its_call(server, way, content, cause):
    def answer(number):
        del server.call
        text = f'{{"result":{{"a":{content()}}},"jsonrpc":"2.0","id":{number}}}'
        if way == "shared stream":
            events.put_nowait(f"data: {text}\nid: 1\n\n")
            return Response(status_code=202)
        return Response(text) if way == "json" else stream(f"id: 1\n\ndata: {text}\n\n")

    events = asyncio.Queue()
    server.call, server.get = answer, lambda _: stream(events)
    client = await server.connect()
    assert cause in (await call(client))["message"]
    assert (await call(client), server.gets, len(server.sessions)) == (DONE, [None], 1)


@pytest.mark.parametrize("endpoint", ["post?s=", "/post?s=", "?s="])
async def test_the_older_transport_is_found_and_opened_again(server, monkeypatch, endpoint):
    async def handle(request):
        if request.method == "GET":
            streams.append(asyncio.Queue())
            first = f": hi\n\nevent: ping\ndata: 1\n\nevent: endpoint\ndata: {endpoint}"
            return stream(f"{first}{len(streams) - 1}\n\n", streams[-1])
        if "s" not in request.query_params:
            return Response(status_code=405)
        message, events = await request.json(), streams[int(request.query_params["s"])]
        server.heard.append(method := message["method"])
        if method == "initialize":
            events.put_nowait(event(server.greeting(message)))
        elif method == "tools/call":
            events.put_nowait(event(result(message["id"], DONE)) if len(streams) > 1 else None)
        return Response("Accepted", 202)

    streams, server.handle = [], handle
    client = await server.connect()
    assert "no reply" in (await call(client))["message"]
    assert await call(client) == DONE
    assert server.heard == ["initialize", INITIALIZED["method"], "tools/call"] * 2


async def test_the_older_transport_posts_nowhere_else(server):
    server.initialize = lambda _: Response(status_code=405)
    server.get = lambda _: stream("event: endpoint\ndata: http://server.invalid/\n\n")
    with pytest.raises(Unavailable, match="another origin"):
        await server.connect()


@pytest.mark.environment
async def test_a_survey_waits_as_long_as_a_rate_limit_asks(server):
    async def limit(request):
        method = (await request.json())["method"] if request.method == "POST" else None
        if method and method not in refused:
            refused[method] = time.monotonic()
            return Response(status_code=429, headers={"retry-after": "1"})
        assert time.monotonic() - refused.get(method, 0) >= 1
        return await Server.handle(server, request)

    refused, server.handle = {}, limit
    found = await server.upstream.survey(lambda probe: probe.run())
    assert (list(found.features), found.tools) == ([REVISION], [{"name": "a"}])
    assert INITIALIZED["method"] in server.heard


async def test_a_longer_wait_fails_the_survey_and_holds_back_the_next(server):
    server.initialize = lambda _: Response(status_code=429, headers={"retry-after": "600"})
    with pytest.raises(Unavailable, match="HTTP 429; it asks to wait 600 s"):
        await server.upstream.survey(lambda probe: probe.run())
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(server.upstream.survey(lambda probe: probe.run()), 0.1)
    assert len(server.requests) == 1


async def test_surveys_and_sessions_take_turns_at_a_server_that_allows_one(server):
    def initialize(message):
        if server.sessions:
            return JSONResponse(error(None, "Server already initialized"), 400)
        return Server.initialize(server, message)

    def survey():
        return asyncio.create_task(server.upstream.survey(lambda probe: probe.run()))

    server.initialize = initialize
    surveyed, client = await asyncio.gather(survey(), server.connect())
    with pytest.raises(Unavailable, match="already initialized"):
        await survey()
    waiting = survey()
    assert await call(client) == DONE
    await client.aclose()
    assert (await waiting).features == surveyed.features == {REVISION: ["tools"]}


@pytest.mark.environment
@pytest.mark.parametrize("path", ["/mcp", "/sse"])
async def test_a_server_of_the_sdk_that_closes_a_calls_stream_and_loses_a_session(path):
    from mcp.server.mcpserver import Context, MCPServer
    from mcp.server.streamable_http import EventMessage, EventStore

    class Events(EventStore):
        async def store_event(self, stream_id, message):
            stored.append((stream_id, message))
            return str(len(stored))

        async def replay_events_after(self, last_event_id, send_callback):
            resumed.append(wanted := stored[int(last_event_id) - 1][0])
            for number, (stream_id, message) in enumerate(stored, 1):
                if number > int(last_event_id) and stream_id == wanted and message:
                    await send_callback(EventMessage(message, str(number)))
            return wanted

    sdk, stored, resumed, runs = MCPServer("real"), [], [], itertools.count(1)

    @sdk.tool()
    async def count(context: Context) -> int:
        await context.close_sse_stream()
        return next(runs)

    streamable = sdk.streamable_http_app(event_store=Events(), retry_interval=100)
    with hosting(streamable if path == "/mcp" else sdk.sse_app()) as url:
        upstream = HttpUpstream(url + path, {}, PATIENCE, is_local=None)
        async with (
            contextlib.aclosing(upstream),
            contextlib.aclosing(upstream.client(REVISION, print)) as client,
        ):
            hello = {"capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
            await client.request("initialize", hello | {"protocolVersion": REVISION})
            await client.send(INITIALIZED)
            for number in (1, 2):
                reply = await client.request("tools/call", {"name": "count"})
                assert reply["structuredContent"] == {"result": number}
                session = client._transport._session
                await session.aclose()
                # Under Streamable HTTP, the client is to find that out from the server.
                session.is_lost = path == "/sse"
    assert bool(resumed) == (path == "/mcp")
