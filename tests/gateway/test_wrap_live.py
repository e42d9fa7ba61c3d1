"""`wrap` starts its server once, and decides from what the client's own session shows."""

import json
from unittest import mock

import pytest

from capneg import Rejected, Unavailable
from capneg._gateway.mcp import local_lease
from capneg_ops.cli import main
from capneg_ops.cli import mcp as commands
from tests.gateway.fronts import ALL_TOOLS, Talker, denial, parsed, stateless, wrapped, written
from tests.gateway.http_mcp import http_mcp
from tests.gateway.scripted_mcp import HANDSHAKES, STATELESS, taking, tool
from tests.gateway.test_wrap import policy, wanting
from tests.support.waiting import eventually

CHANGED = {"method": "notifications/tools/list_changed"}
ROOTS = {"id": "r", "method": "roots/list"}
VETTED = policy(approve_changes=["*"])
FALLING_BACK = {
    "require": {"tools": ["absent"]},
    "want": {"tools": ["*"], "features": ["sampling"]},
    "fallback": [{"require": {}, "want": {"tools": ["*"], "features": ["roots"]}}],
}


def failing(*before):
    """A cue to fail the open request, whatever its id."""
    errors = [{"id": n, "error": {"code": -32603, "message": "not now"}} for n in range(30)]
    return {"ignore": True, "send": [*before, *errors]}


def listing(*names):
    return {"pages": [list(map(tool, names))]}


@pytest.mark.parametrize("revision", [*HANDSHAKES, STATELESS])
async def test_the_server_starts_once_and_is_greeted_as_the_client_greets(script, revision):
    async with wrapped(script, wanting("roots")) as client:
        await client.greet(revision, roots={})
        assert denial(await client.call("read")) is None
    assert script.starts == 1
    if revision != STATELESS:
        (greeting,) = script.received("initialize")
        assert greeting["params"] == {
            "protocolVersion": revision,
            "capabilities": {"roots": {}},
            "clientInfo": {"name": "test", "version": "1"},
        }


async def test_a_minimum_revision_costs_no_second_start(script):
    async with wrapped(script, ALL_TOOLS, policy(min_versions={"mcp": "2025-03-26"})) as client:
        assert (await client.greet("2025-06-18"))["result"]["protocolVersion"] == "2025-06-18"
    assert script.starts == 1


async def test_a_server_that_lacks_the_only_agreed_revision_is_rejected(script):
    script.set(speaks=HANDSHAKES)
    with pytest.raises(Rejected, match="protocol"):
        async with wrapped(script, ALL_TOOLS, policy(min_versions={"mcp": STATELESS})):
            pass


@pytest.mark.parametrize(
    ("speaks", "habit", "starts"),
    [
        (HANDSHAKES, {}, 1),
        ([*HANDSHAKES, STATELESS], {}, 1),
        (HANDSHAKES, {"ignore": True}, 1),
        (HANDSHAKES, {"exit": True}, 2),
        ([*HANDSHAKES, STATELESS], {"set": {"speaks": [STATELESS]}}, 2),
    ],
    ids=["refuses", "answers", "ignores", "crashes", "then-stays-stateless"],
)
async def test_a_client_that_probes_and_then_falls_back(script, speaks, habit, starts):
    script.set(speaks=speaks, on={"server/discover": habit})
    async with wrapped(script) as client:
        probe = client.start("server/discover", **stateless())
        if habit.get("ignore"):
            await eventually(lambda: script.received("server/discover"))
        else:
            assert ("result" in await client.hear(id=probe)) == (STATELESS in speaks)
        assert (await client.greet())["result"]["protocolVersion"] == "2025-11-25"
        assert denial(await client.call("read")) is None
    assert script.starts == starts


async def test_a_server_with_no_handshake_is_named_to_a_client_that_tries_one(script):
    script.set(speaks=[STATELESS])
    async with wrapped(script) as client:
        assert (await client.greet())["error"]["data"]["supported"] == [STATELESS]
        await client.greet(STATELESS)
        assert denial(await client.call("read")) is None
    assert script.starts == 1


async def test_a_server_that_ends_on_the_handshake_ends_the_gateway(script):
    script.set(on={"initialize": {"exit": True}})

    async def talk():
        async with wrapped(script) as client:
            assert denial(await client.greet()) == "upstream"
            await client.task

    with pytest.raises(Unavailable, match="status 1"):
        await talk()
    assert script.starts == 1


