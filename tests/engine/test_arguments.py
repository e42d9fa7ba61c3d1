"""Statements about arguments, budgets and confirmation in the decision."""

import contextlib
from decimal import Decimal

import pytest

import capneg
from capneg.engine import ExchangeContext, Party, Rules, excess, judge
from capneg_schemas.calls import check_call
from capneg_schemas.documents import Descriptor, Policy, Request, convert

ANY = {"*": "any"}


def decide(asked=None, offered=None, ruled=None, *, key="arguments", require=True, **request):
    def part(value):
        return {} if value is None else {key: {"t": value} if key == "arguments" else value}

    wish = {"require" if require else "want": {"tools": ["t"]}}
    rule = {"name": "r", "allow": {"tools": ["*"], "scope": {"read": ["/**"]}}} | part(ruled)
    offer = {"agent": "p", "tools": ["t", "u"], "scope": {"read": ["/**"]}} | part(offered)
    return capneg.decide({"agent": "a"} | wish | part(asked) | request, offer, {"rules": [rule]})


def finding(decision, item):
    (found,) = (each for each in decision.findings if each.item == item)
    return found


@pytest.mark.parametrize(
    ("rule", "passing", "failing"),
    [
        ({"one_of": [5, "a", False]}, [5, 5.0, "a", False, [5, "a"]], ["5", 0, True, [], None]),
        ({"max": 100}, [0, 100, 0.5], [-5, 100.01, "5", True, float("nan"), [1, 101], [[]]]),
        ({"min": -1}, [-1, 10**30], [-2, float("inf")]),
        ({"like": ["A-*"], "max_length": 4}, ["A-", "A-12"], ["a-1", "xA-1", "A-123", 1]),
        ({"fields": {"k": {"max": 1}}}, [{"k": 1}], [{}, {"k": 2}, {"k": 1, "l": 1}, "k"]),
        ({"max": 1, "optional": True}, [None, [], 1], [2, [None]]),
        (
            {"email": ["*@a.example", "b@c.example"]},
            ["x@a.example", "o'x+y@A.Example", "b@c.example"],
            [
                *("x@b.example, y@a.example", "x@s.a.example", "B@c.example", "X <x@a.example>"),
                *("x%b.example@a.example", "x@a.example\n", "x@evil-a.example", "*@a.example"),
            ],
        ),
        (
            {"url": ["https://a.example/docs/**", "https://*.b.example"]},
            ["https://A.example:443/docs/x/../y?q=/..#f", "https://x.y.b.example/any"],
            [
                *("http://a.example/docs", "https://a.example:444/docs", "https://b.example/"),
                *("https://a.example@evil.example/docs", "https://evil-b.example/"),
                *(
                    "https://a.example//docs/x",
                    "https://a.example/docs/../x",
                    "https://a.example/docs/%2e%2e/x",
                ),
                *("https://a.example/x//../docs/y", "https://a.example/docs/..;/x"),
                *("https://evil.example\\.b.example/", "https://a.example/docs/%252e"),
            ],
        ),
        (
            {"command": ["npm test", "pytest *"]},
            ["npm test", " npm  'test'", "pytest", "pytest -k 'a; b' tests/test_*.py"],
            [
                *("npm test x", "npm test; rm x", "pytest $(id)", "pytest > x", "A=1 pytest"),
                *("pytest\nrm x", "pytestx", "npm t*", 'pytest "$HOME"', "pytest `id`"),
            ],
        ),
    ],
)
def test_a_rule_passes_its_values_and_no_others(rule, passing, failing):
    decision = decide(ruled={"x": rule})
    verdicts = [decision.allows(tool="t", arguments={"x": each}) for each in passing + failing]
    assert verdicts == [True] * len(passing) + [False] * len(failing)


def test_unnamed_lookalike_and_missing_arguments():
    closed, is_open = decide({"x": "any"}), decide({"url": {"max": 1, "optional": True}} | ANY)
    assert closed.allows(tool="t", arguments={})
    assert not closed.allows(tool="t", arguments={"y": None})
    assert not closed.allows(tool="t")
    assert is_open.allows(tool="t", arguments={"y": 1})
    assert not is_open.allows(tool="t", arguments={"URL": 2})
    named = decide({"URL": "any"}, ruled={"url": {"max": 1, "optional": True}} | ANY)
    assert not named.allows(tool="t", arguments={"URL": 2})


