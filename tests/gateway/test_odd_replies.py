"""One odd page or stray reply costs neither the server nor another request."""

import asyncio
import contextlib
import json
import re
import sys
import tracemalloc

import pytest

from capneg._readers import Origin
from capneg._upstream import INITIALIZED, CommandUpstream, McpClient, jsonrpc, read_leniently
from capneg._upstream.mcp import client as client_module
from capneg._upstream.mcp import probe as probe_module
from capneg._upstream.mcp.client import Transport
from capneg._upstream.mcp.probe import Probe
from capneg_schemas.errors import Unavailable
from tests.support.waiting import PATIENCE

REFUSAL = {"error": {"code": -32601, "message": "unknown"}}
STRAY = json.dumps({"jsonrpc": "2.0", "id": None} | REFUSAL)
REPLY = '{"jsonrpc": "2.0", "id": ID, "result": {"n": ID}}'


class Lines(Transport):
    """A server in memory. `answer` gives the lines that it writes for a message."""

    def __init__(self, answer, receiver):
        self.answer, self.receiver = answer, receiver

    async def send(self, message, headers=None):
        for line in self.answer(message):
            for each in read_leniently(line):
                self.receiver.received(each, None)

    async def aclose(self):
        pass


def client_of(answer):
    async def connect(receiver):
        return Lines(answer, receiver)

    return McpClient(connect, PATIENCE)


def line(request, members):
    return json.dumps({"jsonrpc": "2.0", "id": request["id"]} | members)


@pytest.mark.parametrize(
    "lines",
    [
        [STRAY, REPLY],
        [REPLY.replace("ID", "99"), REPLY.replace("ID", "true"), REPLY.replace("ID", "[1]"), REPLY],
        [REPLY, REPLY.replace("result", "error")],
        ["", "Listening...", '{"level": "info", "id": ID}', "[1]", "null", REPLY[:-9], REPLY],
        [REPLY.replace("ID", '"ID"', 1)],
        [REPLY.replace("ID", "ID.0", 1)],
        [f"[{STRAY}, 7, {REPLY}]"],
        [REPLY.replace('"id"', '"method": null, "error": null, "id"')],
        [REPLY.replace('"id"', '"id": 99, "result": 0, "id"')],
    ],
)
async def test_each_request_gets_its_own_reply(lines):
    def answer(message):
        if "id" not in message:
            return [STRAY]
        return [each.replace("ID", str(message["id"])) for each in lines]

    client = client_of(answer)
    assert await client.request("initialize", {}) == {"n": 1}
    await client.send(INITIALIZED)
    assert await client.request("tools/list", {}) == {"n": 2}


async def test_an_error_with_no_id_fails_only_a_first_request_that_gets_nothing_else(monkeypatch):
    monkeypatch.setattr(client_module, "_STRAY_ERROR_SECONDS", 0)
    client = client_of(lambda _: [STRAY])
    with pytest.raises(Unavailable, match="answered initialize with the error"):
        await client.request("initialize", {})
    with pytest.raises(Unavailable, match="does not answer"):
        await client.request("tools/list", {}, 0.01)


def page(*names, **more):
    return {"result": {"tools": list(names)} | more}


@pytest.mark.parametrize(
    ("pages", "listed", "asked"),
    [
        (lambda _: page("a", nextCursor=""), "a", 2),
        (lambda c: REFUSAL if c == "" else page("a", nextCursor=""), "a", 2),
        (lambda c: page("b") if c == "" else page("a", nextCursor=""), "ab", 2),
        (lambda c: page(c or "a", nextCursor="c" if c == "b" else "b"), "abc", 3),
        (lambda c: page("a", nextCursor=(c or 0) + 1), "a", 2),
        (lambda c: page(*"a" * (not c), nextCursor=(c or 0) + 1), "a", 21),
        (lambda c: page("b") if c else page(tools=None, nextCursor="1"), "b", 2),
        (lambda c: REFUSAL if c else page("a", nextCursor="1"), "a", 3),
        (lambda c: page(*map(str, range(c or 0, 9)), nextCursor=5), "01234", 1),
        (lambda _: page("a", nextCursor=None), "a", 1),
        (lambda _: page("a", nextCursor={}), "a", 1),
        (lambda _: {"result": {}}, "", 1),
        (lambda _: REFUSAL, "", 1),
    ],
)
async def test_a_list_ends_with_all_that_could_be_read(pages, listed, asked):
    def answer(request):
        heard.append(request)
        return [line(request, pages(request["params"].get("cursor")))]

    heard = []
    assert ("".join(await client_of(answer).list_all("tools", {}, 5)), len(heard)) == (
        listed,
        asked,
    )


