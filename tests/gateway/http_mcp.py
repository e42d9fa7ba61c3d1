"""The scripted server behind either of MCP's HTTP transports."""

import contextlib
import itertools
import json
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Site(ThreadingHTTPServer):
    def __init__(self, script, is_streamable):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.script, self.is_streamable = script, is_streamable
        self.names = map(str, itertools.count())
        self.sessions, self.headers = {}, []
        self.failures_left = self.failures = self.held = 0
        self.redirect = None
        """Where `/mcp` leads, if it is no endpoint itself."""
        self.is_open = threading.Event()
        self.is_open.set()
        self.lock = threading.Lock()

    def handle_error(self, request, client_address):
        """A client may close its session before its GET is answered."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in ({"content_type": "application/json"} | headers).items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def parse_request(self):
        is_valid = super().parse_request()
        if is_valid and self.server.redirect and self.path == "/mcp":
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.reply(307, location=self.server.redirect)
            return False
        return is_valid

    def do_DELETE(self):
        self.server.sessions.pop(self.headers["mcp-session-id"], None)
        self.reply(204)

    def do_GET(self):
        if self.server.is_streamable:
            return self.reply(405)
        name = next(self.server.names)
        self.server.sessions[name] = waiting = queue.Queue()
        first = f"event: endpoint\r\ndata: /post/{name}\r\n\r\n"
        self.reply(200, first.encode(), content_type="text/event-stream")
        with contextlib.suppress(OSError):
            while message := waiting.get():
                self.wfile.write(f"data: {json.dumps(message)}\n\n".encode())
        return None

    def do_POST(self):
        site = self.server
        text = self.rfile.read(int(self.headers["content-length"])).decode()
        if not site.is_open.is_set():
            with site.lock:
                site.held += 1
            site.is_open.wait()
        with site.lock:
            site.headers.append(self.headers)
            if site.failures_left:
                site.failures_left -= 1
                site.failures += 1
                return self.reply(503)
        if not site.is_streamable:
            waiting = site.sessions.get(self.path.rpartition("/")[2])
            for message in site.script.answer(text) if waiting else ():
                waiting.put(message)
            return self.reply(202 if waiting else 405)
        name, session = self.headers["mcp-session-id"], {}
        if name and name not in site.sessions:
            return self.reply(404)
        if json.loads(text).get("method") == "initialize":
            site.sessions[name := next(site.names)] = None
            session = {"mcp_session_id": name}
        sent = site.script.answer(text)
        if not sent:
            return self.reply(202)
        return self.reply(400 if "error" in sent[-1] else 200, json.dumps(sent).encode(), **session)


@contextlib.contextmanager
def http_mcp(script, is_streamable=True):
    with Site(script, is_streamable) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield site
        finally:
            site.is_open.set()
            site.shutdown()
            for waiting in filter(None, site.sessions.values()):
                waiting.put(None)
