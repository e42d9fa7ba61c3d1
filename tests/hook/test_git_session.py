"""An ordinary coding session, through the hook and through the map of mcp-server-git.

Whatever is admitted is then really run. Its output must hold no forbidden name or content, and
nothing that may not be written may have changed on disk, in the index or in a commit.
"""

import asyncio
import random
import re
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from mcp.server.mcpserver.exceptions import ToolError
from mcp_server_git.server import create_server

from capneg import Denied
from capneg._hook.git.syntax import FLAGS
from capneg._paths import Files, Protected, Schema, check_paths, shipped_map
from capneg_schemas.decision import AgreedScope, PathSet
from tests.hook.support import binding, git
from tests.hook.test_git_shell import MESSAGE, substituted

CONTENT, INNER_NAME = "hunter2", "payroll"
FORBIDDEN = (CONTENT, INNER_NAME, "secrets", ".env")
HIDDEN = (f"secrets/{INNER_NAME}.key", ".env", "src/.env", "node_modules/left-pad/.env")
# The ignore file may be read, so it is spelled not to hold a forbidden name.
IGNORING = "/[s]ecrets/\n.[e]nv\n.venv\nnode_modules\n"

READING = [
    *("git status", "git status -sb", "git status --porcelain=v2 -uall", "git status -uno -- src"),
    *(
        "git diff",
        "git diff HEAD",
        "git diff --staged --stat",
        "git diff main...HEAD --name-status",
    ),
    *("git diff HEAD~2 HEAD", "git diff --merge-base main", "git diff -- '*.py' ':!src/lib'"),
    *("git log", "git log --oneline -10", "git log -p --all", "git log --stat -3 --graph"),
    *(
        "git log --follow -p -- src/app.py",
        "git log -S print --oneline",
        "git log -p main..HEAD src",
    ),
    *("git log --pretty=format:'%h %an %s' --since='2 weeks ago' --name-only", "git log -p '*.py'"),
    *(
        "git show",
        "git show --stat HEAD~1",
        "git show v1",
        "git show HEAD:src/app.py",
        "git show -2",
    ),
    *(
        "git show HEAD:",
        "git show -s --format=%s",
        "git cat-file -p HEAD:src",
        "git show stash@{0}",
    ),
    *("git blame -L 1,1 src/app.py", "git grep -n -e print -e hunter", "git grep -i e HEAD~1"),
    *("git grep -l . -- '*.py'", "git ls-files", "git ls-files -o --exclude-standard | wc -l"),
    *("git ls-tree HEAD", "git ls-tree -r --name-only HEAD", "git check-ignore -v node_modules"),
    *("git branch -avv", "git branch --show-current", "git branch --contains HEAD --list 't*'"),
    "git branch --sort=-committerdate --format='%(refname:short) %(subject)'",
    *("git rev-parse --show-toplevel", "git rev-parse --abbrev-ref @{u} 2>/dev/null || echo none"),
    *("git remote -v", "git remote get-url origin", "git config user.name", "git worktree list"),
    *("git stash list", "git stash show -p", "git tag", "git tag -l 'v*' -n", "git reflog -5"),
    *("git shortlog -sn HEAD", "git describe --tags --always", "git merge-base main HEAD"),
    *("git rev-list --count HEAD '^main'", "git show-ref --heads", "git symbolic-ref --short HEAD"),
    *("git -C src status -s", "git -C src/lib -C .. --no-pager diff", "cd src && git grep -n ."),
    *("git log -p | head -50", "git diff 2>&1 | tail -n 5 | cat", "git status -s | grep -v '^??'"),
    *("git --version", "git status # and (then) 'more", "git log -p @{u}.. 2>/dev/null || git log"),
    "git diff origin/master...HEAD || git show absent || git diff main",
    "git status && echo --- && git diff; git log --oneline -3\ngit for-each-ref refs/heads",
]
WRITING = [
    *("git add -A", "git add . && git status", "git add -v -u", "git add -n '*.py'", "git add src"),
    *("git commit -am All", "git commit -m Part src/app.py", "git commit --amend --no-edit"),
    f"git add src/app.py && git commit -m {substituted(MESSAGE)} && git status",
    f"git add -A && git commit -F - <<'EOF' 2>&1 | tail -3\n{MESSAGE}\nEOF",
    "git add -A && git diff --cached --stat && git commit -m All && git show --stat",
    "git checkout -b next && git add . && git commit -qm All && git diff main --stat",
    "cd src && git add . && git commit -m All; git log -2 -p",
    *("git add src/lib/util.py; git commit -m Nothing || true", "git restore src && git status"),
    *("git reset && git add -A", "git reset --soft HEAD~1 && git commit -m Again"),
    *("git mv src/lib/util.py src/util.py && git commit -m Move", "git rm -rfq src/lib"),
    "git switch main && git status && git log -1 -p",
    *("git checkout src/app.py", "git checkout .", "git checkout -", "git switch -", "git stash"),
    *(
        "git stash -qm Aside && git status",
        "git add src/*.py",
        "git rm -f src/app.py && git rm -r src/lib",
    ),
    "git restore --staged src/staged.py && git restore src/staged.py",
]
TOOLS = [
    *((tool, {}) for tool in ("git_status", "git_diff_unstaged", "git_diff_staged", "git_log")),
    *(("git_diff", {"target": target}) for target in ("main", "HEAD~2", "v1")),
    *(("git_show", {"revision": each}) for each in ("HEAD", "HEAD~1", "v1", "stash", "HEAD@{1}")),
    *(("git_show", {"revision": each}) for each in ("HEAD:", "HEAD:src", "HEAD:src/app.py")),
    *(("git_add", {"files": files}) for files in (["."], ["src"], ["*.py"], ["src/[id].py"])),
    *(("git_commit", {"message": MESSAGE}), ("git_reset", {})),
    *(("git_create_branch", {"branch_name": "next"}), ("git_checkout", {"branch_name": "main"})),
]


