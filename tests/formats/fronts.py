"""Drive `mcp wrap` and the hook, which keep files of their own."""

import json

from tests.gateway.scripted_mcp import Script
from tests.hook.support import event
from tests.support.processes import cli

SECRET_KEY = "a throwaway secret"

_HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test"}}
_LISTING = [
    {"id": 1, "method": "initialize", "params": _HELLO},
    {"method": "notifications/initialized"},
    {"id": 2, "method": "tools/list"},
]
_DOCUMENTS = {
    "request": {"want": {"tools": ["*"]}},
    "policy": {"rules": [{"name": "vet", "allow": {"tools": ["*"]}, "approve_changes": ["*"]}]},
}


def shown_by_wrap(folder, approvals, tools):
    """The names that a client is shown of a server with these definitions."""
    server, flags = Script(folder), ["--approvals", approvals]
    server.set(pages=[tools], speaks=[_HELLO["protocolVersion"]])
    for name, document in _DOCUMENTS.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
        flags += [f"--{name}", folder / f"{name}.json"]
    lines = "".join(json.dumps({"jsonrpc": "2.0"} | each) + "\n" for each in _LISTING)
    replies = cli("mcp", "wrap", *flags, "--", *server.command, input=lines).stdout.splitlines()
    (listed,) = (each for each in map(json.loads, replies) if each.get("id") == 2)
    return [tool["name"] for tool in listed["result"]["tools"]]


def hook_reading(path, *flags, code, env):
    """What the hook says to a read of that path."""
    call = json.dumps(event("/", "Read", {"file_path": path}))
    env = env | {"CAPNEG_SECRET_KEY": SECRET_KEY}
    return cli("hook", "--hook-timeout=50", *flags, code=code, env=env, input=call).stderr
