import json
import os
import subprocess
import sys

import pytest

import capneg
from tests.support.commands import command
from tests.support.processes import cli

CHECK = ["check", "request.yaml", "descriptor.yaml", "--policy", "policy.yaml"]


@pytest.fixture(autouse=True)
def starter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return command("init")


def test_the_starter_documents_agree(starter):
    assert " ".join(["next: capneg", *CHECK]) in starter.stdout
    shown = cli(*CHECK).stdout
    assert shown.startswith("planner asks coder: agreed\n")
    assert "tools     read_file, write_file" in shown
    documents = map(capneg.load, ["request.yaml", "descriptor.yaml", "policy.yaml"])
    assert json.loads(command(*CHECK, "--json").stdout) == capneg.decide(*documents).to_dict()


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "request.yaml").unlink()
    (tmp_path / "policy.yaml").write_text("mine")
    assert "descriptor.yaml: exists already" in command("init", code=2).stderr
    assert (tmp_path / "policy.yaml").read_text() == "mine"
    assert not (tmp_path / "request.yaml").exists()


@pytest.mark.parametrize(
    ("part", "outcome", "code"), [("want", "partial", 0), ("require", "rejected", 1)]
)
def test_exit_codes_follow_the_outcome(part, outcome, code):
    request = f"agent: planner\nprotocols: [{{name: mcp}}]\n{part}: {{tools: ['bash:rm']}}"
    shown = cli("check", "-", *CHECK[2:], input=request, code=code).stdout
    assert outcome in shown
    assert "tool:bash:rm: rule 'baseline' denies it" in shown


def test_labels_can_be_tried_offline(tmp_path):
    (tmp_path / "policy.yaml").write_text(
        "rules: [{name: red, match: {requester_labels: {team: red}},"
        " allow: {tools: '*', scope: {read: /**}}}]"
    )
    assert "no rule with an allow matches" in command(*CHECK, code=1).stdout
    assert "partial" in command(*CHECK, "--requester-label", "team=red").stdout


def test_bad_input_names_the_file_and_the_field(tmp_path):
    (tmp_path / "policy.yaml").write_text("rules: [{name: a, max_ttl: soon}]")
    result = cli(*CHECK, "--json", code=2)
    assert result.stderr.startswith("capneg: policy.yaml: rules[0].max_ttl: 'soon' is not")
    error = json.loads(result.stdout)["error"]
    assert (error["source"], error["field"]) == ("policy.yaml", "rules[0].max_ttl")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: COMMAND"),
        (["check", "request.yaml"], "required: PROVIDER"),
        (["check", "descriptor.yaml", "request.yaml"], "descriptor.yaml: unknown key"),
        (["check", "-", "-"], "only one document"),
        ([*CHECK[:4], ""], "cannot be read"),
        ([*CHECK, "--requester-label", "team"], "is not KEY=VALUE"),
        (["init", "policy.yaml/inside"], "policy.yaml/inside: Not a directory"),
        (["up", "--dir", "s"], "--policy: a new stack needs a policy"),
        (["up", "--dir", "s", "--policy", "request.yaml"], "request.yaml: unknown key"),
        (["up", "--dir", "s", "--workers", "0"], "not a number from 1 to 64"),
        (["up", "--dir", "s", *CHECK[3:], "--listen", "0.0.0.0"], "needs --tls-cert"),
        (["setup", "--dir", "s", "--nats-url", "x", "--redis-url", "redis://a"], "not a NATS URL"),
        (
            ["setup", "--dir", "s", "--nats-url", "nats://a", "--redis-url", "redis://a?b=1"],
            "redis_url",
        ),
        (["enroll", "a"], "--dir or --creds"),
        (["enroll", "a", "--dir", "."], "has no operator.creds"),
        (["enroll", "a.b", "--dir", "."], "'a.b' is not an agent's name"),
        (["enroll", "a", "--public-key", "policy.yaml"], "policy.yaml: is not an unencrypted"),
        (["audit", "list", "--creds", "policy.yaml"], "policy.yaml: is damaged, or not capneg's"),
    ],
)
def test_bad_usage_exits_with_2_and_leaves_nothing(tmp_path, arguments, message):
    result = command(*arguments, code=2)
    assert message in result.stderr
    assert result.stdout == ""
    assert len(list(tmp_path.iterdir())) == 3


def test_a_closed_standard_input_is_an_empty_one():
    result = cli("check", "-", "descriptor.yaml", code=2, preexec_fn=lambda: os.close(0))
    assert "standard input: is empty" in result.stderr


def test_a_check_loads_no_network_library():
    program = f"import sys, capneg_ops.cli as c; c.main({CHECK}); print(sorted(sys.modules))"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "'capneg.engine'" in loaded
    assert not [name for name in ("nats", "redis", "asyncio", "nacl") if f"'{name}'" in loaded]
