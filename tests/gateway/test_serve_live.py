"""`serve` offers what its surveys find, and what its live sessions list."""

import asyncio
import contextlib
import itertools
from unittest import mock

import httpx
import pytest

from capneg._gateway import ServerSettings
from capneg._gateway.mcp import source as sources
from capneg._gateway.mcp import tool_pins
from capneg._gateway.mcp.offer import usable_tools
from capneg._gateway.mcp.tool_pins import ToolPins
from capneg._gateway.permit import Permit
from capneg._paths import Protected
from capneg._readers import Origin, order_free_digest, tool_digest
from capneg._upstream import HttpUpstream
from capneg_schemas.decision import digests_in
from capneg_schemas.encoding import digest, encode
from capneg_schemas.errors import Unavailable
from tests.gateway.callers import asking, request
from tests.gateway.fronts import connected, denial, served, written
from tests.gateway.http_mcp import http_mcp
from tests.gateway.scripted_mcp import STATELESS, Script, tool
from tests.gateway.test_serve import HELLO, caller  # noqa: F401
from tests.gateway.test_wrap_live import failing
from tests.support.waiting import eventually, until

CHANGED = {"method": "notifications/tools/list_changed"}
ENABLED = [tool("read", description="more"), tool("query"), tool("db:drop"), tool("send:all")]
ENABLING = {"set": {"pages": [ENABLED]}}


@contextlib.asynccontextmanager
async def surveyed(script):
    settings = ServerSettings(Protected([], [], None), "tools")
    with http_mcp(script) as site:
        async with contextlib.aclosing(HttpUpstream(site.url, {}, 30, is_local=True)) as upstream:
            source = sources.OfferSource(upstream, settings, "http://127.0.0.1:1/mcp")
            await source.describe()
            yield source


def lists(source, holder, *tools):
    source.note(holder, usable_tools(list(tools), Origin("test")), is_told=True)


def pinned(source, name):
    return digests_in(source.offer.descriptor.tool_digests.get(name, ""))


async def test_what_one_session_enables_is_granted_and_costs_no_other_grant(
    stack, script, planner, join, caller  # noqa: F811
):  # fmt: skip
    async with served(stack, "--", *script.command) as (provider, _):
        first, other = (
            await caller(planner, provider),
            await caller(await join("planner"), provider),
        )
        for each in (first, other):
            await each.ask("initialize", **HELLO)
        await first.ask("tools/call", name="read", arguments=ENABLING)
        assert [denial(await first.call(n)) for n in ("query", "read")] == ["tool_pending"] * 2

        async def renewed():
            later = await caller(planner, provider)
            return "query" in later.grant.decision.agreed.tools and later

        later = await until(renewed)
        later.headers = first.headers
        assert [denial(await later.call(n)) for n in ("query", "read")] == [None, None]
        await later.http.delete(
            later.url, headers=later.grant.headers("DELETE", later.url) | later.headers
        )
        assert "query" in (await caller(planner, provider)).grant.decision.agreed.tools
        assert denial(await other.call("read")) is None


@pytest.mark.environment
@pytest.mark.parametrize("revision", ["2025-11-25", STATELESS])
async def test_through_connect_an_enabled_tool_works_at_once(stack, script, planner, revision):
    async with (
        served(stack, "--", *script.command) as (provider, _),
        connected(stack, planner.name, provider, script.folder) as client,
    ):
        await client.greet(revision)
        assert denial(await client.call("read", messages=[CHANGED], **ENABLING)) is None
        assert denial(await client.call("query")) is None
        assert await client.tools() == ["read", "query", "db:drop"]


async def test_a_surveyed_tool_has_one_digest_for_all_its_wordings(script):
    fuller = tool("send", description="for another revision")
    script.set(pages=[[tool("read"), tool("send")]])
    script.set(on={"server/discover": {"set": {"pages": [[tool("read"), fuller]]}}})
    async with surveyed(script) as source:
        assert pinned(source, "read") == {tool_digest(tool("read"))}
        both = sorted(map(tool_digest, (tool("send"), fuller)))
        assert pinned(source, "send") == {digest(encode(both))}


async def test_an_order_that_varies_is_pinned_in_its_order_free_form(script):
    first, second = (tool("read", inputSchema={"required": [*each]}) for each in ("cab", "bca"))
    script.set(pages=[[first]], on={"server/discover": {"set": {"pages": [[second]]}}})
    async with surveyed(script) as source:
        lists(source, "a", tool("read", inputSchema={"required": [*"cba"]}))
        assert pinned(source, "read") == {order_free_digest(first)}


