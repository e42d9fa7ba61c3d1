"""Arguments, budgets and confirmation under `wrap`. `serve` checks with the same session."""

import asyncio
import json
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters, types

from capneg import InvalidInput
from capneg._gateway.mcp import questions
from capneg_ops.cli import mcp as commands
from tests.gateway.fronts import ALL_TOOLS, Talker, denial, parsed, wrapped, written
from tests.gateway.scripted_mcp import STATELESS, taking, tool
from tests.gateway.test_wrap import policy
from tests.support.processes import CAPNEG, environment
from tests.support.waiting import eventually

slow = pytest.mark.environment
both_eras = pytest.mark.parametrize("revision", ["2025-11-25", STATELESS])

PAY = taking(
    "pay",
    amount={"type": "number", "x-mcp-header": "amount"},
    to={"type": ["string", "array"]},
    result="object",
    limit={"type": "integer", "default": 100},
)
SMALL = {"arguments": {"pay": {"amount": {"max": 100}, "*": "any"}}}
ONCE = {"budgets": [{"tool": "pay", "calls": 1}]}
ASKING = {"confirm": [{"tool": "pay"}]}
MORE_INPUT = {"resultType": "input_required", "requestState": "s"}
YES = {"action": "accept"}


@pytest.fixture(autouse=True)
def paying(script, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    script.set(pages=[[PAY, taking("find", query="string"), tool("hang")]])


def text_of(reply):
    return reply["result"]["content"][0]["text"]


def ended(client):
    client.write(None)
    return client.task


def forwarded(script):
    return [call["params"].get("arguments") for call in script.received("tools/call")]


async def test_the_server_gets_only_what_was_checked(script):
    log = script.folder / "log"
    async with wrapped(script, ALL_TOOLS | SMALL, None, "--log", log) as client:
        await client.greet()
        assert "must be a number from 0 to 100" in text_of(await client.call("pay", amount=101))
        for number, (params, code) in enumerate(
            [
                ("", "not_granted"),
                (',"arguments":null', "not_granted"),
                (',"arguments":{"amount":"5"}', "not_granted"),
                (',"arguments":{"amount":5,"Amount":500}', "not_granted"),
                (',"arguments":{"amount":500,"amount":5}', "bad_json"),
                (',"arguments":{"amount":5},"Arguments":{"amount":500}', "bad_params"),
                (',"arguments":{"amount":100.000000000000000001}', None),
            ]
        ):
            start = f'"jsonrpc":"2.0","id":{number},"method":"tools/call"'
            client.write(f'{{{start},"params":{{"name":"pay"{params}}}}}')
            assert denial(await client.hear(id=number)) == code
    assert '"amount":100.0}' in (script.folder / "received.jsonl").read_text()
    assert len(script.called()) == 1
    assert '["method:tools/call","tool:pay","argument:amount"],"allowed":false' in log.read_text()


async def test_a_default_and_json_in_text_get_past_no_rule(script):
    rules = {"limit": {"max": 10, "optional": True}, "to": {"like": ["*acme*"], "optional": True}}
    async with wrapped(script, ALL_TOOLS | {"arguments": {"pay": rules}}) as client:
        await client.greet()
        assert "'limit' is missing" in text_of(await client.call("pay"))
        assert "JSON in text" in text_of(await client.call("pay", limit=1, to='["acme", "evil"]'))
        assert denial(await client.call("pay", limit=1, to="[acme]")) is None
        (shown, *_) = (await client.ask("tools/list"))["result"]["tools"]
    assert shown["inputSchema"]["required"] == ["limit"]


@slow
async def test_a_path_rule_is_checked_on_the_disk_and_counts_as_mapped(script, tmp_path):
    project = tmp_path.resolve() / "project"
    (project / "secrets").mkdir(parents=True)
    (project / "link").symlink_to(project / "secrets")
    kinds = {"what": "string", "url": "string", "kind": "string", "free": "string"}
    script.set(pages=[[taking("show", **kinds), taking("keep", what="string")]])
    optional = {"optional": True}
    request = {
        "want": {"tools": ["*"], "scope": {"read": [f"{project}/**"], "write": [f"{project}/**"]}},
        "forbid": [f"{project}/secrets/**"],
        "arguments": {
            "show": {
                "what": {"path": "read"} | optional,
                "url": {"url": ["https://a.example/**"]} | optional,
                "kind": {"one_of": ["a/b"]} | optional,
                "free": {"like": ["a*"]} | optional,
            },
            "keep": {"what": {"path": "write"}},
        },
    }
    async with wrapped(script, request) as client:
        await client.greet()
        for name, arguments, code in [
            ("show", {"what": f"{project}/a", "url": "https://a.example/b", "kind": "a/b"}, None),
            ("show", {"what": f"{project}/link/key"}, "not_granted"),
            ("show", {"what": str(project)}, "not_granted"),
            ("show", {"what": "a"}, "bad_path"),
            ("show", {"free": "a"}, "unmapped"),
            ("keep", {"what": f"{project}/.mcp.json"}, "protected"),
            ("keep", {"what": [f"{project}/a"]}, None),
        ]:
            assert denial(await client.call(name, **arguments)) == code, arguments


@slow
async def test_a_rule_holds_for_the_path_that_is_forwarded(script):
    script.set(pages=[[taking("show", file="string")]])
    paths = {"tools": {"show": {"file": {"read": "path", "relative_to": "/project"}}}}
    request = {"want": {"tools": ["*"], "scope": {"read": ["/**"]}}}
    request |= {"arguments": {"show": {"file": {"one_of": ["/project/a", "b"]}}}}
    async with wrapped(script, request, None, "--paths", written(script.folder, paths)) as client:
        await client.greet()
        assert denial(await client.call("show", file="a")) is None
        assert "made absolute first" in text_of(await client.call("show", file="b"))
    assert forwarded(script) == [{"file": "/project/a"}]


@slow
@pytest.mark.parametrize("flag", ["--request", "--overlay"])
@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ({"arguments": {"pay": {"amont": "any"}}}, "the nearest is 'amount'"),
        ({"limits": {"max_calls": 2}}, "limits.max_calls.*`budgets`"),
        ({"tools": ["pay:small"]}, "'pay:small' is no tool.*`arguments`"),
    ],
)
async def test_it_does_not_start_on_what_it_cannot_enforce(script, flag, terms, words):
    if flag == "--request":
        terms = {"want": terms} if "tools" in terms else ALL_TOOLS | terms
    with pytest.raises(InvalidInput, match=words):
        async with wrapped(script, ALL_TOOLS, None, flag, written(script.folder, terms)) as client:
            await ended(client)


