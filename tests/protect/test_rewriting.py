"""How `mcp protect` changes a configuration, and changes it back."""

import json
import os
import pty
import shutil
import subprocess
from pathlib import Path

import pytest

from capneg._readers import ServerDescription, wrapper_of
from capneg_ops.protect import drafts
from tests.gateway.scripted_mcp import taking
from tests.protect.support import entry_for, protect, saved, servers_in
from tests.support.commands import command
from tests.support.processes import CAPNEG
from tests.support.waiting import PATIENCE

VS_CODE = """\
// The team's servers
{
\t"inputs": [{"id": "region", "default": "eu"}],
\t"servers": {
\t\t"notes": { // mine
\t\t\t"type": "stdio",
\t\t\t"command": "notes-server", /* } */
\t\t\t"args": [
\t\t\t\t"${workspaceFolder}/docs", // only these
\t\t\t\t"--region=${input:region}",
\t\t\t],
\t\t\t"cwd": "${workspaceFolder}/docs",
\t\t\t"envFile": "${workspaceFolder}/.env",
\t\t\t"env": {"A": "${env:HOME}", "N": 3},
\t\t},
\t\t"Zeit é": {"command": "time-server"},
\t\t"remote": {
\t\t\t"type": "http", // at work
\t\t\t"url": "https://mcp.example/mcp",
\t\t\t"headers": {"Authorization": "Bearer hunter2", "X-Team": "${input:region}"}
\t\t},
\t},
}
"""


@pytest.fixture
def launches(monkeypatch):
    """Stands in for the servers, as starting one takes longer than the rest of a test."""
    seen = []

    def survey(launch, _timeout):
        seen.append(launch)
        return ServerDescription(None, [taking("read", path="string")]), not launch.url

    monkeypatch.setattr(drafts, "survey", survey)
    return seen


@pytest.fixture
def config(project):
    (project / "docs").mkdir()
    saved(project / ".env", 'export TOKEN="a b" # comment\n')
    return saved(project / ".vscode/mcp.json", VS_CODE)


