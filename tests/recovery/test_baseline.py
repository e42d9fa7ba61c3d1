"""With the workers frozen, guards honour a grant's baseline and nothing else."""

import contextlib
import os
import signal

import httpx
import pytest
from fastapi import FastAPI
from msgspec.structs import replace

import capneg
from capneg._frameworks.enforcer import Enforcer, LocalTool
from capneg._gateway.mcp import source
from capneg.asgi import HANDLER, GrantMiddleware
from capneg_schemas.records import Enrolment
from capneg_workers import AGENTS
from tests.gateway import fronts
from tests.gateway.callers import HELLO, Caller, asking
from tests.gateway.http_mcp import http_mcp
from tests.gateway.scripted_mcp import STATELESS, Script
from tests.support.documents import needing, offering
from tests.support.guards import denial, verdict
from tests.support.stack import EVERYTHING, running_stack
from tests.support.waiting import until

pytestmark = pytest.mark.environment


def policy(*tools):
    baseline = {"tools": list(tools), "for": "10m"}
    return {
        "rules": [
            {"name": "all", "allow": EVERYTHING, "baseline": baseline, "max_delegation_depth": 1},
            {
                "name": "brief",
                "match": {"requester": "brief*"},
                "baseline": baseline | {"for": "2s"},
            },
        ]
    }


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("stack"), policy("read*")) as running:
        yield running


@contextlib.contextmanager
def outage(stack):
    workers = stack.info["pids"]["workers"]
    for pid in workers:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in workers:
            os.kill(pid, signal.SIGCONT)


async def test_a_guard_honours_only_the_baseline_and_says_so_later(stack, planner, coder, join):
    tools, brief = ("read_file", "read_paid", "bash"), await join("brief")
    await coder.advertise(offering(coder, *tools, skills=["review"]))
    request = needing(planner, *tools) | {
        "want": {"skills": ["review"]},
        "arguments": {"read_file": {"name": {"one_of": ["a"]}}},
        "budgets": [{"tool": "read_paid", "calls": 5}],
    }
    grant, revoked = [await planner.negotiate(coder.name, request) for _ in range(2)]
    short = await brief.negotiate(coder.name, needing(brief))
    child = await planner.delegate(grant, brief.name, needing(brief))
    assert child.decision.agreed.baseline.seconds == 2
    await planner.revoke(revoked)
    guard = await coder.guard(max_silence=0.5)
    expiring = await planner.negotiate(coder.name, needing(planner) | {"ttl": 2})
    call = {"tool": "read_file", "arguments": {"name": "a"}}
    with outage(stack):
        await denial(guard, grant, "unconfirmed", tool="bash")
        await guard.authorize(grant.token, caller=planner.name, **call)
        for code, change in [
            ("unconfirmed", {"skill": "review"}),
            ("wrong_holder", {"caller": brief.name}),
            ("not_granted", {"arguments": {"name": "b"}}),
            ("not_granted", {"read": "/etc/passwd"}),
        ]:
            assert verdict(guard, grant, **call | change) == code
        with pytest.raises(capneg.Denied) as unpaid:
            await guard.authorize(grant.token, caller=planner.name, tool="read_paid")
        assert unpaid.value.code == "unconfirmed"
        assert verdict(guard, revoked, **call) == "revoked"
        await denial(guard, short, "unconfirmed")
        await denial(guard, expiring, "expired")
        assert verdict(guard, grant, **call) == "allowed"
    await denial(guard, grant, "allowed", tool="bash")

    async def allowed():
        calls = await stack.calls(coder.name)
        items = [c.items[:2] for c in calls if c.grant_id == grant.id and not c.denied]
        return items[-3:] == [("baseline:honoured", "tool:read_file")] * 2 + [("tool:bash",)]

    await until(allowed)


async def test_a_baseline_tool_is_called_over_the_bus(stack, planner, join):
    def read_clock() -> str:
        return "noon"

    def read_paid() -> None: ...

    def set_clock() -> None: ...

    coder = await join("coder")
    await coder.serve([read_clock, read_paid, set_clock], max_silence=0.5)
    budgets = {"budgets": [{"tool": "read_paid", "calls": 5}]}
    request = needing(planner, "read_clock", "read_paid", "set_clock") | budgets
    grant, guard = await planner.negotiate(coder.name, request), await coder.guard(max_silence=1)
    with outage(stack):
        await denial(guard, grant, "unconfirmed", tool="set_clock")
        assert await grant.call("read_clock") == "noon"
        assert len(await grant.tools()) == 3
        for tool in ("set_clock", "read_paid"):
            with pytest.raises(capneg.Denied) as refusal:
                await grant.call(tool)
            assert refusal.value.code == "unconfirmed"

    async def is_recorded():
        recorded = [call.items[:2] for call in await stack.calls(coder.name)]
        return ("baseline:honoured", "tool:read_clock") in recorded

    await until(is_recorded)