async def test_a_tool_that_the_policy_does_not_fit_is_withheld(script, caplog):
    rules = policy(
        arguments={"find": {"amount": {"max": 1, "optional": True}, "*": "any"}},
        confirm=[{"tool": "*", "unless": {"amount": {"max": 5}}}],
    )
    async with wrapped(script, ALL_TOOLS, rules) as client:
        await client.greet()
        assert await client.tools() == ["pay", "hang"]
        assert "there are: query" in text_of(await client.call("find", query="x"))
        assert denial(await client.call("hang", amount=1)) == "needs_confirmation"
        assert denial(await client.call("pay", amount=1)) is None
    assert "withheld from client: find" in caplog.text


@slow
async def test_a_policy_for_many_servers_takes_no_tool_away(script):
    rules = policy(
        arguments={"*": {"force": "absent", "*": "any"}},
        confirm=[
            {"tool": "find", "unless": {"dryRun": {"one_of": [True]}}},
            {"tool": "pay", "unless": {"limit": "absent"}},
        ],
    )
    async with wrapped(script, ALL_TOOLS, rules) as client:
        await client.greet()
        assert await client.tools() == ["pay", "find", "hang"]
        assert denial(await client.call("find", dryRun=True)) == "needs_confirmation"
        assert denial(await client.call("pay")) == "needs_confirmation"