async def test_a_first_page_that_fails_is_no_empty_list():
    client = client_of(lambda request: [line(request, {"error": {"code": -32603}})])
    with pytest.raises(Unavailable, match="answered tools/list with the error"):
        await client.list_all("tools", {}, 5)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ('{"jsonrpc": "2.0", "id": 7, "result": {"id": 8, "a": "BULK", "id": 9}}', 7),
        ('{"result":{"id":8,"a":"BULK,\\"id\\":9}"},"id":"x","jsonrpc":"2.0"}\r', "x"),
        ('{"method":"roots/list","params":{"a":"BULK"},"id":7}', {"method": "roots/list", "id": 7}),
        ('{"level": "debug", "text": "BULK"}', None),
        ('sending {"id": 7, "result": "BULK"}', None),
    ],
)
def test_a_line_that_is_too_large_is_known_by_its_ends(monkeypatch, text, left):
    monkeypatch.setattr(jsonrpc, "MAX_MESSAGE_BYTES", 20_000)
    framer = jsonrpc.Framer(re.compile(b"\n"))
    data = text.replace("BULK", "a" * 100_000).encode() + b"\nnext\n"
    clipped, following = (
        f for n in range(0, len(data), 999) for f in framer.feed(data[n : n + 999])
    )
    assert (len(clipped.data) < 10_000, following) == (True, (b"next", False))
    found = read_leniently(clipped.data, is_clipped=clipped.is_clipped)
    if isinstance(left, str | int):
        assert [(each["id"], "error" in each) for each in found] == [(left, True)]
    else:
        assert found == ([{"jsonrpc": "2.0"} | left] if left else [])


FLOODS = """
import sys
write = sys.stdout.buffer.write
sys.stdin.readline(), sys.stdin.readline()
write(b'{"result": {"a": "')
for _ in range(200):
    write(b"a" * (1 << 20))
write(b'"}, "jsonrpc": "2.0", "id": 1}\\n\\xff\\n{"jsonrpc": "2.0", "id": 2, "result": {}}\\n')
"""


@pytest.mark.environment
async def test_a_programs_oversized_reply_fails_one_call_in_bounded_memory():
    upstream = CommandUpstream([sys.executable, "-ISc", FLOODS], PATIENCE, is_local=None)
    tracemalloc.start()
    try:
        async with contextlib.aclosing(upstream.client("2025-11-25", print)) as client:
            calls = (client.request("tools/call", {}) for _ in range(2))
            failure, other = await asyncio.gather(*calls, return_exceptions=True)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert ("larger than 32 MiB" in str(failure), other) == (True, {})
    assert peak < 2 * jsonrpc.MAX_MESSAGE_BYTES


async def probed(answer, features=()):
    probe = Probe(lambda _: client_of(answer), Origin("mock"), PATIENCE, features, is_program=False)
    return await probe.run()


def hello(revision, **capabilities):
    return {"result": {"protocolVersion": revision, "capabilities": capabilities}}


async def test_a_probe_offers_what_is_supported_and_lists_no_tools_that_are_not_declared():
    def answer(message):
        offer = message.get("params", {}).get("protocolVersion")
        heard.append(offer or message["method"])
        if offer == "2025-03-26":
            return [line(message, hello(offer, prompts={}))]
        refusal = {"error": {"code": -32602, "data": {"supported": ["2025-03-26"]}}}
        return [line(message, refusal)] if "id" in message else []

    heard = []
    assert (await probed(answer)).features == {"2025-03-26": ["prompts"]}
    assert heard == ["2099-01-01", "2025-03-26", INITIALIZED["method"], "server/discover"]


@pytest.mark.parametrize(("method", "wanted"), [("roots/list", {"roots": []}), ("ping", {})])
async def test_a_probe_answers_what_it_is_asked_during_the_handshake(method, wanted):
    def answer(message):
        if message.get("method") == "initialize":
            return [json.dumps({"jsonrpc": "2.0", "id": f"q{message['id']}", "method": method})]
        if "method" not in message:
            assert message["result"] == wanted
            return [line({"id": message["id"][1:]}, hello("2025-11-25", tools={}))]
        return [line(message, REFUSAL)] if "id" in message else []

    found = await probed(answer, ["roots"])
    assert (found.features, found.tools) == ({"2025-11-25": ["tools"]}, [])


async def test_a_revision_is_not_lost_to_a_server_that_was_still_busy(monkeypatch):
    def answer(message):
        offer = message.get("params", {}).get("protocolVersion")
        if offer and offer not in busy:
            return [line(message, hello(min(offer, "2025-11-25"), prompts={}))]
        busy.discard(offer)
        return [line(message, REFUSAL)] if "id" in message else []

    monkeypatch.setattr(probe_module, "_RELEASE_SECONDS", 0)
    busy = {"2025-06-18", "2024-11-05"}
    assert len((await probed(answer)).features) == 4
