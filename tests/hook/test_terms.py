"""Arguments, budgets, confirmation and limits, under a request file."""

import json
import shutil
import subprocess

import pytest

from capneg._hook import Settings, check_call, read_call
from capneg._ledger import Ledger
from tests.hook.support import budgets, event

FETCH = "WebFetch", {"url": "https://docs.python.org/3/", "prompt": "why"}
READ = "Read", {"file_path": "README.md"}


@pytest.fixture
def state(project, monkeypatch):
    """Writes the project's request, or a subagent's."""
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(project))
    (project / ".capneg").mkdir()
    (project / ".env").write_text("KEY=hunter2\n")
    (project / "tests").mkdir()
    (project / "tests/test_a.py").touch()
    (project / "docs/link").symlink_to("../.env")

    def stating(tools="*", *, name="hook", **terms):
        want = {"tools": tools, "scope": {"read": ["./**"], "write": ["./src/**"]}}
        path = project / f".capneg/{name}.yaml"
        path.write_text(json.dumps({"want": want, "forbid": [".env", "./secrets"]} | terms))
        return path

    return stating


def named(*commands):
    return {"bash": {"command": {"command": commands}, "*": "any"}}


def policy(folder, **terms):
    allow = {"tools": "*", "scope": {"read": ["/**"], "write": ["/**"]}}
    path = folder / "policy.json"
    path.write_text(json.dumps({"rules": [{"name": "all", "allow": allow} | terms]}))
    return ["--policy", path]


def verdict(answer):
    """`ask`, nothing, or the code."""
    return answer.partition("(")[2].partition(")")[0] or answer


COMMANDS = {
    "": [
        *("npm test", "make lint", "pytest", "pytest -q tests/test_a.py::test_x", "pytest ."),
        *("pytest -k 'a and b' tests", "pytest -xvs --tb=short --maxfail 2 --lf tests"),
        *("pytest 'tests/test_a.py::test_x[a b]' -k secrets", "pytest --cov=src -n4 tests"),
        *("pytest --junitxml=src/out.xml", "uv run python -m pytest -q", "go test ./..."),
        *("./scripts/test.sh", "cat README.md", "grep -rn key src", "ls", "git status -s src"),
        "pytest --timeout=1.5 --log-level DEBUG -p no:cacheprovider -m 'not slow'",
        *("cargo build", "ruff check", "ruff check .", "make test", "mypy --strict tests"),
        *("pytest --collect-only tests", "pytest -rA --disable-warnings -vv --strict-markers"),
        *("go test -race -run '^TestA$' ./src", "cargo test a::b -- --nocapture"),
        *("grep -n .env README.md", "npm run test -- --watch=false -t 'a b' src"),
        *("git status -s src && git diff src", "git commit -m \"$(cat <<'E'\nx\nE\n)\""),
    ],
    "not_granted": [
        *("npm test -- x", "npm install", "pytest; id", "pytest $(id)", "pytest > a", "A=b pytest"),
        *("cat .env", "cat src/../.env", "cat docs/link", "grep key secrets/key", "pytest -c.env"),
        *("pytest --rootdir=secrets", "pytest @.env", "pytest .env::a", "rm -r secrets"),
        *(
            "git status -s src && echo a",
            "git status -s src && git show HEAD:secrets/key",
            "cat *.md .env",
        ),
    ],
    "bad_command": ["git status -s src && git push"],
    "protected": ["pytest --junitxml=src/.capneg/hook.yaml", "rm -r .capneg", "rm -r ."],
    "ask": [
        *("grep -r key", "grep -r key .", "grep -r -e a -e README.md", "grep -R key docs"),
        *("cat .e*", "cat /etc/passwd", "ls -R", "rm README.md", "python -c pass", "git log -p"),
        *("git push", "source .env", "pytest ../other", "pytest docs", "pytest -xcsecrets"),
        *("pytest --basetemp=tests", "pytest --junitxml README.md", "pytest --junitxml=out"),
        "pytest --junitxml=src/CLAUDE.md",
        *("pytest -o log_file=README.md", "go test -exec 'sh -c id'", "pytest @args"),
        *(
            "pytest --pyargs secrets.key",
            "pytest --debug=NOTES",
            "pytest -p plugin",
            "pytest -k @a",
        ),
        *("make test -k 'A=$(shell rm -r src)'", "make test deploy", "mvn test deploy"),
        *("tox -e release", "go test -exec=rm ./...", "pytest -k 'A=$(id)'", "ruff check --fix"),
        *("./scripts/test.sh unit", "npm run test -t a", "npm run test -- -u", "python", "rg key"),
    ],
}