@slow
async def test_a_request_that_omits_an_argument_gets_no_default_that_policy_bars(script):
    rules = policy(arguments={"pay": {"limit": {"max": 10, "optional": True}, "*": "any"}})
    request = ALL_TOOLS | {"arguments": {"pay": {"amount": "any"}}}
    async with wrapped(script, request, rules) as client:
        await client.greet()
        assert "bars the default of 'limit'" in text_of(await client.call("pay", amount=1))


@slow
@pytest.mark.parametrize(
    ("tools", "terms", "is_open"),
    [("*", {}, True), ("find", {}, False), *(("*", each, False) for each in (SMALL, ONCE, ASKING))],
)
async def test_a_prompt_is_no_way_round_the_tool_of_its_name(script, tools, terms, is_open):
    script.set(capabilities={"tools": {}, "prompts": {}})
    script.set(results={"prompts/list": {"prompts": [{"name": "pay"}, {"name": "other"}]}})
    request = {"want": {"tools": [tools], "features": ["prompts"]}} | terms
    async with wrapped(script, request) as client:
        await client.greet()
        listed = (await client.ask("prompts/list"))["result"]["prompts"]
        await client.ask("prompts/get", name="pay")
    assert [each["name"] for each in listed] == ["pay"] * is_open + ["other"]
    assert len(script.received("prompts/get")) == is_open


@slow
async def test_a_new_command_line_refills_no_budget(script):
    request, codes = written(script.folder, ALL_TOOLS | ONCE), []
    for more in ([], ["-u"]):
        program, *rest = script.command
        flags = parsed("wrap", "--request", request, "--", program, *more, *rest)
        async with Talker().running(commands.wrap, flags) as client:
            await client.greet()
            codes.append(denial(await client.call("pay")))
    assert codes == [None, "over_budget"]


@slow
async def test_a_link_is_no_way_out_of_a_pattern_without_a_map(script, tmp_path):
    docs = tmp_path.resolve() / "docs"
    docs.mkdir()
    (docs / "up").symlink_to("..")
    script.set(pages=[[taking("show", file="string")]])
    request = ALL_TOOLS | {"arguments": {"show": {"file": {"like": [f"{docs}/*"]}}}}
    async with wrapped(script, request) as client:
        await client.greet()
        for name in ("up/top", "a"):
            await client.call("show", file=f"{docs}/{name}")
    assert forwarded(script) == [{"file": f"{docs}/a"}]


async def test_a_wildcard_covers_no_way_out_of_its_folder(script, tmp_path):
    docs = tmp_path.resolve() / "docs"
    docs.mkdir()
    (docs / "up").symlink_to("..")
    script.set(pages=[[taking("show", file="string")]])
    paths = {"tools": {"show": {"file": {"read": "path"}}}}
    request = {"want": {"tools": ["*"], "scope": {"read": ["/**"]}}}
    request |= {"arguments": {"show": {"file": {"like": [f"{docs}/*"]}}}}
    async with wrapped(script, request, None, "--paths", written(script.folder, paths)) as client:
        await client.greet()
        for name in ("../top", "up/top", "new/../a"):
            await client.call("show", file=f"{docs}/{name}")
    assert forwarded(script) == [{"file": f"{docs}/new/../a"}]


@slow
@pytest.mark.parametrize(("limit", "code"), [("max_tokens", None), ("max_calls", "unenforceable")])
async def test_a_policys_limit_is_never_ignored_in_silence(script, limit, code):
    log = script.folder / "log"
    async with wrapped(script, ALL_TOOLS, policy(limits={limit: 2}), "--log", log) as client:
        await client.greet()
        assert denial(await client.call("pay")) == code
    assert code or "limit:max_tokens:not-checked" in log.read_text()


@slow
async def test_a_budget_is_exact_and_outlasts_a_restart(script):
    budgets = {"budgets": [{"tool": "pay", "sum": "amount", "max": 0.5, "per": "1d"}]}
    flags = "--request", written(script.folder, ALL_TOOLS | budgets)
    for paid in (5, 0):
        async with wrapped(script, ALL_TOOLS, None, *flags) as client:
            await client.greet()
            assert denial(await client.call("pay", amount=-1)) == "bad_amount"
            replies = await asyncio.gather(*(client.call("pay", amount=0.1) for _ in range(9)))
        denied = [each["result"]["_meta"] for each in replies if denial(each) == "over_budget"]
        assert len(denied) == 9 - paid
        assert denied[0]["capneg/retryAfter"] > 86_000
    assert len(script.called()) == 5


