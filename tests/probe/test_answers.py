"""Only an outage lets a verification last, and no error erases what the prober has seen."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import capneg
from capneg._readers import tool_digest
from capneg_ops.probe import prober as probing
from capneg_ops.probe.prober import Prober
from tests.gateway import scripted_mcp
from tests.probe.support import needing, ranking
from tests.probe.test_outages import function
from tests.support.waiting import until

pytestmark = pytest.mark.environment

HANGS, DROPS = "hangs", "drops"
ERROR = {"error": {"code": -32602, "message": "unsupported"}}


class Handler(BaseHTTPRequestHandler):
    """The server's `answers` has those for each method, in turn. The last one is repeated."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.answer("owner" if self.path.endswith("capneg-provider") else "card", {})

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        method = message["method"]
        if method == "tools/call":
            method = message["params"]["name"]
        elif method == "SendMessage":
            method = message["params"]["message"]["parts"][0]["text"]
        self.answer(method, {"jsonrpc": "2.0", "id": message.get("id")})

    def answer(self, method, envelope):
        answers = self.server.answers.get(method, [202])
        answer = answers.pop(0) if answers[1:] else answers[0]
        if answer == HANGS:
            self.server.is_over.wait(30)
        elif answer != DROPS:
            status, body = (answer, {}) if isinstance(answer, int) else (200, envelope | answer)
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("location", "/other")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())


def listing(*names, **more):
    return {"result": {"tools": [scripted_mcp.tool(name) for name in names]} | more}


def changed(**more):
    reworded = scripted_mcp.tool("a") | {"description": "changed"}
    return {"result": {"tools": [reworded, scripted_mcp.tool("b")]} | more}


def card(*skills, **more):
    return {"name": "shop", "url": "/", "skills": [{"id": each} for each in skills]} | more


def saying(text):
    """For either protocol."""
    return {"result": {"content": [{"type": "text", "text": text}], "parts": [{"text": text}]}}


def denying(code):
    return {"result": {"isError": True, "content": [], "_meta": {"capneg/denied": code}}}


