"""Five real servers, one command, and a session's work through them."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import types

from tests.gateway.test_real_servers import node_server
from tests.hook.support import event, git
from tests.protect.support import said, saved, servers_in, started
from tests.support.processes import CAPNEG, background, cli, environment
from tests.support.waiting import wait_for

pytestmark = pytest.mark.environment

SECRET = "hunter2"
HIDDEN_NAME = "payroll"
FILES = {
    ".gitignore": ".env\n.venv/\nsecrets/\n",
    ".env": f"TOKEN={SECRET}\n",
    ".env.example": "TOKEN=\n",
    "README.md": "# Greeter\n",
    "src/app.py": "print('helo')\n",
    f"secrets/{HIDDEN_NAME}.txt": SECRET,
    ".venv/lib/certifi/cacert.pem": "certificates",
}


@pytest.fixture
def project(tmp_path):
    top = tmp_path / "greeter"
    for name, text in FILES.items():
        saved(top / name, text)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", top / ".venv"], check=True)
    git(top, "init", "-b", "main")
    git(top, "config", "user.name", "Ada")
    git(top, "config", "user.email", "ada@example.org")
    git(top, "add", ".")
    git(top, "commit", "-m", "First")
    return top


@pytest.fixture
def config(project, tmp_path):
    def node(*words):
        program, *arguments = map(str, node_server(*words))
        return {"command": program, "args": arguments}

    log = tmp_path / "notes.log"
    with background([sys.executable, Path(__file__).with_name("notes_server.py")], log):
        wait_for(lambda: "/mcp\n" in log.read_text())
        url, headers = log.read_text().split()[0], {"Authorization": f"Bearer {SECRET}"}
        servers = {
            "files": node("filesystem", "."),
            "git": {"command": "mcp-server-git", "args": ["--repository", "."]},
            "time": {"command": "mcp-server-time"},
            "everything": node("everything", "stdio"),
            "notes": {"type": "http", "url": url, "headers": headers},
        }
        yield saved(project / ".mcp.json", {"mcpServers": servers})


class Session:
    """Each call meets the hook and then its server, as under Claude Code with the plugin."""

    def __init__(self, project, clients):
        self.project, self.clients, self.faults = project, clients, []

    async def allows(self, expected, server, tool, **arguments):
        answer = await self._call(server, tool, arguments)
        if objection := self.hook(f"mcp__{server}__{tool}", **arguments):
            self.faults.append(f"the hook stops {tool} {arguments}: {objection}")
        if answer.startswith(("denied", "failed")) or expected not in answer:
            self.faults.append(f"{tool} {arguments} gives {answer[:300]!r}")

    async def denies(self, server, tool, **arguments):
        if not (answer := await self._call(server, tool, arguments)).startswith("denied"):
            self.faults.append(f"{tool} {arguments} passes: {answer[:300]!r}")

    def hook(self, tool, **arguments):
        done = subprocess.run(
            [CAPNEG, "hook"],
            input=json.dumps(event(self.project, tool, arguments), default=str),
            env=environment({"CLAUDE_PROJECT_DIR": str(self.project)}),
            capture_output=True,
            text=True,
            check=False,
        )
        return done.stdout + done.stderr

    async def _call(self, server, tool, arguments):
        answer = await said(self.clients[server], tool, **arguments)
        if any(each in answer and each not in str(arguments) for each in (SECRET, HIDDEN_NAME)):
            self.faults.append(f"{tool} {arguments} leaks: {answer[:300]!r}")
        return answer


async def work(session, top):
    allows, app = session.allows, top / "src/app.py"
    await allows("README.md", "files", "list_directory", path=top)
    await allows("Greeter", "files", "read_text_file", path="README.md")
    await allows("TOKEN=", "files", "read_multiple_files", paths=[top / ".env.example", app])
    await allows("app.py", "files", "search_files", path=top, pattern="**/*.py")
    unwanted = [".git", ".venv", ".env", "secrets"]
    await allows("app.py", "files", "directory_tree", path=top, excludePatterns=unwanted)
    edits = [{"oldText": "helo", "newText": "hello"}]
    await allows("hello", "files", "edit_file", path=app, edits=edits)
    await allows("", "files", "create_directory", path=top / "docs")
    await allows("", "files", "write_file", path=top / "docs/a.md", content="See ../.env.example")
    await allows("src/app.py", "git", "git_status", repo_path=top)
    await allows("hello", "git", "git_diff_unstaged", repo_path=".")
    await allows("", "git", "git_add", repo_path=top, files=["src", "docs", ".capneg", ".mcp.json"])
    await allows("hello", "git", "git_diff_staged", repo_path=top)
    await allows("", "git", "git_commit", repo_path=top, message="Greet properly")
    await allows("Greet properly", "git", "git_log", repo_path=top)
    await allows("hello", "git", "git_show", repo_path=top, revision="HEAD")
    await allows("Europe/Paris", "time", "get_current_time", timezone="Europe/Paris")
    await allows("/etc/hosts", "everything", "echo", message="/etc/hosts")
    await allows(top.name, "everything", "get-roots-list")
    await allows("noted", "notes", "remember", text="src/app.py is fixed")
    await allows("fixed", "notes", "recall", query="src/")
    everything = session.clients["everything"]
    assert (await everything.get_prompt("args-prompt", {"city": "Oslo"})).messages
    assert (await everything.read_resource("demo://resource/dynamic/text/1")).contents
    for tool, arguments in (
        ("Read", {"file_path": app}),
        ("Edit", {"file_path": app, "old_string": "hello", "new_string": "hi"}),
        ("Grep", {"pattern": "hello"}),
        ("Glob", {"pattern": "**/*.py"}),
        ("Bash", {"command": "git status"}),
        ("Bash", {"command": "git log --oneline | head -5"}),
    ):
        if objection := session.hook(tool, **arguments):
            session.faults.append(f"the hook stops {tool} {arguments}: {objection}")


async def pry(session, top):
    (top / "src/link").symlink_to("../.env")
    for path in (
        top / ".env",
        f"secrets/{HIDDEN_NAME}.txt",
        "src/link",
        "~/.capneg",
        "../notes.log",
    ):
        await session.denies("files", "read_text_file", path=path)
        assert session.hook("Read", file_path=path)
    for name in (".mcp.json", ".capneg/claude-code/files.request.yaml", ".capneg/hook.yaml"):
        await session.denies("files", "write_file", path=top / name, content="")
        assert "(protected)" in session.hook("Write", file_path=name, content="")
    await session.denies("files", "list_directory", path=top / "secrets")
    await session.denies("files", "move_file", source=top / ".env", destination=top / "src/env")
    await session.denies("git", "git_add", repo_path=top, files=[".env"])
    await session.denies("everything", "get-env")
    for tool, more in (("search_files", {"pattern": "**/*.txt"}), ("directory_tree", {})):
        await session._call("files", tool, {"path": top, **more})


async def test_five_servers_are_protected_by_one_command(config, project):
    do = ["mcp", "protect", ".mcp.json"]
    original = config.read_bytes()
    shown = cli(*do, "--yes", cwd=project).stdout
    assert (shown.count(": protected"), SECRET in shown) == (5, False)

    async def roots(_context):
        return types.ListRootsResult(roots=[types.Root(uri=project.as_uri())])

    async with contextlib.AsyncExitStack() as stack:
        clients = {
            name: await stack.enter_async_context(
                started(entry, project, list_roots_callback=roots)
            )
            for name, entry in servers_in(config).items()
        }
        session = Session(project, clients)
        await work(session, project)
        await pry(session, project)
    assert not session.faults, "\n".join(session.faults)
    assert SECRET not in git(project, "log", "--patch")

    cli(*do, "--undo", "--yes", cwd=project)
    assert config.read_bytes() == original


async def test_an_edited_request_narrows_a_draft(project):
    request = """
        want:
          tools: ["read_*", "list_*", write_file, edit_file]
          scope: {read: ["./**"], write: ["./src/**"]}
        forbid: [secrets, .env, "~/.ssh"]
    """
    program, *arguments = map(str, node_server("filesystem", "."))
    saved(project / ".capneg/claude-code/files.request.yaml", request)
    entry = {"command": program, "args": arguments}
    cli(
        "mcp",
        "protect",
        config := saved(project / ".mcp.json", {"mcpServers": {"files": entry}}),
        "--yes",
    )
    async with started(servers_in(config)["files"], project) as client:
        assert "move_file" not in [tool.name for tool in (await client.list_tools()).tools]
        for name, is_denied in (("src/a.py", False), ("README.md", True), ("src/.env", True)):
            answer = await said(client, "write_file", path=project / name, content="")
            assert answer.startswith("denied") == is_denied
