"""The official client, through the real commands, to the reference servers."""

import asyncio
import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters, types

from capneg._paths.search import Listing
from capneg_ops.cli import mcp as commands
from tests.gateway.fronts import Talker, connected, denial, parsed, served, written
from tests.paths.support import ORDINARY_NAMES, plant, random_glob, random_tree, reached
from tests.support.processes import CAPNEG, background, environment
from tests.support.waiting import PATIENCE

PACKAGES = Path(__file__).with_name("servers") / "node_modules/@modelcontextprotocol"
GIT_SERVER = Path(sys.executable).with_name("mcp-server-git")


def node_server(name, *arguments):
    program = PACKAGES / f"server-{name}/dist/index.js"
    if not (program.exists() and shutil.which("node")):
        assert os.environ.get("CI") != "true", f"{program} is not installed"
        pytest.skip(f"server-{name} needs Node, and `./ops/run test` to install it")
    return ["node", program, *arguments]


@pytest.fixture
def root(tmp_path):
    project = tmp_path.resolve() / "project"
    for name, text in {"README": "hello", "src/app.py": "code", "secrets/key": "hush"}.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    (tmp_path / "outside").write_text("hush")
    return project


def least(root, tools):
    scope = {"read": [f"{root}/**"], "write": [f"{root}/src/**"]}
    return {"want": {"tools": tools, "scope": scope}, "forbid": [f"{root}/secrets/**"]}


def official(words, **options):
    command = StdioServerParameters(
        command=str(CAPNEG), args=["mcp", *map(str, words)], env=environment()
    )
    return Client(command, **options)


@pytest.fixture(params=["wrap", "serve"])
def through(request, tmp_path):
    stack = request.getfixturevalue("stack") if request.param == "serve" else None

    @contextlib.asynccontextmanager
    async def client_of(server, asking, **options):
        asked = ["--request", written(tmp_path, asking)]
        if stack is None:
            async with official(["wrap", *asked, "--", *server], **options) as client:
                yield client
            return
        provider, holder = await stack.enrol("tools", "planner")
        log = tmp_path / "serve.log"
        command = [CAPNEG, "mcp", "serve", "--creds", stack.creds(provider), "--", *server]
        with background(command, log) as serving:
            # It starts the server four times first.
            async with asyncio.timeout(4 * PATIENCE):
                while serving.poll() is None and "/mcp\n" not in log.read_text():
                    await asyncio.sleep(0.05)
            words = ["connect", provider, "--creds", stack.creds(holder), *asked]
            async with official(words, **options) as client:
                yield client
        assert (serving.returncode, "Traceback" in log.read_text()) == (0, False)

    return client_of


async def said(client, tool, **arguments):
    result = await client.call_tool(tool, {k: _text(v) for k, v in arguments.items()})
    return result.content[0].text


def _text(value):
    return list(map(str, value)) if isinstance(value, list) else str(value)


async def test_the_filesystem_server(through, root):
    (root / "src/link").symlink_to("../secrets/key")
    (root / "src/out").symlink_to(root.parent)
    asked_for_roots = []

    async def roots(_context):
        asked_for_roots.append(True)
        return types.ListRootsResult(roots=[types.Root(uri=(root / "secrets").as_uri())])

    tools = ["read_*", "write_file", "edit_file", "list_*", "move_file", "directory_tree"]
    server = node_server("filesystem", root.parent)
    async with through(server, least(root, tools), list_roots_callback=roots) as client:
        assert "search_files" not in [tool.name for tool in (await client.list_tools()).tools]
        assert await said(client, "read_text_file", path=root / "README") == "hello"
        assert "README" in await said(client, "list_directory", path=root)
        await said(client, "write_file", path=root / "src/a.py", content="new")
        await said(client, "move_file", source=root / "src/a.py", destination=root / "src/b.py")
        assert "new" in await said(client, "read_multiple_files", paths=[root / "src/b.py"])
        assert "b.py" in await said(client, "directory_tree", path=root / "src")
        for tool, arguments in [
            ("read_text_file", {"path": root / "secrets/key"}),
            ("read_text_file", {"path": f"{root}/src/../secrets/key"}),
            ("read_text_file", {"path": f"{root}/../outside"}),
            ("read_text_file", {"path": root / "src/link"}),
            ("read_text_file", {"path": "project/secrets/key"}),
            ("read_text_file", {"path": "~/anything"}),
            ("read_text_file", {"path": [root / "README"]}),
            ("read_multiple_files", {"paths": [root / "README", root / "secrets/key"]}),
            ("read_multiple_files", {"paths": f'["{root}/secrets/key"]'}),
            ("write_file", {"path": root / "README", "content": "x"}),
            ("write_file", {"path": root / "src/out/new", "content": "x"}),
            ("move_file", {"source": root / "secrets", "destination": root / "src/loot"}),
            ("move_file", {"source": root / "src/link", "destination": root / "src/loot"}),
            ("move_file", {"source": root / "README", "destination": root / "src/loot"}),
            ("move_file", {"source": root / "src/b.py", "destination": root / "secrets/b.py"}),
            ("directory_tree", {"path": root}),
            ("read_media_file", {"path": root / ".git/index"}),
            ("write_file", {"path": root / "src/.git", "content": "gitdir: .."}),
            ("search_files", {"path": root / "src", "pattern": "*"}),
        ]:
            assert (await said(client, tool, **arguments)).startswith("capneg denied"), arguments
        assert (await said(client, "list_allowed_directories")).endswith(str(root.parent))
    assert not asked_for_roots
    assert {path.name for path in (root / "src").iterdir()} == {"app.py", "b.py", "link", "out"}
    assert [(root / name).read_text() for name in ("README", "secrets/key")] == ["hello", "hush"]