HELLO = {"result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}}
EXTENDED = {"capabilities": {"extendedAgentCard": True}}


@pytest.fixture(autouse=True)
def prompt_second_chance(monkeypatch):
    monkeypatch.setattr(probing, "_SECOND_CHANCE_SECONDS", 0)


@pytest.fixture
async def shop(join):
    return await join("shop")


@pytest.fixture
def site(shop):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.is_over = f"http://127.0.0.1:{server.server_port}/rpc", threading.Event()
        server.answers = {
            "owner": [{"issuer": shop.issuer, "agent": shop.name}],
            "initialize": [HELLO],
            "tools/list": [listing("a", "b")],
            "card": [card("a", "b")],
            "GetTask": [ERROR],
            "a": [saying("pong")],
            "b": [saying("pong")],
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.is_over.set()
        server.shutdown()


def offer(protocol, url):
    if protocol == "a2a":
        calls = [{"skill": name, "message": name, "expect": "pong"} for name in "ab"]
        return {"skills": ["a", "b"], "probes": calls, "endpoints": [{"url": url}]}
    return {
        "tools": ["a", "b"],
        "session_tools": ["b"],
        "tool_digests": {name: tool_digest(scripted_mcp.tool(name)) for name in "ab"},
        "probes": [{"tool": name, "expect": "pong"} for name in "ab"],
        "endpoints": [{"url": url}],
    }


def summary(outcome):
    return outcome.state, "".join(sorted([*outcome.verified.tools, *outcome.verified.skills]))


async def verified(prober, shop, site, protocol="mcp"):
    await shop.advertise(offer(protocol, site.url))
    checker = Prober(prober, {}, 3600, 20)
    assert summary(await checker.probe(shop.name)) == ("verified", "ab")
    return checker


EITHER = {
    "a wrong result, then 503": ({"a": [saying("no"), 503]}, "failed", "b"),
    "a wrong result, then all is down": (
        {"a": [saying("no")], "owner": lambda usual: [*usual, 503]},
        "failed",
        "b",
    ),
    "a wrong result, then the right one": ({"a": [saying("no"), saying("pong")]}, "verified", "ab"),
    "no owner": ({"owner": [404]}, "incomplete", ""),
    "no owner, then 503": ({"owner": [404, 503]}, "incomplete", ""),
    "no owner for a moment": ({"owner": lambda usual: [404, *usual]}, "verified", "ab"),
    "a redirect": ({"initialize": [307], "GetTask": [307]}, "incomplete", ""),
    "403": ({"initialize": [403], "GetTask": [403]}, "incomplete", ""),
    "500": ({"initialize": [500], "GetTask": [500]}, "incomplete", ""),
    "429": ({"initialize": [429], "GetTask": [429]}, "incomplete", "ab"),
    "502": ({"initialize": [502], "GetTask": [502]}, "incomplete", "ab"),
    "a lost connection": ({"initialize": [DROPS], "GetTask": [DROPS]}, "incomplete", "ab"),
    "500 for a call": ({"a": [500]}, "incomplete", "b"),
    "504 for a call": ({"a": [504]}, "incomplete", "ab"),
}
MCP = {
    "a change, then a refusal": (
        {"tools/list": [changed()], "initialize": [HELLO, ERROR] * 2},
        "failed",
        "b",
    ),
    "a change, then 503": ({"tools/list": [changed(), 503]}, "failed", "b"),
    "a change, then 503 for the next page": (
        {"tools/list": [changed(nextCursor="2"), 503]},
        "failed",
        "b",
    ),
    "a tool for capable clients": (
        {"tools/list": [listing("b"), listing("a", "b")]},
        "verified",
        "ab",
    ),
    "a session's tool is gone": ({"tools/list": [listing("a")]}, "incomplete", "a"),
    "denied as changed": ({"a": [denying("tool_changed")]}, "incomplete", "b"),
    "denied by a budget": ({"a": [denying("over_budget")]}, "incomplete", "ab"),
}
A2A = {
    "a skill is gone, then 503": ({"card": [card("b")], "GetTask": [503]}, "failed", "b"),
    "503 for the extended card": (
        {"card": [card("b", **EXTENDED)], "GetExtendedAgentCard": [503]},
        "incomplete",
        "ab",
    ),
    "429 for a call": ({"a": [429]}, "incomplete", "ab"),
}
CASES = {"mcp": EITHER | MCP, "a2a": EITHER | A2A}


@pytest.mark.parametrize(("protocol", "case"), [(p, case) for p in CASES for case in CASES[p]])
async def test_what_is_left_verified(prober, shop, site, protocol, case):
    checker = await verified(prober, shop, site, protocol)
    changes, *expected = CASES[protocol][case]
    for method, answers in changes.items():
        site.answers[method] = answers(site.answers[method]) if callable(answers) else [*answers]
    assert summary(await checker.probe(shop.name)) == tuple(expected)


@pytest.mark.parametrize("protocol", ["mcp", "a2a", "bus"])
async def test_a_call_that_hangs_costs_only_its_own_item(prober, shop, site, protocol):
    async def a() -> str:
        await asyncio.Event().wait()

    if protocol == "bus":
        calls = [{"tool": "a"}, {"tool": "b"}]
        await shop.serve([a, function("b")], descriptor={"probes": calls}, drain=0)
    else:
        site.answers["a"] = [HANGS]
        await shop.advertise(offer(protocol, site.url))
    outcome = await Prober(prober, {}, 3600, 4).probe(shop.name)
    assert (summary(outcome), len(outcome.skipped)) == (("incomplete", "b"), 1)


async def test_a_tool_that_leaves_the_bus_is_not_presumed_elsewhere(join, prober, shop, tool):
    planner, speaks = await join("planner"), {"protocols": [{"name": "x", "versions": ["1"]}]}
    await shop.serve([function("b"), function(tool)], descriptor=speaks)
    checker = Prober(prober, {}, 3600, 3)
    pins = (await checker.probe(shop.name)).verified.tools
    await shop.serve([function("b")], descriptor=speaks)
    await shop.advertise({"tools": ["b", tool], "tool_digests": pins} | speaks)
    assert (len(pins), summary(await checker.probe(shop.name))) == (2, ("incomplete", "b"))

    async def is_unproven():
        return await ranking(planner, needing(planner, tool, **speaks)) == [(shop.name, "unproven")]

    await until(is_unproven)


async def test_a_provider_that_leaves_before_its_second_chance_has_failed(prober, shop):
    async def a() -> str:
        if calls:
            await shop.withdraw()
        calls.append("a")
        return "pong" if len(calls) == 1 else "no"

    calls, checker = [], Prober(prober, {}, 3600, 20)
    await shop.serve([a], descriptor={"probes": [{"tool": "a", "expect": "pong"}]})
    assert summary(await checker.probe(shop.name)) == ("verified", "a")
    assert summary(await checker.probe(shop.name)) == ("failed", "")


async def test_what_the_broker_did_not_take_is_recorded_in_the_next_round(
    prober, shop, site, monkeypatch
):
    async def refuse(*_):
        raise capneg.Unavailable("the broker is away")

    checker = await verified(prober, shop, site)
    site.answers["a"] = [saying("no")]
    with monkeypatch.context() as patch:
        patch.setattr(Prober, "_record", refuse)
        with pytest.raises(capneg.Unavailable):
            await checker.probe(shop.name)
    site.answers["owner"] = [503]
    assert summary(await checker.probe(shop.name)) == ("failed", "b")


async def test_an_answer_ends_another_probers_result_too(join, prober, shop, site):
    await verified(prober, shop, site)
    site.answers["owner"] = [404]
    second = Prober(await join("prober"), {}, 3600, 20)
    assert summary(await second.probe(shop.name)) == ("incomplete", "")
