"""Each tool and path against a bound manifest."""

import json
import os
import sys

import pytest

from capneg_schemas.scopes import escape
from tests.hook.support import KEY, TOOLS, binding, event, narrow, wide
from tests.paths.support import ORDINARY_NAMES, plant

pytestmark = pytest.mark.usefixtures("verified_once")


def test_ordinary_work_passes(hook, project):
    flags = narrow(project, [*TOOLS, "web_fetch", "web_search"])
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
        ("TaskOutput", {"task_id": "a1"}),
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
        ("Read", {"file_path": "~/notes"}, "not_granted"),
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
        ("Grep", {"pattern": "x", "path": "src/link"}, "not_granted"),
        ("Grep", {"pattern": "x", "path": ["docs"]}, "invalid_input"),
        ("Glob", {"pattern": "*"}, "not_granted"),
        ("Glob", {"pattern": f"{project}/sec*/*", "path": "docs"}, "not_granted"),
        ("Glob", {"pattern": "../secrets/*", "path": "docs"}, "bad_path"),
        ("Glob", {"pattern": "link/*", "path": "src"}, "not_granted"),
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
    assert "src/.env'" in hook(flags, "Grep", {"pattern": "x"})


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
    assert f"would reach '{key}'" in hook(flags, "Grep", {"pattern": "x"})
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
    assert "end `glob` with '!secrets'" in hook(flags, "Grep", {"pattern": "x"})
    assert hook(flags, "Grep", {"pattern": "x", "glob": "!secrets"}) == ""
    assert "because of its name" in hook(flags, "Write", {"file_path": "src/head"})


def test_a_file_named_head_is_ordinary_unless_it_could_make_a_repository(hook, project):
    flags = narrow(project)

    def write(name, content="<title>\n"):
        return hook(flags, "Write", {"file_path": f"src/{name}", "content": content})

    assert write("HEAD") == write("head") == ""
    for content in ("ref: refs/heads/main\n", "ref:\nrefs/x", "aB" * 20):
        assert "(protected)" in write("HEAD", content)
    (project / "src/HEAD").write_text("rXf: refs/heads/main")
    edit = {"file_path": "src/HEAD", "old_string": "X"}
    assert hook(flags, "Edit", edit | {"new_string": "o"}) == ""
    assert "(protected)" in hook(flags, "Edit", edit | {"new_string": "e"})
    (project / "src/objects").mkdir()
    assert write("objects/model.py") == write("app.py") == ""
    assert "(protected)" in write("refs/main")
    assert "(protected)" in write("commondir")
    (project / "src/lib/util.py").write_text("ref: refs/heads/main")
    move = {"command": "git mv src/lib/util.py src/lib/HEAD"}
    assert "(protected)" in hook(flags, "Bash", move)


def test_a_screenshot_is_checked_under_both_of_its_names(hook, project):
    (project / "src/shot 1\u202fPM.png").symlink_to("../secrets/key")
    assert "leads out" in hook(narrow(project), "Read", {"file_path": "src/shot 1 PM.png"})


def test_a_project_and_its_files_can_have_any_ordinary_name(hook, tmp_path):
    # The manifest format has no spelling for braces with a comma in them.
    names = [name for name in ORDINARY_NAMES if name != "{a,b}"]
    plant(root := tmp_path.joinpath(*names), "~$draft.docx", "secrets/key")
    top = escape(str(root))
    scope = {"read": [f"{top}/**"], "write": [f"{top}/**"], "forbid": [f"{top}/secrets"]}
    flags, cwd = binding(tmp_path / "b.json", **scope), str(root)
    assert hook(flags, "Write", {"file_path": "~$draft.docx", "content": "x"}, cwd=cwd) == ""
    assert hook(flags, "Glob", {"pattern": "*.docx"}, cwd=cwd) == ""
    assert "would reach" in hook(flags, "Glob", {"pattern": "*"}, cwd=cwd)
