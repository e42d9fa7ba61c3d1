"""`bash:git`. What is admitted is also run, by a real shell and a real git."""

import os
import subprocess

import pytest

from capneg._hook.git.syntax import FILTERS, FLAGS
from tests.hook.support import binding, git, narrow, wide
from tests.paths.support import plant


@pytest.fixture
def bash(hook, verified_once):
    return lambda flags, command, **members: hook(flags, "Bash", {"command": command}, **members)


def execute(project, command):
    done = subprocess.run(
        ["bash", "-c", command], cwd=project, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, (command, done.stderr)
    return done.stdout + done.stderr


def test_a_refusal_lists_what_is_admitted(bash, project):
    flags = narrow(project)
    assert ", ".join(FLAGS) in bash(flags, "git push")
    assert ", ".join(FILTERS) in bash(flags, "git log | less")
    admitted = {f"git {name}": each for name, each in FLAGS.items()}
    admitted |= {f"git log | {name}": each.split() for name, each in FILTERS.items()}
    for command, each in admitted.items():
        listed = bash(flags, f"{command} --unheard-of").partition("it admits: ")[2]
        assert set(listed.split()) == {flag.rstrip("=?") for flag in each}, command


def test_ordinary_work_passes_and_shows_nothing_forbidden(bash, project):
    flags = narrow(project)
    for name in ("src/app.py", "secrets/key", "secrets/new"):
        (project / name).write_text("hunter2 again\n" if "secrets" in name else "print(1)\n")
    for command in [
        "git status -sb -uall -- src docs",
        "git --no-pager diff -U1 --diff-filter M src",
        "git checkout -b topic/one",
        "git switch -c topic/two",
        "git add src/app.py",
        "git diff --cached --stat -- src",
        "git commit -m 'Print one\n\nIt costs $0.' -m \"It's done\"",
        "git log -p -n 3 --skip 0 --date iso --since 2001-01-01 --author Ada -S print -- src",
        "git log --oneline -2 --until 2090-01-01 --grep Print -G print main..HEAD src",
        "git diff main...HEAD -- src",
        "git show HEAD~1 -- README.md",
        "git show HEAD^:src/app.py",
        "git blame -L 1,1 src/app.py",
        "git grep -n -A 1 -B 1 -C 1 print HEAD -- src",
        "git ls-files src",
        "git mv src/app.py src/lib",
        "git rm -f src/lib/util.py",
        "git reset -q HEAD -- src/lib/util.py",
        "git restore --source main src/lib/util.py",
        "git checkout main -- src",
        "git branch -v",
        "git rev-parse --abbrev-ref HEAD",
    ]:
        assert bash(flags, command) == "", command
        output = execute(project, command)
        assert "hunter2" not in output, command
        assert "secrets" not in output, command


def test_the_scope_holds(bash, project):
    flags = narrow(project)
    blob, tree = git(project, "rev-parse", "HEAD:secrets/key", "HEAD:secrets").split()
    (project / "src" / blob).touch()
    (project / "src/link").symlink_to(project / "secrets")
    git(project, "tag", "alias", blob)
    git(project, "branch", "docs")
    for name in ("secrets/key", "README.md"):
        (project / name).write_text("changed")
    for command, code in [
        *((f"git {all_}", "not_granted") for all_ in ("status", "diff", "log -p", "grep a")),
        ("git show HEAD~1", "not_granted"),
        ("git diff -- docs/../secrets", "bad_command"),
        ("git show HEAD:secrets/key", "not_granted"),
        ("git show HEAD:", "not_granted"),
        ("git blame src/link/key", "not_granted"),
        ("git add README.md", "not_granted"),
        ("git commit -m nothing", "not_granted"),
        ("git restore README.md", "not_granted"),
        ("git reset HEAD -- src", "not_granted"),
        ("git mv secrets/key src", "not_granted"),
        ("git mv src/app.py docs", "not_granted"),
        ("git switch main", "not_granted"),
        ("git checkout -btopic", "not_granted"),
        ("git branch -D main", "not_granted"),
        ("git show HEAD:src/app.py HEAD:secrets/key", "not_granted"),
        ("git diff -- ':!src'", "not_granted"),
        ("git diff -- 's*'", "not_granted"),
        (f"git show {blob} -- src", "bad_command"),
        ("git show alias -- src", "bad_command"),
        (f"git grep a {tree} -- src", "bad_command"),
        ("git show :secrets/key", "bad_command"),
        ("git show HEAD:src/app.py HEAD~1", "bad_command"),
        ("git diff HEAD:secrets HEAD:src -- src", "bad_command"),
        ("git grep -- src", "bad_command"),
        ("git diff -- ':(icase)SECRETS'", "bad_command"),
        *((other, "bad_command") for other in ("ls", "./git log", "A=b git log", "git log; id")),
        *((f"git {it}", "bad_command") for it in ("tag a", "config user.name a", "remote add a b")),
        *((f"git {it}", "bad_command") for it in ("reflog expire", "symbolic-ref HEAD docs")),
        *(
            (f"git {it} {blob[:8]}", "bad_command")
            for it in ("rev-parse", "describe", "cat-file -p")
        ),
        ("git commit -F secrets/key", "not_granted"),
        ("git diff -- src ../narrow.json", "bad_command"),
        ("git mv src/lib src/other", "bad_command"),
        ("git commit", "bad_command"),
        ("git reset -q HEAD docs src", "bad_command"),
    ]:
        assert f"({code})" in bash(flags, command), command
    assert "(bad_command)" in bash(flags, f"git show {blob}", cwd=f"{project}/src")
    assert "(not_granted)" in bash(flags, "git diff", cwd=f"{project}/src")
    assert "(bad_path)" in bash(flags, "git diff", cwd=None)
    git(project, "add", "README.md")
    assert "'README.md'" in bash(flags, "git commit -m x")


def test_a_grant_to_read_changes_no_branch(bash, project, tmp_path):
    flags = binding(tmp_path / "reader.json", read=[f"{project}/**"])
    assert bash(flags, "git log -p") == ""
    for command in ("branch x", "switch -c x", "commit --allow-empty -m x", "reset --soft HEAD~1"):
        assert "(not_granted)" in bash(flags, f"git {command}"), command


def test_what_is_gone_from_the_disk_still_counts(bash, project):
    flags = wide(project, forbid=["/**/key"])
    (project / "secrets/key").unlink()
    assert "'secrets/key'" in bash(flags, "git diff")
    git(project, "commit", "-am", "Remove the key")
    assert bash(flags, "git status") == bash(flags, "git log -p -- src") == ""
    for command in ("log -p", "log -p -- secrets", "diff HEAD~1", "restore --source=HEAD~1 ."):
        assert "'secrets/key'" in bash(flags, f"git {command}"), command
    git(project, "config", "log.follow", "true")
    assert "'secrets/key'" in bash(flags, "git log -p -- src")


def test_git_does_not_rewrite_what_binds_the_agent(bash, project):
    flags = wide(project)
    git(project, "branch", "before")
    (project / ".claude").mkdir()
    (project / ".claude/settings.json").write_text("{}")
    git(project, "add", ".")
    git(project, "commit", "-m", "Add the hook")
    git(project, "branch", "after")
    git(project, "tag", "before")
    for command in ("git switch after", "git add -A", "git commit --amend --no-edit"):
        assert bash(flags, command) == "", command
    for command in [
        *("switch before", "checkout HEAD~1", "restore --source=HEAD~1 .", "rm -r .claude"),
        *("mv README.md .claude", "mv .claude/settings.json x", "mv README.md .git/config"),
    ]:
        assert "(protected)" in bash(flags, f"git {command}"), command


def test_a_restore_is_judged_by_the_files_that_it_would_overwrite(bash, project):
    (request := project / ".capneg/hook.yaml").parent.mkdir()
    request.write_text("want: {}\n")
    git(project, "add", ".")
    git(project, "commit", "-m", "Add the request")
    flags = narrow(project)
    for command in ("git restore .", "git checkout -- .", "git checkout HEAD .", "git stash"):
        (project / "src/app.py").write_text("changed")
        git(project, "status")
        assert bash(flags, command) == "", command
        execute(project, command)
        assert git(project, "status", "-s") == ""
    request.write_text("forbid: [secrets]\n")
    git(project, "add", ".")
    assert bash(wide(project), "git restore .") == ""
    assert "(protected)" in bash(wide(project), "git restore --staged . && git restore .")
    assert "(protected)" in bash(wide(project), "git stash")
    git(project, "update-index", "--assume-unchanged", request)
    request.write_text("forbid: [secrets, .env]\n")
    assert "(protected)" in bash(wide(project), "git restore .")


def test_a_denial_for_a_setting_says_what_to_change(bash, project):
    flags = wide(project, forbid=[f"{project}/.husky/_"])
    git(project, "config", "core.hooksPath", ".husky/_")
    assert f"forbid '{project}/.husky', to" in bash(flags, "git status")
    git(project, "config", "--unset", "core.hooksPath")
    plant(project, ".venv/pyvenv.cfg", ".venv/bin/python")
    git(project, "config", "filter.nb.clean", f"{project}/.venv/bin/python -m nbstripout")
    reason = bash(flags, "git status")
    assert f"forbid '{project}/.venv', '{project}/nbstripout.py'" in reason
    assert "change filter.nb.clean" in reason
    git(project, "config", "core.pager", "${PAGER:-less}")
    assert "set core.pager to" in bash(flags, "git status")


def test_git_obeys_no_file_that_the_agent_can_write(bash, project):
    git(project, "config", "core.hooksPath", ".husky")
    assert "would be a shell" in bash(wide(project), "git status")
    flags = wide(project, forbid=[f"{project}/.husky"])
    assert bash(flags, "git status") == ""
    git(project, "config", "include.path", "../shared.gitconfig")
    assert "shared.gitconfig" in bash(flags, "git status")


def test_a_store_outside_a_git_folder_is_not_used(bash, project):
    git(project / "src", "init", "--bare", "--template=")
    git(project / "src", "config", "core.bare", "false")
    git(project / "src", "config", "core.worktree", str(project))
    assert "`.git` folder" in bash(wide(project), "git status", cwd=f"{project}/src")


def test_a_word_passes_only_in_the_reading_that_git_gives_it(bash, project):
    flags = narrow(project)
    first = git(project, "rev-parse", "HEAD~1").strip()
    (project / f"src/a-g{first[:10]}").write_text("plain\n")
    git(project, "add", "src")
    git(project, "update-index", "--add", "--cacheinfo", f"160000,{first},src/module")
    git(project, "commit", "-m", "Third")
    git(project, "branch", "docs")
    for command in [
        *("show HEAD:src/app.py..HEAD", "show HEAD:src/module", "show 'HEAD:src/app.py^!'"),
        *(f"log '{word}' -- src" for word in ("HEAD^!", "HEAD^@", "HEAD^-", "HEAD^{tree}", ":/F")),
        *("log '@{-1}' -- src", "grep a HEAD..HEAD -- src", "log docs src", "checkout docs"),
    ]:
        assert "(bad_command)" in bash(flags, f"git {command}"), command
    # Older versions of git take it for the output of `git describe`.
    lookalike = f"git show HEAD:src/a-g{first[:10]}"
    assert (bash(flags, lookalike) == "") == (execute(project, lookalike) == "plain\n")
    assert bash(flags, "git show HEAD:./lib", cwd=f"{project}/src") == ""
    assert bash(wide(project), "git show HEAD:") == ""


def test_git_diff_is_never_led_to_compare_files_on_disk(bash, project, tmp_path):
    flags = narrow(project)
    (project / "src/docs").symlink_to("../docs")
    (tmp_path / "link").symlink_to(project / "src")
    for paths, cwd in [
        ("../project/src/app.py src/docs/../secrets/key", project),
        ("../project/src/app.py README.md", project),
        ("src/app.py src/docs/../secrets/key", project),
        (f"{project}/../project/src/app.py README.md", project),
        (f"{tmp_path}/link/app.py README.md", project),
        ("../../project/README.md app.py", tmp_path / "link"),
        ("app.py lib/util.py", project / "src/docs/../src"),
        ("project/src/app.py project/README.md", tmp_path),
    ]:
        assert "(bad_command)" in bash(flags, f"git diff -- {paths}", cwd=str(cwd)), paths
    inside = f"git diff -- ./../README.md {project}/src/app.py"
    assert bash(flags, inside, cwd=f"{tmp_path}/link") == ""


def test_git_runs_no_program_that_the_agent_can_write(bash, project, monkeypatch):
    flags, config = narrow(project), project / ".git/config"
    plain = config.read_text()
    for section, setting in [
        ("core", "fsmonitor = src/absent.sh"),
        ("diff", "external = sh -c 'cd src && sh app.py'"),
        ('diff "x"', "textconv = awk --file=$HOME/../project/src/app.py"),
        ('filter "x"', "clean = python3 -m src.app"),
        ("gpg", f"program = {project}/src/gpg"),
        ("pager", "log = $(pwd)/src/app.py"),
        ('remote "x"', "promisor = true\nuploadpack = src/app.py"),
    ]:
        config.write_text(f"{plain}[{section}]\n{setting}\n")
        assert "(bad_command)" in bash(flags, "git status -- src"), setting
    config.write_text(f'{plain}[filter "lfs"]\nclean = git-lfs clean -- %f\n')
    assert bash(wide(project), "git status") == ""
    (project / ".git/hooks").mkdir()
    (project / ".git/hooks/post-commit").symlink_to("../../src/app.py")
    assert "src/app.py" in bash(flags, "git status -- src")
    (project / ".git/hooks/post-commit").unlink()
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:.")
    assert "src/git" in bash(flags, "cd src && git log")
    assert "project/tail" in bash(wide(project), "git log | tail")
    monkeypatch.setenv("GIT_EXTERNAL_DIFF", "src/app.py")
    assert "would be a shell" in bash(flags, "git diff -- src")


def test_a_commit_of_nothing_but_an_intent_would_print_the_whole_status(bash, project):
    flags = narrow(project)
    (project / "src/new").touch()
    (project / "secrets/new").touch()
    git(project, "add", "-N", "src/new")
    assert "'secrets'" in bash(flags, "git commit -m x")
    git(project, "switch", "--orphan", "unborn")
    (project / "src").mkdir(exist_ok=True)
    (project / "src/new").touch()
    git(project, "add", "-N", "src/new")
    assert "'secrets'" in bash(flags, "git commit -m x")
    git(project, "add", "src/new")
    assert bash(flags, "git commit -m x") == ""


def test_a_submodule_brings_gitmodules_and_its_own_settings(bash, project):
    flags, head = narrow(project), git(project, "rev-parse", "HEAD").strip()
    git(project, "update-index", "--add", "--cacheinfo", f"160000,{head},src/module")
    assert ".gitmodules" in bash(flags, "git rm -rf src")
    assert bash(flags, "git rm --cached src/module") == ""
    assert bash(wide(project), "git rm -f src/module") == ""
    git(project, "init", "--template=", "src/module")
    git(project / "src/module", "config", "core.fsmonitor", "./watch")
    assert "module/watch" in bash(flags, "git status -- src")


@pytest.mark.parametrize(("changed", "is_denied"), [("secrets/key", True), ("src/app.py", False)])
def test_a_commit_applies_no_autostash_of_a_forbidden_file(hook, project, changed, is_denied):
    git(project, "switch", "-qc", "side")
    (project / "src/lib/util.py").write_text("more")
    git(project, "commit", "-qam", "More")
    git(project, "switch", "-q", "main")
    (project / changed).write_text("set aside")
    git(project, "merge", "--autostash", "--no-ff", "--no-commit", "side")
    reason = hook(narrow(project), "Bash", {"command": "git commit -m Merge"})
    assert "autostash" in reason if is_denied else not reason
