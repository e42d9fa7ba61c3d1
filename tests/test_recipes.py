"""Each recipe of the manual, as it is written there, with the official client and real servers."""

import contextlib
import http.server
import json
import re
import sys
import threading
from pathlib import Path

import pytest
import yaml
from mcp import Client, MCPError, StdioServerParameters, types

import capneg
from tests.gateway.test_real_servers import node_server
from tests.hook.support import event, git
from tests.support.processes import CAPNEG, ROOT, cli, environment
from tests.support.stack import running_stack

pytestmark = pytest.mark.environment

PAGE = "docs/policy.md"

MAIL_SERVER = """
import json, sys
from mcp.server import MCPServer

server = MCPServer("mail")

@server.tool()
def send_email(to: list[str], subject: str, body: str, cc: list[str] = [], bcc: list[str] = []):
    with open(sys.argv[1], "a") as outbox:
        print(json.dumps(to + cc + bcc), file=outbox)
    return "sent"

server.run()
"""


def recipe(title):
    section = (ROOT / PAGE).read_text().partition(f"### {title}\n")[2]
    return re.search(r"```yaml\n(.*?)```", section, re.DOTALL)[1]


def wrapping(title, folder, server, replacing=("", ""), **options):
    """The recipe's request and the page's command, with a local `server`."""
    (folder / ".capneg").mkdir(exist_ok=True)
    (folder / ".capneg/request.yaml").write_text(recipe(title).replace(*replacing))
    words = re.search(r"`capneg (mcp wrap .*) -- SERVER`", (ROOT / PAGE).read_text())[1].split()
    home = {"HOME": str(folder.parent), "XDG_STATE_HOME": str(folder.parent / "state")}
    command = StdioServerParameters(
        command=str(CAPNEG),
        args=[*words, "--", *map(str, server)],
        env=environment(home),
        cwd=folder,
    )
    return Client(command, **options)


async def outcome(client, tool, **arguments):
    """capneg's code for a denial, or else the server's text."""
    result = await client.call_tool(tool, arguments)
    return (result.meta or {}).get("capneg/denied") or result.content[0].text


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path.resolve() / "project"


@contextlib.contextmanager
def website():
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.send_header("content-type", "text/plain")
            self.end_headers()
            self.wfile.write(b"a page")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


async def test_fetch_one_host(folder):
    server = [Path(sys.executable).with_name("mcp-server-fetch"), "--allow-private-ips"]
    with website() as (granted, _), website() as (other, asked_of_other):
        host = "https://docs.python.org", f"http://{granted}"
        async with wrapping("Fetch one host", folder, server, host) as client:
            (tool,) = (await client.list_tools()).tools
            assert granted in json.dumps(tool.input_schema) + tool.description
            assert "a page" in await outcome(client, "fetch", url=f"http://{granted}/3/", raw=True)
            for url in (f"http://{other}/", f"http://{granted}@{other}/"):
                assert await outcome(client, "fetch", url=url) == "not_granted"
        drafted = (
            recipe("Fetch one host").replace(*host).replace("[fetch]", '["*"], features: [prompts]')
        )
        whole = recipe("Fetch one host"), drafted
        async with wrapping("Fetch one host", folder, server, whole) as client:
            with pytest.raises(MCPError, match="withheld"):
                await client.get_prompt("fetch", {"url": f"http://{other}/"})
    assert asked_of_other == []


async def test_one_repository(folder):
    ours, other = folder / "api", folder / "web"
    for repository in (ours, other):
        repository.mkdir()
        git(repository, "init", "-b", "main")
        author = ["-c", "user.name=Ada", "-c", "user.email=ada@example.org"]
        git(repository, *author, "commit", "--allow-empty", "-m", f"Start {repository.name}")
    server = [Path(sys.executable).with_name("mcp-server-git")]
    async with wrapping("One repository", folder, server, ("/src/api", str(ours))) as client:
        assert "Start api" in await outcome(client, "git_log", repo_path=str(ours))
        for path in (other, ours / "../web"):
            assert await outcome(client, "git_log", repo_path=str(path)) == "not_granted"
    portable = recipe("One repository").replace("{one_of: [/src/api]}", "{path: read}")
    whole = recipe("One repository"), portable.replace("/src/api", ".")
    async with wrapping("One repository", ours, server, whole) as client:
        assert "Start api" in await outcome(client, "git_log", repo_path=".")
        assert await outcome(client, "git_log", repo_path="../web") == "not_granted"


