"""An MCP server that a test scripts through a file, and that notes all that it receives.

It checks nothing, and does whatever it is told: the tool `emit` sends the messages in its
arguments, `hang` never answers, `quit` ends the process, `wait` blocks it until a file
`go` exists, and any other returns `result`.
"""

import json
import sys
import time

STATELESS = "2026-07-28"
HANDSHAKES = ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"]
TOOLS = ["read", "send", "emit", "hang", "quit", "wait"]


def tool(name, **more):
    return {"name": name, "inputSchema": {"type": "object", "properties": {}}} | more


def taking(name, **properties):
    """A tool with those arguments. A plain name stands for that type."""
    typed = {k: {"type": v} if isinstance(v, str) else v for k, v in properties.items()}
    return tool(name, inputSchema={"type": "object", "properties": typed})


class Script:
    def __init__(self, folder):
        self.folder = folder

    @property
    def command(self):
        return [sys.executable, "-IS", __file__, str(self.folder)]

    @property
    def state(self):
        usual = {"speaks": [*HANDSHAKES, STATELESS], "pages": [list(map(tool, TOOLS))]}
        usual |= {"capabilities": {"tools": {"listChanged": True}}}
        return usual | json.loads(self._read("script.json") or "{}")

    def set(self, **changes):
        (self.folder / "next.json").write_text(json.dumps(self.state | changes))
        (self.folder / "next.json").replace(self.folder / "script.json")

    def received(self, method=None):
        lines = (self._read("received.jsonl") or "").split("\n")[:-1]
        return [each for each in map(json.loads, lines) if method in (None, each.get("method"))]

    def called(self):
        return [call["params"]["name"] for call in self.received("tools/call")]

    def answer(self, text):
        """The messages to send back."""
        with self._open("received.jsonl", "a") as log:
            log.write(text.strip() + "\n")
        request = json.loads(text)
        if "method" not in request or "id" not in request:
            return []
        params = request.get("params", {})
        arguments = params.get("arguments", {})
        if params.get("name") == "quit":
            sys.exit(1)
        while params.get("name") == "wait" and self._read("go") is None:
            time.sleep(0.01)
        sent = [{"jsonrpc": "2.0"} | each for each in arguments.get("messages", [])]
        if params.get("name") == "hang" or request["method"] == "subscriptions/listen":
            return sent
        return [*sent, {"jsonrpc": "2.0", "id": request["id"]} | self._reply(request, params)]

    def _open(self, name, mode="r"):
        # The server starts hundreds of times, and importing pathlib would add a third to each.
        return open(f"{self.folder}/{name}", mode)  # noqa: PTH123

    def _read(self, name):
        try:
            with self._open(name) as file:
                return file.read()
        except FileNotFoundError:
            return None

    def _reply(self, request, params):
        state, method = self.state, request["method"]
        hello = {"capabilities": state["capabilities"], "serverInfo": {"name": "mock"}}
        handshakes = [each for each in state["speaks"] if each != STATELESS]
        if method == "initialize" and handshakes:
            offer = params["protocolVersion"]
            agrees = offer in handshakes or state.get("echoes")
            return {"result": hello | {"protocolVersion": offer if agrees else handshakes[0]}}
        if method == "server/discover" and STATELESS in state["speaks"]:
            return {"result": hello | {"supportedVersions": state["speaks"]}}
        if method in ("initialize", "server/discover"):
            return {"error": {"code": -32600, "message": "not here"}}
        if method == "tools/list":
            number = int(params.get("cursor", 0))
            more = {"nextCursor": str(number + 1)} if number + 1 < len(state["pages"]) else {}
            return {"result": {"tools": state["pages"][number], "cacheScope": "public"} | more}
        usual = params.get("arguments", {}).get("result", {"content": []})
        return {"result": state.get("results", {}).get(method, usual)}


if __name__ == "__main__":
    script = Script(sys.argv[1])
    for line in sys.stdin:
        for message in script.answer(line):
            print(json.dumps(message), flush=True)
