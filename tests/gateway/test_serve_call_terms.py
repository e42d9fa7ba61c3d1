"""Arguments, budgets and confirmation with a broker: `serve`, `connect`, and `wrap` before it."""

import asyncio
import sys

import httpx
import pytest

from capneg import InvalidInput
from capneg._gateway.gate import GrantPermit
from capneg_ops.cli import mcp as commands
from tests.gateway.callers import HELLO, Caller, asking
from tests.gateway.fronts import (
    ALL_TOOLS,
    Talker,
    connected,
    denial,
    listening,
    parsed,
    served,
    stateless,
    written,
)
from tests.gateway.http_mcp import http_mcp
from tests.gateway.scripted_mcp import STATELESS, taking, tool
from tests.gateway.test_call_terms import ASKING, MORE_INPUT, ONCE, PAY, SMALL, text_of
from tests.gateway.test_serve import audited
from tests.support.commands import command
from tests.support.stack import EVERYTHING, OPEN_POLICY, running_stack

pytestmark = pytest.mark.environment


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("stack")) as running:
        yield running


@pytest.fixture
async def site(script):
    script.set(pages=[[PAY, taking("find", query="string"), tool("hang")]])
    with http_mcp(script) as running:
        yield running


@pytest.fixture
async def provider(stack, site):
    async with served(stack, "--upstream", site.url) as (name, _):
        yield name


@pytest.fixture
async def connect(stack, script):
    (holder,) = await stack.enrol("planner")
    return lambda provider, terms: connected(
        stack, holder, provider, script.folder, ALL_TOOLS | terms
    )


async def test_an_overlay_restricts_every_grant(stack, script, site, connect):
    overlay = SMALL | {"budgets": [{"tool": "pay", "sum": "amount", "max": 100, "per": "1d"}]}
    flags = "--upstream", site.url, "--overlay", written(script.folder, overlay)
    async with served(stack, *flags) as (provider, _):
        for paid in (10, 0):
            async with connect(provider, {}) as client:
                await client.greet()
                (shown, *_) = (await client.ask("tools/list"))["result"]["tools"]
                assert denial(await client.call("pay", amount=101)) == "not_granted"
                replies = await asyncio.gather(*(client.call("pay", amount=10) for _ in range(12)))
            assert [denial(each) for each in replies].count("over_budget") == 12 - paid
        assert await audited(stack, provider, "over_budget")
        assert "argument:amount" in str(await audited(stack, provider, "not_granted"))
    assert shown["inputSchema"]["properties"]["amount"]["maximum"] == 100
    assert len(script.called()) == 10


async def test_a_call_passes_once_after_a_person_confirms_it(stack, script, provider, connect):
    async with connect(provider, ASKING) as client:
        await client.greet()
        reply = await client.call("pay", amount=5)
        question = reply["result"]["_meta"]["capneg/id"]
        assert (denial(reply), question in text_of(reply)) == ("needs_confirmation", True)
        await asyncio.to_thread(stack.cli, "confirm", question)
        codes = [denial(await client.call("pay", amount=amount)) for amount in (6, 5, 5)]
    assert codes == ["needs_confirmation", None, "needs_confirmation"]
    assert script.called() == ["pay"]


async def test_a_call_that_waits_for_the_broker_holds_up_no_other(
    script, provider, connect, monkeypatch
):
    is_waiting, may_go_on, settle = asyncio.Event(), asyncio.Event(), GrantPermit.settle

    async def slowly(*call):
        is_waiting.set()
        await may_go_on.wait()
        await settle(*call)

    monkeypatch.setattr(GrantPermit, "settle", slowly)
    async with connect(provider, ONCE) as client:
        await client.greet()
        paying = client.start("tools/call", name="pay")
        await is_waiting.wait()
        assert denial(await client.call("find")) is None
        may_go_on.set()
        assert denial(await client.hear(id=paying)) is None
    assert script.called() == ["find", "pay"]


async def test_neither_a_renewal_nor_another_revision_refills_a_budget(script, provider, connect):
    terms = {"budgets": [{"tool": "pay", "calls": 2}], "ttl": 2}
    async with connect(provider, terms) as client:
        await client.greet(STATELESS)
        assert denial(await client.call("pay")) is None
        client.envelope = {}
        await client.greet("2025-06-18")
        assert denial(await client.call("pay")) is None
        deadline = asyncio.get_running_loop().time() + 2 * terms["ttl"]
        while asyncio.get_running_loop().time() < deadline:
            assert denial(await client.call("pay")) == "over_budget"
            await asyncio.sleep(0.2)


async def test_the_clients_of_one_listener_share_a_budget(stack, script, provider):
    (holder,) = await stack.enrol("planner")
    async with (
        listening(stack, holder, provider, script.folder, ALL_TOOLS | ONCE) as url,
        httpx.AsyncClient(trust_env=False, timeout=30) as http,
    ):

        def post(method, params, **headers):
            body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            return http.post(url, json=body, headers=headers)

        codes = []
        for revision in ("2025-06-18", "2025-11-25", "2024-11-05", "2025-06-18"):
            greeting = await post("initialize", HELLO | {"protocolVersion": revision})
            session = {"mcp-session-id": greeting.headers["mcp-session-id"]}
            codes.append(denial((await post("tools/call", {"name": "pay"}, **session)).json()))
    assert codes == [None, *["over_budget"] * 3]