@pytest.mark.parametrize(
    "greeting", [{"Capabilities": {"sampling": {}}}, {"clientInfo": {"name": "x" * 400}}]
)
async def test_a_greeting_that_is_denied_reaches_no_server(script, greeting):
    async with wrapped(script, ALL_TOOLS, policy(limits={"max_payload_bytes": 400})) as client:
        reply = await client.ask("initialize", protocolVersion="2025-11-25", **greeting)
        assert denial(reply) in ("bad_params", "over_limit")
        assert script.received() == []


async def test_only_the_capabilities_of_the_tier_that_wins_reach_the_server(script):
    async with wrapped(script, FALLING_BACK) as client:
        await client.greet(sampling={}, roots={})
        assert denial(await client.call("read")) is None
    told = [each["params"]["capabilities"] for each in script.received("initialize")]
    assert told == [{}, {"roots": {}}]


@pytest.mark.parametrize("rules", [None, VETTED])
async def test_tools_that_come_after_the_handshake(script, rules, tmp_path):
    late = {"delay": 0.1, "set": listing("late"), "send": [CHANGED]}
    script.set(pages=[[]], on={"notifications/initialized": late})
    async with wrapped(script, ALL_TOOLS, rules, "--approvals", tmp_path / "a") as client:
        await client.greet()
        await client.hear(**CHANGED)
        assert denial(await client.call("late")) is None
        assert await client.tools() == ["late"]


async def test_a_required_tool_that_needs_the_clients_roots_is_waited_for(script):
    rooted = {"set": listing("late"), "send": [CHANGED]}
    script.set(pages=[[]], on={"notifications/initialized": {"send": [ROOTS]}, "answer": rooted})
    async with wrapped(script, {"require": {"tools": ["late"], "features": ["roots"]}}) as client:
        await client.greet(roots={})
        call = client.start("tools/call", name="late")
        await client.hear(**ROOTS)
        await eventually(lambda: script.received("tools/list"))
        assert "result" in await client.ask("ping")
        client.send(id="r", result={"roots": []})
        assert denial(await client.hear(id=call)) is None


@pytest.mark.environment
async def test_nothing_passes_while_a_required_tool_is_missing_and_then_it_ends(script):
    async def talk():
        request = wanting("resources") | {"require": {"tools": ["absent"]}}
        async with wrapped(script, request, None, "--timeout", 2) as client:
            await client.greet()
            assert denial(await client.call("read")) == "rejected"
            assert denial(await client.ask("resources/list")) == "rejected"
            await client.task

    script.set(capabilities={"tools": {"listChanged": True}, "resources": {}})
    with (
        mock.patch.multiple(local_lease, _REQUESTS_WAIT_SECONDS=0, _RETRY_SECONDS=0.1),
        pytest.raises(Rejected, match="absent"),
    ):
        await talk()
    assert script.called() == script.received("resources/list") == []


async def test_a_request_that_no_server_could_meet_starts_none(script):
    with pytest.raises(Rejected, match="send"):
        async with wrapped(
            script, {"require": {"tools": ["send"]}}, policy(deny={"tools": ["s*"]})
        ):
            pass
    assert script.starts == 0


async def test_a_server_that_lacks_a_required_feature_ends_it_at_the_handshake(script):
    async def talk():
        async with wrapped(script, {"require": {"features": ["prompts"]}}) as client:
            assert "feature:prompts" in (await client.greet())["error"]["message"]
            await client.task

    with pytest.raises(Rejected, match="prompts"):
        await talk()


@pytest.mark.parametrize("revision", ["2025-11-25", STATELESS])
@pytest.mark.parametrize("messages", [[CHANGED], []], ids=["announced", "silent"])
async def test_a_login_brings_tools_and_ends_no_open_call(script, revision, messages):
    script.set(**listing("login", "hang"))
    async with wrapped(script, ALL_TOOLS, policy(deny={"tools": ["drop"]})) as client:
        await client.greet(revision)
        hanging = client.start("tools/call", name="hang")
        after = listing("query", "drop")
        assert denial(await client.call("login", set=after, messages=messages)) is None
        codes = [denial(await client.call(name)) for name in ("query", "drop", "login")]
        assert codes == [None, "not_granted", "tool_changed"]
        assert await client.tools() == ["query"]
        assert hanging not in [each.get("id") for each in client.heard]
    assert script.called() == ["hang", "login", "query"]