async def test_searches_relative_paths_and_odd_names(through, root):
    plant(root, ".env", "secrets/deep/db.json", "src/secrets.md")
    asking = least(root, ["*"])
    asking["forbid"].append("/**/.env")
    async with through(node_server("filesystem", root), asking) as client:
        assert await said(client, "read_text_file", path="README") == "hello"
        assert "app.py" in await said(client, "search_files", path=".", pattern="**/*.py")
        for tool, arguments in [
            ("directory_tree", {"excludePatterns": ["secrets"]}),
            ("directory_tree", {"excludePatterns": ["**/{secrets,node_modules}/**"]}),
            ("search_files", {"pattern": "**/*", "excludePatterns": ["secrets"]}),
        ]:
            answer = await said(client, tool, path=root, **arguments)
            assert ("app.py" in answer, "key" in answer, "db.json" in answer) == (
                True,
                False,
                False,
            )
        for tool, arguments in [
            ("directory_tree", {"excludePatterns": ["secrets/key", "!secrets"]}),
            ("search_files", {"pattern": "**/*.json"}),
            ("search_files", {"pattern": "!x"}),
        ]:
            answer = await said(client, tool, path=".", **arguments)
            assert f"reach '{root}/secrets', which may not be read; add 'secrets/**' to" in answer
        for path in ("secrets/key", "./src/../.env", "../outside", "~", "~/x"):
            assert "does not cover" in await said(client, "read_text_file", path=path)
        for name in ORDINARY_NAMES:
            await said(client, "write_file", path=f"src/{name}", content=name)
            assert await said(client, "read_text_file", path=root / "src" / name) == name
        plant(root, "~$draft.docx")
        assert await said(client, "read_text_file", path="~$draft.docx") == "hush\n"


async def test_a_server_that_is_configured_by_roots(through, root):
    folders = [root]

    async def roots(_context):
        return types.ListRootsResult(roots=[types.Root(uri=each.as_uri()) for each in folders])

    async def has_taken_them(client):
        async with asyncio.timeout(PATIENCE):
            while not (await said(client, "list_allowed_directories")).endswith(str(folders[0])):
                await asyncio.sleep(0.01)

    asking = least(root, ["*"])
    asking["want"]["features"] = ["roots"]
    async with through(node_server("filesystem"), asking, list_roots_callback=roots) as client:
        await has_taken_them(client)
        assert await said(client, "read_text_file", path="README") == "hello"
        for folder, path, expected in [
            (root / "src", "app.py", "code"),
            (root / "secrets", "key", "is forbidden"),
            (root.parent, "outside", "it is outside"),
        ]:
            folders[0] = folder
            await client.send_roots_list_changed()
            await has_taken_them(client)
            assert expected in await said(client, "read_text_file", path=path)


