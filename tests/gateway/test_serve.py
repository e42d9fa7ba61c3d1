"""`serve` with a real broker: admission, sessions, versions and revocation; and `connect` to it."""

import asyncio
import json
import select
import socket
from unittest import mock

import httpx
import pytest

from capneg import InvalidInput, Rejected
from capneg._gateway import web
from capneg._gateway.mcp import streamable
from capneg_workers import read_reports
from tests.cli.test_up import self_signed
from tests.gateway.callers import HELLO, Caller, asking, mirrored, request
from tests.gateway.fronts import ALL_TOOLS, connected, denial, served, stateless
from tests.gateway.http_mcp import http_mcp
from tests.gateway.scripted_mcp import HANDSHAKES, STATELESS, tool
from tests.support.waiting import eventually, until


@pytest.fixture
async def caller():
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=30) as http:

        async def make(agent, provider, *terms):
            return Caller(http, await agent.negotiate(provider, asking(agent, *terms)))

        yield make


@pytest.fixture
async def site(script):
    with http_mcp(script) as running:
        yield running


@pytest.fixture
def flags():
    return ()


refreshing_often = pytest.mark.parametrize("flags", [("--refresh", "0.2")], ids=["refreshing"])


@pytest.fixture
async def provider(stack, site, flags):
    async with served(stack, "--upstream", site.url, *flags) as (name, _):
        yield name


async def audited(stack, provider, code):
    async def found():
        async with stack.store() as store:
            reports = [r async for r in read_reports(store) if r.agent == provider]
        return [call for report in reports for call in report.calls if call.denied == code]

    return await until(found)


async def test_every_request_needs_a_grant_and_a_fresh_proof(
    script, provider, planner, join, caller
):
    good, thief = await caller(planner, provider, STATELESS), await join("planner")
    body, url, token = request("tools/call", name="read", **stateless()), good.url, good.grant.token
    once = good.grant.headers("POST", url) | mirrored(body)
    assert (await good.http.post(url, json=body, headers=once)).status_code == 200
    for code, headers in [
        ("no_grant", {}),
        ("no_grant", {"authorization": f"Bearer {token}"}),
        ("no_grant", good.grant.headers("POST", url) | {"Authorization": f"Bearer {token}"}),
        ("bad_proof", once),
        ("bad_proof", good.grant.headers("GET", url)),
        ("bad_proof", good.grant.headers("POST", "http://127.0.0.1:1/mcp")),
        ("wrong_holder", once | {"DPoP": thief.proof(token, "POST", url)}),
        ("bad_signature", once | {"Authorization": f"DPoP {token[:-8]}AAAAAAAA"}),
    ]:
        response = await good.http.post(url, json=body, headers=headers)
        assert (response.status_code, denial(response.json())) == (401, code)
    assert script.called() == ["read"]


async def test_a_newer_offer_gets_a_counter_offer_and_then_only_that(provider, planner, caller):
    client = await caller(planner, provider, "2025-06-18")
    newer = {"mcp-protocol-version": "2025-11-25"}
    unsaid = await client.post(request("tools/list"))
    assert (unsaid.status_code, unsaid.json()["error"]["code"]) == (400, -32022)
    response = await client.post(request("initialize", **HELLO), **newer)
    assert response.json()["result"]["protocolVersion"] == "2025-06-18"
    client.headers["mcp-session-id"] = response.headers["mcp-session-id"]
    assert (await client.post(request("tools/list"), **newer)).status_code == 400
    assert (await client.post(request("tools/list", **stateless()))).status_code == 400
    assert denial(await client.call("read")) is None