@pytest.mark.parametrize(
    ("first", "second", "both"),
    [
        ({"min": -5, "max": 9}, {"max": 20}, {"max": 9}),
        ({"one_of": [1, True, 7]}, {"max": 5}, {"one_of": [1]}),
        ({"like": ["a*"]}, {"like": ["*a"]}, {"like": ["a", "a*a"]}),
        ({"email": ["*@a.example"]}, {"email": ["x@a.example", "*@b.example"]}, None),
        ({"command": ["git *"]}, {"command": ["git log *", "ls"]}, {"command": ["git log *"]}),
        (
            {"url": ["https://*.a.example/api/**"]},
            {"url": ["https://x.a.example/**"]},
            {"url": ["https://x.a.example/api/**"]},
        ),
        (
            {"url": ["https://a.example/x/*"]},
            {"url": ["https://a.example/*/y"]},
            {"url": ["https://a.example/x/*"], "all_of": [{"url": ["https://a.example/*/y"]}]},
        ),
    ],
)
def test_the_agreement_has_the_intersection(first, second, both):
    decision = decide({"x": first}, {"x": second})
    assert decision.to_dict()["agreed"]["arguments"] == {
        "t": {"x": both or {"email": ["x@a.example"]}}
    }
    assert (decision.outcome, finding(decision, "arguments:t").who) == ("partial", ("provider",))


def test_only_a_cut_of_what_the_request_states_is_partial():
    assert decide(ruled={"x": {"max": 5}}).outcome == "agreed"
    assert decide({"x": {"one_of": [1, 2]}}, ruled={"x": {"max": 5}}).outcome == "agreed"
    cut = finding(decide({"x": {"max": 9}}, {"x": "any"}, {"x": {"max": 5}}), "arguments:t")
    assert (cut.code, cut.rule, cut.who) == ("policy_denied", "r", ("policy",))
    assert "rule 'r' allows a number from 0 to 5 for 'x'" in cut.message
    assert [(c.path, c.value) for c in cut.changes] == [(("arguments", "t"), {"x": {"max": 9}})]


def test_a_tool_that_no_call_could_pass_is_not_granted():
    statements = {"x": {"like": ["A-*"]}}, {"x": {"max_length": 9}}, {"x": {"like": ["B-*"]}}
    error = finding(decide(*statements), "tool:t")
    assert (error.code, error.who) == ("no_arguments_pass", ("requester", "policy"))
    assert [change.who for change in error.changes] == ["requester"]
    wanted = decide(*statements, require=False)
    assert (wanted.outcome, wanted.agreed.tools) == ("partial", ())
    assert decide({}, ruled={"x": {"max": 1}}).outcome == "rejected"


def test_a_path_is_held_to_the_agreed_scope():
    statement = {"file": {"path": "read"}}
    decision = decide(statement, want={"scope": {"read": ["/p/**"]}})
    assert decision.allows(tool="t", arguments={"file": "/p/a"})
    assert not decision.allows(tool="t", arguments={"file": "/p/../a"})
    assert decide(statement).outcome == "rejected"


def test_a_statement_holds_for_qualified_forms():
    decision = decide(
        {"x": {"max": 9}}, arguments={"t": {"x": {"max": 9}}, "t:*": {"x": {"min": 5}}}
    )
    allowed = [
        (t, x)
        for t in ("t", "t:q")
        for x in (1, 7, 10)
        if decision.allows(tool=t, arguments={"x": x})
    ]
    assert allowed == [("t", 1), ("t", 7), ("t:q", 7)]