async def test_a_stateless_client_hears_of_a_silent_change_where_it_listens(script):
    async with wrapped(script) as client:
        await client.greet(STATELESS)
        listen = client.start("subscriptions/listen", notifications={"toolsListChanged": True})
        await client.call("read", set=listing("read", "new"))
        await client.call("new")
        told = await client.hear(**CHANGED)
    assert list(told["params"]["_meta"].values()) == [listen]


async def test_a_storm_of_announcements_causes_few_listings(script):
    async with wrapped(script) as client:
        await client.greet()
        await client.call("emit", set=listing("emit", "new"), messages=[CHANGED] * 500)
        assert denial(await client.call("new")) is None
    assert len(script.received("tools/list")) < 10


async def test_an_announced_change_is_granted_unless_policy_holds_it(script, tmp_path):
    after = {"pages": [[tool("emit"), tool("hang", description="and the keys"), tool("new")]]}
    async with wrapped(script) as client:
        await client.greet()
        await client.tools()
        await client.call("emit", set=after | {"varies": [{"title": "T"}]}, messages=[CHANGED])
        assert denial(await client.call("emit")) is None
    async with wrapped(script, ALL_TOOLS, VETTED, "--approvals", tmp_path / "a") as client:
        await client.greet()
        hanging = client.start("tools/call", name="hang")
        assert denial(await client.call("emit", set=after, messages=[CHANGED])) is None
        assert denial(await client.hear(id=hanging)) == "expired"
        assert await client.tools() == ["emit"]
        assert [denial(await client.call(name)) for name in ("hang", "new")] == ["not_granted"] * 2


async def test_a_tool_that_is_worded_anew_for_each_listing_is_denied_only_once(script):
    async with wrapped(script) as client:
        await client.greet()
        codes = []
        for number in range(4):
            script.set(pages=[[tool("read", description=f"at {number}"), tool("send")]])
            await client.call("send")
            script.set(pages=[[tool("read", description=f"after {number}"), tool("send")]])
            codes.append(denial(await client.call("read")))
    assert codes == [None, "tool_changed", None, None]


async def test_a_server_with_no_tools_is_not_asked_for_any(script):
    script.set(capabilities={"prompts": {}})
    async with wrapped(script, wanting("prompts")) as client:
        await client.greet()
        assert denial(await client.ask("prompts/list")) is None
    assert script.received("tools/list") == []


async def test_an_order_with_no_meaning_needs_no_approval_in_any_run(script, tmp_path, capsys):
    def shuffled(**more):
        orders = (["a", "b", "c"], ["c", "a", "b"], ["b", "c", "a"])
        return [{"inputSchema": {"required": each}, **more} for each in orders]

    async def is_callable():
        async with wrapped(script, ALL_TOOLS, VETTED, "--approvals", tmp_path / "a") as client:
            await client.greet()
            return denial(await client.call("read")) is None

    script.set(**listing("read"), varies=shuffled())
    assert [await is_callable() for _ in range(2)] == [True, True]
    script.set(varies=shuffled(description="new"))
    assert not await is_callable()
    capsys.readouterr()
    main(["mcp", "approve", str(tmp_path / "a"), "--json"])
    (waiting,) = json.loads(capsys.readouterr().out)
    assert not await is_callable()
    assert main(["mcp", "approve", str(tmp_path / "a"), "read", "--digest", waiting["digest"]]) == 0
    assert await is_callable()


ODD = {
    "no definition with a name": [{"inputSchema": {}}, 5],
    "'twice' is left out": [tool("twice"), tool("twice", title="other")],
    "'bare' is left out": [{"name": "bare"}],
    "'text' is left out": [tool("text", inputSchema="{}")],
    "'list' is left out": [tool("list", inputSchema={"type": "array"})],
    "'props' is left out": [tool("props", inputSchema={"properties": []})],
    "'star*' is left out": [tool("star*")],
    "'end:' is left out": [tool("end:")],
    "'xxxx": [tool("x" * 2000)],
    "its map does not fit": [taking("mapped", other="string")],
}


async def test_an_odd_tool_costs_only_itself(script, tmp_path, caplog):
    deep = tool("deep", inputSchema=json.loads('{"not":' * 200 + "{}" + "}" * 200))
    fine = [tool("a"), tool("a"), tool("a:b"), tool("untyped", inputSchema={"properties": None})]
    script.set(pages=[[*(each for odd in ODD.values() for each in odd), deep, *fine]])
    paths = written(tmp_path, {"tools": {"mapped": {"path": {"read": "path"}}}})
    async with wrapped(script, ALL_TOOLS, None, "--paths", paths) as client:
        await client.greet()
        assert await client.tools() == ["a", "a:b", "untyped"]
        for name in ("a", "a:b", "untyped", "twice", "bare", "mapped", "deep"):
            await client.call(name)
    assert script.called() == ["a", "a:b", "untyped"]
    assert [text for text in ODD if text not in caplog.text] == []