async def test_the_stateless_revision_has_its_own_statuses(script, provider, planner, caller):
    client, call = await caller(planner, provider, STATELESS), request("tools/call", name="read")
    whole = request("tools/call", name="read", **stateless())
    version, encoded = "mcp-protocol-version", "=?base64?cmVhZA==?="
    for body, headers, expected in [
        (call, {version: STATELESS}, (400, -32602)),
        (call, {}, (400, -32022)),
        (whole, {version: "2025-11-25"}, (400, -32020)),
        *((whole, {name: None}, (400, -32020)) for name in (version, "mcp-method", "mcp-name")),
        (request("absent", **stateless()), {}, (404, -32601)),
        (request("initialize", **stateless()), {}, (404, -32601)),
        (whole, {"origin": "https://elsewhere.example"}, (403, 403)),
    ]:
        response = await client.post(body, **headers)
        assert (response.status_code, response.json()["error"]["code"]) == expected
    assert script.called() == []
    assert (await client.post(whole, **{"mcp-name": encoded}, origin=client.url[:-4])).is_success


async def test_denials_are_audited_and_the_body_decides(stack, script, provider, planner, caller):
    client = await caller(planner, provider, "2025-03-26", ["read"])
    client.headers["mcp-protocol-version"] = "2025-03-26"
    calls = [request("tools/call", name=name) for name in ("read", "send")]
    batch = await client.post(calls)
    assert (batch.status_code, batch.json()["error"]["code"]) == (400, -32600)
    assert denial((await client.post(calls[1], **{"mcp-name": "read"})).json()) == "not_granted"
    assert script.called() == []
    (record,) = await audited(stack, provider, "batch")
    assert (record.grant_id, record.caller) == (client.grant.id, planner.name)
    assert "tool:send" in (await audited(stack, provider, "not_granted"))[0].items


async def test_callers_share_no_session_and_no_credential(
    stack, site, planner, join, caller, tmp_path
):
    (tmp_path / "headers").write_text("Authorization: Bearer upstream-secret\n")
    flags = "--upstream", site.url, "--headers-file", tmp_path / "headers", "--max-sessions", 2
    async with served(stack, *flags) as (provider, _):
        first, second = (
            await caller(planner, provider),
            await caller(await join("planner"), provider),
        )
        await first.ask("initialize", **HELLO)
        assert (await second.post(request("ping"), **first.headers)).status_code == 404
        await second.ask("initialize", **HELLO)
        assert len(site.sessions) == 2
        renewed = await caller(planner, provider)
        assert (await renewed.post(request("ping"), **first.headers)).status_code == 200
        for _ in range(2):
            await renewed.post(request("initialize", **HELLO))
        assert (await first.post(request("ping"))).status_code == 404
        assert denial(await second.call("read")) is None
    assert not site.sessions
    assert {each["authorization"] for each in site.headers} == {"Bearer upstream-secret"}
    assert not any(each["dpop"] or each["cookie"] for each in site.headers)


async def test_only_a_prompt_and_lone_reply_comes_as_json(stack, script, planner, caller):
    async with served(stack, "--", *script.command) as (provider, _):
        client = await caller(planner, provider)
        await client.ask("initialize", **HELLO)
        client.headers["accept"] = "application/json, text/event-stream"
        with mock.patch.object(streamable, "_PROMPT_SECONDS", 60):
            assert (await client.call("read"))["result"] == {"content": []}
            news = {"messages": [{"method": "notifications/tools/list_changed"}]}
            told = await client.post(request("tools/call", name="emit", arguments=news))
        events = [json.loads(each) for each in told.text.split("data: ")[1:]]
        assert [event.get("id") for event in events] == [None, 1]
        sent = client.grant.headers("POST", client.url) | client.headers
        hang = request("tools/call", name="hang")
        with mock.patch.object(web, "_KEEP_ALIVE_SECONDS", 0.01):
            async with client.http.stream("POST", client.url, json=hang, headers=sent) as slow:
                assert await anext(slow.aiter_lines()) == ":"
                assert slow.headers["content-type"].startswith("text/event-stream")
                assert slow.headers["x-accel-buffering"] == "no"
        await eventually(lambda: script.received("notifications/cancelled"))


