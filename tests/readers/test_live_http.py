import contextlib
import json
import queue
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.readers.builders import card, versions
from tests.readers.mock_mcp import answer
from tests.support.waiting import PATIENCE, wait_for

EVENTS = {"Content-Type": "text/event-stream"}
NOT_FOUND = 404, {}, ""


@pytest.fixture
def serve():
    """Start a server. `respond(request)` gives the status, the headers, and a text or several."""
    with contextlib.ExitStack() as stack:

        def start(respond):
            class Handler(BaseHTTPRequestHandler):
                def do_GET(self):
                    body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                    self.message = json.loads(body or "{}")
                    status, headers, texts = respond(self)
                    self.send_response_only(status)
                    for header in headers.items():
                        self.send_header(*header)
                    self.end_headers()
                    with contextlib.suppress(ConnectionError):
                        for text in [texts] if isinstance(texts, str) else texts:
                            self.wfile.write(text.encode())

                do_POST = do_DELETE = do_GET  # noqa: N815

            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}"

        yield start


def reply(message, **options):
    whole = {"jsonrpc": "2.0", "id": message["id"]} | answer(message, **options)
    return json.dumps(whole, ensure_ascii=False)


def publishing(path, content):
    return lambda request: (200, {}, json.dumps(content)) if request.path == path else NOT_FOUND


@pytest.mark.parametrize(
    ("published", "asked"),
    [
        ("/.well-known/agent-card.json", ""),
        ("/.well-known/agent.json", "/"),
        ("/shop/.well-known/agent-card.json", "/shop"),
        ("/.well-known/agent-card.json", "/a2a"),
        ("/cards/a.json", "/cards/a.json"),
        ("/v1/card", "/v1/card"),
    ],
)
def test_a_card_is_found(serve, describe, read, published, asked):
    assert describe(serve(publishing(published, card())) + asked) == read(card())


@pytest.mark.parametrize("streams", [False, True])
def test_an_mcp_endpoint_that_refuses_discovery_with_400(serve, describe, streams):
    sessions = []

    def respond(request):
        method = request.message.get("method")
        if request.command == "GET":
            return 405, {}, ""
        if method == "server/discover":
            return 400, {}, reply(request.message)
        if method == "initialize":
            sessions.append("open")
        elif request.headers["Mcp-Protocol-Version"] != "2025-06-18" and request.command == "POST":
            return 400, {}, ""
        elif request.command == "DELETE":
            sessions[int(request.headers["Mcp-Session-Id"])] = "ended"
        if "id" not in request.message:
            return 202, {}, ""
        text = reply(request.message, pages=[["a", "\u2028"], ["b"]])
        headers = {"Mcp-Session-Id": str(len(sessions) - 1)} | (EVENTS if streams else {})
        return 200, headers, f": hi\r\n\r\ndata:\r\n\r\ndata: {text}\r\n\r\n" if streams else text

    url = serve(respond) + "/mcp"
    offer = describe(f"{url}?key=secret")
    assert (versions(offer), offer["tools"]) == (["2025-06-18"], ["a", "b"])
    assert offer["endpoints"] == [{"url": url, "protocol": "mcp"}]
    assert set(sessions) == {"ended"}


def test_the_older_transport_with_one_stream(serve, describe):
    streams = []

    def respond(request):
        if request.command == "GET":
            streams.append(queue.SimpleQueue())
            streams[-1].put("event: endpoint\ndata: /post\n\n")
            return 200, EVENTS, iter(streams[-1].get, None)
        if request.path != "/post":
            return 405, {}, ""
        if "id" in request.message:
            streams[-1].put(f"data: {reply(request.message, speaks=['2024-11-05'])}\n\n")
        return 202, {}, ""

    try:
        offer = describe("--mcp", serve(respond) + "/sse")
    finally:
        for stream in streams:
            stream.put(None)
    assert (versions(offer), offer["tools"]) == (["2024-11-05"], ["a"])


def test_credentials_stay_with_their_origin(serve, describe, monkeypatch):
    seen = {}

    def noting(name, response):
        def respond(request):
            seen[name] = request.headers["X-Key"], request.headers["Authorization"]
            return response

        return serve(respond)

    elsewhere = noting("elsewhere", (200, {}, json.dumps(card())))
    home = noting("home", (307, {"Location": elsewhere}, ""))
    monkeypatch.setenv("CAPNEG_HEADERS", "Authorization: Bearer b\n")
    assert describe(home, "--header", "X-Key: k")["agent"] == "cafe"
    assert seen == {"home": ("k", "Bearer b"), "elsewhere": (None, None)}
    assert "name that URL if you trust it" in describe("--mcp", home, code=2)


@pytest.mark.parametrize(
    ("response", "code", "message"),
    [
        (NOT_FOUND, 2, "found no A2A agent card and no MCP server"),
        ((401, {}, ""), 2, "give credentials with --header"),
        ((503, {}, ""), 3, "HTTP 503"),
        ((302, {"Location": "/again"}, ""), 2, "redirects more than 5 times"),
    ],
)
def test_a_failure_names_its_cause_and_no_secret(serve, describe, response, code, message):
    url = serve(lambda _: response).replace("//", "//me:secret@") + "/?key=secret"
    said = describe(url, "--header", "X-Key: secret", code=code)
    assert message in said
    assert "secret" not in said


def test_an_absent_or_silent_server_is_unavailable(describe):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        assert "cannot be reached" in describe(url, code=3)
        reserved.listen()
        assert "timeout of 0.1 s" in describe(url, "--timeout", 0.1, code=3)


def test_a_reply_without_end_is_cut_off(serve, describe):
    url = serve(lambda _: (200, {}, iter(lambda: " " * 2**20, None)))
    assert "larger than 32 MiB" in describe(f"{url}/card.json", code=2)


@contextlib.contextmanager
def hosting(app):
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_for(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


@pytest.mark.environment
def test_a_server_of_the_mcp_sdk(describe):
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("Real One")

    @server.tool()
    def add(a: int, b: int) -> int:
        return a + b

    with hosting(server.streamable_http_app()) as url:
        offer = describe(f"{url}/mcp")
    assert (offer["agent"], offer["tools"]) == ("real-one", ["add"])
    assert versions(offer) == ["2026-07-28", "2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"]


def test_a_signed_agent_of_the_a2a_sdk(describe, save):
    from a2a.client.card_resolver import parse_agent_card
    from a2a.server.routes import create_agent_card_routes
    from starlette.applications import Starlette

    from tests.readers.test_signatures import SCHEMES, jwk, signed_by_the_sdk

    served = signed_by_the_sdk(card(securitySchemes=SCHEMES, security=[{"jwt": []}]))
    with hosting(Starlette(routes=create_agent_card_routes(parse_agent_card(served)))) as url:
        offer = describe(url, "--keys", save(jwk()))
    assert (offer["skills"], versions(offer)) == (["read"], ["0.3.0"])
    assert offer["options"] == {"auth": ["bearer"], "transport": ["JSONRPC"]}