async def test_mail_within_one_domain(folder):
    server = [sys.executable, "-c", MAIL_SERVER, folder / "outbox"]
    inside, outside = "ada@acme.example", "eve@acme.example.net"
    async with wrapping("Mail within one domain", folder, server) as client:
        (tool,) = (await client.list_tools()).tools
        assert "bcc" not in tool.input_schema["properties"]

        def send(**recipients):
            return outcome(
                client, "send_email", subject="Notes", body="See docs/a.md", **recipients
            )

        assert await send(to=[inside]) == "sent"
        for more in ({"cc": [outside]}, {"bcc": [outside]}, {"to": [f"{outside}, {inside}"]}):
            assert await send(**{"to": [inside]} | more) == "not_granted"
    assert (folder / "outbox").read_text() == f'["{inside}"]\n'


async def test_refunds_of_a_day(tmp_path):
    with running_stack(tmp_path, yaml.safe_load(recipe("At most $500 of refunds a day"))) as stack:
        holder, provider = await stack.enrol("support", "billing")
        async with stack.connect(holder) as support, stack.connect(provider) as billing:
            await billing.advertise({"agent": provider, "tools": ["refund"]})
            guard = await billing.guard()

            async def refund(amount):
                """Each under a new grant, which refills nothing."""
                wish = {"agent": holder, "require": {"tools": ["refund"]}}
                grant = await support.negotiate(provider, wish)
                call = {"amount": amount, "currency": "USD", "order": "A-1"}
                try:
                    await guard.authorize(grant.token, caller=holder, tool="refund", arguments=call)
                except capneg.Denied as denial:
                    return denial.code
                return f"refunded {amount}"

            assert [await refund(each) for each in (201, -5)] == ["not_granted"] * 2
            assert await refund(200) == "needs_confirmation"
            (waiting,) = json.loads(stack.cli("confirmations", "--json").stdout)
            assert waiting["arguments"]["amount"] == 200
            stack.cli("confirm", waiting["id"])
            amounts = 200, 99.9, 100, 100, 0.2, 0.1
            assert [await refund(each) for each in amounts] == [
                *(f"refunded {each}" for each in amounts[:4]),
                "over_budget",
                "refunded 0.1",
            ]
            assert holder in stack.cli("budgets").stdout


async def test_ask_before_a_write(folder):
    server, note = node_server("filesystem", folder), folder / "note"
    answers, questions = ["decline", "accept"], []

    async def answer(_context, params):
        questions.append(params.message)
        return types.ElicitResult(action=answers.pop(0), content={})

    async with wrapping(
        "Ask before a write", folder, server, elicitation_callback=answer
    ) as client:
        await outcome(client, "write_file", path=str(note), content="first")
        assert not note.exists()
        await outcome(client, "write_file", path=str(note), content="second")
        assert await outcome(client, "read_text_file", path=str(note)) == "second"
    assert ["first" in questions[0], "second" in questions[1], len(questions)] == [True, True, 2]
    drafted = re.search(r"tools: .*", recipe("Ask before a write"))[0], 'tools: ["*"]'
    async with wrapping("Ask before a write", folder, server, drafted) as client:
        for tool in (await client.list_tools()).tools:
            assert ("must confirm" in tool.description) != tool.annotations.read_only_hint
        denial = await outcome(client, "write_file", path=str(note), content="third")
    assert (denial, note.read_text()) == ("needs_confirmation", "second")


def test_run_only_the_tests(folder):
    for name in (".capneg/hook.yaml", "tests/test_a.py", ".env"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(recipe("Run only the tests"))

    def hook(command, code):
        call = json.dumps(event(folder, "Bash", {"command": command, "description": "Run it"}))
        env = {"CLAUDE_PROJECT_DIR": str(folder), "HOME": str(folder.parent)}
        return cli("hook", input=call, env=env, cwd=folder, code=code)

    for command in ("npm test", "pytest", "pytest -q tests/test_a.py::test_b"):
        assert hook(command, 0).stdout == ""
    for command in ("npm publish", "npm test && cat .env", "pytest $(cat .env)"):
        assert "npm test" in hook(command, 2).stderr