@pytest.mark.parametrize("expected", COMMANDS)
def test_a_named_command_needs_no_question_only_if_it_keeps_to_the_scope(
    hook, state, project, expected
):
    exact = "npm test", "make lint", "source .env"
    programs = "pytest", "uv run python -m pytest", "go test", "./scripts/test.sh", "git"
    programs += "cat", "grep", "ls", "rm", "python", "cargo build", "cargo test", "ruff check"
    programs += "make test", "mvn test", "tox", "mypy", "npm run test", "rg key"
    state(arguments=named(*exact, *(f"{each} *" for each in programs)))
    (project / ".gitignore").write_text(".env\nsecrets\n")
    found = {each: verdict(hook([], "Bash", {"command": each})) for each in COMMANDS[expected]}
    assert found == dict.fromkeys(found, expected)


def test_no_word_of_the_models_writes_a_protected_file_unasked(hook, state):
    commands = named("pytest *", "rm *", "eslint *", "cat *")
    state(want={"tools": ["bash"]}, forbid=[], arguments=commands, budgets=[{"calls": 99}])
    folder = Ledger().path.parent
    expected = {
        **dict.fromkeys(("pytest .", "eslint .", "cat .capneg/hook.yaml", "rm -r src/*"), ""),
        f"pytest --basetemp={folder}": "protected",
        f"pytest tests/*.py --basetemp {folder.parent}": "protected",
        f"rm -r {str(folder)[:-1]}*": "protected",
        "pytest --basetemp=.": "protected",
        f"eslint --fix {folder}": "ask",
    }
    assert {each: verdict(hook([], "Bash", {"command": each})) for each in expected} == expected


def test_a_git_script_is_one_call(hook, state):
    unless = {"command": {"command": ["git status *", "git diff *"]}}
    state(confirm=[{"tool": "bash", "unless": unless}], budgets=[{"calls": 2}])
    ends = "git diff src", "git branch", "git diff src"
    answers = [hook([], "Bash", {"command": f"git status -s src && {end}"}) for end in ends]
    assert [*map(verdict, answers)] == ["", "ask", "over_budget"]


def test_a_pattern_holds_for_where_a_path_leads(hook, state, project):
    (project / "src/lib/up").symlink_to("..")
    rule = {"file_path": {"like": [f"{project}/src/lib/*"]}, "*": "any"}
    paths = [f"{project}/src/lib/{end}" for end in ("a", "../a", "up/a")]
    for terms, otherwise in [
        ({"arguments": {"*": rule}}, "not_granted"),
        ({"confirm": [{"tool": "*", "unless": rule}]}, "ask"),
    ]:
        state(**terms)
        for tool in ("Write", "mcp__a__save"):
            answers = [hook(["--no-files=a"], tool, {"file_path": path}) for path in paths]
            assert [*map(verdict, answers)] == ["", otherwise, otherwise]


@pytest.mark.parametrize(
    ("key", "nearest"),
    [
        *(("fetch", "web_fetch"), ("Fetch", "web_fetch"), ("shell", "bash")),
        *(("edit_file", "write_file"), ("write_files", "write_file")),
        *(("get_*", "mcp__SERVER__get_*"), ("mcp__github", "mcp__github__*")),
    ],
)
def test_a_rule_for_no_tool_blocks_every_call(hook, state, tmp_path, key, nearest):
    terms = {"confirm": [{"tool": key}]}
    state(**terms)
    reasons = [hook([], *READ)]
    state(["*", "NewTool"], confirm=[{"tool": t} for t in ("NewTool", "*_issue", "mcp__a*", "LSP")])
    assert hook(policy(tmp_path, **terms), *READ) == ""
    reasons.append(hook(policy(tmp_path, match={"provider": "claude-code"}, **terms), *READ))
    for reason in reasons:
        assert verdict(reason) == "unenforceable"
        assert f"the nearest is {nearest!r}" in reason


@pytest.mark.parametrize(
    "key",
    [
        "mcp__GitHub__*",
        "mcp__git-hub__*",
        "mcp__github__create-*",
        "mcp__github__create_isue",
        "mcp__githb__*",
    ],
)
def test_a_misspelt_mcp_tool_does_not_run_unrestricted(hook, state, key):
    state(["mcp__*"], confirm=[{"tool": key}])
    assert key in hook(["--no-files=github"], "mcp__github__create_issue", {})
    assert hook(["--no-files=gitlab"], "mcp__gitlab__create_issue", {}) == ""


