"""What makes a binding hold, for the session and for its subagents."""

import json
import time

from tests.hook.support import TOOLS, binding, narrow, wide

READ = "Read", {"file_path": "README.md"}


def test_only_a_current_binding_with_its_mac_holds(hook, project, monkeypatch):
    flags = narrow(project)
    text = flags[1].read_text()
    for changed, reason in [
        (text.replace("/src/**", "/**"), "bad_binding_mac"),
        (json.dumps(json.loads(text)["manifest"]), "is a manifest"),
        ("{}", "binding_not_authenticated"),
        ("{", "invalid_input"),
    ]:
        flags[1].write_text(changed)
        assert reason in hook(flags, *READ)
    flags[1].unlink()
    assert "cannot be read" in hook(flags, "TodoWrite")
    assert "binding_not_authenticated" in hook(wide(project, secret_key=""), *READ)
    ended = wide(project, now=int(time.time()) - 20, binding_ttl_seconds=10)
    assert "binding_expired" in hook(ended, *READ)
    monkeypatch.setenv("CAPNEG_SECRET_KEY", "another")
    assert "bad_binding_tag" in hook(narrow(project), *READ)


def test_settings_that_leave_a_doubt_block(hook, project, monkeypatch):
    flags = narrow(project)
    for given in ([], ["--binding", ""], ["--grant", "a"], [*flags, "--grant", "a", "--jwks", "b"]):
        assert "(usage)" in hook(given, *READ)
    monkeypatch.setenv("CAPNEG_SECRET_KEY", "")
    assert "needs its key" in hook(flags, *READ)


def test_a_relative_setting_starts_at_the_project(hook, project, monkeypatch):
    narrow(project)
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(project))
    monkeypatch.chdir(project / "src")
    assert hook(["--binding", "../narrow.json"], *READ) == ""


def test_a_crash_blocks(hook, project, monkeypatch):
    monkeypatch.setattr("capneg._hook.check_call", lambda *_: 1 / 0)
    assert "(internal)" in hook(narrow(project), *READ)


def test_a_delegation_needs_its_tool(hook, project):
    flags = narrow(project, ["read_file", "agent:Explore"])
    for tool in ("Agent", "Task"):
        assert hook(flags, tool, {"subagent_type": "Explore"}) == ""
        assert "'agent:general-purpose'" in hook(flags, tool, {})
    for isolation in ("remote", "worktree"):
        assert "copy" in hook(flags, "Agent", {"subagent_type": "Explore", "isolation": isolation})
    inside = {"agent_id": "a1", "agent_type": "Explore"}
    assert hook(flags, *READ, **inside) == ""
    assert hook(flags, "Read", {"file_path": "secrets/key"}, **inside)


def test_a_subagent_has_what_both_bindings_give(hook, project, tmp_path):
    folder = tmp_path / "subagents"
    folder.mkdir()
    flags = [*narrow(project, [*TOOLS, "agent"]), "--subagents", folder]
    reach = [f"{project}/docs/**", f"{project}/secrets/**"]
    binding(folder / "writer.json", ["read_file", "bash", "agent"], read=reach, agent="writer")
    binding(folder / "tester.json", agent="tester")
    binding(folder / "other.json", agent="writer")
    binding(folder / "late.json", agent="late", now=int(time.time()) - 20, binding_ttl_seconds=10)

    def starting(subagent, **members):
        return hook(flags, "Agent", {"subagent_type": subagent}, **members)

    assert starting("writer") == ""
    assert "late, other, tester, writer" in starting("Explore")
    assert "nothing is granted" in starting("../narrow")
    assert "wrong_holder" in starting("other")
    assert "binding_expired" in starting("late")

    inside = {"agent_id": "a1", "agent_type": "writer"}
    assert hook(flags, "Read", {"file_path": "docs/guide.md"}, **inside) == ""
    assert hook(flags, *READ, **inside)
    assert hook(flags, "Read", {"file_path": "secrets/key"}, **inside)
    assert hook(flags, "Bash", {"command": "ls"}, **inside)
    assert starting("writer", **inside) == ""
    assert "its own type" in starting("tester", **inside)
    assert "nothing is granted" in hook(flags, *READ, agent_id="a2")
    assert hook(flags, *READ, agent_type="writer") == ""
