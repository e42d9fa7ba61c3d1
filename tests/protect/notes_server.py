"""A remote server of the official SDK, on loopback, that wants a token."""

import socket

import uvicorn
from mcp.server.mcpserver import MCPServer
from starlette.responses import Response

server = MCPServer("notes", version="1")
notes: list[str] = []


@server.tool()
def remember(text: str) -> str:
    notes.append(text)
    return "noted"


@server.tool()
def recall(query: str) -> str:
    return "\n".join(note for note in notes if query in note)


endpoint = server.streamable_http_app()


async def app(scope, receive, send):
    is_known = scope["type"] != "http" or (b"authorization", b"Bearer hunter2") in scope["headers"]
    await (endpoint if is_known else Response(status_code=401))(scope, receive, send)


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