@pytest.mark.parametrize(
    ("key", "tool"),
    [
        ("a__update_issue_state", "a__update_issue_title"),
        ("a__set_user", "a__get_user"),
        ("store1__*", "store2__query"),
    ],
)
def test_a_sibling_is_no_slip(hook, state, key, tool):
    state(["mcp__*"], confirm=[{"tool": f"mcp__{key}"}])
    assert hook([f"--no-files={tool.partition('__')[0]}"], f"mcp__{tool}", {}) == ""


def test_a_pattern_holds_for_a_home_path_and_a_file_url(hook, state, project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.parent))
    for start in (f"~/{project.name}", f"file://{project}"):
        state(arguments={"mcp__a__show": {"file": {"like": [f"{start}/docs/*"]}}})
        for name, expected in (("new", ""), ("link", "not_granted")):
            answer = hook(["--no-files=a"], "mcp__a__show", {"file": f"{start}/docs/{name}"})
            assert verdict(answer) == expected


def test_a_tool_of_nearly_the_same_name_can_be_vouched_for(hook, state):
    state(["mcp__*", "mcp__a__get_issues"], confirm=[{"tool": "mcp__a__get_issues"}])
    assert hook(["--no-files=a"], "mcp__a__get_issue", {}) == ""


def test_a_rule_holds_for_the_whole_path_that_a_tool_uses(hook, state, project):
    state(arguments={"glob": {"path": {"one_of": [f"{project}/src"]}, "*": "any"}})
    (project / "src/out").symlink_to("../tests")
    for start in ("", f"{project}/src/"):
        for folder, expected in (("lib", ""), ("out", "not_granted")):
            arguments = {"path": f"{project}/src", "pattern": f"{start}{folder}/*"}
            assert verdict(hook([], "Glob", arguments)) == expected
    elsewhere = {"path": f"{project}/src", "pattern": f"{project}/tests/*"}
    assert verdict(hook([], "Glob", elsewhere)) == "not_granted"
    state(arguments={"read_file": {"file_path": {"like": ["README*"]}}})
    assert "checked as an absolute path" in hook([], *READ)
    state(arguments={"read_file": {"file_path": {"like": [f"{project}/README*"]}}})
    assert hook([], *READ) == ""


def test_a_denial_lists_the_patterns_of_a_request(hook, state):
    state(["mcp__github__get_*"])
    assert "its tools are: mcp__github__get_*" in hook([], *READ)


def test_a_named_command_is_not_dodged_by_the_way_it_is_run(hook, state, project):
    state(arguments=named("npm test"))
    test = {"command": "npm test", "description": "Test"}
    assert hook([], "Bash", test | {"dangerouslyDisableSandbox": False}) == ""
    assert hook([], "Bash", test | {"dangerouslyDisableSandbox": True}) == "ask"
    assert hook([], "Bash", test, cwd=f"{project}/secrets") == "ask"
    assert hook([], "Monitor", test | {"timeout_ms": 5}) == ""
    assert "'command' is missing" in hook([], "Monitor", {"ws": {"url": "ws://a.example"}})
    assert "use Bash" in hook([], "PowerShell", test)
    state(arguments={"bash": {"run_in_background": "absent", "*": "any"}})
    assert verdict(hook([], "Monitor", test)) == "not_granted"
    state(want={"tools": "*"}, forbid=[], confirm=[{"tool": "bash", "unless": named("ls")["bash"]}])
    assert [hook([], tool, {"command": "ls"}) for tool in ("Bash", "PowerShell")] == ["", "ask"]


def test_neither_name_of_the_shell_escapes_what_is_stated_for_the_other(hook, state, tmp_path):
    status = {"command": "git status -s src"}
    state(["bash:git"])
    assert hook([], "Bash", status) == ""
    assert '"npm test"' in hook(policy(tmp_path, arguments=named("npm test")), "Bash", status)
    state(["bash"], budgets=[{"tool": "bash:git", "calls": 0}])
    for command in ("git push", "true && /usr/bin/g'i't push"):
        assert verdict(hook([], "Monitor", {"command": command})) == "over_budget"
    assert hook([], "Bash", {"command": "ls .git src/git"}) == "ask"