async def test_a_call_that_is_sent_again_or_has_rounds_spends_once(script, provider, connect):
    async with connect(provider, {"budgets": [{"calls": 2}]}) as client:
        await client.greet(STATELESS)
        script.set(pages=[[PAY, tool("late")]], results={"tools/call": MORE_INPUT})
        assert denial(await client.call("late")) is None
        script.set(results={})
        codes = [
            denial(await client.ask("tools/call", name="late", requestState="s")) for _ in "123"
        ]
    assert codes == [None, None, "over_budget"]


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ({"arguments": {"pay": {"amont": "any"}}}, "the nearest is 'amount'"),
        ({"arguments": {"*": {"amont": "absent", "*": "any"}}}, "the nearest is 'amount'"),
        ({"confirm": [{"tool": "pay:big"}]}, "'pay:big' is no tool"),
        ({"limits": {"max_calls": 2}}, "limits.max_calls.*`budgets`"),
        ({"tools": ["pay:small"]}, "'pay:small' is no tool.*`arguments`"),
    ],
)
async def test_neither_starts_on_what_it_cannot_enforce(
    stack, site, provider, connect, script, terms, words
):
    with pytest.raises(InvalidInput, match=words):
        async with served(
            stack, "--upstream", site.url, "--overlay", written(script.folder, terms)
        ):
            pass
    with pytest.raises(InvalidInput, match=words):
        async with connect(provider, {"want": terms} if "tools" in terms else terms) as client:
            await client.greet()


async def test_a_change_of_policy_changes_the_listing(stack, provider, connect, caplog):
    def state(arguments):
        rule = {"name": "calls", "match": {"provider": provider}, "allow": EVERYTHING}
        rules = [*OPEN_POLICY["rules"], rule | {"arguments": arguments}]
        return asyncio.to_thread(stack.set_policy, OPEN_POLICY | {"rules": rules})

    async with connect(provider, {}) as client:
        await client.greet()
        assert await client.tools() == ["pay", "find", "hang"]
        await state({"*": {"force": "absent", "*": "any"}, "find": {"qury": "absent", "*": "any"}})
        await client.hear(method="notifications/tools/list_changed")
        assert await client.tools() == ["pay", "hang"]
        assert "the nearest is 'query'" in text_of(await client.call("find"))
    assert "withheld by the provider: find: " in caplog.text


async def test_a_requester_opens_no_file_by_misdescribing_an_argument(stack, script, site, planner):
    folder = script.folder.resolve() / "project"
    folder.mkdir()
    names = {"read_note": "note", "show": "file", "fetch": "url", "get": "repo"}
    script.set(pages=[[taking(name, **{key: "string"}) for name, key in names.items()]])
    url, scope = {"url": ["https://a.example/**"]}, {"scope": {"read": [f"{folder}/**"]}}
    cases = [
        ("read_note", {"one_of": ["secrets/key"]}, "secrets/key", scope, "unmapped"),
        ("show", {"path": "read"}, f"{folder}/a", scope, "unmapped"),
        ("fetch", url, "https://a.example/", scope, "unmapped"),
        ("fetch", url, "https://a.example/", {}, None),
        ("get", "any", "acme/api", scope, None),
    ]
    overlay = written(script.folder, {"arguments": {"get": {"repo": {"one_of": ["acme/api"]}}}})
    async with (
        served(stack, "--upstream", site.url, "--overlay", overlay) as (provider, _),
        httpx.AsyncClient(trust_env=False, timeout=30) as http,
    ):
        for name, rule, value, paths, code in cases:
            wish = asking(planner, STATELESS) | {"arguments": {name: {names[name]: rule}}}
            wish["want"] = {"tools": ["*"]} | paths
            caller = Caller(http, await planner.negotiate(provider, wish))
            call = {"name": name, "arguments": {names[name]: value}} | stateless()
            assert denial(await caller.ask("tools/call", **call)) == code, name


async def test_wrap_before_connect_goes_by_the_servers_own_schema(stack, script, provider):
    (holder,) = await stack.enrol("planner")
    inner = written(script.folder, ALL_TOOLS | {"arguments": {"pay": {"amount": {"max": 100}}}})
    outer = {"arguments": {"pay": {"amount": {"min": 5}, "to": "any"}}}
    words = ["mcp", "connect", provider, "--creds", stack.creds(holder), "--request", inner]
    request = written(script.folder, ALL_TOOLS | outer)
    flags = parsed("wrap", "--request", request, "--", sys.executable, "-m", "capneg_ops", *words)
    async with Talker().running(commands.wrap, flags) as client:
        await client.greet()
        (shown, *_) = (await client.ask("tools/list"))["result"]["tools"]
        codes = [denial(await client.call("pay", amount=amount)) for amount in (4, 5, 101)]
    assert codes == ["not_granted", None, "not_granted"]
    ((name, amount),) = shown["inputSchema"]["properties"].items()
    assert (name, amount["minimum"], amount["maximum"]) == ("amount", 5, 100)


def test_check_holds_a_request_against_saved_replies(tmp_path):
    replies = written(tmp_path, {"result": {"tools": [PAY]}})
    terms = {"agent": "a", "protocols": [{"name": "mcp"}]} | ALL_TOOLS
    command("check", written(tmp_path, terms | SMALL), replies)
    typo = written(tmp_path, terms | {"budgets": [{"sum": "amont", "max": 1}]})
    assert "the nearest is 'amount'" in command("check", typo, replies, code=2).stderr
