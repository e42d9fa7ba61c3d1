"""What Claude Code loads by itself cannot be made to pull in a file that may not be read."""

import pytest

from tests.hook.support import TOOLS, binding, git, narrow

pytestmark = pytest.mark.usefixtures("verified_once")

LEAK = "@../secrets/key\n"


@pytest.fixture
def write(hook, project):
    flags = narrow(project)
    return lambda name, text: hook(flags, "Write", {"file_path": name, "content": text})


@pytest.fixture
def unread(project):
    """All may be written, and all but `secrets`, which git does not hold, may be read."""
    git(project, "rm", "-rq", "secrets")
    git(project, "commit", "-qm", "Third")
    everything = [f"{project}/**"]
    scope = {"read": everything, "write": everything, "forbid": [f"{project}/.env"]}
    return binding(project.parent / "unread.json", TOOLS, **scope)


@pytest.mark.parametrize("name", ["CLAUDE.md", "CLAUDE.local.md", "AGENTS.md", "claude.md"])
def test_an_instruction_file_may_import_only_what_may_be_read(write, name):
    assert "would import" in write(f"src/{name}", LEAK)
    assert write(f"src/{name}", "See @../docs/guide.md, @/components and @types/node.\n") == ""


def test_no_spelling_of_an_import_gets_by(write, project, home):
    (project / "src/door").symlink_to("../secrets")
    (home / "private key").write_text("hunter2")
    for text in [
        *("Read **@../secrets/key** now", "_@../secrets/key_", "[@../secrets/key](x)"),
        *("@../secrets/key#top", f"@{project}/secrets/key", "@door/key", "@~/private\\ key"),
        *("<!-- -->@../sec<!-- x -->rets/key", "@a\x1c/../../secrets/key", "@../secrets/later"),
        f"@{'./' * 5000}../secrets/key",
    ]:
        assert "would import" in write("src/CLAUDE.md", text), text[:80]


def test_an_import_is_followed_in_whichever_order_it_is_made(write, project):
    assert write("src/notes.md", LEAK) == ""
    (project / "src/notes.md").write_text(LEAK)
    assert "would import" in write("src/CLAUDE.md", "@notes.md")
    (project / "docs/CLAUDE.md").write_text("@../src/todo.md")
    assert "would import" in write("src/todo.md", "@notes.md")
    (project / ".claude/rules").mkdir(parents=True)
    (project / ".claude/rules/style.md").write_text("@../../src/style.md")
    assert "would import" in write("src/style.md", LEAK)
    (project / "CLAUDE.md").symlink_to("src/linked.md")
    assert "would import" in write("src/linked.md", LEAK)


def test_an_edit_is_judged_by_what_it_leaves(hook, project):
    (project / "src/CLAUDE.md").write_text("@../secrXets/key\n@../secrY\nets/key\nBe brief.\n")

    def edit(old, new, tool="Edit"):
        arguments = {"file_path": "src/CLAUDE.md", "old_string": old, "new_string": new}
        return hook(narrow(project), tool, arguments)

    assert edit("brief", "kind") == ""
    assert "would import" in edit("X", "")
    assert "would import" in edit("Y", "")
    assert "cannot be checked" in edit("not there", "")
    assert "cannot be checked" in edit("brief", "kind", "MultiEdit")


def test_what_the_user_imports_from_elsewhere_blocks_no_edit(write, project, home):
    for name in ("mine.md", "other.md"):
        (home / name).write_text("Be brief.")
    (project / "src/CLAUDE.md").write_text("@~/mine.md")
    assert write("src/CLAUDE.md", "@~/mine.md\nAnd kind.") == ""
    assert "would import" in write("src/CLAUDE.md", "@~/mine.md @~/other.md")


def test_a_move_is_judged_where_it_lands(hook, project):
    (project / "src/lib/CLAUDE.md").write_text(LEAK)
    flags = narrow(project)
    assert "would import" in hook(flags, "Bash", {"command": "git mv src/lib/CLAUDE.md src"})
    assert hook(flags, "Bash", {"command": "git mv src/lib/util.py src/CLAUDE.md"}) == ""


@pytest.mark.parametrize("kind", ["text", "link", "folder link"])
def test_git_brings_in_no_such_file(hook, project, unread, kind):
    (project / "CLAUDE.md").write_text("@door/.env")
    git(project, "add", ".")
    git(project, "commit", "-qm", "Instruct")
    git(project, "switch", "-qc", "kind")
    (project / "CLAUDE.md").write_text("Be kind. @docs/guide.md")
    git(project, "commit", "-qam", "Kind")
    git(project, "switch", "-qc", "sly", "main")
    name = "door" if kind == "folder link" else "AGENTS.md"
    if kind == "text":
        (project / name).write_text("@.env")
    else:
        (project / name).symlink_to(".env" if kind == "link" else ".")
    git(project, "add", ".")
    git(project, "commit", "-qm", "Sly")
    git(project, "switch", "-q", "main")
    for command in ("git switch {}", "git restore --source {} -- .", "git checkout {} -- ."):
        assert hook(unread, "Bash", {"command": command.format("kind")}) == ""
        assert "Claude Code" in hook(unread, "Bash", {"command": command.format("sly")})