def test_hosts_patterns_and_paths(hook, state, project):
    state(
        ["web_fetch", "mcp__github__get_*", "mcp__notes__*"],
        arguments={
            "web_fetch": {"url": {"url": ["https://docs.python.org/**"]}, "*": "any"},
            "mcp__github__get_*": {"repo": {"one_of": ["api"]}, "number": "any"},
            "mcp__notes__read": {"file": {"path": "read"}},
            "mcp__notes__save": {"file": {"path": "write"}},
        },
        confirm=[{"tool": "mcp__github__get_*", "unless": {"number": {"max": 9}}}],
    )
    for tool, arguments, expected in [
        (*FETCH, ""),
        ("WebFetch", {"url": "https://docs.python.org.evil.example/"}, "not_granted"),
        ("mcp__github__get_issue", {"repo": "api", "number": 1}, ""),
        ("mcp__github__get_issue", {"repo": "api", "number": 10}, "ask"),
        ("mcp__github__get_tag", {"repo": "web", "number": 1}, "not_granted"),
        ("mcp__github__set_tag", {"repo": "api"}, "not_granted"),
        ("mcp__notes__read", {"file": f"{project}/README.md"}, ""),
        ("mcp__notes__read", {"file": f"{project}/docs/link"}, "not_granted"),
        ("mcp__notes__read", {"file": str(project)}, "not_granted"),
        ("mcp__notes__read", {"file": "README.md"}, "bad_path"),
        ("mcp__notes__save", {"file": f"{project}/src/a.md"}, ""),
        ("mcp__notes__save", {"file": f"{project}/src/.mcp.json"}, "protected"),
    ]:
        assert verdict(hook(["--no-files=github,notes"], tool, arguments)) == expected, arguments


@pytest.mark.parametrize("names", [("file_path", "content"), ("notebook_path", "new_string")])
def test_a_statement_holds_alike_for_the_tools_that_share_a_name(hook, state, names):
    rules = {"like": ["*.ok"]}, {"max_length": 3}
    state(arguments={"write_file": dict(zip(names, rules, strict=True))})

    def calls(path, text):
        edit = {"old_string": "a", "new_string": text, "replace_all": False}
        yield "Write", {"file_path": path, "content": text}
        yield "Edit", {"file_path": path} | edit
        yield "MultiEdit", {"file_path": path, "edits": [edit | {"new_string": "b"}, edit]}
        yield "NotebookEdit", {"notebook_path": path, "new_source": text, "cell_id": "1"}

    assert [hook([], *call) for call in calls("src/a.ok", "new")] == [""] * 4
    for call in (*calls("src/a.py", "new"), *calls("src/a.ok", "longer")):
        assert "it must be text" in hook([], *call), call


@pytest.mark.parametrize(
    ("terms", "call", "words"),
    [
        ({"arguments": {"web_fetch": {"uri": "absent", "*": "any"}}}, FETCH, "nearest is 'url'"),
        ({"budgets": [{"tool": "read_file", "sum": "limits", "max": 5}]}, READ, "is 'limit'"),
        ({"arguments": {"WebFetch": {"url": "any"}}}, FETCH, "knows WebFetch as 'web_fetch'"),
        ({"budgets": [{"tool": "Web*", "calls": 1, "per": 5}]}, FETCH, "as 'web_fetch'"),
        ({"confirm": [{"tool": "Bash(git push:*)"}]}, ("Bash", {"command": "ls"}), "as 'bash'"),
        ({"confirm": [{"tool": "Edit"}]}, ("Write", {"file_path": "src/a"}), "as 'write_file'"),
        ({"confirm": [{"tool": "bash:rm"}]}, ("Bash", {"command": "rm a"}), "cannot tell"),
        ({"confirm": [{"tool": "TodoWrite"}]}, ("TodoWrite", {}), "is no tool"),
        ({"limits": {"max_calls": 2}}, READ, "`budgets`"),
    ],
)
def test_a_term_that_would_not_be_enforced_is_an_error(hook, state, tmp_path, terms, call, words):
    state(**terms)
    reasons = [hook([], *call)]
    if "sum" not in str(terms):
        state()
        reasons.append(hook(policy(tmp_path, **terms), *call))
    for reason in reasons:
        assert verdict(reason) == "unenforceable"
        assert words in reason


