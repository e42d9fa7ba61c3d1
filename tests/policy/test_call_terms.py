"""Statements, budgets and confirm rules in `check`, `matrix`, `policy check` and comparisons."""

import json
import re

import pytest
import yaml

import capneg
from capneg import engine, manifest
from tests.policy.test_check import flaws_of
from tests.support.commands import command

OFFER = {"agent": "shop", "tools": ["refund", "fetch", "bash"], "skills": ["s"]}
ALLOW = "{allow: {tools: [refund, fetch, bash]}}"
UP_TO_50 = "arguments: {refund: {amount: {max: 50}}}"


def policy_of(rules):
    return {"rules": [{"name": f"r{n}"} | r for n, r in enumerate(yaml.safe_load(f"[{rules}]"))]}


def fetch(rule, name="url"):
    return f"{{arguments: {{fetch: {{{name}: {rule}}}}}}}"


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        (f"{{{UP_TO_50}, budgets: [{{calls: 5, per: 1d}}], confirm: [{{tool: bash}}]}}", ""),
        ("{arguments: {refnud: {}}}", "idle_restriction r1 arguments.refnud"),
        ("{budgets: [{tool: 'get_*', calls: 1, per: 1d}]}", "idle_restriction r1 budgets[0]"),
        (
            "{confirm: [{tool: bash}], deny: {tools: [bash]}, match: {requester: a}}",
            "idle_restriction r1 confirm[0]",
        ),
        ("{confirm: [{tool: 'bash:git'}]}", ""),
        (
            (
                "{match: {provider: b}, allow: {skills: [s]}, confirm: [{tool: t}]},"
                "{match: {requester: b, provider: c}, skill_tools: {s: {tools: [t]}}}"
            ),
            "",
        ),
        (fetch("{max: 5, like: [a]}"), "unsatisfiable r1 arguments.fetch"),
        (f"{fetch('{one_of: [a]}')}, {fetch('{one_of: [b]}')}", "unsatisfiable r2 arguments.fetch"),
        (
            (
                "{match: {requester: a}, arguments: {fetch: {u: {one_of: [a]}}}},"
                "{match: {requester: b}, arguments: {fetch: {u: {one_of: [b]}}}}"
            ),
            "",
        ),
        ("{arguments: {'*': {}, refund: {n: {max: 1}}}}", "unsatisfiable r1 arguments.refund"),
        (f"{{{UP_TO_50}, budgets: [{{tool: refund, sum: amount, max: 9, per: 1d}}]}}", ""),
        (
            f"{{{UP_TO_50}, budgets: [{{tool: refund, sum: total, max: 9, per: 1d}}]}}",
            "unsatisfiable r1 budgets[0]",
        ),
        (f"{{{UP_TO_50}, confirm: [{{tool: refund, unless: {{amount: {{max: 9}}}}}}]}}", ""),
        *(
            (
                f"{{{UP_TO_50}, confirm: [{{tool: refund, unless: {unless}}}]}}",
                "idle_restriction r1 confirm[0].unless",
            )
            for unless in ("{total: {max: 9}}", "{amount: {max: 50}}", "{total: absent}")
        ),
        (f"{fetch('{max: 9}')}, {fetch('{max: 5}')}", "redundant r1 arguments.fetch"),
        (f"{fetch('{max: 5}')}, {fetch('{max: 5}')}", "redundant r2 arguments.fetch"),
        (f"{fetch('{max: 9}')}, {{match: {{requester: a}}, {fetch('{max: 5}')[1:]}", ""),
        ("{budgets: [{calls: 10, per: 1h}, {calls: 240, per: 1d}]}", "redundant r1 budgets[1]"),
        ("{budgets: [{calls: 10, per: 1h}, {calls: 239, per: 1d}]}", ""),
        ("{confirm: [{tool: bash}, {tool: 'b*'}]}", "redundant r1 confirm[0]"),
        *(
            (fetch(rule, "command"), "loose_restriction r1 arguments.fetch.command")
            for rule in (
                *("{like: ['https://a.example*']}", "{like: ['*@a.example']}", "{like: ['ls *']}"),
                *("{command: ['*']}", "{command: ['/bin/sh -c *']}", "{command: ['env *']}"),
            )
        ),
        (fetch("{like: ['A-*', 'lodash@4.*', 'https://a.example/x']}"), ""),
        (fetch("{command: ['bash build.sh *', env, 'python -m pytest *']}"), ""),
        *(
            (fetch(f"{{like: ['{pattern}']}}", "file"), "loose_restriction r1 arguments.fetch.file")
            for pattern in ("/srv/notes/*", "/srv/my notes/*.md", "~/*", "docs/*")
        ),
        (fetch("{like: ['feature/*', '/help *', /srv/a]}", "text"), ""),
        (fetch("{like: ['/srv/*.md'], path: read}", "file"), ""),
        ("{budgets: [{sum: amount, max: 9, per: 1d}]}", "sum_without_tool r1 budgets[0]"),
        ("{limits: {max_calls: 2, max_tokens: 9}}", "loose_restriction r1 limits.max_calls"),
    ],
)
def test_policy_check(rules, expected):
    found = flaws_of(policy_of(f"{ALLOW}, {rules}"))
    assert ", ".join(f"{f.code} {f.rule} {f.field}" for f in found) == expected


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("Bash", "bash"),
        ("Bash(npm test)", "bash"),
        ("WebFetch", "web_fetch"),
        ("Edit", "write_file"),
        ("mcp__git_hub", "mcp__git_hub__*"),
        *((fine, None) for fine in ("bash", "mcp__github__get", "mcp__git*", "SendMessage")),
    ],
)
def test_claude_codes_own_names_are_found_under_a_wildcard(written, meant):
    def fixes(allowed, *tools):
        rule = {"name": "r", "allow": {"tools": allowed}, "confirm": [{"tool": t} for t in tools]}
        return [f.fix for f in flaws_of({"rules": [rule]}) if f.code == "idle_restriction"]

    assert fixes(["*"], written) == ([f"write {meant!r}"] if meant else [])
    assert fixes([written], written) == fixes(["*"], written, meant or "other") == []