async def test_a_frameworks_tools_honour_it(stack, planner, coder):
    tools = "read_clock", "read_paid", "set_clock"
    await coder.advertise(offering(coder, *tools))
    budgets = {"budgets": [{"tool": "read_paid", "calls": 5}]}
    grant = await planner.negotiate(coder.name, needing(planner, *tools) | budgets)
    enforcer = Enforcer(grant, guard := await coder.guard(max_silence=0.5))
    with outage(stack):
        await denial(guard, grant, "unconfirmed", tool="set_clock")
        texts = [await enforcer.refusal(LocalTool(each, "", {}), dict) for each in tools]
    assert texts[0] is None
    assert all("could not confirm" in each for each in texts[1:])


async def test_a_guard_that_the_broker_refuses_has_no_baseline(stack, planner, coder):
    grant = await planner.negotiate(coder.name, needing(planner))
    guard = await coder.guard(max_silence=0.5)

    def removed(enrolment):
        return replace(enrolment, removed_at=1)

    # Without the hold that the command adds, as if the push of its revocations were lost.
    async with stack.store() as store:
        await store.edit(AGENTS, coder.name, Enrolment, removed)
    await denial(guard, grant, "unconfirmed")


@pytest.mark.parametrize("revision", ["2025-11-25", STATELESS])
async def test_the_mcp_gateway_honours_it(stack, planner, tmp_path, monkeypatch, revision):
    monkeypatch.setitem(capneg.Agent.guard.__kwdefaults__, "max_silence", 0.5)
    monkeypatch.setattr(source, "_LATE_SECONDS", 0)
    script, envelope = Script(tmp_path), fronts.stateless() if revision == STATELESS else {}
    with http_mcp(script) as site:
        async with (
            fronts.served(stack, "--upstream", site.url) as (name, _),
            httpx.AsyncClient(trust_env=False, timeout=30) as http,
        ):
            client = Caller(http, await planner.negotiate(name, asking(planner, revision)))

            async def refusal(method, **params):
                return fronts.denial(await client.ask(method, **envelope, **params))

            async def is_unconfirmed():
                return await refusal("resources/list") == "unconfirmed"

            client.headers["mcp-protocol-version"] = revision
            with outage(stack):
                await until(is_unconfirmed)
                if not envelope:
                    assert await refusal("initialize", **HELLO) is None
                assert await refusal("tools/list") is None
                assert await refusal("tools/call", name="read") is None
                assert await refusal("tools/call", name="write") == "unconfirmed"
                assert await refusal("tools/call", name="read", task={}) == "unconfirmed"
                assert await refusal("tools/call", name="read") is None
    assert script.called() == ["read", "read"]


async def test_the_asgi_middleware_honours_it(stack, planner, coder, monkeypatch):
    monkeypatch.setitem(capneg.Agent.guard.__kwdefaults__, "max_silence", 0.5)
    await coder.advertise(offering(coder, "read_file", "bash"))
    grant = await planner.negotiate(coder.name, needing(planner, "read_file", "bash"))
    app, url = FastAPI(), "https://shop.example"
    app.get("/read_file")(lambda: "read")
    app.get("/bash")(lambda: "ran")
    app.get("/any/{tool}")(lambda tool: capneg.caller().check(tool=tool).holder)
    routes = {"GET /read_file": "read_file", "GET /bash": "bash", "GET /any/{tool}": HANDLER}
    app.add_middleware(GrantMiddleware, coder, url=url, routes=routes)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:

        async def status(path):
            headers = grant.headers("GET", url + path)
            return (await http.get(url + path, headers=headers)).status_code

        async def is_unconfirmed():
            return await status("/bash") == 503

        assert await status("/bash") == 200
        with outage(stack):
            await until(is_unconfirmed)
            paths = "/read_file", "/any/read_file", "/any/bash"
            assert [await status(each) for each in paths] == [200, 200, 503]


async def test_a_narrower_baseline_revokes(stack, planner, coder):
    guard = await coder.guard()
    grant = await planner.negotiate(coder.name, needing(planner))
    without = await planner.negotiate(coder.name, needing(planner, "bash"))
    stack.command("replay", grant.id)
    stack.set_policy(policy("read", "read_paid"))
    await denial(guard, grant)
    assert verdict(guard, without, tool="bash") == "allowed"
    stack.set_policy(policy("read*"))
