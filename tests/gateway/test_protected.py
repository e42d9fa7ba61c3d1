"""The gateways keep their own files, and those of clients, from the server's tools."""

import pytest

from capneg_ops.cli import mcp as commands
from tests.gateway.fronts import Talker, connected, denial, parsed, served, wrapped, written
from tests.gateway.scripted_mcp import taking
from tests.hook.support import git

FILESYSTEM = [
    *map(taking, ("list_allowed_directories", "read_multiple_files")),
    *(taking(name, path="string") for name in ("read_file", "create_directory")),
    taking("write_file", path="string", content="string"),
    taking("edit_file", path="string", edits="array"),
    taking("move_file", source="string", destination="string"),
]
GIT = [
    *map(taking, ("git_status", "git_diff_staged", "git_diff_unstaged")),
    taking("git_checkout", repo_path="string", branch_name="string"),
    taking("git_commit", repo_path="string", message="string"),
]
CLIENTS = [".mcp.json", "a/.claude/settings.json", ".cursor/mcp.json", ".vscode/mcp.json"]


@pytest.fixture
def root(tmp_path, script):
    script.set(pages=[FILESYSTEM + GIT])
    (folder := tmp_path.resolve() / "project").mkdir()
    return folder


def asking(folder, *forbidden):
    scope = {"read": [f"{folder}/**"], "write": [f"{folder}/**"]}
    forbid = [f"{folder}/{name}" for name in forbidden]
    return {"want": {"tools": ["*"], "scope": scope}, "forbid": forbid}


async def writing(client, path, content="x"):
    return denial(await client.call("write_file", path=str(path), content=content))


async def moving(client, source, destination):
    return denial(await client.call("move_file", source=str(source), destination=str(destination)))


async def test_wrap_keeps_its_own_files_and_those_of_clients(script, root):
    (own := root / "own").mkdir()
    files = {
        "--request": written(own, asking(root, "secrets")),
        "--policy": own / "policy.yaml",
        "--overlay": written(own, {"ttl": 60}),
        "--paths": written(own, {"tools": {}}),
        "--log": own / "log",
        "--approvals": own / "approvals.json",
    }
    files["--policy"].write_text(
        "rules: [{name: all, match: {}, allow: {tools: ['*'], scope: {read: [/**], write: [/**]}}}]"
    )
    (own / "server.py").touch()
    (root / "link").symlink_to(files["--request"])
    flags = [word for pair in files.items() for word in pair]
    arguments = parsed("wrap", *flags, "--", *script.command, own / "server.py")
    async with Talker().running(commands.wrap, arguments) as client:
        await client.greet()
        for path in (*files.values(), own / "server.py", *(root / n for n in ("link", *CLIENTS))):
            assert await writing(client, path) == "protected", path
        assert await moving(client, own, root / "moved") == "protected"
        (root / "new/.vscode").mkdir(parents=True)
        (root / "new/mcp.json").touch()
        assert await moving(client, root / "new", root / ".cursor") == "protected"
        assert await writing(client, own / "notes.md") is None
        assert denial(await client.call("create_directory", path=f"{own}/Head")) is None
    assert script.called() == ["write_file", "create_directory"]


async def test_serve_keeps_its_credentials_secret(script, root, stack):
    provider, holder = await stack.enrol("tools", "planner")
    creds = root / "tools.creds"
    creds.write_bytes(stack.creds(provider).read_bytes())
    creds.chmod(0o600)
    async with (
        served(stack, "--creds", creds, "--", *script.command, replica_of=provider),
        connected(stack, holder, provider, script.folder, asking(root)) as client,
    ):
        await client.greet()
        assert denial(await client.call("read_file", path=str(creds))) == "not_granted"
        for path in (creds, *(root / name for name in CLIENTS)):
            assert await writing(client, path) == "protected", path
        assert await writing(client, root / "notes.md") is None


async def test_the_settings_of_clients_are_kept_on_another_machine_too(script, root):
    async with wrapped(script, asking("/p", "secrets"), None, "--no-same-machine") as client:
        await client.greet()
        assert await writing(client, "/p/.mcp.json") == "protected"
        assert await writing(client, "/p/notes.md") is None
        assert await writing(client, "/p/src/CLAUDE.md", "@../secrets/key") == "not_granted"
        assert await moving(client, "/p/a/b.md", "/p/a/CLAUDE.md") == "protected"


async def test_an_instruction_file_is_judged_by_what_it_would_hold(script, root):
    (root / "secrets").mkdir()
    (root / "secrets/key").touch()
    (root / "draft.md").write_text("@secrets/key")
    async with wrapped(script, asking(root, "secrets")) as client:
        await client.greet()
        memory = root / "CLAUDE.md"
        assert await writing(client, memory, "Be brief.") is None
        assert await writing(client, memory, "@secrets/key") == "not_granted"
        assert await moving(client, root / "draft.md", memory) == "not_granted"
        assert await writing(client, root / "notes.md", "@secrets/key") == "not_granted"
        assert await writing(client, root / "a/CLAUDE.md", "@../b/notes.md") == "protected"
        assert await writing(client, root / "a/CLAUDE.md", "@notes.md `@/dev/utils`") is None
        memory.write_text("Be brief. @secreXts/key")
        for old, new, code in [
            ("brief", "kind", None),
            ("X", "", "not_granted"),
            ("brief", "$'", "protected"),
            (" Be  brief", "", "protected"),
        ]:
            edits = [{"oldText": old, "newText": new}]
            assert denial(await client.call("edit_file", path=str(memory), edits=edits)) == code


