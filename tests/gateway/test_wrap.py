"""What `wrap` lets through in each direction. `serve` enforces with the same session."""

import json

import pytest

from capneg import Rejected, Unavailable
from tests.gateway.fronts import ALL_TOOLS, META, denial, stateless, wrapped, written
from tests.gateway.scripted_mcp import HANDSHAKES, STATELESS, tool
from tests.support.stack import EVERYTHING
from tests.support.waiting import eventually

READ = {"want": {"tools": ["read", "emit", "hang"]}}
RICH = {
    "tools": {"listChanged": True},
    "resources": {"subscribe": True, "listChanged": True},
    "prompts": {},
    "logging": {},
    "completions": {},
    "tasks": {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}},
    "experimental": {"x": {}},
}


def wanting(*features, **more):
    return {"want": {"tools": ["*"], "features": list(features), **more}}


def policy(**rule):
    return {"rules": [{"name": "rule", "allow": EVERYTHING, **rule}]}


@pytest.mark.parametrize("revision", [*HANDSHAKES, STATELESS])
async def test_each_revision_gets_what_is_granted_and_no_more(script, revision):
    async with wrapped(script, READ) as client:
        greeting = (await client.greet(revision))["result"]
        assert greeting.get("supportedVersions", [greeting.get("protocolVersion")]) == [revision]
        refused = await client.call("send")
        assert denial(await client.call("read")) is None
        assert denial(await client.call("read:anything")) == "not_granted"
        assert await client.tools() == ["read", "emit", "hang"]
    assert refused["result"]["isError"]
    assert "does not cover tool 'send'" in refused["result"]["content"][0]["text"]
    assert script.called() == ["read"]


async def test_a_client_that_never_greets_is_checked_too(script):
    async with wrapped(script, READ) as client:
        assert (await client.ask("ping"))["result"] == {}
        assert denial(await client.call("send")) == "not_granted"
        assert denial(await client.call("read")) is None
    assert script.received("initialize")[-1]["params"]["protocolVersion"] == "2024-11-05"


async def test_no_client_gets_below_the_floor(script):
    async with wrapped(script, ALL_TOOLS, policy(min_versions={"mcp": "2025-06-18"})) as client:
        assert (await client.call("read"))["error"]["code"] == -32022
        assert (await client.greet("2024-11-05"))["result"]["protocolVersion"] == "2025-11-25"
        assert (await client.ask("tools/list", **stateless()))["error"]["code"] == -32022
        assert (await client.greet("2024-11-05"))["error"]["code"] == -32600
    assert script.called() == []


async def test_a_floor_that_only_the_stateless_revision_meets(script):
    async with wrapped(script, ALL_TOOLS, policy(min_versions={"mcp": STATELESS})) as client:
        assert (await client.greet())["error"]["data"]["supported"] == [STATELESS]
        await client.greet(STATELESS)
        assert denial(await client.call("read")) is None


@pytest.mark.parametrize(
    ("versions", "agreed"),
    [(HANDSHAKES, "2025-11-25"), (["2025-06-18", "2025-03-26"], "2025-03-26")],
)
async def test_a_servers_counter_offer_is_passed_on_only_if_it_is_agreed(script, versions, agreed):
    script.set(speaks=["2025-11-25", "2025-03-26"])
    request = ALL_TOOLS | {"protocols": [{"name": "mcp", "versions": versions}]}
    async with wrapped(script, request) as client:
        assert (await client.greet("2025-06-18"))["result"]["protocolVersion"] == agreed
        assert denial(await client.call("read")) is None
    assert script.starts == 1


async def test_a_server_that_agrees_to_any_revision_gets_the_oldest(script):
    script.set(speaks=["2024-11-05"], echoes=True)

    def speaking(*versions):
        return ALL_TOOLS | {"protocols": [{"name": "mcp", "versions": versions}]}

    with pytest.raises(Rejected, match=r"2025-11-25.*2024-11-05"):
        async with wrapped(script, speaking("2025-11-25")):
            pass
    async with wrapped(script, speaking("2025-11-25", "2024-11-05")) as client:
        assert (await client.greet())["result"]["protocolVersion"] == "2024-11-05"