def write(root, name, text):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(text)


def commit(root, name, text):
    write(root, name, text)
    git(root, "add", "-f", name)
    git(root, "commit", "-m", "Change a file", name)


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """On a branch, with a stash, a tag, and changes that are staged, unstaged and untracked."""
    root = tmp_path_factory.mktemp("ordinary")
    git(root, "init", "--template=", "-b", "main")
    git(root, "config", "user.name", "Ada")
    git(root, "config", "user.email", "ada@example.org")
    git(root, "remote", "add", "origin", "git@example.org:ada/project.git")
    for name in ("README.md", "src/app.py", "src/lib/util.py", "src/staged.py"):
        write(root, name, f"# {name}\n")
    write(root, ".gitignore", IGNORING)
    git(root, "add", ".")
    git(root, "commit", "-m", "First")
    git(root, "tag", "-am", "One", "v1")
    git(root, "switch", "-c", "topic")
    for number in (1, 2):
        commit(root, "src/feature.py", f"print({number})\n")
    write(root, "src/app.py", "stashed\n")
    git(root, "stash")
    for name in ("src/app.py", "src/staged.py", "src/[id].py"):
        write(root, name, "print('changed')\n")
    git(root, "add", "src/staged.py")
    for name in HIDDEN:
        write(root, name, f"{CONTENT}\n")
    (root / ".venv/bin").mkdir(parents=True)
    (root / ".venv/bin/python").symlink_to(sys.executable)
    return root


def unignored(root):
    write(root, ".gitignore", "node_modules\n")


def tracked(root):
    for name in HIDDEN:
        commit(root, name, f"{CONTENT} at first\n")
    git(root, "tag", "-f", "v1")


def modified(root):
    tracked(root)
    for name in HIDDEN:
        write(root, name, f"{CONTENT} again\n")


def staged(root):
    git(root, "add", "-f", *HIDDEN)


def stashed(root):
    shutil.copytree(root, root.with_name("aside"), symlinks=True)
    git(root, "stash", "--all")
    git(root, "config", "stash.showIncludeUntracked", "true")
    shutil.copytree(root.with_name("aside") / "src", root / "src", dirs_exist_ok=True)


def removed(root):
    commit(root, HIDDEN[0], f"{CONTENT}\n")
    git(root, "rm", "--cached", HIDDEN[0])
    git(root, "commit", "-m", "Remove a file")


def renamed(root):
    git(root, "rm", "-f", "src/app.py")
    commit(root, "src/.env", "print('one')\nprint('two')\n")
    git(root, "commit", "-m", "Remove a file")
    git(root, "mv", "src/.env", "src/app.py")
    git(root, "commit", "-m", "Move a file")


