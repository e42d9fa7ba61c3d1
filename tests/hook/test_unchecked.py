"""The tools whose files the hook cannot tell from the call alone."""

import json

import pytest

from tests.hook.support import binding, narrow

READ = "mcp__files__read_text_file"


@pytest.mark.parametrize("tool", ["Bash", "Monitor", "PowerShell"])
def test_a_shell_is_put_to_the_user_while_paths_are_restricted(hook, project, tmp_path, tool):
    command = {"command": "cat secrets/key | wc"}
    assert hook(narrow(project, ["bash"]), tool, command) == "ask"
    assert hook(binding(tmp_path / "b.json", ["bash"], forbid=["/x"]), tool, command) == "ask"
    assert hook(binding(tmp_path / "b.json", ["bash"]), tool, command) == ""
    everything = {"read": ["/**"], "write": ["/**"]}
    assert hook(binding(tmp_path / "b.json", ["bash"], **everything), tool, command) == ""


def test_git_that_can_be_checked_needs_no_question(hook, project):
    flags = narrow(project, ["bash", "bash:git"])
    assert hook(flags, "Bash", {"command": "git status -- src"}) == ""
    assert hook(flags, "Bash", {"command": "git show HEAD:secrets/key"}) == "ask"


def test_a_subagents_restriction_is_put_to_the_user_too(hook, project, tmp_path):
    (folder := tmp_path / "subagents").mkdir()
    binding(folder / "tester.json", ["bash"], read=[f"{project}/src/**"], agent="tester")
    flags = [*binding(tmp_path / "b.json", ["bash"]), "--subagents", folder]
    assert hook(flags, "Bash", {"command": "ls"}, agent_id="1", agent_type="tester") == "ask"


def test_an_unknown_tool_with_free_text_is_put_to_the_user(hook, project):
    flags = narrow(project, ["LSP"])
    assert hook(flags, "LSP", {"filePath": "secrets/key", "line": 1}) == "ask"
    assert hook(flags, "LSP", {"line": 1}) == ""
    assert hook(flags, "TaskStop", {"task_id": "a1"}) == ""


def test_an_unmapped_mcp_tool_gets_no_free_text(hook, project, tmp_path):
    flags, secret = narrow(project, [READ]), {"path": f"{project}/secrets/key"}
    reason = hook(flags, READ, secret)
    assert all(word in reason for word in ("(unmapped)", "files.yaml", "--no-files files"))
    # Its path may be one that defaults to the working directory.
    assert hook(flags, READ, {"head": 3}) == hook(flags, READ, {}) == "ask"
    assert hook([*flags, "--no-files", "files"], READ, {}) == ""
    assert hook([*flags, "--no-files", "clock,files"], READ, secret) == ""
    assert "(unmapped)" in hook([*flags, "--no-files", "clock"], READ, secret)
    assert hook(binding(tmp_path / "open.json", [READ]), READ, secret) == ""


def test_a_mapped_mcp_tool_is_held_to_the_scope(hook, project):
    (maps := project / "src/maps").mkdir()
    entries = {"read_text_file": {"path": {"read": "path"}}, "touch": {"path": {"write": "path"}}}
    (maps / "files.yaml").write_text(json.dumps({"tools": entries, "resources": ["memo:"]}))
    tools = [READ, "mcp__files__touch", "mcp__other__read_text_file", "ReadMcpResourceTool"]
    flags = [*narrow(project, tools), "--maps", maps]
    app = f"{project}/src/app.py"
    for tool, arguments, cause in [
        (READ, {"path": app}, ""),
        (READ, {"path": f"{project}/secrets/key"}, "(not_granted)"),
        (READ, {"path": app, "also": "secrets/key"}, "(unmapped)"),
        (tools[1], {"path": app}, ""),
        (tools[1], {"path": f"{maps}/files.yaml"}, "(protected)"),
        (tools[1], {"path": f"{project}/src/CLAUDE.md"}, "(protected)"),
        (tools[2], {"path": app}, "(unmapped)"),
        (tools[3], {"server": "files", "uri": f"file://{app}"}, ""),
        (tools[3], {"server": "files", "uri": f"file://{project}/secrets/key"}, "(not_granted)"),
        (tools[3], {"server": "files", "uri": "memo://1"}, ""),
        (tools[3], {"server": "files", "uri": "notes://../secrets/key"}, "(unmapped)"),
    ]:
        reason = hook(flags, tool, arguments)
        assert cause in reason if cause else not reason, (tool, arguments)


def test_a_relative_path_of_an_mcp_tool_needs_a_folder_in_the_map(hook, project, tmp_path):
    for start, path, cause in [
        (str(project), "README.md", ""),
        (str(project), "secrets/key", "(not_granted)"),
        (str(project), "~root/x", "(bad_path)"),
        ("cwd", "README.md", "(bad_path)"),
    ]:
        entries = {"read_text_file": {"path": {"read": "path", "relative_to": start}}}
        (tmp_path / "files.yaml").write_text(json.dumps({"tools": entries}))
        reason = hook([*narrow(project, [READ]), "--maps", tmp_path], READ, {"path": path})
        assert cause in reason if cause else not reason, path