async def test_a_file_that_another_folder_imports_is_judged_too(script, root):
    for name, text in {
        "app/CLAUDE.md": "@../notes.md @../secrets/old",
        "draft.md": "@secrets/key",
    }.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    request = asking(root, "secrets")
    request["want"]["scope"]["read"] = ["/**"]
    async with wrapped(script, request) as client:
        await client.greet()
        assert await writing(client, root / "notes.md") is None
        assert await moving(client, root / "draft.md", root / "notes.md") == "not_granted"
        edits = [{"oldText": "loosely matched", "newText": "@secrets/key"}]
        reply = await client.call("edit_file", path=f"{root}/notes.md", edits=edits)
        assert denial(reply) == "protected"
        assert await moving(client, root / "draft.md", root / ("x" * 300) / "a") == "bad_path"


async def test_a_gateway_keeps_the_files_of_another_and_of_the_hook(script, root, monkeypatch):
    (root / "bound.json").touch()
    monkeypatch.setenv("CAPNEG_BINDING", str(root / "bound.json"))
    others = written(root, asking(root, "secrets"))
    async with wrapped(script, asking(root)) as client:
        await client.greet()
        assert denial(await client.call("read_file", path=f"{root}/key")) is None
        (root / "key").touch()
        monkeypatch.setenv("CAPNEG_SECRET_KEY_FILE", str(root / "key"))
        arguments = parsed("wrap", "--request", others, "--", *script.command)
        async with Talker().running(commands.wrap, arguments) as other:
            await other.greet()
            assert await writing(client, others) == "protected"
            assert denial(await client.call("read_file", path=f"{root}/key")) == "not_granted"
        assert await writing(client, others) is None
        assert await writing(client, root / "bound.json") == "protected"


async def test_a_write_beside_a_repository_is_no_staging(script, repository):
    script.set(pages=[[taking("put", repo="string", file="string")]])
    put = {"repo": {"read": "path", "repository": True}, "file": {"write": "path", "base": "repo"}}
    flags = "--paths", written(script.folder, {"tools": {"put": put}})
    async with wrapped(script, asking(repository), None, *flags) as client:
        await client.greet()
        reply = await client.call("put", repo=str(repository), file=".mcp.json")
        assert denial(reply) == "protected"


async def test_a_tree_that_this_disk_lacks_is_not_taken_for_empty(script):
    script.set(pages=[[taking("grep", dir="string")]])
    flags = "--paths", written(script.folder, {"tools": {"grep": {"dir": {"read": "tree"}}}})
    async with wrapped(script, asking("/in-a-container", "secrets"), None, *flags) as client:
        await client.greet()
        assert denial(await client.call("grep", dir="/in-a-container")) == "not_granted"
        assert denial(await client.call("grep", dir="/in-a-container/src")) is None


async def test_a_forbid_that_names_a_link_holds_where_the_link_leads(script, root):
    (root / "secrets").symlink_to("vault")
    (root / ".env").symlink_to("prod.conf")
    async with wrapped(script, asking(root, "secrets/**", "**/.env")) as client:
        await client.greet()
        assert denial(await client.call("read_file", path=f"{root}/prod.conf")) == "not_granted"
        assert denial(await client.call("read_file", path=f"{root}/vault/key")) == "not_granted"
        assert await writing(client, root / "vault/key") == "not_granted"


def commit(root, name, text="x"):
    (root / name).write_text(text)
    git(root, "add", name)
    git(root, "commit", "-qm", name)


@pytest.fixture
def repository(root):
    git(root, "init", "--template=", "-b", "main")
    git(root, "config", "user.name", "Ada")
    git(root, "config", "user.email", "ada@example.org")
    commit(root, "key")
    commit(root, "app")
    return root


async def test_a_checkout_changes_no_protected_file(script, repository):
    for name in ("notes.md", ".mcp.json"):
        git(repository, "switch", "-qc", f"with{name}", "main")
        commit(repository, name)
    git(repository, "switch", "-q", "main")
    async with wrapped(script, asking(repository)) as client:
        await client.greet()
        for name, code in (("notes.md", None), (".mcp.json", "protected")):
            arguments = {"repo_path": str(repository), "branch_name": f"with{name}"}
            assert denial(await client.call("git_checkout", **arguments)) == code


@pytest.mark.parametrize(("changed", "code"), [("key", "not_granted"), ("app", None)])
async def test_a_commit_applies_no_autostash_of_a_forbidden_file(script, repository, changed, code):
    git(repository, "switch", "-qc", "side")
    commit(repository, "more")
    git(repository, "switch", "-q", "main")
    (repository / changed).write_text("set aside")
    git(repository, "merge", "--autostash", "--no-ff", "--no-commit", "side")
    async with wrapped(script, asking(repository, "key")) as client:
        await client.greet()
        reply = await client.call("git_commit", repo_path=str(repository), message="Merge")
        assert denial(reply) == code
