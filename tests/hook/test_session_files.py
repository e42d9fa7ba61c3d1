"""Claude Code's own files are open to the session that they belong to, and no others."""

import json
import os

import pytest

from tests.hook.support import binding, narrow
from tests.paths.support import plant

pytestmark = pytest.mark.usefixtures("verified_once")

OWN = ".claude/projects/-project/5e55"
TEMPORARY = f"tmp/claude-{os.getuid()}/-project"
PLAN = ".claude/plans/cozy-balloon.md"


@pytest.fixture
def call(hook, project, home, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_TMPDIR", str(home / "tmp"))
    records = [{"slug": "cozy-balloon"}, {"message": {"input": {"slug": "another"}}}]
    plant(home, f"{OWN}.jsonl", text="".join(f"{json.dumps(each)}\n" for each in records))
    plant(home, f"{OWN}/tool-results/b1.txt", f"{OWN}/subagents/agent-a1.jsonl", PLAN)
    plant(home, f"{TEMPORARY}/5e55/tasks/b2.output", f"{TEMPORARY}/5e55/scratchpad/notes")

    def calling(tool, name, flags=None, **members):
        path = f"{home}/{name}"
        arguments = {"file_path": path, "path": path, "pattern": "*", "content": "Step 1"}
        arguments |= {"old_string": "hush", "new_string": "Step 2"}
        members = {"transcript_path": f"{home}/{OWN}.jsonl"} | members
        return hook(flags or narrow(project), tool, arguments, **members)

    return calling


def test_a_session_uses_its_own_files(call, home):
    (home / TEMPORARY / "5e55/tasks/a1.output").symlink_to(home / OWN / "subagents/agent-a1.jsonl")
    for tools, name in [
        ("Read Grep", f"{OWN}/tool-results/b1.txt"),
        ("Read Grep", f"{TEMPORARY}/5e55/tasks/b2.output"),
        ("Read", f"{TEMPORARY}/5e55/tasks/a1.output"),
        ("Read Write Edit", f"{TEMPORARY}/5e55/scratchpad/notes"),
        ("Grep Glob", f"{TEMPORARY}/5e55/scratchpad"),
        ("Read Write Edit", PLAN),
        ("Write", ".claude/plans/cozy-balloon-agent-a1.md"),
    ]:
        for tool in tools.split():
            assert call(tool, name) == "", (tool, name)
    assert call("Write", "else/5e55/pad/x", scratchpad_dir=f"{home}/else/5e55/pad") == ""


def test_nothing_else_of_claude_codes_is_opened(call, home):
    (home / OWN / "tool-results/link").symlink_to(home / ".claude/.credentials.json")
    (home / TEMPORARY / "5e55/scratchpad/out").symlink_to(home)
    (home / ".claude/plans/cozy-balloon-agent-a2.md").symlink_to("../settings.json")
    for tools, name in [
        ("Read Write", f"{OWN}.jsonl"),
        ("Read Write", ".claude/projects/-project/0the/tool-results/b1.txt"),
        ("Read Write", ".claude/projects/-other/5e55/tool-results/b1.txt"),
        ("Read Write", ".claude/projects/-project/memory/MEMORY.md"),
        ("Read Write", f"{OWN}/tool-results/../../memory/MEMORY.md"),
        ("Read Write", f"{OWN}/tool-results/link"),
        ("Write", f"{OWN}/tool-results/b1.txt"),
        ("Grep Glob", f"{OWN}/tool-results"),
        ("Write", f"{TEMPORARY}/5e55/tasks/b2.output"),
        ("Read Write", f"{TEMPORARY}/0the/scratchpad/notes"),
        ("Read Write", f"{TEMPORARY}/5e55/scratchpad/out/notes"),
        ("Write", f"{TEMPORARY}/5e55/scratchpad/.claude/settings.json"),
        ("Read Write", ".claude/plans/another.md"),
        ("Read Write", ".claude/plans/../settings.json"),
        ("Read Write", ".claude/commands/plans/cozy-balloon.md"),
        ("Read Write", ".claude/plans/cozy-balloon-agent-a2.md"),
        ("Grep Glob", ".claude/plans"),
    ]:
        for tool in tools.split():
            assert "denied" in call(tool, name), (tool, name)
    assert "denied" in call("Write", "5e55/x", scratchpad_dir=str(home))
    assert "denied" in call("Read", f"{OWN}/tool-results/b1.txt", session_id="*")


def test_a_forbid_holds_for_them_too(call, home, tmp_path):
    flags = binding(tmp_path / "b.json", read=[f"{tmp_path}/**"], forbid=[f"{home}/.claude"])
    for name in (PLAN, f"{OWN}/tool-results/b1.txt"):
        assert "is forbidden" in call("Read", name, flags)
