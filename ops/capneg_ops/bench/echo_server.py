"""An MCP server that does next to nothing. It speaks on stdio, or over HTTP if given a port."""

import json
import sys
from typing import Any, Final

REVISION: Final = "2025-11-25"
TOOLS: Final = [f"tool_{number}" for number in range(10)]

_TAKES: Final = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
_RESULTS: Final = {
    "initialize": {
        "protocolVersion": REVISION,
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "echo", "version": "1.0"},
    },
    "tools/list": {
        "tools": [
            {"name": name, "description": "Answers with the path.", "inputSchema": _TAKES}
            for name in TOOLS
        ]
    },
}


def _answer(data: bytes) -> bytes:
    message = json.loads(data)
    if "id" not in message:
        return b""
    reply: dict[str, Any] = {"error": {"code": -32601, "message": "no such method"}}
    if message["method"] == "tools/call":
        text = message["params"]["arguments"]["path"]
        reply = {"result": {"content": [{"type": "text", "text": text}]}}
    elif message["method"] in _RESULTS:
        reply = {"result": _RESULTS[message["method"]]}
    return json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}).encode() + b"\n"


def _serve_http(port: int) -> None:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.routing import Route

    async def post(request: Request) -> Response:
        body = _answer(await request.body())
        return Response(body, 200 if body else 202, media_type="application/json")

    application = Starlette(routes=[Route("/mcp", post, methods=["POST"])])
    uvicorn.run(application, port=port, log_level="error", timeout_keep_alive=60)


if __name__ == "__main__":
    if sys.argv[1:]:
        _serve_http(int(sys.argv[1]))
    else:
        for line in sys.stdin.buffer:
            sys.stdout.buffer.write(_answer(line))
            sys.stdout.buffer.flush()