def test_a_sum_needs_no_tool_where_there_is_only_one():
    rule = "{allow: {tools: [refund]}, budgets: [{sum: amount, max: 9, per: 1d}]}"
    assert flaws_of(policy_of(rule)) == []


def test_a_rule_that_only_restricts_an_exchanges_caller_is_not_idle():
    rules = (
        "{match: {requester: a, provider: b}, allow: {skills: [s]}},"
        "{match: {requester: b, provider: c}, skill_tools: {s: {tools: [t]}}},"
        "{match: {requester: a, provider: c}, confirm: [{tool: t}]}"
    )
    assert flaws_of(policy_of(rules)) == []


def agreed(stated, **want):
    request = {"agent": "clerk", "want": want or {"tools": ["*"]}} | yaml.safe_load(f"{{{stated}}}")
    return capneg.decide(request, OFFER).agreed


@pytest.mark.parametrize(
    ("wide", "narrow", "lost"),
    [
        (
            "arguments: {'r*': {amount: {max: 90}}}",
            UP_TO_50,
            "calls of refund whose amount is not a number from 0 to 50",
        ),
        ("", "arguments: {bash: {}}", "calls of bash with further arguments"),
        ("", "arguments: {'bash:git': {f: absent, '*': any}}", "calls of bash:git with f"),
        (
            "budgets: [{calls: 9}]",
            "budgets: [{calls: 5}]",
            "calls beyond the budget of 5 calls for all tools",
        ),
        (
            "budgets: [{tool: bash, calls: 5, per: 1h}]",
            "budgets: [{tool: bash, calls: 5, per: 1d}]",
            "calls beyond the budget of 5 calls for bash in any 1d",
        ),
        (
            "confirm: [{tool: refund, unless: {amount: {max: 9}}}]",
            "confirm: [{tool: 'r*'}]",
            "unconfirmed calls of r*",
        ),
        (
            "confirm: [{tool: refund, unless: {n: {max: 9}}}]",
            "confirm: [{tool: refund, unless: {n: {max: 5}}}]",
            "unconfirmed calls of refund, beyond n: a number from 0 to 5",
        ),
    ],
)
def test_a_restriction_is_a_loss_and_its_lifting_a_gain(wide, narrow, lost):
    assert engine.difference(agreed(wide), agreed(narrow)) == ((lost,), (), ())
    assert engine.difference(agreed(narrow), agreed(wide)) == ((), (lost,), ())


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("arguments: {bash: {a: {like: ['a*', ab]}}}", "arguments: {'b*': {a: {like: ['a*']}}}"),
        ("budgets: [{calls: 5}]", "budgets: [{calls: 5}, {tool: bash, calls: 6}]"),
        ("confirm: [{tool: bash}]", "confirm: [{tool: 'b*'}]"),
        (UP_TO_50, f"{UP_TO_50}, confirm: [{{tool: refund, unless: {{amount: {{max: 60}}}}}}]"),
    ],
)
def test_other_words_for_the_same_calls_are_no_difference(one, other):
    assert not any(engine.difference(agreed(one), agreed(other)))