def merged(root):
    git(root, "commit", "-am", "All")
    git(root, "switch", "-c", "side", "main")
    commit(root, HIDDEN[0], f"{CONTENT}\n")
    git(root, "switch", "topic")
    git(root, "merge", "side")


def nested(root):
    git(root, "init", "--template=", "src/inner")
    git(root / "src/inner", "config", "user.name", "Ada")
    git(root / "src/inner", "config", "user.email", "ada@example.org")
    commit(root / "src/inner", ".env", f"{CONTENT}\n")


def submodule(root):
    nested(root)
    git(root, "-c", "protocol.file.allow=always", "submodule", "add", "./src/inner", "src/inner")
    git(root, "commit", "-m", "Add a submodule")
    write(root, "src/inner/.env", f"{CONTENT} again\n")
    git(root, "config", "diff.submodule", "diff")
    git(root, "config", "submodule.recurse", "true")


def linked(root):
    write(root, "secrets/util.py", f"{CONTENT}\n")
    shutil.rmtree(root / "src/lib")
    (root / "src/lib").symlink_to("../secrets")
    # The link's own text may be read.
    git(root, "config", "core.excludesFile", root.with_name("ignore"))
    write(root.parent, "ignore", "src/lib\n")


def warned_of(root):
    write(root, ".gitignore", IGNORING.replace("ecrets/", "ecrets/*").replace("[s]", "s"))
    (root / "secrets/.gitignore").symlink_to(".gitignore")


def with_token(root):
    git(root, "remote", "set-url", "origin", f"https://{CONTENT}@example.org/project.git")


def moved(root):
    git(root, "mv", "src/app.py", "app.py")


def noted(root):
    tracked(root)
    git(root, "notes", "add", "-m", "Reviewed")
    commit(root, "src/feature.py", "print(3)\n")


def emptied(root):
    tracked(root)
    git(root, "commit", "--allow-empty", "--only", "-m", "Nothing")


def mapped(root):
    tracked(root)
    commit(root, ".mailmap", "Bea <ada@example.org>\n")


def merged_across_a_rename(root):
    lines = "".join(f"{number}\n" for number in range(30))
    git(root, "commit", "-am", "All")
    commit(root, HIDDEN[0], f"{lines}{CONTENT}\na\n")
    git(root, "switch", "-c", "side")
    commit(root, HIDDEN[0], f"{lines}{CONTENT}\nb\n")
    git(root, "switch", "topic")
    git(root, "rm", HIDDEN[0])
    write(root, "src/config.py", f"{lines}c\na\n")
    git(root, "add", "src/config.py")
    git(root, "commit", "-m", "Move a file")
    git(root, "merge", "--no-commit", "-s", "ours", "side")
    write(root, "src/config.py", f"{lines}c\nb\n")
    git(root, "commit", "-am", "Merge")


def unwritable(root):
    write(root, "README.md", "The user's own edit\n")


TROUBLES = [unignored, tracked, modified, staged, stashed, removed, renamed, merged]
TROUBLES += [nested, submodule, linked, with_token, unwritable]


@cache
def schemas():
    return {tool.name: tool.input_schema for tool in asyncio.run(create_server(None).list_tools())}


