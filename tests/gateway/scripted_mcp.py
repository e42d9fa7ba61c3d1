"""An MCP server that a test scripts through a file, and that notes all that it receives.

It checks nothing, and does whatever it is told: the tool `emit` sends the messages in its
arguments, `hang` never answers, `quit` ends the process, `wait` blocks it until a file
`go` exists, and any other returns `result`. The argument `set` changes that process's script alone.

`on` in the script says what else a message causes, by its method or `answer`: `set`, `send`,
`delay` (seconds before those), `ignore` or `exit`.
"""

import json
import sys
import threading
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


def write(messages):
    sys.stdout.write("".join(json.dumps(each) + "\n" for each in messages))
    sys.stdout.flush()


class Script:
    def __init__(self, folder):
        self.folder = folder
        self.own = {}
        self.start = 0

    @property
    def command(self):
        return [sys.executable, "-IS", __file__, str(self.folder)]

    @property
    def state(self):
        usual = {"speaks": [*HANDSHAKES, STATELESS], "pages": [list(map(tool, TOOLS))]}
        usual |= {"capabilities": {"tools": {"listChanged": True}}}
        return usual | json.loads(self._read("script.json") or "{}") | self.own

    @property
    def starts(self):
        return len(self._read("starts") or "")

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
        params = request.get("params", {})
        arguments = params.get("arguments", {})
        cue = self.state.get("on", {}).get(request.get("method", "answer"), {})
        if "method" not in request or "id" not in request or cue.get("ignore"):
            return self._react(cue)
        self.own |= arguments.get("set", {})
        if params.get("name") == "quit":
            sys.exit(1)
        while params.get("name") == "wait" and self._read("go") is None:
            time.sleep(0.01)
        sent = [{"jsonrpc": "2.0"} | each for each in arguments.get("messages", [])]
        if params.get("name") == "hang" or request["method"] == "subscriptions/listen":
            return sent
        reply = {"jsonrpc": "2.0", "id": request["id"]} | self._reply(request, params)
        return [*sent, *self._react(cue), reply]

    def run(self):
        with self._open("starts", "a") as starts:
            self.start = starts.tell()
            starts.write(".")
        for line in sys.stdin:
            write(self.answer(line))

    def _react(self, cue):
        if cue.get("exit"):
            sys.exit(1)
        if cue.get("delay"):
            later = cue | {"delay": 0}
            threading.Timer(cue["delay"], lambda: write(self._react(later))).start()
            return []
        self.own |= cue.get("set", {})
        return [{"jsonrpc": "2.0"} | each for each in cue.get("send", [])]

    def _page(self, number):
        """With `varies`, each process has its own wording of the tools."""
        state = self.state
        wordings = state.get("varies", [{}])
        wording = wordings[self.start % len(wordings)]
        return (
            [each | wording for each in state["pages"][number]]
            if wording
            else state["pages"][number]
        )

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
        info = state.get("info", {}).get(method, {"name": "mock"})
        hello = {"capabilities": state["capabilities"], "serverInfo": info}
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
            return {"result": {"tools": self._page(number), "cacheScope": "public"} | more}
        usual = params.get("arguments", {}).get("result", {"content": []})
        return {"result": state.get("results", {}).get(method, usual)}


if __name__ == "__main__":
    Script(sys.argv[1]).run()