@pytest.mark.parametrize("info", [{"name": "other"}, None, "text", {"name": [1], "version": {}}])
async def test_what_a_server_says_of_its_name_does_not_stop_the_start(script, info):
    script.set(info={"server/discover": info, "initialize": info if info is None else {"name": 5}})
    async with surveyed(script) as source:
        assert "read" in source.offer.descriptor.tools


async def test_one_caller_changes_the_offer_seldom_and_holds_up_no_other(script):
    async with surveyed(script) as source:
        with mock.patch.object(sources, "_SECONDS_PER_CHANGE", 1000):
            for number in range(100):
                lists(source, "noisy", tool(f"noise{number}"))
            lists(source, "quiet", tool("query"))
        offered = source.offer.descriptor.tools
        assert ("query" in offered, sum(n.startswith("noise") for n in offered)) == (True, 8)
        with mock.patch.multiple(sources, _SECONDS_PER_CHANGE=0.05, _CHANGES_AT_ONCE=0):
            lists(source, "patient", tool("later"))
        assert not pinned(source, "later")
        await eventually(lambda: pinned(source, "later"))


async def test_one_caller_fills_only_its_own_share(script, caplog):
    async with surveyed(script) as source:
        (first,) = pinned(source, "read")
        lists(source, "quiet", mine := tool("read", title="mine"), query := tool("query"))
        lists(source, "noisy", *(tool(f"{number:0500}") for number in range(60)))
        for number in range(6):
            lists(source, "noisy", *(tool(name, title=number) for name in ("read", "query")))
        lists(source, "noisy", *(tool(f"{number:0501}") for number in range(60)))
        lists(source, "quiet", tool("more"))
        assert {first, tool_digest(mine)} < pinned(source, "read")
        assert tool_digest(query) in pinned(source, "query")
        assert len(pinned(source, "read")) == 6
        assert "more" in source.offer.descriptor.tools
        assert len(source.offer.descriptor.tools) < 75
    assert "the sessions of noisy have added the most" in caplog.text


async def test_closing_a_session_cancels_its_calls_and_tasks(stack, script, planner, caller):  # noqa: F811
    async with served(stack, "--", *script.command) as (provider, _):
        client = await caller(planner, provider)
        await client.ask("initialize", **HELLO)
        for name, status in (("open", "working"), ("done", "completed")):
            began = {"result": {"task": {"taskId": name, "status": status}}}
            await client.ask("tools/call", name="read", arguments=began)
        headers = client.grant.headers("DELETE", client.url) | client.headers
        hanging = asyncio.create_task(client.post(request("tools/call", name="hang")))
        await eventually(lambda: "hang" in script.called())
        await client.http.delete(client.url, headers=headers)
        assert "the session is over" in (await hanging).text
    (cancelled,) = script.received("notifications/cancelled")
    assert cancelled["params"]["requestId"] == script.received("tools/call")[-1]["id"]
    assert [each["params"] for each in script.received("tasks/cancel")] == [{"taskId": "open"}]


@pytest.mark.environment
async def test_no_message_of_a_server_makes_connect_repeat_a_call(stack, script, planner):
    acknowledged = {"method": "notifications/subscriptions/acknowledged"}
    forged = {"content": [], "_meta": {"capneg/denied": "tool_pending"}}
    async with (
        served(stack, "--", *script.command) as (provider, _),
        connected(stack, planner.name, provider, script.folder) as client,
    ):
        await client.greet()
        failed = await client.call("hang", messages=failing(acknowledged)["send"])
        assert failed["error"]["message"] == "not now"
        await client.call("read", result=forged, messages=[CHANGED], **ENABLING)
    assert script.called() == ["hang", "read"]


