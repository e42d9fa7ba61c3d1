"""What the drafts let through, and what they stop."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import capneg
from capneg._paths import read_path_map
from capneg._readers import ServerDescription
from capneg_ops.protect import drafts
from tests.gateway.scripted_mcp import taking
from tests.protect.support import entry_for, protect, said, saved, servers_in, started

EVERYTHING = {"agent": "files", "scope": {"read": ["/**"], "write": ["/**"]}}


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


def test_the_usual_secrets_are_forbidden(drafted, project, home):
    allows = capneg.decide(drafted({"command": "x", "args": [".", "~"]})[0], EVERYTHING).allows
    for name in (".env.example", ".env.sample", ".env.template", "src/secrets.py", "keys.py"):
        assert allows(write=f"{project}/{name}"), name
    endings = ("", ".local", ".e2e", ".staging", ".test", ".sandbox", ".example.bak", ".PROD")
    for name in (*(f".env{each}" for each in endings), "a/secrets/b", "tls/a.key", "id_rsa"):
        assert not allows(read=f"{project}/{name}"), name
    assert allows(read=f"{home}/notes")
    for name in (".ssh/config", ".capneg/headers/a", ".claude.json"):
        assert not allows(read=f"{home}/{name}"), name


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


def test_a_path_at_a_service_is_text_and_a_command_is_not_mapped(drafted):
    tools = taking("get", owner="string", path="string"), taking("run", command="string")
    request, paths = drafted({"command": "x"}, *tools, taking("get-env"))
    assert (paths.tools["get"]["path"].text, paths.tools["run"]) == (True, {})
    assert request["want"]["tools"] == ["get", "run"]
    assert "roots" in request["want"]["features"]


@pytest.mark.environment
async def test_a_server_with_no_files_keeps_its_text_and_is_given_no_file(project, script):
    first = [taking("fetch", url="string"), taking("search", query="string", lang="string")]
    script.set(pages=[first])
    protect(config := saved(project / ".mcp.json", {"mcpServers": {"a": entry_for(script)}}))
    late = [taking("late", who="string", command="string"), taking("later", path="string")]
    script.set(pages=[first + late])
    (project / "src").mkdir()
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
        assert "denied" in await said(client, "save", path=clone / "a.txt", label="secrets/key")
        for name in (".env", ".cursor/mcp.json", ".capneg/capneg", ".capneg/new", "../project/a"):
            assert "denied" in await said(client, "save", path=clone / name), name
    assert script.called() == ["save"]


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