def files_in(*folders):
    return {p: p.read_bytes() for folder in folders for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    ("codec", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_all_else_is_kept_and_undo_restores_every_byte(config, launches, tmp_path, codec, line_end):
    real = tmp_path / "dotfiles.json"
    real.write_bytes(original := VS_CODE.replace("\n", line_end).encode(codec))
    real.chmod(0o640)
    config.unlink()
    config.symlink_to(real)
    protect(config)
    text = real.read_bytes().decode(codec)
    assert text.encode(codec) == real.read_bytes()
    assert text.count("\n") == text.count(line_end)
    assert all(each in text for each in ("// mine", "/* } */", "// only these", "// at work"))
    assert all(map(wrapper_of, servers_in(config).values()))
    once = files_in(tmp_path)
    assert protect(config).count(": unchanged") == len(launches) == 3
    assert files_in(tmp_path) == once
    protect(config, "--undo", "--yes")
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (original, 0o640)
    assert config.is_symlink()
    assert not [*tmp_path.rglob("*.yaml"), *tmp_path.rglob("headers/*"), *tmp_path.rglob("undo/*")]


def test_servers_are_started_as_their_client_would(config, launches, project, home):
    protect(config)
    notes, _, remote = launches
    assert notes.words == ["notes-server", f"{project}/docs", "--region=eu"]
    assert notes.env == {"TOKEN": "a b", "A": str(home), "N": "3"}
    assert notes.cwd == project / "docs"
    assert remote.headers == {"Authorization": "Bearer hunter2", "X-Team": "eu"}


def test_what_is_committed_has_no_secret_and_no_path_of_this_machine(
    config, launches, project, home
):
    protect(config)
    for path, data in files_in(project).items():
        assert not any(str(each).encode() in data for each in ("hunter2", project, home, CAPNEG)), (
            path
        )
    (headers,) = home.glob(".capneg/headers/*")
    assert headers.read_text() == "Authorization: Bearer hunter2\n"
    assert headers.stat().st_mode & 0o777 == 0o600
    assert servers_in(config)["remote"]["env"] == {"CAPNEG_HEADERS": "X-Team: ${input:region}"}


@pytest.mark.parametrize("has_journal", [True, False])
def test_undo_keeps_later_edits(config, launches, project, home, has_journal):
    expected = servers_in(config)
    protect(config)
    request = project / ".capneg/vscode/notes.request.yaml"
    request.write_text("want: {tools: [read]}\n")
    text = config.read_text().replace('"N": 3', '"N": 4').replace("mcp.example", "new.example")
    config.write_text(text.replace('"servers": {', '"servers": {"new": {"command": "x"}, // later'))
    for journal in () if has_journal else home.glob(".capneg/undo/*"):
        journal.unlink()
    protect(config, "--undo", "--yes")
    expected["notes"]["env"]["N"], expected["remote"]["url"] = 4, "https://new.example/mcp"
    restored = servers_in(config)
    assert restored["Zeit é"].pop("args", []) == []
    assert restored == expected | {"new": {"command": "x"}}
    assert all(each in config.read_text() for each in ("// later", "// only these", "// at work"))
    protect(config)
    assert request.read_text() == "want: {tools: [read]}\n"


def test_a_written_secret_leaves_the_configuration_and_comes_back(project, home, launches):
    secrets = {
        "API_TOKEN": "hunter2",
        "DB": "postgres://me:hunter2@db",
        "PASSWORD": 'é "a\\b" $c\n',
        "DB_PASSWORD_RO": "hunter2",
        "API_KEY_OPENAI": "3f2b8c1e-1111-4a2b-9c3d-aabbccddeeff",
        "X_PW": "1234",
        "PGPASSWORD": "hunter2",
        "clientSecret2": "hunter2",
        "AWS_ACCESS_KEY_ID": "hunter2",
        "BASIC_AUTH": "me:hunter2",
    }
    plain = {"LEVEL": "debug", "KEY_FILE": "/a/b", "MAX_TOKENS": "4096", "B_TOKEN": "${B}"}
    plain |= {"JIRA_PROJECT_KEY": "ENG", "MAX_OUTPUT_TOKENS": "128000", "AUTH": "oauth"}
    plain |= {"NOTION_DATABASE_ID": "0123456789abcdef" * 2, "TOKEN_TTL": "86400", "KEYBOARD": "de"}
    servers = {"a": {"command": "x", "args": ["-p", "8080"], "env": secrets | plain}}
    shown = protect(config := saved(project / ".mcp.json", {"mcpServers": servers}))
    assert f": {', '.join(secrets)}\n" in shown
    assert servers_in(config)["a"]["env"] == dict.fromkeys(secrets, "") | plain
    assert ".mcp.json" not in (project / ".capneg/hook.yaml").read_text()
    (project / ".capneg/claude-code/a.map.yaml").unlink()
    protect(config)
    assert launches[1].env == launches[0].env
    shutil.rmtree(home / ".capneg/undo")
    protect(config, "--undo", "--yes")
    assert (servers_in(config), files_in(home)) == (servers, {})


def with_token(token, kind="env"):
    start = {"command": "x", "args": ["y"]} if kind == "env" else {"url": "https://a.example"}
    return start | {kind: {"TOKEN": token}}


@pytest.mark.parametrize("kind", ["env", "headers"])
def test_a_reused_name_leaves_the_renamed_servers_secret(project, home, launches, kind):
    work, own = with_token("at-work", kind), with_token("at-home", kind)
    work["type"] = "stdio" if kind == "env" else "sse"
    protect(config := saved(project / ".mcp.json", {"mcpServers": {"a": work}}))
    protect(saved(config, {"mcpServers": {"work": servers_in(config)["a"], "a": own}}))
    assert "is kept" not in protect(config, "--undo", "--yes")
    assert (servers_in(config), files_in(home)) == ({"work": work, "a": own}, {})


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("is_copied", [False, True])
def test_a_token_that_is_rotated_in_the_entry_is_kept(project, launches, is_moved, is_copied):
    protect(config := saved(project / ".mcp.json", {"mcpServers": {"a": with_token("first")}}))
    old = servers_in(config)["a"]
    servers = {"a": old | {"env": {"TOKEN": "second"}}} | ({"b": old} if is_copied else {})
    saved(config, {"mcpServers": servers})
    if is_moved:
        assert ": TOKEN\n" in protect(config)
        assert "second" not in config.read_text()
    protect(config, "--undo", "--yes")
    copy = {"b": with_token("first")} if is_copied else {}
    assert servers_in(config) == {"a": with_token("second")} | copy


def test_undo_keeps_a_token_that_a_variable_has_replaced(project, launches, home):
    protect(config := saved(project / ".mcp.json", {"mcpServers": {"a": with_token("first")}}))
    changed = servers_in(config)["a"] | {"env": {"TOKEN": "${TOKEN:-}"}}
    saved(config, {"mcpServers": {"a": changed}})
    assert "is kept" in protect(config, "--undo", "--yes")
    (kept,) = home.glob(".capneg/env/*")
    assert "first" in kept.read_text()


def test_undo_in_a_clone_leaves_the_originals_secrets(config, launches, project, home, tmp_path):
    protect(config)
    first, second = (shutil.copytree(project, tmp_path / n) / ".vscode/mcp.json" for n in "ab")
    protect(first, "--undo", "--yes")
    (headers,) = home.glob(".capneg/headers/*")
    headers.unlink()
    assert "cannot start without its secrets" in protect(config, code=1)
    assert "is missing" in protect(second, "--undo", "--yes")
    assert servers_in(second)["remote"]["headers"] == {"X-Team": "${input:region}"}
    protect(config, "--undo", "--yes")
    assert config.read_text() == VS_CODE


def test_a_server_whose_unwrapped_twin_wins_is_not_called_protected(project, home, launches):
    servers = {"mcpServers": {"a": {"command": "x"}}}
    own = saved(home / ".claude.json", {"projects": {str(project): servers}})
    shown = protect(config := saved(project / ".mcp.json", servers), code=1)
    assert "a: NOT protected" in shown
    assert f"the server of this name in {own}" in shown
    protect(own)
    assert "a: unchanged" in protect(config)
    protect(config, "--undo", "--yes")
    assert servers_in(config) == servers["mcpServers"]


@pytest.mark.parametrize("place", ["home/.codeium/windsurf/mcp_config.json", "project/.roo/a.json"])
def test_an_unknown_client_is_given_absolute_paths(tmp_path, project, launches, place):
    protect(config := saved(tmp_path / place, {"mcpServers": {"a": {"command": "x"}}}))
    entry = servers_in(config)["a"]
    request = Path(wrapper_of(entry).value_of("--request"))
    assert (entry["command"], request.is_absolute()) == (str(CAPNEG), True)
    assert (f'read: ["{project}/**"]' in request.read_text()) == place.startswith("project")
    assert '"./' not in request.read_text()


def test_a_deleted_draft_is_made_again(config, launches, project):
    protect(config)
    before = files_in(project)
    (project / ".capneg/vscode/notes.map.yaml").unlink()
    protect(config)
    assert files_in(project) == before


@pytest.mark.parametrize(("flags", "code"), [(["--dry-run"], 0), (["--timeout=9"], 2)])
def test_without_consent_nothing_is_started_or_written(config, launches, tmp_path, flags, code):
    before = files_in(tmp_path)
    assert '+ "args": ["mcp", "wrap"' in protect(config, *flags, code=code)
    assert (files_in(tmp_path), launches) == (before, [])


def test_a_dry_run_with_consent_shows_the_drafts(config, launches, tmp_path):
    before = files_in(tmp_path)
    assert 'read: ["./docs/**"]' in protect(config, "--dry-run", "--yes")
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "x", "env": {"A": "hunter2"}},
        {"command": "x", "env": {"A": "${B:-hunter2}"}},
        {"command": "x", "args": ["--api-key", "hunter2", "--token=hunter2", "-e", "A=hunter2"]},
        {"command": "x", "args": ["postgres://me:hunter2@db/a", "--header", "X-A: hunter2"]},
        {"command": "x", "args": ["--config", '{"apiKey": "hunter2"}', "ghp_hunter2"]},
        {"command": "x --password hunter2"},
        {"command": "x", "args": ["postgres://me:a/hunter2@db/a"]},
        {"url": "https://a.example/s/ab-CD_hunter2-part/mcp"},
        {
            "url": "https://a.example/s/hunter2hunter2hunter2/mcp?k=hunter2",
            "headers": {"A": "hunter2"},
        },
    ],
)
def test_secrets_are_not_shown(project, entry):
    shown = protect(saved(project / ".mcp.json", {"mcpServers": {"a": entry}}), "--dry-run")
    assert "***" in shown
    assert "hunter2" not in shown


