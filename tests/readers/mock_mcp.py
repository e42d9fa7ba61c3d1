"""A small MCP server with the faults that its options name. As a program, it speaks over stdio."""

import json
import os
import sys

STATELESS = "2026-07-28"


def answer(request, speaks=("2025-06-18",), pages=(["a"],), discover=None, handshake="counter"):
    """The `result` or `error` member of the reply."""
    method, params = request["method"], request.get("params", {})
    hello = {"capabilities": {"tools": {}}, "serverInfo": {"name": "mock"}}
    if method == "initialize":
        offer = params["protocolVersion"]
        if offer in speaks or handshake == "echo":
            return {"result": hello | {"protocolVersion": offer}}
        if handshake == "counter":
            return {"result": hello | {"protocolVersion": speaks[0]}}
    if method == "server/discover" and discover == "answer":
        return {"result": hello | {"supportedVersions": [STATELESS]}}
    if method == "tools/list":
        # The second page's cursor is the empty text.
        number = len(params["cursor"]) + 1 if "cursor" in params else 0
        more = {"nextCursor": "x" * number} if number + 1 < len(pages) else {}
        return {"result": {"tools": [{"name": name} for name in pages[number]]} | more}
    return {"error": {"code": -32600, "message": "not here"}}


def say(message):
    print(json.dumps({"jsonrpc": "2.0"} | message), flush=True)


def serve(noisy=False, tally=None, afterwards=None, **options):
    """`afterwards` has the options that change with the first handshake, or is "crash"."""
    if tally:
        with open(tally, "a") as file:  # noqa: PTH123 - pathlib would slow each start
            file.write(".")
    handshakes = 0
    for request in map(json.loads, sys.stdin):
        if "id" not in request:
            continue
        handshakes += request["method"] == "initialize"
        if handshakes > 1 and afterwards == "crash":
            sys.exit(1)
        if handshakes > 1:
            options |= afterwards or {}
        if request["method"] == "server/discover" and options.get("discover") == "crash":
            sys.exit(1)
        if request["method"] == "server/discover" and options.get("discover") == "silence":
            continue
        if noisy:
            print('Listening...\n[INFO] up\n{"error": "a log line"}')
            say({"method": "notifications/message"})
            say({"id": request["id"], "method": "ping"})
            assert json.loads(sys.stdin.readline())["result"] == {}
            assert "CAPNEG_SECRET_KEY" not in os.environ
        say({"id": request["id"]} | answer(request, **options))
        if request["method"] == "server/discover" and options.get("discover") == "refuse and crash":
            sys.exit(1)


if __name__ == "__main__":
    serve(**json.loads(sys.argv[1]))