async def test_the_filesystem_server_shows_no_more_than_is_checked(tmp_path):
    def flat(folder, entries):
        for entry in entries:
            yield (path := f"{folder}/{entry['name']}")
            yield from flat(path, entry.get("children", ()))

    program, *words = map(str, node_server("filesystem", tmp_path))
    async with Client(StdioServerParameters(command=program, args=words)) as client:
        tools = {tool.name: tool.input_schema for tool in (await client.list_tools()).tools}
        for seed in range(1000 if os.environ.get("FULL_SWEEP") else 50):
            draw, top = random.Random(seed), tmp_path / str(seed)
            random_tree(draw, top, depth=2)
            for tool in ("search_files", "directory_tree") * 3:
                is_plain, is_tree = draw.random() < 0.3, tool == "directory_tree"
                pattern = None if is_tree else draw.choice(["**", random_glob(draw, is_plain)])
                given = [random_glob(draw, is_plain) for _ in range(draw.randrange(3))]
                answer = await said(client, tool, path=top, pattern=pattern, excludePatterns=given)
                excluded = given if "excludePatterns" in tools[tool]["properties"] else []
                reach = Listing(pattern, excluded, exclusions=None, anywhere=is_tree)
                if is_tree and answer.startswith("["):
                    found = set(flat(top, json.loads(answer)))
                    assert found == reached(reach, top) or not is_plain, (seed, given)
                else:
                    found = {f"{top}{rest}" for rest in f"\n{answer}".split(f"\n{top}")[1:]}
                assert found <= reached(reach, top), (seed, tool, pattern, given)


async def test_the_git_server_takes_a_path_from_its_working_directory(root, monkeypatch):
    subprocess.run(["git", "init", "-q", root / "src"], check=True)
    monkeypatch.chdir(root / "src")
    words = ["wrap", "--request", written(root.parent, least(root, ["*"])), "--", GIT_SERVER]
    async with official(words) as client:
        assert "app.py" in await said(client, "git_status", repo_path=".")
        assert "is forbidden" in await said(client, "git_status", repo_path="../secrets")


async def test_the_git_server(through, root):
    def git(*words):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        run = subprocess.run(["git", *who, *words], cwd=root, check=True, capture_output=True)
        return run.stdout.decode()

    (root / "secrets").rename(root.parent / "aside")
    git("init")
    git("add", "README")
    git("commit", "-m", "first")
    tools = ["git_status", "git_log", "git_show", "git_add", "git_commit"]
    async with through([GIT_SERVER], least(root, tools)) as client:

        async def is_denied(tool, repo_path=root, **arguments):
            answer = await said(client, tool, repo_path=repo_path, **arguments)
            return answer.startswith("capneg denied")

        assert {tool.name for tool in (await client.list_tools()).tools} == set(tools)
        assert "src/" in await said(client, "git_status", repo_path=root)
        assert "first" in await said(client, "git_log", repo_path=root)
        (root.parent / "aside").rename(root / "secrets")
        assert await is_denied("git_status")
        git("init", "--bare", "src/store")
        assert await is_denied("git_status", root / "src/store")
        assert not await is_denied("git_add", files=["src/app.py"])
        for files in (["."], ["secrets/key"], ["src/../secrets"], [":/"], ["s*"], '["secrets"]'):
            assert await is_denied("git_add", files=files), files
        assert git("diff", "--cached", "--name-only") == "src/app.py\n"
        (root / ".gitignore").write_text("/secrets\n")
        assert "src/app.py" in await said(client, "git_status", repo_path=root)
        assert "success" in await said(client, "git_commit", repo_path=root, message="yes")
        git("add", "-f", "secrets")
        assert await is_denied("git_commit", message="no")
        git("commit", "-m", "second")
        shutil.rmtree(root / "secrets")
        for repository in (root, root / ".git", f"{root}/src/$OLDPWD", "."):
            assert await is_denied("git_show", repository, revision="HEAD:secrets/key")


async def test_tools_that_depend_on_the_clients_features(stack, planner, tmp_path):
    server, sampler = node_server("everything", "stdio"), "trigger-sampling-request"
    without = {"want": {"tools": ["trigger-*", "echo"]}}
    granting = {"want": without["want"] | {"features": ["sampling"]}}

    async def can_sample(front):
        async with front as client:
            await client.greet(sampling={})
            if sampler not in await client.tools():
                return False
            call = client.start("tools/call", name=sampler, arguments={"prompt": "?"})
            asked = await client.hear(method="sampling/createMessage")
            answer = {"role": "assistant", "model": "m", "content": {"type": "text", "text": "42"}}
            client.send(id=asked["id"], result=answer)
            reply = await client.hear(id=call)
            return denial(reply) is None and "42" in reply["result"]["content"][0]["text"]

    arguments = parsed("wrap", "--request", written(tmp_path, granting), "--", *server)
    assert await can_sample(Talker().running(commands.wrap, arguments))
    async with served(stack, "--", *server) as (provider, _):
        for asking, expected in ((granting, True), (without, False)):
            front = connected(stack, planner.name, provider, tmp_path, asking)
            assert await can_sample(front) is expected