@pytest.mark.parametrize(
    ("text", "cause"), [("", "is empty"), ("```json\n{}", "fence"), ("[]", "has no MCP servers")]
)
def test_a_file_that_is_no_configuration_is_named_so(project, text, cause):
    assert cause in command("mcp", "protect", saved(project / ".mcp.json", text), code=2).stderr


def test_each_project_of_claude_code_gets_its_own_request(home, project, tmp_path, launches):
    servers = {"mcpServers": {"files": {"command": "x", "args": ["${NOTHING:-.}"]}}}
    projects = {str(project): servers, str(tmp_path / "gone"): servers, "/": {"mcpServers": {}}}
    config = saved(home / ".claude.json", {"tips": 1.10, "projects": projects, **servers})
    assert "skipped" in protect(config)
    data = json.loads(config.read_text())
    own, general = (each["mcpServers"]["files"] for each in (data["projects"][str(project)], data))
    assert own["command"] == general["command"] == str(CAPNEG)
    own, general = (Path(wrapper_of(each).value_of("--request")) for each in (own, general))
    assert f'read: ["{project}/**"]' in own.read_text()
    assert 'read: ["./**"]' in general.read_text()
    assert data["projects"][str(tmp_path / "gone")] == servers


@pytest.mark.parametrize(
    ("place", "keys"),
    [(".cursor/mcp.json", ["mcpServers"]), ("Code/User/settings.json", ["mcp", "servers"])],
)
def test_a_users_editor_names_the_project_that_it_has_open(home, launches, place, keys):
    data = {"files": {"command": "x ${workspaceFolder}"}}
    for key in reversed(keys):
        data = {key: data}
    protect(config := saved(home / place, data))
    entry = servers_in(config)["files"]
    assert entry["env"] == {"CAPNEG_PROJECT": "${workspaceFolder}"}
    assert wrapper_of(entry).command == ["x", "${workspaceFolder}"]
    assert 'read: ["./**"]' in Path(wrapper_of(entry).value_of("--request")).read_text()


