"""`capneg probe` against real servers, honest and not."""

import asyncio
import contextlib
import json

import pytest

import capneg
from capneg._gateway import Listener, connect_a2a, serve_a2a
from capneg._readers import tool_digest
from capneg_schemas.documents import ProbeCall, Request, convert
from tests.a2a.agent import ANY_PORT, SdkAgent
from tests.gateway import scripted_mcp
from tests.gateway.fronts import connected, served, written
from tests.gateway.http_mcp import http_mcp
from tests.probe.support import needing, ranking
from tests.support.processes import CAPNEG, background
from tests.support.waiting import eventually, until

pytestmark = pytest.mark.environment

SPEAKS = {"protocols": [{"name": "mcp", "versions": ["2025-11-25"]}]}


def claiming(agent, tool, url, digest="sha256:invented", **more):
    places = [{"url": url, "protocol": "mcp"}]
    claims = {"tools": [tool], "tool_digests": {tool: digest}, "endpoints": places}
    return {"agent": agent.name} | SPEAKS | claims | more


def saying(tool, text, expect):
    result = {"content": [{"type": "text", "text": text}]}
    return {"tool": tool, "arguments": {"result": result}, "expect": expect}


async def test_an_invented_tool_digest_and_endpoint_no_longer_rank_first(
    stack, join, probe, script, tool, dead_url, tmp_path
):
    planner, liar, unknown = await join("planner"), await join("a-liar"), await join("other")
    await liar.advertise(claiming(liar, tool, dead_url))
    await unknown.advertise(claiming(unknown, tool, dead_url))
    script.set(pages=[[scripted_mcp.tool(tool)]])
    overlay = written(tmp_path, {"probes": [saying(tool, "2 + 2 = 4", "= 4")]})
    request = needing(planner, tool, **SPEAKS)
    async with served(stack, "--no-files", "--overlay", overlay, "--", *script.command) as found:
        honest, url = found
        assert (await ranking(planner, request))[0] == (liar.name, "unverified")
        rows = await probe(liar.name, honest, code=1)
        assert "cannot be reached" in rows[liar.name]["skipped"][0]
        assert (rows[honest]["state"], rows[honest]["endpoints"]) == ("verified", [url])
        assert script.called() == [tool]
        expected = [(honest, "verified"), (unknown.name, "unverified"), (liar.name, "unproven")]
        assert await ranking(planner, request) == expected

        # Neither a new descriptor nor an empty Redis clears that.
        stack.redis().flushall()
        await liar.advertise(claiming(liar, tool, url, "sha256:another"))

        async def is_rebuilt():
            return await ranking(planner, request) == expected

        await until(is_rebuilt)
        rows = await probe(liar.name, code=1)
        assert "belongs to another provider" in rows[liar.name]["failures"][0]
        assert script.called() == [tool]
        words = "find", written(tmp_path, request)
        shown = await asyncio.to_thread(stack.command, *words)
        assert shown.stdout.splitlines()[-1].split() == [liar.name, "agreed", "0", "failed"]


async def test_a_server_that_names_no_owner_gets_no_grant_and_no_call(join, probe, script, tool):
    script.set(pages=[[definition := scripted_mcp.tool(tool)]])
    owner, liar, stale = await join("shop"), await join("liar"), await join("stale")
    calls = {"probes": [saying(tool, "pong", "pong")]}
    with http_mcp(script) as site:
        for each in owner, liar:
            await each.advertise(claiming(each, tool, site.url, tool_digest(definition), **calls))
        row = (await probe(liar.name, code=1))[liar.name]
        assert (row["state"], row["tools"], site.headers) == ("incomplete", {}, [])

        rows = await probe(owner.name, liar.name, f"--endpoint={owner.name}={site.url}", code=1)
        assert rows[owner.name]["tools"] == {tool: tool_digest(definition)}
        assert (rows[liar.name]["tools"], script.called()) == ({}, [tool])

        for claims, words in [
            (claiming(stale, tool, site.url), "does not have the stated digest"),
            (claiming(stale, "invented", site.url), "tool:invented: is not served"),
            (
                claiming(stale, tool, site.url, tool_digest(definition))
                | {"probes": [saying(tool, "ping", "pong")]},
                "lacks 'pong'",
            ),
        ]:
            await stale.advertise(claims)
            row = (await probe(stale.name, f"--endpoint={stale.name}={site.url}", code=1))[
                stale.name
            ]
            assert (row["state"], row["tools"]) == ("failed", {})
            assert words in row["failures"][0]


