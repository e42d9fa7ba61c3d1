"""Save what the installed capneg stores: `python -m tests.formats.make FOLDER`."""

import asyncio
import json
import socket
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from capneg.manifest import advertise, bind, create_manifest, issue_query
from capneg_ops.jetstream import on_stream, stream_names
from tests.formats import story
from tests.formats.fronts import SECRET_KEY, shown_by_wrap
from tests.support.commands import command
from tests.support.stack import running_stack

LISTINGS = ["audit list", "audit calls", "agents", "approvals", "grants --all"]
_NOT_KEPT = {"logs", "lock"}


def make(out, work):
    out.mkdir(parents=True)
    with running_stack(work, story.POLICY, "--workers", "1") as stack:
        expected = asyncio.run(story.tell(stack))
        stack.command("audit", "retention", "--keep", "forever")
        asyncio.run(_keep_for_ever(stack))
        expected["listings"] = {words: _json(stack, *words.split()) for words in LISTINGS}
        stack.command("audit", "export", "--out", out / "audit.jsonl")
        (out / "audit-keys.json").write_text(stack.command("audit", "keys").stdout)
        expected["messages"] = _json(stack, "store", "backup", out / "store.zip")["messages"]
    _pack(stack.folder, out / "stack.tar.gz")

    # Nothing connects to these.
    servers = "--nats-url", "nats://nats.invalid:4222", "--redis-url", "redis://redis.invalid:6379"
    setup = work / "setup"
    command("setup", "--dir", setup / "keys", "--secrets", setup / "secrets", *servers)
    _pack(setup, out / "setup.tar.gz")

    _bind_a_manifest(out)
    expected["wrapped_tools"] = _wrap_a_changing_server(out, work)
    expected |= {"servers": servers, "time": int(time.time())}
    _write(out / "expected.json", expected)
    for path in out.glob("*.json*"):
        _check_anonymous(path)


async def _keep_for_ever(stack):
    """`audit retention` leaves out the calls and the notices."""
    async with stack.store() as store:
        for name in await stream_names(store):
            if (config := (await on_stream(store, "INFO", name))["config"])["max_age"]:
                await on_stream(store, "UPDATE", name, config | {"max_age": 0})


def _bind_a_manifest(out):
    read = ["/project/**"]
    scope = {"read": read, "forbid": ["/project/secrets"]}
    manifest = create_manifest("coder", ["read_file"], scope=scope, secret_key=SECRET_KEY)
    negotiation = advertise(issue_query("planner", "coder"), manifest)
    bind(negotiation, agreed_scope_read=read, secret_key=SECRET_KEY)
    _write(out / "manifest.json", manifest.to_dict())
    _write(out / "binding.json", negotiation.to_dict())


def _wrap_a_changing_server(out, work):
    kept, changed = ({"name": name, "inputSchema": {"type": "object"}} for name in ("kept", "new"))
    for tools in ([kept], [kept, changed]):
        shown_by_wrap(work, out / "wrap-approvals.json", tools)
    return tools


def _json(stack, *words):
    return json.loads(stack.command(*words, "--json").stdout)


def _write(path, value):
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n")


def _pack(folder, archive):
    """An archive keeps the modes and the empty folders, which git would not."""

    def without_owner(member):
        if Path(member.name).name in _NOT_KEPT:
            return None
        if member.isfile():
            _check_anonymous(folder / member.name)
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "w:gz") as packed:
        packed.add(folder, ".", filter=without_owner)


def _check_anonymous(path):
    local = (tempfile.gettempdir(), Path.home(), Path.cwd(), sys.prefix, socket.gethostname())
    # A shorter one would turn up by chance in the keys.
    for text in (f"{each}/" if "/" in str(each) else each for each in local):
        assert len(text) < 5 or text.encode() not in path.read_bytes(), f"{path} names {text}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(sys.argv[1]).absolute(), Path(scratch))