async def test_a_revocation_and_an_expiry_end_open_streams(stack, script, planner, caller):
    async with served(stack, "--", *script.command) as (provider, _):
        client = await caller(planner, provider)
        await client.ask("initialize", **HELLO)
        headers = client.grant.headers("GET", client.url) | client.headers
        async with client.http.stream("GET", client.url, headers=headers) as standing:
            hanging = asyncio.create_task(
                client.post(request("tools/call", name="hang"), accept="text/event-stream")
            )
            await eventually(script.called)
            await planner.revoke(client.grant, "done")
            assert (standing.status_code, (await standing.aread()).strip(b":\n")) == (200, b"")
        assert denial(json.loads((await hanging).text.partition("data:")[2])) == "revoked"
        await eventually(lambda: script.received("notifications/cancelled"))
        brief = await planner.negotiate(provider, asking(planner, STATELESS) | {"ttl": 2})
        listening = Caller(client.http, brief).ask("subscriptions/listen", **stateless())
        assert denial(await listening) == "expired"


@refreshing_often
async def test_after_an_upgrade_no_grant_has_the_old_tools_or_gains_the_new(
    script, provider, planner, caller
):
    old = await caller(planner, provider)
    await old.ask("initialize", **HELLO)
    script.set(pages=[[tool("read", description="changed"), tool("c")]])
    assert denial(await old.call("read")) in ("tool_pending", "revoked")

    async def upgraded():
        new = await caller(planner, provider)
        return new.grant.decision.agreed.tools == ("c", "read") and new

    new = await until(upgraded)
    assert denial(await old.call("c")) in ("not_granted", "tool_pending", "revoked")
    assert script.called() == []
    await new.ask("initialize", **HELLO)
    assert denial(await new.call("read")) is None


async def test_a_server_that_fails_is_refused_for_and_then_used_again(stack, site, planner, caller):
    site.script.set(speaks=["2025-06-18"])
    site.failures_left = 3
    async with served(stack, "--upstream", site.url) as (provider, _):
        client = await caller(planner, provider, "2025-06-18")
        await client.ask("initialize", **HELLO)
        site.failures_left = 10
        assert [denial(await client.call("read")) for _ in range(10)] == ["upstream"] * 10
        site.sessions.clear()
        assert denial(await client.call("read")) is None


@refreshing_often
async def test_in_a_storm_a_flapping_server_is_asked_by_one_at_a_time(site, provider, planner):
    site.failures_left = 10_000
    await eventually(lambda: site.failures)
    # While one fetch hangs here, any other would show.
    site.is_open.clear()
    await eventually(lambda: site.held)
    request = asking(planner, tools=["read"])
    grants = await asyncio.gather(*(planner.negotiate(provider, request) for _ in range(500)))
    assert (len({grant.id for grant in grants}), site.held) == (500, 1)
    site.is_open.set()


async def test_a_proxy_hears_nothing_of_an_upstream_on_this_machine(
    stack, site, planner, tmp_path, monkeypatch
):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        async with (
            served(stack, "--upstream", site.url) as (provider, _),
            connected(stack, planner.name, provider, tmp_path) as client,
        ):
            await client.greet()
            assert denial(await client.call("read")) is None
        assert not select.select([proxy], [], [], 0)[0]


async def test_it_serves_over_tls(stack, site, planner, tmp_path, monkeypatch):
    certificate, key = self_signed(tmp_path, "gateway")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    flags = "--upstream", site.url, "--tls-cert", certificate, "--tls-key", key
    async with (
        served(stack, *flags) as (provider, url),
        connected(stack, planner.name, provider, tmp_path) as client,
    ):
        await client.greet()
        assert (url[:6], denial(await client.call("read"))) == ("https:", None)


async def test_an_upstream_on_the_oldest_transport(stack, script, planner, caller):
    script.set(speaks=["2024-11-05"])
    with http_mcp(script, is_streamable=False) as site:
        async with served(stack, "--upstream", site.url) as (provider, _):
            client = await caller(planner, provider, "2024-11-05", ["read"])
            assert [denial(await client.call(n)) for n in ("read", "send")] == [None, "not_granted"]


