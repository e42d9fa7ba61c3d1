import json
import os
import sys

from mcp import Client, StdioServerParameters

from capneg._readers import parse_json_file, read_text
from tests.support.commands import command

# The official client wants a version, which the scripted server does not state.
_SERVER = """\
#!{python} -IS
import json, runpy, sys
script = runpy.run_path("{source}")["Script"]("{folder}")
for line in sys.stdin:
    for message in script.answer(line):
        message.get("result", {{}}).get("serverInfo", {{}})["version"] = "1"
        print(json.dumps(message), flush=True)
"""


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=2))
    return path


def entry_for(script, *arguments, **members):
    """Through a program of its own, as its folder among the arguments would count as a scope."""
    text = _SERVER.format(python=sys.executable, source=script.command[-2], folder=script.folder)
    program = saved(script.folder / "server", text)
    program.chmod(0o755)
    return {"command": str(program), "args": list(map(str, arguments))} | members


def protect(path, *flags, code=0):
    return command("mcp", "protect", path, *(flags or ["--yes"]), code=code).stdout


def servers_in(path):
    data = parse_json_file(*read_text(path))
    return data.get("mcpServers") or data.get("mcp", data)["servers"]


def started(entry, cwd, variables=None, *, path=None, **options):
    """The official client, on an entry whose variables are filled in as a real client does."""
    text = json.dumps(entry)
    for name, value in (variables or {}).items():
        text = text.replace(f"${{{name}}}", str(value))
    entry = json.loads(text)
    env = {"PATH": path or os.environ["PATH"], "HOME": os.environ["HOME"]} | entry.get("env", {})
    server = StdioServerParameters(command=entry["command"], args=entry["args"], env=env, cwd=cwd)
    return Client(server, **options)


async def said(client, tool, **arguments):
    """The result's text, after `denied: ` or `failed: ` if it is an error."""
    result = await client.call_tool(tool, json.loads(json.dumps(arguments, default=str)))
    text = "\n".join(getattr(part, "text", "") for part in result.content)
    if not result.is_error:
        return text
    return f"{'denied' if 'capneg/denied' in (result.meta or {}) else 'failed'}: {text}"