@pytest.mark.environment
def test_a_server_that_cannot_be_wrapped_does_not_stop_the_others(project, script):
    left = {
        "missing": {"command": "no-such-program"},
        "dying": {"command": "sh", "args": ["-c", "echo bad $A >&2"], "env": {"A": "hunter2"}},
        "oauth": {"type": "http", "url": "https://a.example", "oauth": {"clientId": "a"}},
        "socket": {"type": "ws", "url": "wss://a.example"},
        "odd": {"command": "x", "args": "y"},
        "null": None,
        "pasted": {"url": "https://a.example", "headers": {"A": "b\nC: d"}},
    }
    config = saved(project / ".mcp.json", {"mcpServers": left | {"good": entry_for(script)}})
    shown = protect(config, code=1)
    assert (shown.count(": NOT protected"), shown.count(": protected")) == (7, 1)
    assert "OAuth" in shown
    assert "bad ***" in shown
    after = servers_in(config)
    assert wrapper_of(after.pop("good"))
    assert after == left


@pytest.mark.environment
@pytest.mark.parametrize(("answer", "code"), [(b"y\n", 0), (b"\n", 1)])
def test_a_terminal_is_asked(project, script, answer, code):
    config = saved(project / ".mcp.json", {"mcpServers": {"a": entry_for(script)}})
    ours, theirs = pty.openpty()
    os.write(ours, answer)
    words = [CAPNEG, "mcp", "protect", config]
    done = subprocess.run(
        words, stdin=theirs, capture_output=True, timeout=4 * PATIENCE, check=False
    )
    os.close(ours)
    os.close(theirs)
    assert done.returncode == code
    assert bool(wrapper_of(servers_in(config)["a"])) == bool(script.received()) == (code == 0)