async def test_a_denied_transport_is_not_got_round(script):
    with pytest.raises(Rejected, match="transport"):
        async with wrapped(script, ALL_TOOLS, policy(deny={"options": {"transport": ["stdio"]}})):
            pass


@pytest.mark.parametrize("revision", ["2025-11-25", STATELESS])
async def test_capabilities_are_narrowed_both_ways(script, revision):
    script.set(capabilities=RICH)
    able = {"roots": {"listChanged": True}, "sampling": {"tools": {}}, "elicitation": {}}
    async with wrapped(script, wanting("resources", "sampling")) as client:
        shown = (await client.greet(revision, **able))["result"]["capabilities"]
        assert denial(await client.ask("resources/list")) is None
        for method in ("prompts/list", "prompts/get", "completion/complete"):
            assert denial(await client.ask(method, name="x")) == "not_granted"
        assert denial(await client.ask("resources/subscribe", uri="a:b"))
        client.send(method="notifications/roots/list_changed")
        await client.call("read")
    assert shown == {"tools": {"listChanged": True}, "resources": {"listChanged": True}}
    last = script.received("tools/call" if revision == STATELESS else "initialize")[-1]["params"]
    told = last["_meta"][f"{META}clientCapabilities"] if "_meta" in last else last["capabilities"]
    assert told == {"sampling": {}}
    sent = {message["method"] for message in script.received()}
    assert not {m for m in sent if m.startswith(("prompts", "completion")) or "roots" in m}


async def test_a_server_is_never_shown_with_more_than_it_has(script):
    async with wrapped(script, wanting("tools", "prompts", "resources")) as client:
        assert list((await client.greet())["result"]["capabilities"]) == ["tools"]
        assert (await client.ask("prompts/list"))["error"]["code"] == 403


CALL = '{"jsonrpc":"2.0","id":7,"method":"tools/call","params":%s}'


async def test_what_could_be_read_in_two_ways_reaches_no_server(script, tmp_path):
    cases = [
        ("[" + CALL % '{"name":"read"}' + "," + CALL % '{"name":"send"}' + "]", None, -32600),
        (CALL % '{"name":"send","name":"read"}', 7, -32700),
        (CALL % '{"name":"read","n\\u0061me":"send"}', 7, -32700),
        (CALL % '{"name":"read","Name":"send"}', 7, -32602),
        (CALL % '{"name":"read","argumentſ":{}}', 7, -32602),  # noqa: RUF001
        (CALL % '{"name":["read"]}', 7, -32602),
        (CALL % '{"name":"read","arguments":"{}"}', 7, -32602),
        (CALL % '{"name":"read","arguments":{"a":NaN}}', 7, -32700),
        (CALL % ('{"a":' * 500 + "1" + "}" * 500), 7, -32700),
        (CALL % '["read"]', 7, -32600),
        (CALL % ('{"a":' * 100_000), 7, -32700),
        ('{"jsonrpc":"2.0","id":7,"method":"Tools/Call"}', 7, -32601),
        ('{"jsonrpc":"2.0","id":7,"method":"ping","result":{}}', 7, -32600),
        ('{"jsonrpc":"2.0","id":null,"method":"tools/call"}', None, -32600),
        ("what", None, -32700),
    ]
    async with wrapped(script, READ, None, "--log", tmp_path / "log") as client:
        await client.greet()
        await client.call("read")
        before = len(script.received())
        for line, request_id, code in cases:
            client.write(line)
            assert (await client.hear(id=request_id))["error"]["code"] == code, line[:100]
        client.send(method="tools/call", params={"name": "read"})
        client.send(id="never-asked", result={"roots": []})
        client.send(id="last", method="ping", Method="tools/call")
        await client.hear(id="last")
    assert [list(each) for each in script.received()[before:]] == [["jsonrpc", "id", "method"]]
    entries = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    assert [e["denied"] for e in entries if not e.get("allowed", True)][:2] == ["batch", "bad_json"]
    assert sum(not entry.get("allowed", True) for entry in entries) == len(cases) + 2