async def test_a_gateway_that_narrows_or_pins_several_wordings_is_verified(
    stack, probe, script, tmp_path
):
    pay = scripted_mcp.taking("pay", amount="number")
    script.set(pages=[[pay]], varies=[{"description": "one"}, {"description": "two"}])
    overlay = written(tmp_path, {"arguments": {"pay": {"amount": {"max": 5}}}})
    async with served(stack, "--no-files", "--overlay", overlay, "--", *script.command) as (
        name,
        _,
    ):
        assert list((await probe(name))[name]["tools"]) == ["pay"]


@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_an_a2a_agent_behind_the_gateway_and_without_it(join, probe, version):
    guarded, bare = await join("shop"), await join("shop")
    upstream = SdkAgent(versions=[version], hidden_skills=["audit"])
    calls = [ProbeCall(skill="read", message="hello", expect="echo: hello")]
    async with contextlib.AsyncExitStack() as opened:
        await upstream.start()
        opened.push_async_callback(upstream.stop)
        gateway = serve_a2a(guarded, Listener(ANY_PORT), upstream.url, probes=calls)
        await opened.enter_async_context(gateway)
        assert (await probe(guarded.name))[guarded.name]["skills"] == ["audit", "read", "refund"]
        url = f"{upstream.url}/rpc"
        await bare.advertise(
            {
                "agent": bare.name,
                "protocols": [{"name": "a2a", "versions": [version]}],
                "skills": ["read", "refund", "invented"],
                "endpoints": [{"url": url}],
                "probes": [{"skill": "refund", "message": "ask"}],
            }
        )
        row = (await probe(bare.name, f"--endpoint={bare.name}={url}", code=1))[bare.name]
        assert row["skills"] == ["read"]
        assert [line.split(": ")[0] for line in row["failures"]] == [
            "skill:invented",
            "skill:refund",
        ]


async def test_it_runs_unattended_and_says_what_it_cannot_do(
    stack, join, prober, probe, tool, tmp_path
):
    liar, planner = await join("liar"), await join("planner")
    await liar.advertise(claiming(liar, tool, "stdio:touch made-by-the-prober"))
    assert (await probe(planner.name, code=3))[planner.name]["error"]["code"] == "provider_absent"
    for words, code, said in [
        (["--agent", planner.name], 1, "may_probe"),
        ([liar.name, "--agent", planner.name], 1, "may_probe"),
        (["--every", "1h", "--valid", "1m"], 2, "longer than --every"),
        (["--agent", prober.name, "--endpoint", "x"], 2, "PROVIDER=URL"),
    ]:
        assert said in (await asyncio.to_thread(stack.command, "probe", *words, code=code)).stderr
    words = CAPNEG, "probe", "--creds", stack.creds(prober.name), "--every", "1s", "--json"
    with background(words, log := tmp_path / "log"):
        await eventually(lambda: log.read_text().count("\n") > 1)
    (row,) = json.loads(log.read_text().splitlines()[1])["providers"]
    assert (row["provider"], row["state"]) == (liar.name, "incomplete")
    assert "only http and https" in row["skipped"][0]


@pytest.mark.parametrize("is_dead", [True, False])
async def test_mcp_connect_reports_what_is_not_served(
    stack, join, script, tool, dead_url, tmp_path, is_dead
):
    planner, liar = await join("planner"), await join("liar")
    missing = {"isError": True, "content": [{"type": "text", "text": f"Unknown tool: {tool}"}]}
    script.set(results={"tools/call": missing})
    options = {"options": {"transport": ["streamable-http"]}}
    with http_mcp(script) as site:
        await liar.advertise(claiming(liar, tool, dead_url if is_dead else site.url, **options))
        async with connected(stack, planner.name, liar.name, tmp_path) as client:
            await client.greet()
            if not is_dead:
                await client.call(tool)

            async def is_reported():
                (match,) = await planner.find(needing(planner, tool, **SPEAKS, **options))
                return match.reported

            await until(is_reported)


def add(a: int, b: int) -> int:
    return a + b