@slow
async def test_observing_neither_spends_nor_asks(script, caplog):
    flags = "--request", written(script.folder, ALL_TOOLS | SMALL | ONCE | ASKING)
    async with wrapped(script, ALL_TOOLS, None, *flags, "--observe") as client:
        await client.greet(elicitation={})
        for amount in (1, 1, 500):
            assert denial(await client.call("pay", amount=amount)) is None
        assert (await client.ask("tools/list"))["result"]["tools"][0] == PAY
    assert caplog.text.count("OBSERVED") == 3
    assert not list((script.folder / "state").rglob("budgets*"))


async def test_only_a_round_that_the_server_asked_for_is_free(script):
    async with wrapped(script, ALL_TOOLS | ONCE) as client:

        async def again(amount, **round_):
            call = {"name": "pay", "arguments": {"amount": amount}}
            return denial(await client.ask("tools/call", **call, **round_))

        await client.greet(STATELESS)
        script.set(results={"tools/call": MORE_INPUT})
        assert await again(1) is None
        assert await again(1, requestState="s") is None
        script.set(results={})
        assert await again(2, requestState="s") == "over_budget"
        assert await again(1, requestState="other") == "over_budget"
        assert await again(1, requestState="s") is None
        assert await again(1, requestState="s") == "over_budget"


@slow
async def test_a_renewal_with_tighter_terms_is_announced_and_ends_the_work(script):
    rules = written(script.folder, policy())
    async with wrapped(script, ALL_TOOLS | {"ttl": 2}, rules) as client:
        await client.greet()
        hanging = client.start("tools/call", name="hang")
        await eventually(script.called)
        newer = written(script.folder, policy(confirm=[{"tool": "hang"}]))
        newer.replace(rules)
        await client.hear(method="notifications/tools/list_changed")
        assert denial(await client.hear(id=hanging)) == "expired"
        listed = (await client.ask("tools/list"))["result"]["tools"]
    assert listed[2]["description"] == "A person must confirm each call."


async def asked(client, **arguments):
    """The question that a call of `pay` leads to, and a function that answers it."""
    call = {"name": "pay", "arguments": arguments}
    number = client.start("tools/call", **call)
    if not client.envelope:
        question = await client.hear(method="elicitation/create")

        async def answer(reply):
            client.send(id=question["id"], result=reply)
            return await client.hear(id=number)

        return question, answer
    found = (await client.hear(id=number))["result"]
    ((name, question),) = found["inputRequests"].items()
    round_ = call | {"requestState": found["requestState"]}
    return question, lambda reply, **changes: client.ask(
        "tools/call", **round_ | changes, inputResponses={name: reply}
    )


@both_eras
async def test_only_a_yes_lets_a_call_through_and_the_server_sees_none_of_it(script, revision):
    async with wrapped(script, ALL_TOOLS | ASKING | ONCE) as client:
        await client.greet(revision, elicitation={})
        for reply, code in [
            ({"action": "decline"}, "confirmation_refused"),
            ({"action": "cancel"}, "needs_confirmation"),
            ({"content": {"action": "accept"}}, "needs_confirmation"),
            (YES, None),
        ]:
            question, answer = await asked(client, to="a\u202e\u3164\nb", amount=5)
            assert script.called() == []
            assert denial(await answer(reply)) == code
        assert denial(await client.call("pay")) == "over_budget"
    assert r'"to": "a\u202e\u3164\nb"' in question["params"]["message"]
    assert len(script.called()) == 1
    seen = json.dumps(script.received())
    assert not any(word in seen for word in ("confirm", "elicitation", "accept"))


