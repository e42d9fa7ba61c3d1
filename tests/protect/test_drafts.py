"""What the drafts let through, and what they stop."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import capneg
from capneg._hook import Settings, check_call, read_call
from capneg._paths import read_path_map
from capneg._readers import ServerDescription
from capneg_ops.protect import drafts
from capneg_schemas.errors import Denied
from tests.gateway.scripted_mcp import taking
from tests.hook.support import event, git
from tests.protect.support import entry_for, protect, said, saved, servers_in, started

EVERYTHING = {"agent": "files", "scope": {"read": ["/**"], "write": ["/**"]}}
REQUEST = ".capneg/claude-code/a.request.yaml"


@pytest.fixture
def listing(monkeypatch):
    """The tools of every server."""
    tools = [taking("read", path="string")]
    monkeypatch.setattr(drafts, "survey", lambda *_: (ServerDescription(None, tools), True))
    return tools


@pytest.fixture
def drafted(project, monkeypatch):
    """The request and the map for a server that lists those tools."""

    def drafting(entry, *tools, is_local=True):
        found = ServerDescription(None, [*tools] or [taking("read", path="string")])
        monkeypatch.setattr(drafts, "survey", lambda *_: (found, is_local))
        protect(saved(project / ".mcp.json", {"mcpServers": {"a": entry}}))
        folder = project / ".capneg/claude-code"
        return capneg.load(folder / "a.request.yaml"), read_path_map(folder / "a.map.yaml")

    return drafting


def test_the_examples_in_the_drafts_are_valid(drafted, project):
    drafted({"command": "x", "args": ["."]})
    for path in (project / REQUEST, project / ".capneg/hook.yaml"):
        start, _, example = path.read_text().partition("# arguments:")
        path.write_text(start + "arguments:" + example.replace("\n# ", "\n"))
        request = capneg.load(path)
        assert request.keys() >= {"arguments", "budgets", "confirm"}
        capneg.decide(request, EVERYTHING)


def test_the_usual_secrets_are_forbidden(drafted, project, home):
    allows = capneg.decide(drafted({"command": "x", "args": [".", "~"]})[0], EVERYTHING).allows
    for name in (".env.example", ".env.sample", ".env.template", "src/secrets.py", "keys.py"):
        assert allows(write=f"{project}/{name}"), name
    endings = ("", ".local", ".e2e", ".staging", ".test", ".sandbox", ".example.bak", ".PROD")
    for name in (*(f".env{each}" for each in endings), "a/secrets/b", "tls/a.key", "id_rsa"):
        assert not allows(read=f"{project}/{name}"), name
    assert allows(read=f"{home}/notes")
    for name in (".envrc", "prod.env", ".npmrc", ".dev.vars", "a.tfstate", "a/secrets.toml"):
        assert not allows(read=f"{project}/{name}"), name
    for name in (".ssh/config", ".capneg/headers/a", ".bashrc", ".config/a/b", "Library/a"):
        assert not allows(read=f"{home}/{name}"), name
    hook = allowed(project / ".capneg/hook.yaml")
    assert hook(read=f"{home}/notes/a")
    assert not hook(write=f"{home}/.config/autostart/a")


def allowed(request):
    return capneg.decide(capneg.load(request), EVERYTHING).allows


@pytest.mark.parametrize("name", ["secrets/app", "my.key", "home/.config/nvim"])
def test_a_project_is_not_forbidden_for_where_it_lies(tmp_path, listing, name):
    top = tmp_path / name
    protect(saved(top / ".mcp.json", {"mcpServers": {"a": {"command": "x", "args": [".", "~"]}}}))
    for allows in map(allowed, (top / ".capneg/hook.yaml", top / REQUEST)):
        assert allows(read=f"{top}/a.py")
        for path in (top / "secrets/a", top / "a.key", tmp_path / "home/.bashrc"):
            assert not allows(read=str(path))


def test_a_tracked_file_is_forbidden_like_its_namesakes_and_is_named(project, listing):
    tracked = {
        ".env.staging": "PORT=80",
        ".envrc": "use nix",
        ".npmrc": "save-exact=true",
        "certs/ca.pem": "-----BEGIN CERTIFICATE-----",
        "secrets.yaml": "host: {{ host }}",
    }
    for name, text in tracked.items():
        saved(project / name, text)
    git(project, "init")
    git(project, "add", ".")
    servers = {"a": {"command": "x", "args": [".."]}}
    shown = protect(saved(project / ".mcp.json", {"mcpServers": servers}))
    assert f"though git tracks them: {', '.join(tracked)}." in shown
    for allows in map(allowed, (project / ".capneg/hook.yaml", project / REQUEST)):
        assert allows(write=f"{project}/a.py")
        for top in (project, project / "vendor/sub", project.parent / "other"):
            for path in (f"{top}/{name}" for name in tracked):
                assert (allows(read=path), allows(write=path)) == (False, False), path


@pytest.mark.parametrize("edited", [None, "forbid: [a]\n", "forbid:\n# mine\n- a\n", ""])
def test_every_request_forbids_a_file_of_variables(project, listing, edited):
    entry = {"command": "x", "args": ["--env-file=conf/one"]}
    protect(saved(project / ".mcp.json", {"mcpServers": {"a": entry}}))
    assert not allowed(project / REQUEST)(write=f"{project}/conf/one")
    if edited is not None:
        saved(project / REQUEST, f"agent: me\nwant: {{scope: {{write: ./**}}}}\n{edited}")
    saved(project / "conf/two", "A=b")
    entry = {"command": "x", "envFile": "${workspaceFolder}/conf/two"}
    protect(saved(project / ".vscode/mcp.json", {"servers": {"b": entry}}))
    for name in (REQUEST, ".capneg/vscode/b.request.yaml", ".capneg/hook.yaml"):
        allows = allowed(project / name)
        assert allows(write=f"{project}/conf/three")
        assert not any(allows(write=f"{project}/conf/{each}") for each in ("one", "two"))


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "x", "args": ["--api-key", "hunter2"]},
        {"command": "x", "env": {"TOKEN": "${TOKEN:-hunter2}"}},
        {"command": "x", "env": {"TOKEN": "hunter2"}, "disabled": True},
        {"url": "https://a.example/mcp?api_key=hunter2"},
    ],
)
def test_a_configuration_that_keeps_a_secret_is_forbidden(project, listing, entry):
    protect(saved(project / ".mcp.json", {"mcpServers": {"a": {"command": "x"}, "b": entry}}))
    for name in (REQUEST, ".capneg/hook.yaml"):
        assert not allowed(project / name)(read=f"{project}/.mcp.json")


def test_a_later_servers_folder_reaches_the_hook_or_is_named(project, home, listing, monkeypatch):
    def add(name):
        (home / name).mkdir()
        servers = servers_in(config) | {name: {"command": "x", "args": [f"~/{name}"]}}
        return protect(saved(config, {"mcpServers": servers}))

    hook = project / ".capneg/hook.yaml"
    config = saved(project / ".mcp.json", {"mcpServers": {"a": {"command": "x"}}})
    assert f"drafted {hook}" in protect(config)
    add("notes")
    assert allowed(hook)(read=f"{home}/notes/a")
    saved(hook, hook.read_text().replace('skills: ["*"]', "skills: []"))
    assert 'hook.yaml needs "~/vault/**" in scope.read' in add("vault")
    call = event(project, "mcp__vault__read", {"path": f"{home}/vault/a"})
    settings = Settings(request=str(hook), project=str(project))
    with pytest.raises(Denied, match=rf"hook.yaml: the user can add '{home}/vault/\*\*' to scope"):
        check_call(read_call(json.dumps(call, default=str)), settings)


def test_the_hook_starts_a_guessed_path_where_the_gateway_does(project, listing):
    entry = {"command": "x", "args": ["--mount-path", "/"]}
    protect(saved(project / ".mcp.json", {"mcpServers": {"a": entry}}))
    call = json.dumps(event(project, "mcp__a__read", {"path": "README.md"}), default=str)
    settings = Settings(request=str(project / ".capneg/hook.yaml"), project=str(project))
    assert check_call(read_call(call), settings) is None


def test_a_users_server_keeps_its_own_folder(home, listing):
    (home / "vault").mkdir()
    servers = {"a": {"command": "x", "args": [str(home / "vault")]}}
    assert 'hook.yaml needs "~/vault/**"' in protect(
        saved(home / ".claude.json", {"mcpServers": servers})
    )
    (request,) = home.glob(".capneg/*/a.request.yaml")
    assert "roots" not in capneg.load(request)["want"]["features"]


def test_a_tool_that_picks_its_own_files_is_named(project, listing):
    listing.append(taking("grep", pattern="string"))
    shown = protect(saved(project / ".mcp.json", {"mcpServers": {"a": {"command": "x"}}}))
    assert "pick files themselves: grep\n" in shown


@pytest.mark.parametrize(
    ("entry", "scope"),
    [
        ({"command": "x"}, ["project/**"]),
        (
            {"command": "x", "args": ["--root=docs", "~/notes"]},
            ["project/docs/**", "home/notes/**"],
        ),
        ({"command": "uv", "args": ["--directory", "docs", "run", "x"]}, ["project/**"]),
        ({"command": "x", "env": {"VAULT_PATH": "../home/notes"}}, ["home/notes/**"]),
        ({"command": "x", "args": ["docs", "--mount-path", "/"]}, ["project/**"]),
        ({"command": "x", "args": ["--cache-dir", "~/notes"]}, ["project/**"]),
        ({"command": "x", "env": {"PYENV_ROOT": "~/notes", "NVM_DIR": "docs"}}, ["project/**"]),
    ],
)
def test_the_scope_is_the_servers_own_folders_or_else_the_project(
    drafted, project, home, tmp_path, entry, scope
):
    (project / "docs").mkdir()
    (home / "notes").mkdir()
    assert drafted(entry)[0]["want"]["scope"]["write"] == [f"{tmp_path}/{each}" for each in scope]


def test_a_folder_beside_the_project_stays_relative(drafted, project, tmp_path):
    (tmp_path / "lib").mkdir()
    request, _ = drafted({"command": "x", "args": ["../lib"]})
    assert 'read: ["../lib/**"]' in (project / ".capneg/claude-code/a.request.yaml").read_text()
    assert "roots" not in request["want"]["features"]


@pytest.mark.environment
def test_a_configuration_in_an_unusual_place_is_forbidden(project, script):
    protect(saved(project / "servers.json", {"mcpServers": {"a": entry_for(script, ".")}}))
    assert (
        f"{project}/servers.json"
        in capneg.load(project / ".capneg/servers/a.request.yaml")["forbid"]
    )


def test_a_containers_scope_is_where_it_sees_its_folders(drafted):
    words = ["run", "-v", "/a:/data:ro", "--mount", "type=bind,src=/b,dst=/work", "r.example/x:1"]
    request, _ = drafted({"command": "docker", "args": words}, is_local=False)
    assert request["want"]["scope"]["read"] == ["/data/**", "/work/**"]


def test_a_path_at_a_service_is_not_rewritten_and_a_command_is_not_mapped(drafted):
    tools = taking("get", owner="string", path="string"), taking("run", command="string")
    request, paths = drafted({"command": "x"}, *tools, taking("get-env"))
    assert (paths.tools["get"]["path"].guess, paths.tools["run"]) == ("maybe-path", {})
    assert request["want"]["tools"] == ["get", "run"]
    assert "roots" in request["want"]["features"]


@pytest.mark.environment
async def test_a_server_with_no_files_keeps_its_text_and_is_given_no_file(project, script):
    first = [taking("fetch", url="string"), taking("search", query="string", lang="string")]
    script.set(pages=[first])
    protect(config := saved(project / ".mcp.json", {"mcpServers": {"a": entry_for(script)}}))
    late = [taking("late", who="string", command="string"), taking("later", path="string")]
    script.set(pages=[first + late])
    saved(project / "src/secrets/key", "")
    async with started(servers_in(config)["a"], project / "src") as client:
        assert await said(client, "fetch", url="https://a.example/secrets/../b") == ""
        assert await said(client, "search", query="/etc/passwd ../.env", lang="en/GB") == ""
        assert await said(client, "late", who="Ada Lovelace") == ""
        assert (await said(client, "later", path="a")).startswith("denied")
        for url in (f"file://{project}/.env", " FILE:/a", "/etc/passwd", "../a", "secrets/key"):
            assert (await said(client, "fetch", url=url)).startswith("denied"), url
        assert (await said(client, "late", command="cat .env")).startswith("denied")
    assert script.called() == ["fetch", "search", "late"]


@pytest.mark.environment
async def test_a_teammates_editor_with_a_bare_path_starts_it(project, script, tmp_path):
    script.set(pages=[[taking("save", path="string", content="string", label="string")]])
    entry = entry_for(script, "${workspaceFolder}")
    protect(saved(project / ".cursor/mcp.json", {"mcpServers": {"a": entry}}))
    clone = shutil.move(project, tmp_path / "their [clone]")
    entry = servers_in(clone / ".cursor/mcp.json")["a"]
    async with started(entry, "/", {"workspaceFolder": clone}, path="/usr/bin:/bin") as client:
        assert await said(client, "save", path=clone / "a.txt", content="/a", label="b c") == ""
        assert "a.map.yaml" in await said(client, "save", path=clone / "a.txt", label=".env")
        for name in (".env", ".cursor/mcp.json", ".capneg/capneg", ".capneg/new", "../project/a"):
            assert "denied" in await said(client, "save", path=clone / name), name
    assert script.called() == ["save"]


@pytest.mark.environment
@pytest.mark.parametrize("is_rotated", [False, True])
async def test_a_server_gets_its_latest_secret_and_a_relative_path(project, script, is_rotated):
    script.set(pages=[[taking("summarize", file="string")]])
    program = entry_for(script)["command"]
    wanted = saved(project / "wanted", "hunter2")
    words = ["-c", '[ "$TOKEN" = "$(cat wanted)" ] && exec "$0"', program]
    entry = {"command": "sh", "args": words, "env": {"TOKEN": "hunter2"}}
    protect(config := saved(project / ".mcp.json", {"mcpServers": {"a": entry}}))
    assert "hunter2" not in config.read_text()
    entry = servers_in(config)["a"]
    if is_rotated:
        entry["env"]["TOKEN"] = saved(wanted, "rotated").read_text()
    async with started(entry, project) as client:
        assert await said(client, "summarize", file=saved(project / "README.md", "").name) == ""


@pytest.mark.environment
def test_a_server_that_asks_for_a_sign_in_is_not_called_protected(project):
    class Unauthorized(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), Unauthorized) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        servers = {"a": {"type": "http", "url": f"http://127.0.0.1:{site.server_port}/mcp"}}
        config = saved(project / ".mcp.json", {"mcpServers": servers})
        shown = protect(config, code=1)
        site.shutdown()
    assert "a: NOT protected\n  it answers HTTP 401" in shown
    assert "OAuth" in shown
    assert servers_in(config) == servers
    assert not (project / ".capneg").exists()