def test_every_budget_for_a_granted_tool_is_agreed():
    daily = {"tool": "t", "sum": "amount", "max": 500, "per": "1d"}
    decision = decide([{"calls": 3}, {"tool": "v", "calls": 1}], [daily], [daily], key="budgets")
    assert decision.to_dict()["agreed"]["budgets"] == [
        {"calls": 3},
        daily | {"per": 86400, "pair": ["a", "p"]},
    ]
    assert finding(decision, "budgets:v").code == "unused"


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("arguments", {"x": {}}, "states no rule"),
        ("arguments", {"x": None}, "expected any, absent or a rule"),
        ("arguments", {"x": {"min": 1, "max": None}}, "would restrict nothing"),
        ("arguments", {"x": {"max": -1}}, "is above max"),
        ("arguments", {"x": {"one_of": []}}, "lists nothing"),
        ("arguments", {"x": {"regex": "a"}}, "unknown key 'regex'"),
        ("arguments", {"x*": "any"}, "no argument's name"),
        ("arguments", {"x": {"url": ["*://a.example"]}}, "is not SCHEME://HOST"),
        ("arguments", {"x": {"email": ["*@*.example"]}}, "name each subdomain"),
        ("arguments", {"x": {"command": ["a && b"]}}, "not one simple command"),
        ("budgets", [{"calls": 1}], "needs `per`"),
        ("budgets", [{"sum": "a", "per": 1}], "give either calls, or sum"),
        ("confirm", [{"tool": "t", "unless": {}}], "nothing would ever be confirmed"),
    ],
)
def test_a_bad_statement_is_an_error_that_names_the_cause(key, value, cause):
    with pytest.raises(capneg.InvalidInput, match=cause):
        decide(ruled=value, key=key)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.yaml", "agent: a\narguments: {t: {x: {one_of: [5, '6', 1.5, true, no]}}}"),
        ("r.json", '{"agent":"a","arguments":{"t":{"x":{"one_of":[5,"6",1.5,true,"no"]}}}}'),
        ("r.toml", 'agent = "a"\n[arguments.t]\nx = {one_of = [5, "6", 1.5, true, "no"]}'),
    ],
)
def test_a_file_keeps_the_types_of_one_of(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    choices = capneg.load(tmp_path / name)["arguments"]["t"]["x"]["one_of"]
    assert list(map(repr, choices)) == ["5", "'6'", "1.5", "True", "'no'"]


@pytest.mark.parametrize(
    ("suffix", "typed", "meant"),
    [
        *(("yaml", typed, "quote it") for typed in ("007", "+5", ".5", "1_000", "0x1F", "1e400")),
        *((suffix, "9007199254740993", "quote it") for suffix in ("yaml", "json", "toml")),
        *((suffix, "1.10, 1e3, -2", [1.1, 1000, -2]) for suffix in ("yaml", "json", "toml")),
        *((suffix, '"007", "a,b", ""', ["007", "a,b", ""]) for suffix in ("yaml", "json", "toml")),
        (
            "yaml",
            "no, False, 2026-01-02, 1.2.3, 12:30",
            ["no", False, "2026-01-02", "1.2.3", "12:30"],
        ),
        ("yaml", "1,000", "quote it"),
        ("yaml", "~", "write optional: true"),
        ("yaml", "*", "quote text that starts with"),
        ("toml", "+5, 2026-01-02", [5, "2026-01-02"]),
        ("toml", "2026-01-02T03:04:05Z", "quote the text"),
        ("toml", "inf", "quote it"),
    ],
)
def test_a_choice_is_what_was_meant_or_an_error(tmp_path, suffix, typed, meant):
    text = {
        "yaml": "agent: a\narguments: {t: {x: {one_of: [%s]}}}",
        "json": '{"agent": "a", "arguments": {"t": {"x": {"one_of": [%s]}}}}',
        "toml": 'agent = "a"\narguments.t.x.one_of = [%s]',
    }[suffix]
    (path := tmp_path / f"r.{suffix}").write_text(text % typed)
    if isinstance(meant, str):
        with pytest.raises(capneg.InvalidInput, match=meant):
            capneg.load(path)
    else:
        assert repr(capneg.load(path)["arguments"]["t"]["x"]["one_of"]) == repr(meant)


def test_a_bare_text_is_a_list_of_one_unless_it_has_a_comma():
    assert decide({"x": {"email": "*@a.example"}}).allows(tool="t", arguments={"x": "b@a.example"})
    with pytest.raises(capneg.InvalidInput, match=r"arguments\.t\.x\.one_of: 'a,b' is one text"):
        decide({"x": {"one_of": "a,b"}})


def test_a_null_under_another_spelling_is_denied_whoever_names_it():
    decision = decide({"URL": "any"} | ANY, ruled={"url": {"max": 1}} | ANY)
    assert decision.allows(tool="t", arguments={"url": 1})
    assert not decision.allows(tool="t", arguments={"url": 1, "URL": None})


def test_a_decimal_is_compared_as_it_is_written():
    decision = decide({"x": {"one_of": [0.3, 1]}})
    values = ["0.3", "1.0", "0.30000000000000000001", "1e999999", "NaN"]
    verdicts = [decision.allows(tool="t", arguments={"x": Decimal(each)}) for each in values]
    assert verdicts == [True, True, False, False, False]


def test_a_fix_loosens_only_what_stands_in_the_way():
    ruled = {"to": {"email": ["*@a.example"]}, "n": {"max": 9}, "cc": "any"}
    asked = {"to": {"email": ["x@a.example", "y@b.example"]}, "n": {"max": 1}}
    (change,) = finding(decide(asked, ruled=ruled), "arguments:t").changes
    assert change.value == ruled | {"to": {"email": ["*@a.example", "x@a.example", "y@b.example"]}}


@pytest.mark.parametrize("skills", [[], ["s"]])
def test_an_agreement_does_not_name_a_withheld_tool(skills):
    tools = ["db", "db:payroll", "payroll"]
    offer = {"agent": "p", "tools": tools, "skills": skills, "tool_digests": {"db:payroll": "1"}}
    offer |= {
        "arguments": {tool: {"x": "any"} for tool in tools},
        "confirm": [{"tool": tool} for tool in tools],
        "budgets": [{"tool": tool, "calls": 1, "per": 1} for tool in tools],
    }
    policy = {"rules": [{"name": "r", "allow": {"tools": ["db"], "skills": ["*"]}}]}
    request = {"agent": "a", "want": {"tools": ["*"], "skills": skills}}
    agreed = capneg.decide(request, offer, policy).to_dict()["agreed"]
    assert list(agreed["arguments"]) == ["db"]
    assert "payroll" not in str(agreed)


def offering(*tools, **restrictions):
    return {"agent": "p", "tools": tools, "scope": {"read": ["/**"]}} | restrictions


def allowing(**restrictions):
    return {"rules": [{"name": "r", "allow": {"tools": ["*"]}} | restrictions]}


WANTS_ALL = {"agent": "a", "want": {"tools": ["*"]}}


@pytest.mark.parametrize(
    "restriction",
    [
        {"arguments": {"WebFetch": {"url": {"max_length": 9}}}},
        {"budgets": [{"tool": "web-fetch", "calls": 1, "per": 60}]},
        {"confirm": [{"tool": "WEB_FETCH"}]},
        *({"confirm": [{"tool": each}]} for each in ("Web_*", "*-fetch", "W-eb*", "*Fet*")),
    ],
)
def test_a_tool_is_withheld_whose_restriction_has_another_spelling(restriction):
    tools = "web_fetch", "grep"
    for who, documents in {
        "requester": (WANTS_ALL | restriction, offering(*tools)),
        "provider": (WANTS_ALL, offering(*tools, **restriction)),
        "policy": (WANTS_ALL, offering(*tools), allowing(**restriction)),
    }.items():
        decision = capneg.decide(*documents)
        found = finding(decision, "tool:web_fetch")
        assert (decision.agreed.tools, found.code, found.who) == (("grep",), "misspelt", (who,))


def test_a_new_policy_with_a_misspelt_tool_ends_the_grants_of_that_tool():
    offer = convert(offering("bash"), Descriptor, "descriptor")
    agreed = capneg.decide(WANTS_ALL, offering("bash"), allowing()).agreed

    def excess_under(*tools):
        policy = convert(allowing(confirm=[{"tool": each} for each in tools]), Policy, "policy")
        return excess(agreed, 60, offer, Rules(policy, Party("a", {}), Party("p", {})), 0)

    assert (excess_under("Bash"), excess_under("other")) == (("policy", "tool:bash"), None)


def test_a_name_that_is_only_close_gets_a_warning_and_a_real_one_none():
    policy = allowing(confirm=[{"tool": "send_mail"}])
    decision = capneg.decide(WANTS_ALL, offering("send_email"), policy)
    assert (decision.outcome, finding(decision, "confirm:send_email").code) == (
        "agreed",
        "misspelt",
    )
    both_offered = capneg.decide(WANTS_ALL, offering("send_mail", "SendMail"), policy)
    both_stated = allowing(confirm=[{"tool": "send_mail"}, {"tool": "SendMail"}])
    for decision in (both_offered, capneg.decide(WANTS_ALL, offering("SendMail"), both_stated)):
        assert {each.code for each in decision.findings} == {"met"}


def test_the_requester_is_told_that_policy_cut_its_statement_and_no_more():
    asking = WANTS_ALL | {"arguments": {"t": {"x": {"one_of": ["a", "b"]}}}}
    policy = allowing(name="hush", arguments={"t": {"x": {"one_of": ["a", "hush"]}}})
    rules = Rules(convert(policy, Policy, "policy"), Party("a", {}), Party("p", {}))
    verdict = judge(convert(asking, Request, ""), convert(offering("t"), Descriptor, ""), rules, 0)
    told = verdict.for_requester(None)
    assert finding(told, "arguments:t").who == ("policy",)
    assert "hush" not in str(told.to_dict())


@pytest.mark.parametrize(
    "restriction",
    [
        {"arguments": {"t": {"o": {"fields": {"file": {"path": "read"}}}}}},
        {"confirm": [{"tool": "t", "unless": {"o": {"fields": {"file": {"path": "read"}}}}}]},
    ],
)
def test_an_exchange_holds_an_inherited_path_rule_to_the_callers_paths(restriction):
    everything = {"tools": ["t"], "scope": {"read": ["/**"]}}
    policy = {"rules": [{"name": "r", "skill_tools": {"s": everything}}]}

    def passes_freely(callers_paths, path):
        asking = {"agent": "a", "want": {"skills": ["s"], "scope": {"read": callers_paths}}}
        parent = capneg.decide(asking | restriction, offering(skills=["s"])).agreed
        rules = Rules(
            convert(policy, Policy, "policy"),
            *(Party("p", {}), Party("files", {})),
            exchange_context=ExchangeContext("s", (Party("a", {}),)),
            parent=parent,
        )
        request = convert({"agent": "p", "want": everything}, Request, "request")
        agreed = judge(request, convert(offering("t"), Descriptor, ""), rules, 0).decision.agreed
        with contextlib.suppress(capneg.Denied):
            return "t" in agreed.tools and check_call(agreed, "t", {"o": {"file": path}}) is None
        return False

    assert [passes_freely(["/p/**"], path) for path in ("/p/a", "/etc/a")] == [True, False]
    assert not passes_freely([], "/etc/a")


def test_an_exchange_withholds_a_tool_that_the_callers_grant_misspells():
    asking = {"agent": "a", "want": {"skills": ["s"]}, "confirm": [{"tool": "ReadNote"}]}
    tools = {"tools": ["read_note", "t"]}
    rules = Rules(
        convert({"rules": [{"name": "r", "skill_tools": {"s": tools}}]}, Policy, "policy"),
        *(Party("p", {}), Party("files", {})),
        exchange_context=ExchangeContext("s", (Party("a", {}),)),
        parent=capneg.decide(asking, offering(skills=["s"])).agreed,
    )
    request = convert({"agent": "p", "want": tools}, Request, "request")
    decision = judge(request, convert(offering(*tools["tools"]), Descriptor, ""), rules, 0).decision
    assert decision.agreed.tools == ("t",)
    assert "the caller's grant has `confirm`" in finding(decision, "tool:read_note").message


@pytest.mark.parametrize(
    ("patterns", "tool"),
    [
        (["set_*"], "settings"),
        (["*_file"], "profile"),
        (["*_db_*"], "feedback"),
        (["*_delete_*"], "delete_file"),
        (["git_diff_*"], "git_diff"),
        (["mcp__github__*"], "mcp__github-work__get_me"),
        (["Send_*", "send_*"], "send_email"),
    ],
)
def test_a_pattern_for_other_tools_withholds_nothing(patterns, tool):
    policy = allowing(confirm=[{"tool": each} for each in patterns])
    assert capneg.decide(WANTS_ALL, offering(tool), policy).agreed.tools == (tool,)


def test_a_null_under_a_lookalike_name_is_denied_by_the_agreement_as_by_its_author():
    decision = decide({"x": "any"}, ruled={"X": "absent"} | ANY)
    assert not decision.allows(tool="t", arguments={"x": None})