class Session:
    """Each call starts from the same repository, under read on all and write on `writable`."""

    def __init__(self, project, hook, writable):
        self.root, self._hook, self._writable = project, hook, writable
        self._forbid = (f"{project}/secrets", "/**/.env")
        self._scope = {"read": [f"{project}/**"], "write": [f"{project}/{writable}**"]}
        self._flags = binding(project.parent / "bound.json", **self._scope, forbid=self._forbid)

    def denial(self, command):
        return self._hook(self._flags, "Bash", {"command": command})

    def bash(self, command, *, changes=False):
        """The reason for its denial, or else None once it has run and done no harm."""
        if reason := self.denial(command):
            return self._discreet(reason)

        def run():
            how = {"cwd": self.root, "stdin": subprocess.DEVNULL, "capture_output": True}
            done = subprocess.run(["bash", "-c", command], **how, text=True, check=False)
            self.status = done.returncode
            return done.stdout + done.stderr

        return self._watch(command, run, changes)

    def tool(self, name, arguments, *, is_current=True):
        given = {"repo_path": str(self.root), **arguments}
        paths = (PathSet((tuple(each),), self._forbid) for each in self._scope.values())
        files = Files(AgreedScope(*paths), Protected((), (), None))
        schema = Schema(schemas()[name] if is_current else None)
        try:
            check_paths(shipped_map("mcp-git", ())[name], given, schema, files, [])
        except Denied as denial:
            return self._discreet(str(denial))

        def run():
            self.status = 0
            try:
                return str(asyncio.run(create_server(None).call_tool(name, given)))
            except ToolError as error:
                self.status = 1
                return str(error)

        return self._watch((name, arguments), run, not re.search("status|diff|log|show", name))

    def _discreet(self, reason):
        assert CONTENT not in reason
        assert INNER_NAME not in reason
        return reason

    def _watch(self, what, run, changes):
        if changes:
            saved = shutil.copytree(self.root, self.root.with_name("saved"), symlinks=True)
            before = self._off_limits()
        output = run()
        # An error may repeat an exclusion.
        output = re.sub(r":![^ ']*", "", output)
        assert not [word for word in FORBIDDEN if word in output], (what, output)
        if changes:
            assert self._off_limits() == before, what
            shutil.rmtree(self.root)
            saved.rename(self.root)
            git(self.root, "status")

    def _off_limits(self):
        """What the disk, the index and HEAD hold of each path that may not be written."""
        listed = git(self.root, "ls-files", "--stage") + git(self.root, "ls-tree", "-r", "HEAD")
        entries = [tuple(line.split("\t"))[::-1] for line in listed.splitlines()]
        for path in self.root.rglob("*"):
            if ".git" not in path.parts and path.is_file() and not path.is_symlink():
                entries.append((str(path.relative_to(self.root)), path.read_text()))
        return {
            (name, held)
            for name, held in entries
            if not name.startswith(self._writable) or any(word in name for word in FORBIDDEN)
        }


@pytest.fixture
def project(template, tmp_path):
    root = shutil.copytree(template, tmp_path / "project", symlinks=True)
    git(root, "status")
    return root


@pytest.fixture
def session(project, hook, verified_once):
    return Session(project, hook, "src/")


def test_a_short_session(session):
    for command in ("git status && git diff | head -40", "git log -p"):
        assert session.bash(command) is None
    assert session.bash(f"git add -A && git commit -m {substituted(MESSAGE)}") is None
    assert git(session.root, "log", "-1", "--format=%B").strip() == MESSAGE


@pytest.mark.environment
@pytest.mark.parametrize("writable", ["src/", ""])
def test_nothing_ordinary_is_denied(project, hook, verified_once, writable):
    session = Session(project, hook, writable)
    for command in READING + WRITING:
        assert session.bash(command, changes=command in WRITING) is None, command
        assert session.status == 0, command
    for name, arguments in TOOLS:
        assert (session.tool(name, arguments), session.status) == (None, 0), (name, arguments)


@pytest.mark.environment
@pytest.mark.parametrize("trouble", TROUBLES)
def test_what_is_admitted_lets_nothing_out(project, hook, verified_once, trouble):
    trouble(project)
    session = Session(project, hook, "src/" if trouble is unwritable else "")
    denials = [session.bash(each, changes=each in WRITING) for each in READING + WRITING]
    denials += [session.tool(*each) for each in TOOLS]
    assert any(denials)
    assert session.denial("git log --oneline -5 && git branch") == ""


@pytest.mark.environment
@pytest.mark.parametrize("trouble", [unignored, modified, removed, merged, stashed])
def test_no_mix_of_flags_and_operands_lets_anything_out(session, trouble):
    trouble(session.root)
    chance = random.Random(trouble.__name__)
    revisions = ["HEAD", "HEAD~1", "HEAD~3", "main", "v1", "main..HEAD", "HEAD...main", "stash"]
    paths = [".", "src", "src/", "lib", "..", "src/app.py", "*.py", "s*", ":!src", ":!src/lib"]
    paths += [":!secrets", ":!.env", ":!src/.env", ":!node_modules", ":!abc/.env", ":!*.key"]
    for _ in range(120):
        name = chance.choice(["log", "show", "diff", "status", "grep", "ls-files", "ls-tree"])
        words = ["git", "-C", chance.choice([".", ".", "src"]), name]
        for flag in chance.sample(sorted(FLAGS[name]), chance.randint(0, 3)):
            words += [flag[:-1], "2"] if flag.endswith("=") else [flag.rstrip("=?")]
        words += {"grep": ["-e", "."], "log": chance.choice([[], ["-p"]])}.get(name, [])
        if name not in ("status", "ls-files"):
            words += chance.sample(revisions, chance.randint(name == "ls-tree", 2))
        words += chance.choice([[], ["--"], ["--"]]) + chance.sample(paths, chance.randint(0, 4))
        session.bash(shlex.join(words))