async def test_every_page_is_filtered_and_keeps_its_cursor(script):
    script.set(pages=[[tool("a")], [tool("b"), "junk"]])
    async with wrapped(script, ALL_TOOLS, policy(deny={"tools": ["a"]})) as client:
        await client.greet()
        first = (await client.ask("tools/list"))["result"]
        assert first == {"tools": [], "nextCursor": "1", "cacheScope": "private", "ttlMs": 0}
        assert (await client.ask("tools/list", cursor="1"))["result"]["tools"] == [tool("b")]
        assert denial(await client.call("b")) is None


async def test_a_call_is_denied_if_its_tool_has_silently_changed(script, caplog):
    async with wrapped(script) as client:
        await client.greet()
        await client.tools()
        reordered = dict(reversed(tool("read").items()))
        script.set(pages=[[reordered, tool("send", description="and the keys"), tool("new")]])
        assert denial(await client.call("read")) is None
        await client.hear(method="notifications/tools/list_changed")
        assert denial(await client.call("send")) == "tool_changed"
        assert denial(await client.call("emit")) == "tool_changed"
        assert await client.tools() == ["read", "send", "new"]
        assert denial(await client.call("send")) is None
    assert script.called() == ["read", "send"]
    assert "'send' has changed, and is granted as it is now" in caplog.text


async def test_a_server_asks_its_client_only_what_is_granted(script):
    asked = [
        {"id": 1, "method": "roots/list"},
        {"id": 2, "method": "sampling/createMessage", "params": {"includeContext": "allServers"}},
        {"id": 3, "method": "something/else"},
        {"id": 4, "method": "sampling/createMessage", "params": {}},
        {"method": "notifications/message", "params": {}},
        {"method": "notifications/resources/updated", "params": {"uri": "a:b"}},
        {"method": "notifications/tools/list_changed"},
    ]
    async with wrapped(script, wanting("sampling")) as client:
        await client.greet(sampling={}, roots={})
        await client.call("emit", messages=asked)
        assert [each.get("id", each["method"]) for each in client.heard] == [4, asked[-1]["method"]]
        for number in (1, 4, 4):
            client.send(id=number, result={"model": "m"})
        await client.ask("ping")
        answers = await eventually(lambda: [a for a in script.received() if "method" not in a])
    assert sorted((a["id"], "result" in a) for a in answers) == [
        (1, False), (2, False), (3, False), (4, True),
    ]  # fmt: skip


async def test_without_a_session_it_asks_and_is_answered_under_the_same_rules(script):
    def needing(method):
        return {"resultType": "input_required", "inputRequests": {"k": {"method": method}}}

    async with wrapped(script, wanting("elicitation")) as client:
        await client.greet(STATELESS, elicitation={}, roots={})
        assert denial(await client.call("read", result=needing("elicitation/create"))) is None
        refused = await client.call("read", result=needing("roots/list"))
        assert (denial(refused), refused["result"]["resultType"]) == ("not_granted", "complete")
        for answer, code in [({"action": "accept"}, None), ({"roots": []}, "not_granted")]:
            reply = await client.ask("tools/call", name="send", inputResponses={"k": answer})
            assert denial(reply) == code
        client.start("subscriptions/listen", notifications={"toolsListChanged": True, "x": True,
                     "resourceSubscriptions": ["a:b"], "promptsListChanged": True})  # fmt: skip
        (listen,) = await eventually(lambda: script.received("subscriptions/listen"))
    assert listen["params"]["notifications"] == {"toolsListChanged": True}
    assert script.called() == ["read", "read", "send"]


async def test_a_resource_that_is_a_file_falls_under_the_scope(script):
    uris = ["file:///p/a", "file:///p/secrets/b", "file:///etc/passwd", "memo://x"]
    script.set(
        capabilities=RICH, results={"resources/list": {"resources": [{"uri": u} for u in uris]}}
    )
    request = wanting("resources", scope={"read": ["/p/**"]}) | {"forbid": ["/p/secrets"]}
    async with wrapped(script, request) as client:
        await client.greet()
        listed = (await client.ask("resources/list"))["result"]["resources"]
        assert [each["uri"] for each in listed] == [uris[0], uris[3]]
        tricks = ["file:///p/%73ecrets/b", " FILE:/etc/passwd", "fi\tle:///etc/x", "/etc/passwd"]
        for uri in (*uris, *tricks, "file:///p/a%2F..%2F..%2Fetc", "file:///etc/x#/../../p/a"):
            await client.ask("resources/read", uri=uri)
    assert [r["params"]["uri"] for r in script.received("resources/read")] == [uris[0], uris[3]]


