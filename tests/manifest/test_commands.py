"""What the commands add to the package's: keys, standard input, encodings and warnings."""

import io
import json
import sys
from pathlib import Path

import pytest

from capneg_ops import cli
from tests.manifest.support import KEY, NOW, advertised, bound, made

CREATE = "manifest create --agent-id a --tools web-search"


@pytest.mark.parametrize("group", ["manifest", "negotiate"])
def test_a_group_alone_shows_its_help(run, group):
    result = run(group)
    assert result.code == 0
    assert result.out.startswith(f"usage: capneg {group}")


def test_commas_inside_braces_and_brackets_do_not_split(run):
    result = run(f"{CREATE} --scope-read", "/a/*.{py,{md,txt}}, /My Files/é,,/b/[,x],/c{,/d")
    assert result.data["scope"]["read"] == [
        "/a/*.{py,{md,txt}}",
        "/My Files/é",
        "/b/[,x]",
        "/c{",
        "/d",
    ]
    assert "'/c{' covers nothing" in result.err
    assert "not signed" in result.err


def test_a_repeated_flag_never_widens(run):
    result = run(f"{CREATE} --scope-read /a,!/b/c --scope-read /b/** --forbid /x --forbid /y")
    assert result.data["scope"] == {"read": ["/b/**", "!/b/c"], "write": [], "forbid": ["/x", "/y"]}
    assert "only the last --scope-read" in result.err


def test_the_key_can_come_from_a_file_or_the_environment(run, monkeypatch):
    Path("key").write_bytes(f"\ufeff{KEY}\r\n".encode())
    assert run("manifest verify --secret-key-file key --manifest", made()).code == 0
    monkeypatch.setenv("CAPNEG_SECRET_KEY", KEY)
    assert run("manifest verify --manifest", made()).code == 0
    assert run("manifest verify --secret-key another --manifest", made()).code == 1
    monkeypatch.setenv("CAPNEG_SECRET_KEY", "")
    assert run("negotiate bind --negotiation", advertised()).code == 2


@pytest.mark.parametrize(
    "command",
    [
        CREATE,
        "negotiate advertise --negotiation n --manifest m",
        "negotiate bind --negotiation n",
        "negotiate status --negotiation n",
    ],
)
def test_an_empty_key_does_not_turn_a_check_off(run, command):
    result = run(command, "--secret-key", "")
    assert (result.code, result.out) == (2, "")
    assert "the secret key is empty" in result.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_may_come_on_standard_input_as_an_editor_saved_it(run, monkeypatch, encoding):
    text = "// ours\r\n" + json.dumps(made(agent="é").to_dict(), ensure_ascii=False)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode(encoding))))
    assert run("manifest verify --manifest - --secret-key", KEY).data["agent_id"] == "é"
    assert run("manifest diff --manifest-a - --manifest-b -").code == 2


def test_output_is_utf8_in_any_locale(monkeypatch):
    output = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output, encoding="ascii"))
    assert cli.main(["negotiate", "query", "--parent-id", "🤖", "--subagent-id", "é"]) == 0
    assert '"parent_id": "🤖"'.encode() in output.getvalue()


@pytest.mark.parametrize(
    ("command", "text", "cause"),
    [
        ("manifest tokenize --manifest", '{"tools": ["a"],\n"tools": ["b"]}', "line 2"),
        ("manifest tokenize --manifest", "[" * 9999, "nest"),
        ("manifest tokenize --manifest", "[]", "expected an object"),
        ("manifest tokenize --manifest", '{"tools": ["a"], "ttl_seconds": "5"}', "ttl_seconds"),
        ("negotiate status --negotiation", '{"tools": ["a"]}', "is not a negotiation"),
        ("negotiate status --negotiation", '{"state": "BOUND"}', "is not one of"),
        ("negotiate status --negotiation", '{"messages": [{"kind": "a"}]}', "messages[0].payload"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_named_with_its_fault(run, command, text, cause):
    Path("bad.json").write_text(text)
    result = run(command, "bad.json", "--secret-key", KEY, "--json")
    assert result.code == 1
    assert result.err.startswith("error: bad.json: ")
    assert cause in result.data["error"]["message"]


def test_status_fails_for_a_lapsed_binding_and_says_what_it_did_not_check(run, clock):
    keyed, unkeyed = bound(binding_ttl_seconds=5), bound(secret_key="")
    assert run("negotiate status --negotiation", keyed, "--secret-key", KEY)[::2] == (0, "")
    assert "no secret key was given" in run("negotiate status --negotiation", keyed).err
    weak = "--negotiation", unkeyed, "--secret-key", KEY
    for command in ("negotiate status", "negotiate status --require-mac"):
        refused = run(command, *weak)
        assert (refused.code, refused.data["verdict"]) == (1, "binding_not_authenticated")
        assert "may be forged" in refused.err
        assert "--accept-weak-binding" in refused.err
    assert run("negotiate status --accept-weak-binding", *weak)[::2] == (0, "")
    assert run("negotiate status --require-mac --negotiation", keyed, "--secret-key", KEY).code == 0
    assert run("negotiate status --require-mac --negotiation", keyed).code == 1
    clock(NOW + 5)
    lapsed = run("negotiate status --negotiation", keyed)
    assert (lapsed.code, lapsed.data["verdict"]) == (1, "binding_expired")


def test_the_report_as_text_and_as_json(run):
    command = "negotiate diff-report --human --requires-tools bash,bash:git --manifest"
    result = run(command, made(issued_at=5))
    assert result.code == 0
    assert "}\n\nok=1 warn=1 error=0\n  [OK]    tool 'bash'" in result.out
    assert "manifest expired" in result.err
    refused = run(command, made(), "--requires-scope-write", "/p/**", "--json")
    assert (refused.code, refused.data["error_count"]) == (1, 1)