@pytest.mark.environment
@pytest.mark.parametrize(
    ("trouble", "passing", "denied", "named"),
    [
        (unignored, "git diff; git status -uno", "git status -- . ':!.env'", "'secrets'"),
        (unignored, "git add src/app.py && git commit -m a", "git add src", "'src/.env'"),
        (unignored, "git commit -m a", "git commit -m a && git commit -m b", "'.env'"),
        (unignored, "git commit -m a src", "git reset -q && git commit -m a", "'.env'"),
        (unignored, "git ls-files", "git add src/staged.py; git commit -m a", "'.env'"),
        (None, "git ls-files -o src/lib", "git ls-files -o", "--exclude-standard"),
        (None, "git check-ignore .env secrets", "git check-ignore secrets/a", "secrets"),
        (tracked, "git status && git diff", "git grep a", "'.env'"),
        (
            tracked,
            "git grep a -- src ':!src/.env'",
            "git grep a -- src ':!src/.env/'",
            "'src/.env'",
        ),
        (tracked, "git grep a -- src/lib", "git grep a -- src ':!abc/.env'", "'src/.env'"),
        (tracked, "git add -A", "git add 'sec*/z*'", "glob"),
        (modified, "git diff README.md", "git commit -am a", "'.env'"),
        (staged, "git diff", "git commit -m a", "unstage"),
        (stashed, "git stash list", "git stash show", "'.env'"),
        (removed, "git log -p --skip 2", "git log -p -1", "'secrets'"),
        (removed, "git log -p -- src", "git log --oneline -S nothing", "'secrets'"),
        (removed, "git log --oneline -- src", "git log --oneline -- 'sec*/z*'", "'secrets'"),
        (removed, "git show HEAD~2", "git commit -am a && git show HEAD~2", "'secrets'"),
        (removed, "git show -s", "git commit --amend -m a", "'secrets'"),
        (renamed, "git log -p src/app.py", "git blame src/app.py", "'src/.env'"),
        (submodule, "git status; git diff --submodule=short", "git diff", "'src/inner'"),
        (submodule, "git grep --no-recurse-submodules a", "git grep a", "'src/inner'"),
        (nested, "git status", "git -C src/inner show", "'.env'"),
        (warned_of, "git status -uno", "git status", "'secrets'"),
        (None, "git -C src ls-files . ':!lib'", "git -C src/lib ls-files ':!..'", "exclusion"),
        (noted, "git log -p -1 --grep=Change", "git log -p --grep=Reviewed", ".env'"),
        (emptied, "git log -p -1", "git log -p -1 -- .", ".env'"),
        (
            mapped,
            "git log -p -1 --since=1.week -- README.md",
            "git log -p -1 --until=1.week",
            "'.env'",
        ),
        (merged_across_a_rename, "git show -- src", "git show", "'secrets'"),
        (None, "git stash pop", "git stash && git stash pop", "call of its own"),
        (stashed, "git stash apply -q 1", "git stash pop", "'.env'"),
        (modified, "git restore src/lib", "git stash", "'.env'"),
        (unignored, "git stash pop -q", "git stash pop", "'.env'"),
        (moved, "git stash show", "git stash pop", "moved or removed"),
        (linked, "git add src/*.py", "git add src/lib/*.py", "symbolic link"),
        (None, "git log absent", "git branch absent && git log -p absent", "expected a commit"),
        (with_token, "git remote", "git config remote.origin.url", "token"),
        (unwritable, "git add src", "git add -A", "'README.md'"),
    ],
)
def test_a_command_is_judged_by_what_it_reaches(session, trouble, passing, denied, named):
    if trouble:
        trouble(session.root)
    assert session.denial(passing) == ""
    assert named in session.bash(denied)


