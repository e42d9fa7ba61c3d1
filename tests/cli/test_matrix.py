"""`capneg matrix`, and the table of `capneg check`."""

import json
import re
from pathlib import Path

import pytest

from capneg_ops.cli import main

FILES = {
    "requests/reader.yaml": "{agent: planner, require: {tools: read}, want: {tools: write}}",
    "requests/team/writer.json": '{"agent": "planner", "require": {"tools": ["write"]}}',
    "providers/full.toml": 'agent = "coder"\ntools = ["read", "write"]',
    "providers/viewer.yaml": "{agent: viewer, tools: read}",
    "providers/README.md": "Notes",
    "providers/.hidden/junk.json": "{",
    "providers/policy.yaml": """rules:
      - name: open
        allow: {tools: '*'}
        deprecated: [{tool: read, sunset: 2999-01-01}]""",
}
MATRIX = ["matrix", "requests", "providers", "--policy", "providers/policy.yaml"]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(FILES)


def cells(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]


def test_every_pair_is_shown_and_a_refusal_is_explained(capsys, caplog):
    assert main(MATRIX) == 1
    shown = capsys.readouterr().out
    assert cells(shown)[:3] == [
        ["full.toml", "viewer.yaml"],
        ["reader.yaml", "agreed", "partial"],
        ["team/writer.json", "agreed", "rejected"],
    ]
    assert "team/writer.json with viewer.yaml:\n  error     tool:write: viewer does not" in shown
    assert shown.endswith("1 of 4 pairs refused\n")
    assert caplog.messages == ["providers/README.md: skipped, as its suffix is not known"]


def test_partial_agreements_pass_until_a_sunset(capsys):
    arguments = ["matrix", "requests/reader.yaml", *MATRIX[2:], "--json"]
    for more, code, outcomes in [
        ([], 0, ["agreed", "partial"]),
        (["--at", "2999-01-01"], 1, ["rejected", "rejected"]),
    ]:
        assert main(arguments + more) == code
        pairs = json.loads(capsys.readouterr().out)
        assert [pair["outcome"] for pair in pairs] == outcomes
        assert (pairs[1]["request"], pairs[1]["provider"]) == ("reader.yaml", "viewer.yaml")


def test_one_run_names_every_bad_file(capsys):
    write({"requests/bad.yaml": "agent: Planner", "providers/bad.yaml": "{agent: a, tool: b}"})
    assert main(MATRIX) == 2
    output = capsys.readouterr()
    assert re.findall(r"^capneg: (\S+):", output.err, re.MULTILINE) == [
        "requests/bad.yaml",
        "providers/bad.yaml",
    ]
    assert output.out == ""


@pytest.mark.parametrize("folder", ["empty", "absent", ""])
def test_a_folder_with_nothing_to_check_does_not_pass(folder):
    Path("empty").mkdir()
    assert main(["matrix", folder, *MATRIX[2:]]) == 2


def test_check_sets_asked_offered_allowed_and_agreed_side_by_side(capsys):
    request = {
        "agent": "planner",
        "protocols": [{"name": "mcp"}],
        "options": {"auth": ["basic", "mtls"]},
        "require": {"tools": "fly"},
        "want": {"tools": ["rm", "r*"], "scope": {"read": ["/a/**", "/b/**", "/a/x/**"]}},
        "fallback": [{"require": {"limits": {"page": 5}}}],
    }
    offer = {
        "agent": "coder",
        "protocols": [{"name": "mcp", "versions": ["1", "2"]}],
        "options": {"auth": ["mtls", "basic"]},
        "limits": {"page": 9},
        "tools": ["read", "rm"],
        "scope": {"read": ["/a/x/**", "/b/**"]},
    }
    rule = {"name": "r", "allow": {"tools": "read", "scope": {"read": "/a/**"}}}
    rule |= {"deny": {"options": {"auth": "basic"}}, "limits": {"page": 7}}
    documents = {"r.json": request, "d.json": offer, "p.json": {"rules": [rule]}}
    write({name: json.dumps(document) for name, document in documents.items()})
    assert main(["check", "r.json", "d.json", "--policy", "p.json"]) == 0
    shown = cells(capsys.readouterr().out)
    assert shown[2:11] == [
        ["item", "asked", "offered", "allowed", "agreed"],
        ["protocol", "mcp (any version)", "mcp (1, 2)", "any", "mcp 2"],
        ["option:auth", "basic, mtls", "mtls, basic", "not basic", "mtls"],
        ["tool:rm", "wanted", "yes", "no", "no"],
        ["tool:r*", "wanted", "2", "1", "1"],
        ["read:/a/**", "wanted", "part", "yes", "part"],
        ["read:/b/**", "wanted", "yes", "no", "no"],
        ["read:/a/x/**", "wanted", "yes", "yes", "yes"],
        ["limit:page", "at least 5", "9", "7", "7"],
    ]
    assert ["gave up", "tool:fly"] in shown


