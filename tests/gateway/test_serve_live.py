"""`serve` offers what its surveys find, and what its live sessions list."""

import contextlib
from unittest import mock

import pytest

from capneg._gateway import ServerSettings
from capneg._gateway.mcp import source as sources
from capneg._gateway.mcp.offer import usable_tools
from capneg._paths import Protected
from capneg._readers import Origin, order_free_digest, tool_digest
from capneg._upstream import HttpUpstream
from capneg_schemas.decision import digests_in
from capneg_schemas.encoding import digest, encode
from tests.gateway.fronts import connected, denial, served
from tests.gateway.http_mcp import http_mcp
from tests.gateway.scripted_mcp import STATELESS, tool
from tests.gateway.test_serve import HELLO, caller  # noqa: F401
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