@pytest.mark.parametrize("is_streamable", [True, False])
async def test_a_server_that_redirects_is_called_as_it_was_described(
    stack, script, planner, caller, monkeypatch, is_streamable
):
    script.set(speaks=["2024-11-05"])
    monkeypatch.setenv("CAPNEG_HEADERS", "Authorization: Bearer upstream-secret")
    with http_mcp(script, is_streamable) as site:
        site.redirect = "/mcp/"
        async with served(stack, "--upstream", site.url) as (provider, _):
            client = await caller(planner, provider, "2024-11-05")
            assert denial(await client.call("read")) is None
    assert {each["authorization"] for each in site.headers} == {"Bearer upstream-secret"}


async def test_a_redirect_to_another_origin_is_neither_described_nor_called(
    stack, script, site, provider, planner, caller
):
    client = await caller(planner, provider, STATELESS)
    with http_mcp(script) as elsewhere:
        site.redirect = elsewhere.url
        reply = await client.ask("tools/call", name="read", **stateless())
        assert (denial(reply), "127.0.0.1" in json.dumps(reply)) == ("upstream", False)
        with pytest.raises(InvalidInput, match="name that URL if you trust it"):
            async with served(stack, "--upstream", site.url):
                pass
        assert not elsewhere.headers


async def test_marked_arguments_are_mirrored_from_the_checked_body(stack, site, planner, caller):
    schema = {"properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    site.script.set(pages=[[tool("read", inputSchema=schema)]])
    async with served(stack, "--upstream", site.url) as (provider, _):
        client = await caller(planner, provider, STATELESS)
        body = request("tools/call", name="read", arguments={"region": "é"}, **stateless())
        assert (await client.post(body, **{"mcp-name": "send"})).json()["error"]["code"] == -32020
        await client.post(body, **{"mcp-param-region": "other"})
    sent = site.headers[-1]
    assert (sent["mcp-name"], sent["mcp-param-region"]) == ("read", "=?base64?w6k=?=")


async def test_observing_needs_a_grant_and_audits_what_it_lets_through(
    stack, site, planner, caller
):
    async with served(stack, "--upstream", site.url, "--observe") as (provider, url):
        client = await caller(planner, provider, "2024-11-05", ["read"])
        assert (await client.http.post(url, json=request("ping"))).status_code == 401
        assert denial(await client.call("send")) is None
    assert [call.observed for call in await audited(stack, provider, "not_granted")] == [True]


@pytest.mark.parametrize("revision", [*HANDSHAKES, STATELESS, None])
async def test_connect_gets_a_grant_for_the_clients_revision(stack, script, provider, revision):
    (holder,) = await stack.enrol("planner")
    async with connected(
        stack, holder, provider, script.folder, {"want": {"tools": ["read"]}}
    ) as client:
        if revision:
            greeting = (await client.greet(revision))["result"]
            assert greeting.get("supportedVersions", [greeting.get("protocolVersion")]) == [
                revision
            ]
        assert await client.tools() == ["read"]
        assert [denial(await client.call(n)) for n in ("read", "send")] == [None, "not_granted"]
    assert script.called() == ["read"]


@pytest.mark.environment
async def test_connect_outlives_a_grant_but_not_an_order_to_stop(stack, script, provider, planner):
    async def grants():
        return [record.grant_id for record in await stack.records(planner.name)]

    async def is_renewed():
        return len(await grants()) > 3

    async def is_stopped():
        # A call may first meet an overlapping grant, which the lease gives back.
        return "revoked: enough" in json.dumps((await client.call("read")).get("result"))

    async with connected(
        stack, planner.name, provider, script.folder, ALL_TOOLS | {"ttl": 3}
    ) as client:
        await client.greet()
        await until(is_renewed)
        assert denial(await client.call("read")) is None
        await planner.revoke((await grants())[-1], "enough")
        await until(is_stopped)


async def test_connect_ends_at_once_on_a_refusal(stack, script, provider, planner):
    with pytest.raises(Rejected, match="absent"):
        async with connected(
            stack, planner.name, provider, script.folder, {"require": {"tools": ["absent"]}}
        ):
            pass