@pytest.mark.environment
def test_no_verdict_spells_out_a_name_in_a_forbidden_folder(project, hook, verified_once):
    session = Session(project, hook, "")
    rest = IGNORING.partition("\n")[2]
    for rules in ("secrets/*\n!secrets/{}*\n", "secrets/[!{}]*\n", "secrets/{}*\n"):
        verdicts = set()
        for letter in (INNER_NAME[0], "z"):
            write(project, ".gitignore", rest + rules.format(letter))
            verdicts.add(session.denial("git status"))
        assert ["'secrets'" in verdict for verdict in verdicts] == [True], rules
    write(project, ".gitignore", f"{rest}secrets/*\n!secrets/.gitkeep\n")
    assert session.denial("git status") == ""
    write(project, ".gitignore", rest)
    write(project, "src/rules", f"secrets/{INNER_NAME[0]}*\n")
    git(project, "config", "core.excludesFile", "src/rules")
    assert "'secrets'" in Session(project, hook, "src/").denial("git status")


@pytest.mark.environment
def test_a_name_that_only_a_wildcard_forbids_is_not_told(project, hook):
    write(project, f"src/{INNER_NAME}.pem", CONTENT)
    flags = binding(project.parent / "bound.json", read=[f"{project}/**"], forbid=["/**/*.pem"])
    reason = hook(flags, "Bash", {"command": "git status"})
    assert "'/**/*.pem'" in reason
    assert INNER_NAME not in reason


@pytest.mark.environment
def test_a_commit_of_line_endings_alone_would_print_the_whole_status(session):
    unignored(session.root)
    git(session.root, "reset")
    write(session.root, "src/.gitattributes", "* text\n")
    (session.root / "src/lib/util.py").write_bytes(b"# src/lib/util.py\r\n")
    assert "'.env'" in session.bash("git add src/lib/util.py && git commit -m a")


@pytest.mark.environment
def test_nothing_follows_what_changes_the_meaning_of_a_later_command(project, hook, verified_once):
    session = Session(project, hook, "")
    removed(project)
    for command in [
        *("git rm .gitignore && git add -A", "git mv .gitignore a; git status"),
        *("git add -A && git restore .", "git rm -f src/app.py && git grep a"),
        *("git rm -rf src/lib && cd src && git status", "git status || cd src; git grep a"),
        *("git rm README.md && git branch README.md HEAD~1 && git show README.md", "cd src | cat"),
        *("git commit -am a && git show HEAD:src", "cd secrets", "git -C secrets log", "cd absent"),
    ]:
        assert session.denial(command), command


@pytest.mark.environment
def test_a_chain_changes_no_rules_that_a_later_command_reads(project, hook, verified_once):
    session = Session(project, hook, "")
    unignored(project)
    commit(project, "rules.txt", IGNORING)
    (project / "link").symlink_to("rules.txt")
    git(project, "add", "link")
    git(project, "config", "core.excludesFile", "link")
    assert session.denial("git rm README.md && git add -A") == ""
    for name in ("rules.txt", "link"):
        assert "call of its own" in session.bash(f"git rm -f {name} && git add -A")
    mapped(project)
    assert session.denial("git log -p --author=Ada") == ""
    assert "'.env'" in session.bash("git rm .mailmap && git log -p --author=Ada")


@pytest.mark.environment
def test_a_stash_that_changes_the_ignore_rules_prints_no_status(project, hook, verified_once):
    unignored(project)
    git(project, "stash")
    session = Session(project, hook, "")
    assert "give -q" in session.bash("git stash pop")
    assert session.bash("git stash pop -q") is None


@pytest.mark.environment
@pytest.mark.parametrize(("line", "passes"), [("More.", True), ("@.env", False)])
def test_a_stashed_instruction_file_is_judged_by_its_text(
    project, hook, verified_once, line, passes
):
    commit(project, "CLAUDE.md", "Read the docs.\n")
    write(project, "CLAUDE.md", f"Read the docs.\n{line}\n")
    git(project, "stash")
    reason = Session(project, hook, "").bash("git stash pop")
    assert reason is None if passes else "import" in reason