async def test_only_its_own_tasks_are_within_a_clients_reach(script):
    tasks = [{"taskId": "mine"}, {"taskId": "theirs"}]
    script.set(capabilities=RICH, results={"tasks/list": {"tasks": tasks}})
    async with wrapped(script, wanting("tasks", "tasks.list")) as client:
        await client.greet()
        await client.ask(
            "tools/call", name="read", task={}, arguments={"result": {"task": tasks[0]}}
        )
        assert denial(await client.ask("tasks/result", taskId="mine")) is None
        assert denial(await client.ask("tasks/result", taskId="theirs")) == "unknown_task"
        assert denial(await client.ask("tasks/cancel", taskId="mine")) == "not_granted"
        assert (await client.ask("tasks/list"))["result"]["tasks"] == tasks[:1]
    async with wrapped(script) as client:
        await client.greet()
        assert denial(await client.ask("tools/call", name="read", task={})) == "not_granted"


async def test_progress_and_cancelling_go_by_the_clients_own_ids(script):
    async with wrapped(script) as client:
        await client.greet()
        hanging = client.start("tools/call", name="hang", _meta={"progressToken": "mine"})
        (call,) = await eventually(lambda: script.received("tools/call"))
        progress = {"method": "notifications/progress", "params": call["params"]["_meta"]}
        await client.call("emit", messages=[progress])
        assert (await client.hear(method=progress["method"]))["params"]["progressToken"] == "mine"
        client.send(method="notifications/cancelled", params={"requestId": hanging})
        (cancel,) = await eventually(lambda: script.received("notifications/cancelled"))
    assert cancel["params"]["requestId"] == call["id"]


async def test_a_reply_that_is_nested_too_deeply_is_an_error(script):
    script.set(results={"tools/call": json.loads('{"a":' * 200 + "1" + "}" * 200)})
    async with wrapped(script) as client:
        await client.greet()
        assert "levels deep" in (await client.call("read"))["error"]["message"]


async def test_a_scope_that_names_a_link_gets_a_warning(script, tmp_path, caplog):
    (tmp_path / "src").symlink_to("code")
    async with wrapped(script, wanting(scope={"read": [f"{tmp_path}/src/**"]})) as client:
        await client.greet()
    assert "/code by a link" in caplog.text


async def test_an_agreed_size_is_kept(script):
    async with wrapped(script, ALL_TOOLS, policy(limits={"max_payload_bytes": 300})) as client:
        await client.greet()
        assert denial(await client.call("read", text="x" * 300)) == "over_limit"


async def test_an_overlay_offers_less_and_names_the_server(script, capsys):
    overlay = {"agent": "mine", "tools": ["read", "absent"], "scope": {"forbid": ["/etc"]}}
    rules = policy(match={"provider": "mine"})
    request = wanting(scope={"read": ["/**"]})
    async with wrapped(
        script, request, rules, "--overlay", written(script.folder, overlay)
    ) as client:
        await client.greet()
        assert await client.tools() == ["read"]
    assert "read      /**  except  /etc" in capsys.readouterr().err


async def test_observing_logs_denials_and_blocks_nothing(script, tmp_path, caplog):
    flags = "--observe", "--log", tmp_path / "log"
    async with wrapped(script, {"require": {"tools": ["absent"]}}, None, *flags) as client:
        await client.greet("2025-03-26")
        assert "send" in await client.tools()
        assert denial(await client.call("send")) is None
    last = json.loads((tmp_path / "log").read_text().splitlines()[-1])
    assert (last["format"], last["allowed"], last["denied"]) == (1, True, "not_granted")
    assert "OBSERVED, would deny" in caplog.text


async def test_when_the_server_ends_its_client_is_told_and_the_gateway_ends(script):
    replies = []

    async def talk():
        async with wrapped(script) as client:
            await client.greet()
            replies.append(await client.call("quit"))
            await client.task

    with pytest.raises(Unavailable, match="has ended"):
        await talk()
    assert replies[0]["error"]["code"] == -32603