TEAMS = {
    "asks/a.yaml": "{agent: planner-a, require: {tools: read}}",
    "asks/a-deletes.yaml": "{agent: planner-a, require: {tools: delete}}",
    "asks/b.yaml": "{agent: planner-b, require: {tools: read}, want: {tools: write}}",
    "offers/a.yaml": "{agent: coder-a, tools: [read, delete]}",
    "offers/b.yaml": "{agent: coder-b, tools: [read, delete]}",
    "isolating.yaml": """rules:
      - {name: a, match: {requester_labels: {team: a}, provider_labels: {team: a}},
         allow: {tools: read}}
      - {name: b, match: {requester_labels: {team: b}, provider_labels: {team: b}},
         allow: {tools: read}}""",
    "open.yaml": "rules: [{name: open, allow: {tools: '*'}}]",
    "closed.yaml": "rules: []",
    "asks/expect.yaml": """
      labels:
        planner-a: {team: a}
        coder-a: {team: a}
        planner-b: {team: b}
        coder-b: {team: b}
      agree:
        - {requester: planner-a, provider: coder-a}
        - {requester: '*-b', provider: [coder-b]}
      refuse:
        - {requester: a-deletes.yaml, provider: '*'}""",
}


def expecting(policy, *flags):
    words = ["matrix", "asks", "offers", "--policy", policy, "--expect", "asks/expect.yaml"]
    return main([*words, *flags])


def test_a_policy_passes_only_if_it_isolates_the_teams_as_expected(capsys):
    write(TEAMS)
    assert expecting("isolating.yaml") == 0
    assert capsys.readouterr().out.endswith("\n6 of 6 pairs as expected\n")

    assert expecting("open.yaml") == 1
    shown = capsys.readouterr().out
    assert "a.yaml with b.yaml must be refused, but is agreed:" in shown
    assert "a-deletes.yaml with a.yaml must be refused" in shown
    assert "2 of 6 pairs as expected" in shown

    assert expecting("closed.yaml") == 1
    assert "b.yaml with b.yaml must agree, but is rejected:" in capsys.readouterr().out

    assert expecting("isolating.yaml", "--json") == 0
    pairs = json.loads(capsys.readouterr().out)
    agreeing = [(p["request"], p["provider"]) for p in pairs if p["expected"] == "agree"]
    assert agreeing == [("a.yaml", "a.yaml"), ("b.yaml", "b.yaml")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("labels: {planer-a: {team: a}}", "labels.planer-a: is the agent of no request"),
        (
            "refuse: [{requester: '*', provider: planner-a}]",
            "refuse[0].provider: 'planner-a' is neither",
        ),
        (
            "agree: [{requester: [planner-a, x*], provider: '*'}]",
            "agree[0].requester: 'x*' is neither",
        ),
        ("agree: [{requester: [], provider: '*'}]", "agree[0].requester"),
        ("agree: [{requester: , provider: '*'}]", "agree[0].requester"),
        ("agree:\n  -\n", "agree[0]"),
        ("agreed: []", "agree"),
    ],
)
def test_an_expectation_that_would_test_nothing_is_an_error(capsys, text, cause):
    write(TEAMS | {"asks/expect.yaml": text})
    assert expecting("open.yaml") == 2
    assert cause in capsys.readouterr().err
