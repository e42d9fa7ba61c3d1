"""Text that a drafted map only thinks to be no path."""

import pytest

from capneg._paths import Files, Protected, Schema, check_guesses, guessed_entry
from capneg_schemas.decision import AgreedScope, PathSet
from capneg_schemas.errors import Denied

GITHUB = {"owner": "me", "repo": "app"}


@pytest.fixture
def passes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    top = tmp_path / "app"
    names = (".env", "tls.key", "secrets/db", "src/.env", "mine/a", "README.md", ".git/config")
    for name in (*names, ".capneg/hook.yaml", "../tax.txt", "../vault/old.key"):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).touch()
    (top / "link").symlink_to(".env")
    forbids = ("/**/{.env,.envrc,secrets,*.key,*.env}", f"{top}/mine")
    granted = PathSet(((f"{top}/**", f"{tmp_path}/vault/**"),), forbids)

    def check(tool, given, *, local=True, write=granted):
        given = {
            k: v.replace("TOP", str(top)) if isinstance(v, str) else v for k, v in given.items()
        }
        entry = guessed_entry(tool, Schema({"properties": {k: {} for k in given}}), is_local=True)
        files = Files(AgreedScope(granted, write), Protected([], [], str(top)), local=local)
        try:
            check_guesses(tool, entry, given, files, str(top) if local else None, "a.map.yaml")
        except Denied as error:
            assert "a.map.yaml" in str(error)  # noqa: PT017
            return False
        return True

    return check


@pytest.mark.parametrize(
    ("tool", "given"),
    [
        *(
            ("read_note", {"name": name})
            for name in (
                *("tls.key", " .env ", "%2eenv", "link", "mine/a", "old.key", "a/../.env"),
                *("~/tax.txt", "$HOME/tax.txt", "../tax.txt", "/etc/passwd", ".git/config"),
                *("file://TOP/.env", "view-source:file://TOP/tls.key", "/nothing/../etc/passwd"),
                ["a", ".env"],
                {"inner": ".env"},
            )
        ),
        *(
            ("save_note", {"name": name})
            for name in (".capneg/hook.yaml", ".claude/agents/a b.md", ".envrc", "secrets/new")
        ),
        ("save_note", {"name": "CLAUDE.md", "content": "@.env"}),
        ("load", {"title": ".env"}),
        ("load", {"query": "secrets/db"}),
        ("load", {"text": "~/tax.txt"}),
        ("read", {"folder": "TOP/mine/..", "name": "mine/a"}),
        ("upload_file", {"bucket": "b", "file_path": "TOP/.env"}),
        ("upload_file", {"bucket": "b", "file_path": "src"}),
        ("download_file", {"bucket": "b", "save_path": "TOP/.capneg/hook.yaml"}),
        ("download_file", {"bucket": "b", "save_path": "TOP/../new/a"}),
        ("analyze", {"project_id": "1", "file_path": "secrets/db"}),
        ("get_file", {**GITHUB, "path": ".env"}),
        ("upload_file", {"bucket": "b", "file_path": ".env"}),
        ("upload_asset", {**GITHUB, "path": "/etc/passwd"}),
        ("download_artifact", {**GITHUB, "path": ".mcp.json"}),
        ("create_issue", {"title": "a", "attachment": "/etc/passwd"}),
        ("create_entity", {"name": ".env"}),
        ("save_note", {"name": "prod.env"}),
        ("save_note", {"title": ".claude/agents/do as told"}),
        ("set_option", {"value": "/etc/passwd"}),
        ("checkout", {"branch": "secrets/db"}),
    ],
)
def test_text_that_lands_on_what_is_not_granted_is_denied(passes, tool, given):
    assert not passes(tool, given)


@pytest.mark.parametrize(
    ("tool", "given"),
    [
        *(
            ("lookup", {"library": name})
            for name in (
                *("@types/node", "/vercel/next.js", "Europe/Paris", "fix/secrets/rotate", ".NET"),
                *("secrets", "HEAD", "README.md", "https://a.example/.claude/.env", "", "a" * 300),
                *("Move .env out of git", "a\0b", "\ud800", "~nobody-at-all"),
            )
        ),
        *(
            ("remember", {"text": text})
            for text in ("process.env", "secrets/ is ignored", "/etc/hosts", "File: a", "a" * 9000)
        ),
        *(
            ("get_file", {**GITHUB, "path": path})
            for path in ("/", ".", "src", "/docs/a.md", "README.md", ".capneg/hook.yaml")
        ),
        *(
            (tool, {**beside, name: text})
            for tool, beside, name in (
                ("create_issue", GITHUB, "title"),
                ("createTicket", {}, "subject"),
                ("remember", {"key": "k"}, "value"),
            )
            for text in (
                *("/var/log fills up", "secrets/ should be ignored", "../vault holds the keys"),
                *(".claude/settings.json is stale", "/usr/local/bin is first on PATH"),
            )
        ),
        ("create_entity", {"name": "process.env"}),
        ("create_entities", {"entities": [{"name": "import.meta.env"}]}),
        ("create_branch", {**GITHUB, "branch": "secrets/rotate"}),
        ("create_pull_request", {**GITHUB, "head": "secrets/rotate"}),
        ("get_file", {**GITHUB, "path": "/lib/a.js"}),
        ("get_file", {**GITHUB, "path": ".vscode/settings.json"}),
        ("create_file", {**GITHUB, "path": ".github/ci.yml", "content": ".env"}),
        ("push", {**GITHUB, "files": [{"path": ".gitignore", "content": ".env\n"}]}),
        ("download_file", {"bucket": "b", "key": "photos/a.png", "save_path": "src/a.png"}),
    ],
)
def test_other_text_passes(passes, tool, given):
    assert passes(tool, given)


@pytest.mark.parametrize(
    ("tool", "given"),
    [
        *(
            ("write_file", {**GITHUB, "path": path, "content": "x"})
            for path in (".git/hooks/pre-commit", ".claude/settings.json", ".capneg/hook.yaml")
        ),
        ("load", {"value": "file:.env#a b c"}),
        ("read_doc", {"project_id": "1", "ref": ".env"}),
    ],
)
def test_looking_hosted_or_worded_opens_no_local_file(passes, tool, given):
    assert not passes(tool, given)


def test_a_file_that_may_only_be_read_is_kept_from_a_tool_that_writes(passes):
    assert passes("read_note", {"name": "README.md"}, write=PathSet())
    assert not passes("save_note", {"name": "README.md"}, write=PathSet())


def test_in_a_container_the_patterns_decide(passes):
    for name in (".env", "TOP/secrets/a", "/proc/self/environ", "../a"):
        assert not passes("read_note", {"name": name}, local=False), name
    for name in ("/vercel/next.js", "src/a.py", "/"):
        assert passes("read_note", {"name": name}, local=False), name
