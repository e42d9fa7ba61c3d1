"""The hook under a request file."""

import json

import pytest

REQUEST = {
    "want": {
        "tools": ["read_file", "write_file", "agent:Ex*", "mcp__files__*", "mcp__*__get_*"],
        "skills": ["review*"],
        "scope": {"read": ["./**"], "write": ["./src/**"]},
    },
    "forbid": ["./secrets"],
}
READ = "Read", {"file_path": "README.md"}


def saved(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data))
    return path


@pytest.fixture(autouse=True)
def request_file(project, home, monkeypatch):
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(project))
    return saved(project / ".capneg/hook.yaml", REQUEST)


def test_the_projects_request_is_found_and_read_for_each_call(hook, request_file, project):
    assert hook([], *READ) == hook([], "Write", {"file_path": "src/a", "content": ""}) == ""
    assert "(not_granted)" in hook(
        [], "Read", {"file_path": "../secrets/key"}, cwd=f"{project}/src"
    )
    assert "(not_granted)" in hook([], "Write", {"file_path": "README.md", "content": ""})
    saved(request_file, REQUEST | {"forbid": "README.md"})
    assert "(not_granted)" in hook([], *READ)
    request_file.write_text("want: [")
    assert "could not be checked" in hook([], *READ)
    request_file.unlink()
    assert ".capneg/hook.yaml" in hook([], *READ)


def test_patterns_match_the_names_in_use(hook):
    for call in (
        ("Agent", {"subagent_type": "Explore"}),
        ("mcp__clock__get_time", {}),
        ("Skill", {"skill": "review-pr"}),
    ):
        assert hook(["--no-files=clock"], *call) == ""
    for call in (
        ("Agent", {"subagent_type": "Plan"}),
        ("mcp__clock__set_time", {}),
        ("mcp__files__*", {}),
        ("Skill", {"skill": "deploy"}),
        ("Bash", {"command": "ls"}),
    ):
        assert "(not_granted)" in hook([], *call), call


def test_a_policy_narrows_it_and_neither_can_be_written(hook, project):
    everything = {"read": ["/**"], "write": ["/**"]}
    wide = {"want": {"tools": "*", "scope": everything}, "protocols": [{"name": "mcp"}]}
    rule = {
        "name": "a",
        "match": {"provider": "claude-code"},
        "deny": {"tools": ["bash:rm", "grep"]},
    }
    policy = {"rules": [rule | {"allow": {"tools": "*", "scope": everything}}]}
    flags = [
        "--request",
        saved(project / "a.json", wide),
        "--policy",
        saved(project / "b.json", policy),
    ]
    assert hook(flags, *READ) == hook(flags, "Bash", {"command": "git status"}) == ""
    assert hook(flags, "Grep", {"pattern": "a"})
    assert hook(flags, "Bash", {"command": "rm a"})
    for name in ("a.json", "b.json", ".capneg/hook.yaml", "src/.capneg/hook.yaml"):
        assert "(protected)" in hook(flags, "Write", {"file_path": name, "content": ""}), name
    saved(project / "a.json", {"require": {"tools": "grep"}})
    assert "(rejected)" in hook(flags, *READ)


def test_a_subagent_must_pass_its_own_request_too(hook, project):
    scope = {"read": ["./docs/**", "./secrets/**"]}
    own = saved(project / ".capneg/agents/Explore.yaml", {"want": {"tools": "*", "scope": scope}})
    flags, caller = ["--subagents", own.parent], {"agent_id": "1", "agent_type": "Explore"}
    assert hook(flags, "Read", {"file_path": "docs/guide.md"}, **caller) == ""
    assert hook(flags, *READ, **caller)
    assert hook(flags, "Read", {"file_path": "secrets/key"}, **caller)
    assert "nothing is granted" in hook(flags, "Agent", {"subagent_type": "Expert"})


def test_a_wrapped_server_answers_for_its_text_and_trees(hook, project, request_file):
    def configure(*flags):
        entry = {
            "command": "capneg",
            "args": ["mcp", "wrap", "--request=a.json", *flags, "--", "x", "docs"],
        }
        saved(project / ".mcp.json", {"mcpServers": {"files": entry}})

    search = "mcp__files__search_files", {"path": ".", "pattern": "*.py"}
    saved(project / "a.json", REQUEST)
    assert "(unmapped)" in hook([], *search)
    configure()
    assert hook([], *search) == hook([], "mcp__files__ask", {"question": "why"}) == ""
    assert "(not_granted)" in hook([], "mcp__files__write_file", {"path": "README.md"})
    own = saved(project / "src/hook.json", REQUEST)
    assert "(protected)" in hook(["--request", own], "mcp__files__write_file", {"path": str(own)})
    # The gateway knows nothing of this forbid.
    saved(request_file, REQUEST | {"forbid": ["./secrets", "./docs/guide.md"]})
    assert "(not_granted)" in hook([], *search)
    assert "(not_granted)" in hook([], "mcp__files__read_multiple_files", {"paths": ["guide.md"]})
    assert "(not_granted)" in hook([], "mcp__files__git_diff_staged", {"repo_path": "."})
    configure("--observe")
    assert "(unmapped)" in hook([], "mcp__files__ask", {"question": "why"})
    configure()
    saved(project / "a.json", {"want": {"tools": "*"}})
    assert "(unmapped)" in hook([], "mcp__files__ask", {"question": "why"})


def test_a_project_beneath_a_forbidden_folder_is_told_which(hook, project, tmp_path):
    scope = {"read": [f"{project}/**"]}
    asking = {"want": {"tools": ["read_file"], "scope": scope}, "forbid": [f"/**/{tmp_path.name}"]}
    flags = ["--request", saved(tmp_path / "beneath.json", asking)]
    assert f"'{tmp_path}' is forbidden" in hook(flags, "Read", {"file_path": "README.md"})