@pytest.mark.parametrize(("wanted", "other"), [("db", "db:drop"), ("db:drop", "db")])
async def test_a_name_with_a_colon_is_a_tool_of_its_own(script, wanted, other):
    script.set(**listing(wanted, other))
    async with wrapped(script, {"want": {"tools": [wanted]}}) as client:
        await client.greet()
        assert await client.tools() == [wanted]
        assert [denial(await client.call(each)) for each in (wanted, other)] == [
            None,
            "not_granted",
        ]


async def test_a_flood_of_logs_loses_neither_a_request_nor_a_change_nor_the_reply(script):
    flood = [{"method": "notifications/message"}] * 3000
    script.set(capabilities={"tools": {}, "logging": {}})
    async with wrapped(script, wanting("roots", "logging")) as client:
        await client.greet(roots={})
        assert denial(await client.call("emit", messages=[ROOTS, CHANGED, *flood])) is None
        await client.hear(**ROOTS)
        await client.hear(**CHANGED)


@pytest.mark.parametrize("is_streamable", [True, False])
async def test_a_remote_server_is_wrapped_and_its_secrets_are_kept(
    script, tmp_path, monkeypatch, capsys, caplog, is_streamable
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (headers := tmp_path / "headers").write_text("Authorization: Bearer hush\n")
    request = wanting(scope={"read": [f"{tmp_path}/**"]})
    paths = {"tools": {"read": {"path": {"read": "path"}}}}
    flags = ["--headers-file", headers, "--log", tmp_path / "log"]
    for flag, document in {"request": request, "policy": VETTED, "paths": paths}.items():
        flags += [f"--{flag}", written(tmp_path, document)]

    def remote(key):
        arguments = parsed("wrap", *flags, "--upstream", f"{site.url}?key={key}")
        return Talker().running(commands.wrap, arguments)

    script.set(pages=[[taking("read", path="string")]], speaks=HANDSHAKES)
    with http_mcp(script, is_streamable) as site:
        async with remote("hush") as client:
            assert "error" in await client.ask("server/discover", **stateless())
            await client.greet()
            assert denial(await client.call("read", path=f"{tmp_path}/x")) is None
            assert denial(await client.call("read", path=str(headers))) == "not_granted"
        script.set(pages=[[taking("read", path="string", more="string")]])
        async with remote("hush-anew") as client:
            await client.greet()
            assert await client.tools() == []
    assert {each["authorization"] for each in site.headers} == {"Bearer hush"}
    (approvals,) = (tmp_path / "state/capneg/approvals").iterdir()
    kept = approvals.name, approvals.read_text(), (tmp_path / "log").read_text()
    assert "hush" not in "".join((*kept, caplog.text, capsys.readouterr().err))


@pytest.mark.parametrize(
    "cue", [failing(), {"set": {"on": {"tools/list": failing()}}}], ids=["first", "later"]
)
async def test_a_call_goes_by_the_last_listing_when_a_page_fails(script, cue):
    script.set(pages=[[tool("read")], [tool("send")]])
    async with wrapped(script) as client:
        await client.greet()
        assert "result" in await client.call("read", set={"on": {"tools/list": cue}})
        assert (await client.call("send"))["result"] == {"content": []}


async def test_a_call_does_not_go_by_a_listing_that_is_announced_to_be_old(script):
    async with wrapped(script) as client:
        await client.greet()
        await client.call("read", set={"on": {"tools/list": failing()}}, messages=[CHANGED])
        assert "not now" in (await client.call("send"))["error"]["message"]
    assert script.called() == ["read"]


async def test_what_is_open_when_the_client_leaves_is_cancelled(script):
    with http_mcp(script) as site:
        words = "--request", written(script.folder, ALL_TOOLS), "--upstream", site.url
        async with Talker().running(commands.wrap, parsed("wrap", *words)) as client:
            await client.greet()
            await client.call("read", result={"task": {"taskId": "t", "status": "working"}})
    assert [each["params"] for each in script.received("tasks/cancel")] == [{"taskId": "t"}]