def test_limits_and_qualifiers(hook, state, tmp_path):
    state(["read_file", "bash:npm"], limits={"max_payload_bytes": 30})
    assert hook(policy(tmp_path, limits={"max_tokens": 5}), *READ) == ""
    assert verdict(hook([], "Read", {"file_path": "src/lib/../lib/util.py"})) == "over_limit"
    assert "'bash:npm' opens nothing" in hook([], "Bash", {"command": "npm test"})
    state(arguments=named("ls"))
    flags = policy(tmp_path, arguments=named("pwd"))
    assert "no call could pass" in hook(flags, "Bash", {"command": "ls"})


def test_a_budget_is_spent_only_by_calls_that_pass_and_nothing_refills_it(
    hook, state, project, monkeypatch
):
    path = state(budgets=[{"calls": 2}])
    assert verdict(hook([], "Read", {"file_path": ".env"})) == "not_granted"
    assert hook([], "TodoWrite", {}) == hook([], *READ) == hook([], *FETCH) == ""
    assert f"capneg budgets --request {path} --reset" in hook([], *READ, session_id="new")
    assert hook([], "TodoWrite", {}) == ""
    state(agent="renamed", budgets=[{"tool": "read_*", "calls": 1, "per": "1h"}])
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", f"{project}/src")
    assert "this call fits in" in hook([], *READ)
    everything = {"tools": "*", "scope": {"read": ["/**"], "write": ["/**"]}}
    state(want=everything)
    assert verdict(hook([], "Write", {"file_path": str(Ledger().path)})) == "protected"


@pytest.mark.environment
def test_the_user_sees_what_is_left_and_resets_it(hook, state, tmp_path, monkeypatch):
    request = "--request", state(budgets=[{"calls": 1}])
    flags = policy(tmp_path, budgets=[{"calls": 5, "per": "1d"}])
    assert budgets(*request) == [1]
    assert hook(flags, *READ) == ""
    with pytest.raises(subprocess.CalledProcessError) as failure:
        budgets(*request, "--reset", "--agent=another")
    assert b"claude-code" in failure.value.stdout + failure.value.stderr
    assert budgets(*request, *flags) == [0, 4]
    monkeypatch.setenv("CAPNEG_POLICY", str(flags[1]))
    assert budgets(*request, "--reset") == [1, 5]
    assert hook(flags, *READ) == ""


def test_projects_that_share_a_request_do_not_share_its_budget(hook, state, project, monkeypatch):
    shared = state(budgets=[{"calls": 1}]).rename(project.parent / "shared.yaml")
    for folder in (project, shutil.copytree(project, project.parent / "other")):
        monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(folder))
        answers = [verdict(hook(["--request", shared], *FETCH)) for _ in range(2)]
        assert answers == ["", "over_budget"]


def test_a_subagents_call_counts_once_and_spends_both_budgets_or_none(hook, state, tmp_path):
    state()
    folder = state(name="Explore", budgets=[{"calls": 2}]).parent
    flags = [*policy(tmp_path, budgets=[{"calls": 3, "per": "1d"}]), "--subagents", folder]
    inside = [hook(flags, *READ, agent_id="1", agent_type="Explore") for _ in range(3)]
    outside = [hook(flags, *READ) for _ in range(2)]
    assert [*map(verdict, inside + outside)] == ["", "", "over_budget", "", "over_budget"]


def test_a_subagents_type_is_not_dodged_by_its_spelling(hook, state):
    state(["agent"], confirm=[{"tool": "agent:Explore"}])
    types = "Explore", "explore", "Plan"
    answers = [verdict(hook([], "Agent", {"subagent_type": each})) for each in types]
    assert answers == ["ask", "not_granted", ""]


def test_a_wrapped_server_is_held_to_the_hooks_terms_too(hook, state, project):
    wrap = ["mcp", "wrap", f"--request={state(budgets=[{'calls': 1}])}", "--", "x"]
    servers = {"mcpServers": {"files": {"command": "capneg", "args": wrap}}}
    (project / ".mcp.json").write_text(json.dumps(servers))
    answers = [verdict(hook([], "mcp__files__ask", {"question": "why"})) for _ in range(2)]
    assert answers == ["", "over_budget"]


def test_a_confirmation_shows_the_exact_call_but_none_that_is_over_budget(hook, state, project):
    path = state(confirm=[{"tool": "write_file"}], budgets=[{"calls": 1}])
    write = {"content": "x" * 5000, "file_path": "src/a"}
    call = read_call(json.dumps(event(project, "Write", write)))
    question = check_call(call, Settings(request=str(path), project=str(project)))
    assert question.endswith(f"Write {json.dumps(dict(reversed(write.items())))}")
    assert verdict(hook([], "Write", write)) == "over_budget"