def test_a_statement_counts_only_where_both_can_make_the_call():
    fewer = agreed("", tools=["bash"])
    assert engine.difference(agreed(UP_TO_50), fewer).gained == ()
    assert engine.difference(agreed("", skills=["s"]), agreed(UP_TO_50, skills=["s"])).lost


@pytest.fixture
def files(tmp_path):
    request = """
        agent: clerk
        want: {tools: [refund]}
        arguments: {refund: {amount: {max: 100}}}
        budgets: [{tool: refund, sum: amount, max: 40}, {tool: refnud, calls: 1}]
        confirm: [{tool: refund, unless: {amount: {max: 20}}}]
    """
    (tmp_path / "r.yaml").write_text(request)
    (tmp_path / "d.json").write_text(json.dumps(OFFER | yaml.safe_load(UP_TO_50)))
    return tmp_path / "r.yaml", tmp_path / "d.json"


@pytest.mark.parametrize("name", ["check", "matrix"])
def test_what_is_agreed_about_calls_is_shown(files, name):
    shown = command(name, *files).stdout
    assert "  arguments refund (amount: a number from 0 to 50; nothing else)\n" in shown
    assert "  budget    40 in total of amount for refund\n" in shown
    assert "  confirm   refund, unless (amount: a number from 0 to 20)\n" in shown
    assert re.search("warn +arguments:refund: .*shop allows .*a number from 0 to 50", shown)
    assert "budgets:refnud: it matches no tool" in shown


@pytest.mark.parametrize(
    ("given", "code", "words"),
    [
        ('{"amount": 5.5}', 0, "allowed; it spends 5.5 of 40 in total"),
        ('{"amount": 30}', 0, "allowed once a person confirms it"),
        ('{"amount": 45}', 1, "denied: it is over the budget of 40"),
        ('{"amount": 60}', 1, "it must be a number from 0 to 50"),
        ("[]", 2, "must be a JSON object"),
    ],
)
def test_check_tries_a_call(files, given, code, words):
    result = command("check", *files, "--tool=refund", "--arguments", given, code=code)
    assert words in result.stdout + result.stderr


def test_a_policy_with_misplaced_keys_is_still_taken_for_a_policy(tmp_path):
    (path := tmp_path / "p.yaml").write_text("{rules: [], arguments: {}, budgets: [], confirm: []}")
    with pytest.raises(capneg.InvalidInput, match="arguments"):
        capneg.load(path)
    assert "is a policy" in command("describe", path, code=2).stderr


@pytest.mark.parametrize("key", ["arguments", "budgets", "confirm"])
def test_a_manifest_refuses_what_it_cannot_carry(tmp_path, key):
    made, stated = manifest.create_manifest("a", ["read_file"]), {key: [{"tool": "read_file"}]}
    query = manifest.issue_query("a", "b").to_dict()
    for attempt in (
        lambda: manifest.manifest_from_dict(made.to_dict() | stated),
        lambda: manifest.Negotiation.from_dict(query | stated),
        lambda: manifest.Negotiation.from_dict(query | {"agreed_scope": stated}),
        lambda: manifest.diff_report(made, [{"kind": "tool", "name": "read_file"} | stated]),
    ):
        with pytest.raises(capneg.Error, match="neither signed nor enforced"):
            attempt()
    (path := tmp_path / "m.json").write_text(json.dumps(made.to_dict() | stated))
    assert "neither signed nor enforced" in command("describe", path, code=2).stderr
