"""Each tool and path against a bound manifest."""

import json
import os
import sys

import pytest

from tests.hook.support import KEY, TOOLS, binding, event, narrow, wide

pytestmark = pytest.mark.usefixtures("verified_once")


def test_ordinary_work_passes(hook, project):
    flags = narrow(project, [*TOOLS, "web_fetch", "web_search", "mcp__db__query"])
    for tool, arguments in [
        ("Read", {"file_path": f"{project}/README.md"}),
        ("Read", {"file_path": "docs/../src/app.py"}),
        ("Write", {"file_path": f"{project}/src/new/café [id].py", "content": "\ud800"}),
        ("Edit", {"file_path": f"{project}/src/app.py"}),
        ("MultiEdit", {"file_path": f"{project}/src/app.py"}),
        ("NotebookEdit", {"notebook_path": f"{project}/src/a.ipynb"}),
        ("Grep", {"pattern": "x", "path": "src"}),
        ("Grep", {"pattern": "x", "path": "README.md"}),
        ("Glob", {"pattern": "**/*.{py,md}", "path": f"{project}/src"}),
        ("Glob", {"pattern": f"{project}/src/**/*.py"}),
        ("WebFetch", {"url": "https://example.org/"}),
        ("WebSearch", {"query": "x"}),
        ("mcp__db__query", {}),
        ("Skill", {"skill": "review"}),
        ("TodoWrite", {"todos": []}),
    ]:
        assert hook(flags, tool, arguments) == "", (tool, arguments)


def test_nothing_beyond_the_grant_passes(hook, project):
    flags = narrow(project, [*TOOLS, "web_fetch", "mcp__db__query", "bash:npm"])
    (project / "src/link").symlink_to(project / "secrets")
    (project / "src/dangling").symlink_to(project / "docs/new.md")
    for tool, arguments, code in [
        ("Read", {"file_path": "secrets/key"}, "not_granted"),
        ("Read", {"file_path": "SECRETS/key"}, "not_granted"),
        ("Read", {"file_path": "src/../secrets/key"}, "not_granted"),
        ("Read", {"file_path": "src/link/key"}, "not_granted"),
        ("Read", {"file_path": "../narrow.json"}, "not_granted"),
        ("Read", {"file_path": "~/notes"}, "bad_path"),
        ("Read", {"file_path": " secrets/key"}, "bad_path"),
        ("Read", {"file_path": "\ufeffsecrets/key"}, "bad_path"),
        ("Read", {"file_path": "src/a\0"}, "bad_path"),
        ("Read", {"file_path": ["README.md"]}, "invalid_input"),
        ("Read", {"path": "README.md"}, "invalid_input"),
        ("Write", {"file_path": "README.md"}, "not_granted"),
        ("Write", {"file_path": "src/dangling"}, "not_granted"),
        ("Write", {"file_path": "src/link/../x"}, "not_granted"),
        ("NotebookEdit", {"notebook_path": "a.ipynb", "file_path": "src/a"}, "not_granted"),
        ("Grep", {"pattern": "x"}, "not_granted"),
        ("Grep", {"pattern": "x", "path": "src"}, "not_granted"),
        ("Grep", {"pattern": "x", "path": ["docs"]}, "invalid_input"),
        ("Glob", {"pattern": "*"}, "not_granted"),
        ("Glob", {"pattern": f"{project}/sec*/*", "path": "docs"}, "not_granted"),
        ("Glob", {"pattern": "../secrets/*", "path": "docs"}, "bad_path"),
        ("Glob", {"pattern": ".{.,}/secrets/*", "path": "docs"}, "bad_path"),
        ("Glob", {"pattern": f"{{a,{project}/secrets}}/*", "path": "docs"}, "bad_path"),
        ("Glob", {"pattern": "~/*", "path": "docs"}, "bad_path"),
        ("WebFetch", {"url": f"file://{project}/secrets/key"}, "not_granted"),
        ("WebSearch", {"query": "x"}, "not_granted"),
        ("mcp__db__drop", {}, "not_granted"),
        ("mcp__db__query:x", {}, "not_granted"),
        ("Bash", {"command": "npm test"}, "bad_command"),
        ("Monitor", {"command": "git status"}, "not_granted"),
        ("PowerShell", {"command": "git status"}, "not_granted"),
        ("Skill", {"skill": "deploy"}, "not_granted"),
        ("Agent", {"prompt": "x"}, "not_granted"),
        ("AToolOfTomorrow", {}, "not_granted"),
    ]:
        assert f"({code})" in hook(flags, tool, arguments), (tool, arguments)