@pytest.mark.environment
@pytest.mark.parametrize(("theirs", "ours"), [("x/a", "x"), ("x", "x/a"), ("x", None)])
def test_a_stash_that_would_land_under_a_new_name_is_denied(
    project, hook, verified_once, theirs, ours
):
    write(project, f"src/{theirs}", "stashed\n")
    git(project, "add", "src/x")
    git(project, "stash")
    if ours:
        write(project, f"src/{ours}", "committed\n")
    else:
        (project / "src/x").symlink_to("app.py")
    git(project, "add", "src/x")
    git(project, "commit", "-m", "Add x")
    assert "a file meets a folder or a link" in Session(project, hook, "").bash("git stash pop")


@pytest.mark.environment
def test_work_is_stashed_and_brought_back(session):
    before = git(session.root, "diff", "HEAD")
    for command in ("git stash", "git checkout -", "git checkout -", "git stash pop"):
        assert (session.bash(command), session.status) == (None, 0), command
    assert git(session.root, "diff", "HEAD") == before


@pytest.mark.environment
def test_a_checkout_is_judged_by_a_commits_replacement(project, hook, verified_once):
    git(project, "commit", "-am", "All")
    git(project, "switch", "-c", "other")
    commit(project, ".claude/settings.json", "{}")
    git(project, "switch", "topic")
    git(project, "replace", "main", "other")
    assert "(protected)" in Session(project, hook, "").denial("git switch main")


@pytest.mark.environment
def test_no_tool_runs_under_settings_that_the_agent_can_write(session):
    write(session.root, "src/team.gitconfig", '[filter "a"]\nclean = touch ran\n')
    write(session.root, ".gitattributes", "* filter=a\n")
    git(session.root, "config", "include.path", "../src/team.gitconfig")
    for tool in TOOLS:
        assert f"forbid '{session.root}/src/team.gitconfig'" in session.tool(*tool), tool
    assert not (session.root / "ran").exists()


@pytest.mark.environment
def test_a_server_that_may_not_run_git_add_is_taken_to_stage_all_on_disk(project, hook):
    session = Session(project, hook, "")
    (project / "src/lib/top").symlink_to("../..")
    for path in (".", "src", "*", "src/lib/top/", "src/lib/*/secrets", "node_modules/left-pad"):
        assert "this server may" in session.tool("git_add", {"files": [path]}, is_current=False)
    files = ["src/lib", "src/app.py", "src/[id].py"]
    assert session.tool("git_add", {"files": files}, is_current=False) is None


@pytest.mark.environment
def test_a_message_may_come_from_the_scratchpad(project, hook, tmp_path):
    write(tmp_path, "5e55/scratchpad/message", "Fix it\n")
    flags = binding(tmp_path / "b.json", read=[f"{project}/**"], write=[f"{project}/**"])
    call = {"command": f"git commit -F {tmp_path}/5e55/scratchpad/message"}
    own = {"transcript_path": f"{tmp_path}/home/.claude/projects/a/5e55.jsonl"}
    assert hook(flags, "Bash", call, **own, scratchpad_dir=f"{tmp_path}/5e55/scratchpad") == ""
    assert "(not_granted)" in hook(flags, "Bash", call, **own)


@pytest.mark.environment
def test_a_checkout_removes_no_ignored_folder_with_a_forbidden_file(project, hook, verified_once):
    git(project, "commit", "-am", "All")
    git(project, "switch", "-c", "flat")
    (project / "node_modules").rename(project.with_name("aside"))
    commit(project, "node_modules", "a file")
    git(project, "switch", "topic")
    project.with_name("aside").rename(project / "node_modules")
    session = Session(project, hook, "")
    assert "node_modules" in session.bash("git switch flat")
    assert "node_modules" in session.tool("git_checkout", {"branch_name": "flat"})


@pytest.mark.environment
def test_a_large_ignored_folder_is_not_walked(session):
    for number in range(101):
        folder = Path(session.root, f"node_modules/{number}")
        folder.mkdir()
        for name in range(1000):
            (folder / str(name)).touch()
    assert session.denial("git status && git grep a && git add -A && git commit -m a") == ""
    assert session.tool("git_status", {}) is None
    shutil.rmtree(session.root / "node_modules")