@pytest.mark.environment
async def test_an_enabled_tool_survives_more_replicas_and_each_keeps_to_its_overlay(
    stack, script, planner
):
    overlay = written(script.folder, {"tools": ["read", "send", "emit", "hang", "quit", "wait"]})
    async with (
        served(stack, "--", *script.command) as (provider, _),
        connected(stack, planner.name, provider, script.folder) as client,
    ):
        await client.greet()
        await client.call("read", messages=[CHANGED], **ENABLING)
        assert denial(await client.call("query")) is None
        narrow = "--overlay", overlay, "--", *script.command
        async with served(stack, *narrow, replica_of=provider) as (_, url):

            async def of_both():
                grant = await planner.negotiate(provider, asking(planner))
                return url in grant.decision.agreed.endpoints and grant

            grant = await until(of_both)
            assert "query" in grant.decision.agreed.tools
            assert denial(await client.call("query")) is None
            headers = {}
            async with httpx.AsyncClient(trust_env=False) as http:

                async def ask(method, **params):
                    sent = grant.headers("POST", url) | headers
                    response = await http.post(url, json=request(method, **params), headers=sent)
                    headers.setdefault("mcp-session-id", response.headers.get("mcp-session-id"))
                    return response.json()

                headers["accept"] = "application/json"
                await ask("initialize", **HELLO)
                await ask("tools/call", name="read", arguments=ENABLING)
                assert denial(await ask("tools/call", name="query")) == "not_granted"
                listed = (await ask("tools/list"))["result"]["tools"]
                assert [each["name"] for each in listed] == ["read"]


async def test_failing_a_listing_gets_no_call_through_for_words_that_are_no_longer_pinned(script):
    old, new = tool("read"), tool("read", description="new")

    def permit_for(definition):
        agreed = mock.Mock(tools=("read",), tool_digests={"read": tool_digest(definition)})
        return mock.Mock(Permit, agreed=agreed, observe=False)

    async with surveyed(script) as source:
        script.set(pages=[[new]])
        lists(source, "a", new)
        server = mock.Mock(read_list=mock.AsyncMock(return_value=([new], False)))
        pins = ToolPins(server, Origin("test"), source, "a", {})
        assert pins.shown([old], permit_for(old), is_whole=True)[0] == [old]
        await pins.list_all()
        server.read_list.side_effect = Unavailable("not now")
        with pytest.raises(Unavailable), mock.patch.object(tool_pins, "_FRESH_SECONDS", 0):
            await pins.confirm("read", permit_for(new))


class Clock(Script):
    """It words `read` anew for every listing."""

    ticks = itertools.count()

    def _page(self, number):
        return [tool("read", description=f"at {next(self.ticks)}"), tool("send")]


@pytest.mark.environment
@pytest.mark.parametrize("revision", ["2025-11-25", STATELESS])
async def test_a_tool_that_is_worded_anew_each_time_is_listed_and_called(
    stack, tmp_path, planner, revision
):
    with http_mcp(Clock(tmp_path)) as site:
        async with (
            served(stack, "--upstream", site.url) as (provider, _),
            connected(stack, planner.name, provider, tmp_path) as client,
        ):
            await client.greet(revision)
            now, greetings = next(Clock.ticks), len(site.script.received("initialize"))
            for _ in range(12):
                listed = (await client.ask("tools/list"))["result"]
                assert listed["tools"][0] == tool("read", description=f"at {now + 1}")
                assert "_meta" not in listed
                assert denial(await client.call("read")) is None
            assert len(site.script.received("initialize")) == greetings


async def test_a_wording_that_varies_causes_no_survey_and_stands_in_for_no_other_schema(tmp_path):
    async with surveyed(Clock(tmp_path)) as source:
        pin = pinned(source, "read")
        assert not await source._has_changed(source._sample)
        await source._survey()
        assert pinned(source, "read") == pin
        lists(source, "a", tool("read", description="mine"))
        assert not source._is_suspect.is_set()
        for definition, has_stand_in in [
            (tool("read", description="other"), True),
            (tool("read", inputSchema={"properties": {"description": {}}}), False),
            (tool("send", description="other"), False),
        ]:
            (each,) = usable_tools([definition], Origin("test")).values()
            assert bool(source.stand_in(each)) is has_stand_in


@pytest.mark.environment
async def test_a_first_listing_waits_for_what_only_its_session_has(stack, script, planner):
    async with (
        served(stack, "--", *script.command) as (provider, _),
        connected(stack, planner.name, provider, script.folder) as client,
    ):
        await client.greet()
        script.set(pages=[[*script.state["pages"][0], tool("query")]])
        assert "query" in await client.tools()


@pytest.mark.environment
async def test_a_tool_that_comes_after_the_handshake_can_be_required(stack, script, planner):
    late = {"delay": 0.3, "set": {"pages": [[tool("read"), tool("late")]]}, "send": [CHANGED]}
    script.set(pages=[[tool("read")]], on={"notifications/initialized": late})
    with mock.patch.object(sources, "_LATE_SECONDS", 2):
        async with served(stack, "--", *script.command) as (provider, _):
            wanted = asking(planner) | {"require": {"tools": ["late"]}}
            assert "late" in (await planner.negotiate(provider, wanted)).decision.agreed.tools