def test_a_relative_path_needs_a_base(hook, project):
    for cwd in (None, "project"):
        assert "relative" in hook(narrow(project), "Read", {"file_path": "README.md"}, cwd=cwd)


def test_an_edit_needs_read_as_well(hook, project, tmp_path):
    flags = binding(tmp_path / "blind.json", write=[f"{project}/**"])
    assert hook(flags, "Write", {"file_path": "README.md"}) == ""
    assert "cover read" in hook(flags, "Edit", {"file_path": "README.md"})


def test_a_tree_passes_until_something_forbidden_lies_in_it(hook, project):
    flags = wide(project, forbid=["/**/.env"])
    assert hook(flags, "Grep", {"pattern": "x"}) == ""
    (project / "src/.env").touch()
    assert "as a whole" in hook(flags, "Grep", {"pattern": "x"})


def test_no_grant_opens_what_binds_the_agent(hook, project, home, tmp_path, monkeypatch):
    key, subagents = project / "hook{1,2}.key", project / "subagents"
    key.write_text(f"{KEY}\r\n")
    flags = binding(project / "bound.json", read=["/**"], write=["/**"])
    flags += ["--secret-key-file", key, "--subagents", subagents]
    monkeypatch.setenv("PATH", f"{project}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("CLAUDE_PLUGIN_ROOT", str(tmp_path / "plugin"))
    (project / "src/store").symlink_to(project / ".git")
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").symlink_to(project / "dotfiles.json")
    (project / "bare/objects").mkdir(parents=True)
    (project / "bare/HEAD").touch()
    for path in [
        *("bound.json", "BOUND.json", key, "subagents/Explore.json", "../plugin/hooks/hooks.json"),
        *(".git/config", ".GIT/hooks/pre-commit", "src/nested/.git", "src/nested/.git/config"),
        *("src/store/config", "bare/config", "src/HEAD", home / ".gitconfig", home / ".zshenv"),
        *(".claude/settings.local.json", "src/.Claude/agents/a.md", ".mcp.json", "dotfiles.json"),
        *("bin/capneg", f"{sys.path[-1]}/sitecustomize.py"),
    ]:
        assert "(protected)" in hook(flags, "Write", {"file_path": str(path)}), path
    for path in (key, f"/proc/{os.getpid()}/environ"):
        assert "(not_granted)" in hook(flags, "Read", {"file_path": str(path)})
    assert "as a whole" in hook(flags, "Grep", {"pattern": "x"})
    for path in (".gitignore", ".github/ci.yaml", "src/Head/index.ts"):
        assert hook(flags, "Write", {"file_path": path}) == ""


def test_bad_input_blocks(hook, project):
    flags = narrow(project)
    good = json.dumps(event(project, "Read", {"file_path": "README.md"}))
    assert hook(flags, text=good) == ""
    for text in [
        *("", "[]", good[:-1], good + good, "[" * 100_000),
        good.replace("PreToolUse", "PostToolUse"),
        good.replace('"Read"', "7"),
        good.replace('{"file_path": "README.md"}', '"README.md"'),
        good.replace('{"file_path"', '{"file_path": "secrets/key", "file_path"'),
    ]:
        assert "(invalid_input)" in hook(flags, text=text), text[:200]


def test_a_denial_says_what_to_change(hook, project):
    flags = narrow(project)
    reason = hook(flags, "Glob", {"pattern": "src/lib/**/*.py"})
    assert "give 'src/lib' as `path` and '**/*.py' as `pattern`" in reason
    assert hook(flags, "Glob", {"pattern": "**/*.py", "path": "src/lib"}) == ""
    assert "because of its name" in hook(flags, "Write", {"file_path": "src/head"})