@slow
async def test_a_yes_is_for_one_call_and_counts_once(script):
    async with wrapped(script, ALL_TOOLS | ASKING) as client:
        await client.greet(STATELESS, elicitation={})
        _, answer = await asked(client, amount=5)
        assert "inputRequests" in (await answer(YES, arguments={"amount": 500}))["result"]
        _, answer = await asked(client, amount=5)
        assert "inputRequests" not in (await answer(YES))["result"]
        assert "inputRequests" in (await answer(YES))["result"]
    assert forwarded(script) == [{"amount": 5}]


@slow
@both_eras
async def test_the_checks_are_run_again_after_a_yes(script, revision):
    async with wrapped(script, ALL_TOOLS | ASKING | ONCE) as client:
        await client.greet(revision, elicitation={})
        (_, first), (_, second) = [await asked(client, amount=5) for _ in range(2)]
        assert denial(await client.call("find")) is None
        assert [denial(await each(YES)) for each in (second, first)] == [None, "over_budget"]


@slow
@both_eras
async def test_a_question_lapses(script, revision, monkeypatch):
    monkeypatch.setattr(questions, "_SECONDS", 0)
    async with wrapped(script, ALL_TOOLS | ASKING) as client:
        await client.greet(revision, elicitation={})
        _, answer = await asked(client, amount=5)
        if revision != STATELESS:
            await client.hear(method="notifications/cancelled")
        await answer(YES)
    assert script.called() == []


@slow
async def test_a_cancelled_call_withdraws_its_question(script):
    async with wrapped(script, ALL_TOOLS | ASKING | ONCE) as client:
        await client.greet(elicitation={})
        number = client.start("tools/call", name="pay")
        question = await client.hear(method="elicitation/create")
        client.send(method="notifications/cancelled", params={"requestId": number})
        client.send(id=question["id"], result=YES)
        await client.hear(method="notifications/cancelled", params={"requestId": question["id"]})
        _, answer = await asked(client, amount=5)
        assert denial(await answer(YES)) is None
    assert forwarded(script) == [{"amount": 5}]


@slow
@both_eras
@pytest.mark.parametrize("capabilities", [{}, {"elicitation": {"url": {}}}])
async def test_a_client_that_cannot_ask_is_denied(script, revision, capabilities):
    async with wrapped(script, ALL_TOOLS | ASKING) as client:
        await client.greet(revision, **capabilities)
        assert "cannot ask its user" in text_of(await client.call("pay"))


@slow
@pytest.mark.parametrize("mode", ["legacy", STATELESS])
async def test_the_official_client_asks_its_user(tmp_path, mode):
    request = {"want": {"tools": ["*"], "features": ["elicitation"]}, "confirm": [{"tool": "*"}]}
    request |= {"budgets": [{"calls": 2}], "arguments": {"*": {"amount": {"max": 9}, "*": "any"}}}
    server = [sys.executable, Path(__file__).with_name("paying_mcp.py"), tmp_path / "payments"]
    words = ["mcp", "wrap", "--request", written(tmp_path, request), "--", *server]
    env = environment({"XDG_STATE_HOME": str(tmp_path / "state")})
    command = StdioServerParameters(command=str(CAPNEG), args=list(map(str, words)), env=env)
    actions, messages = ["decline", "accept", "accept", "accept"], []

    async def answer(_context, params):
        messages.append(params.message.partition(":")[0])
        content = {"words": "a gift"} if params.message == "Why?" else None
        return types.ElicitResult(action=actions.pop(0), content=content)

    async with Client(command, mode=mode, elicitation_callback=answer) as client:

        async def outcome(name, **arguments):
            found = await client.call_tool(name, arguments)
            return (found.meta or {}).get("capneg/denied") or found.content[0].text

        listed = (await client.list_tools()).tools[0]
        assert listed.input_schema["properties"]["amount"]["maximum"] == 9
        assert await outcome("pay", to="ada", amount=1) == "confirmation_refused"
        assert await outcome("pay", to="ada", amount=2) == "paid ada"
        assert await outcome("pay_with_reason", amount=3) == "paid a gift"
        assert await outcome("pay", to="ada", amount=4) == "over_budget"
    assert messages == ["capneg", "capneg", "capneg", "Why?"]
    assert (tmp_path / "payments").read_text() == "2.0\n3.0\n"