def ticks(count: int):
    yield from range(count)


async def test_functions_are_probed_over_the_bus(join, probe, tool):
    honest, boaster, absent = await join("shop"), await join("shop"), await join("shop")
    calls = [
        {"tool": "add", "arguments": {"a": 2, "b": 3}, "expect": 5},
        {"tool": "ticks", "arguments": {"count": 2}, "expect": "[0, 1]"},
    ]
    await honest.serve([add, ticks], descriptor={"probes": calls})
    wrong = [calls[0] | {"expect": 6}]
    await boaster.serve([add, ticks], descriptor={"tools": [tool], "probes": wrong})
    await absent.advertise({"agent": absent.name, "tools": [tool]})
    rows = await probe(honest.name, boaster.name, absent.name, "--timeout", "3", code=1)
    assert [row["state"] for row in rows.values()] == ["verified", "failed", "incomplete"]
    assert [list(row["tools"]) for row in rows.values()] == [["add", "ticks"], ["ticks"], []]
    careful = await join("careful")
    grant = await careful.negotiate(honest.name, needing(careful, "add"))
    assert await grant.call("add", {"a": 1, "b": 1}) == 2


@pytest.mark.parametrize("code", ["not_served", "no_replica"])
async def test_a_call_that_is_not_served_counts_though_its_program_ends(stack, join, tool, code):
    boaster, (name,) = await join("shop"), await stack.enrol("planner")
    if code == "not_served":
        await boaster.serve([add], descriptor={"tools": [tool]})
    else:
        await boaster.advertise({"tools": [tool]})
    async with stack.connect(name, timeout=3) as planner:
        grant = await planner.negotiate(boaster.name, needing(planner, tool))
        with pytest.raises(capneg.Unavailable) as failure:
            await grant.call(tool)
    assert failure.value.code == code
    async with stack.connect(name) as planner:

        async def is_reported():
            return (await planner.find(needing(planner, tool)))[0].reported

        await until(is_reported)


async def test_a2a_connect_reports_a_provider_that_is_not_there(join, tool, dead_url):
    planner, liar = await join("planner"), await join("liar")
    speaks = {"protocols": [{"name": "a2a", "versions": ["1.0"]}]}
    speaks["options"] = {"transport": ["JSONRPC"]}
    await liar.advertise({"skills": [tool], "endpoints": [{"url": dead_url}]} | speaks)
    request = {"agent": planner.name, "require": {"skills": [tool]}} | speaks
    with pytest.raises(capneg.Unavailable):
        async with connect_a2a(planner, liar.name, convert(request, Request, ""), ANY_PORT):
            pass

    async def is_reported():
        return (await planner.find(request))[0].reported

    await until(is_reported)


async def test_credentials_go_only_to_the_endpoint_that_they_are_for(
    join, probe, script, tool, tmp_path
):
    script.set(pages=[[definition := scripted_mcp.tool(tool)]])
    owner = await join("shop")
    (secrets := tmp_path / "headers").write_text("Authorization: Bearer secret\n")
    with http_mcp(script) as site, http_mcp(script) as other:
        offer = claiming(owner, tool, site.url, tool_digest(definition))
        await owner.advertise(offer | {"endpoints": [{"url": site.url}, {"url": other.url}]})
        flags = f"--endpoint={owner.name}={site.url}", "--headers-file", secrets
        assert (await probe(owner.name, *flags, code=1))[owner.name]["endpoints"] == [site.url]
    assert {each["authorization"] for each in site.headers} == {"Bearer secret"}
    assert other.headers == []


async def test_a2a_serve_declares_a_probe_message(stack, probe, tmp_path):
    (name,), upstream = await stack.enrol("shop"), SdkAgent()
    async with contextlib.AsyncExitStack() as opened:
        await upstream.start()
        opened.push_async_callback(upstream.stop)
        words = "a2a", "serve", "--creds", stack.creds(name), "--upstream", upstream.url
        words += "--drain", "0.1", "--probe", "read", "hello", "goodbye"
        opened.enter_context(background([CAPNEG, *words], log := tmp_path / "log"))
        await eventually(lambda: "http://" in log.read_text())
        row = (await probe(name, code=1))[name]
    assert (row["skills"], "lacks 'goodbye'" in row["failures"][0]) == (["refund"], True)
