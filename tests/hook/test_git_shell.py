"""The shell's language as `bash:git` reads it, held against real shells.

`TEST_SHELLS` names more of them, separated by colons, such as zsh or the bash 3.2 of macOS.
"""

import os
import random
import shutil
import subprocess
from itertools import chain

import pytest

from capneg import Denied
from capneg._hook.git.shell import SUBSTITUTED, read_script
from capneg._hook.git.syntax import check_filter, parse_git

SHELLS = sorted(
    {*filter(None, map(shutil.which, ("bash", "zsh", *os.getenv("TEST_SHELLS", "").split(":"))))}
)
MESSAGE = """Don't drop "quoted" text :)

1) `code`, $(touch ran) and ${HOME}; a \\ and a # too
)" ; touch ran ; echo "
EOF is only a word here, as are "{a,b}" and *.

Co-Authored-By: Claude <noreply@anthropic.com>"""
# Each `git` records its words in a file, so that neither a pipe nor a redirection hides them.
RECORDING = r"""git() { printf '%s\0' "$@" $'\2' >> "$RECORD"; }""" + "\n"


def substituted(text):
    return f"\"$(cat <<'EOF'\n{text}\nEOF\n)\""


def run(shell, script, folder):
    """The words that each git was given, and what the shell complained of."""
    record = folder / "record"
    record.write_bytes(b"")
    done = subprocess.run(
        [shell, "-c", f'{RECORDING}eval "$1"', "shell", script],
        cwd=folder,
        env={"PATH": os.environ["PATH"], "RECORD": str(record), "HOME": str(folder)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    calls = record.read_bytes().decode().split("\2\0")[:-1]
    return [call.split("\0")[:-1] for call in calls], done.stderr


def words_of(script):
    return [command.words[1:] for each in read_script(script) for command in each.commands]


def is_admitted(script):
    try:
        read_script(script)
    except Denied:
        return False
    return True


@pytest.mark.parametrize("shell", SHELLS)
def test_words_are_those_that_the_shell_passes_on(shell, tmp_path):
    script = r"""git HEAD~2 HEAD^^ a~1..b^ -m 'a $(b) "c";\n*' "it's #1!" --x='a b'c '' é=1 @ 5% &&
        git @{u}..HEAD stash@{0}^ :!x 'it'\''s' \[id\] "a\|b \"c\" \$d \\ e$" 2>&1 \
          last >/dev/null; git - <<'EOF' && git after
$(touch ran) '
EOF
git end # it's; git $(touch ran) \
git '#' really"""
    assert run(shell, script, tmp_path) == (words_of(script), b"")


@pytest.mark.parametrize("shell", SHELLS)
def test_a_message_may_hold_any_text_unless_the_shell_would_run_it(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_SHELL", shell)
    script = f"git -m {substituted(MESSAGE)}"
    is_intact = run(shell, script, tmp_path) == ([["-m", MESSAGE]], b"")
    assert is_admitted(script) == is_intact
    assert is_admitted(f"git -m {substituted('Fix the parser (#12) and [this](https://a.b/c)')}")


def test_an_old_bash_is_given_no_message_that_it_would_misread(tmp_path, monkeypatch):
    old = tmp_path / "bash"
    old.write_text("#!/bin/sh\necho 'GNU bash, version 3.2.57(1)-release'\n")
    old.chmod(0o755)
    monkeypatch.setenv("SHELL", str(old))
    with pytest.raises(Denied, match=r"too old.*-F - <<'EOF'"):
        read_script(f"git commit -m {substituted(MESSAGE)}")
    assert is_admitted(f"git commit -F - <<'EOF'\n{MESSAGE}\nEOF")


@pytest.mark.environment
@pytest.mark.parametrize("shell", SHELLS)
def test_the_shell_runs_just_what_was_read_of_any_admitted_script(shell, tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_SHELL", shell)
    marks = [*"'\"`$\\()#{},~^!*=:@ \t\n;a1", "$(", "\\\n", "@{1}", "..", "EOF", "\nEOF", "EO"]
    marks += ["'a'", '"b"', " 2>&1", " && git ", "; git ", "\ngit ", ')"', "<<X", "case ", "é"]
    chance, admitted = random.Random(0), 0
    (tmp_path / "a1").touch()
    while admitted < 600:
        text = "".join(chance.choices(marks, k=chance.randint(1, 8)))
        forms = (f"git x{text}", f"git x {text}", f"git x {substituted(text)} y; git z")
        script = chance.choice([*forms, f"git x <<'EOF' && git y\n{text}\nEOF\ngit z"])
        if not is_admitted(script) or any(
            p.commands[0].words[0] != "git" for p in read_script(script)
        ):
            continue
        admitted += 1
        calls, complaint = run(shell, script, tmp_path)
        read = words_of(script)
        assert (complaint, [*map(len, calls)]) == (b"", [*map(len, read)]), script
        for ours, theirs in zip(chain(*read), chain(*calls), strict=True):
            assert SUBSTITUTED in ours or ours == theirs, script


def test_anything_but_the_listed_commands_is_refused():
    for script in [
        *(f"git status{end}" for end in (" &", "\rid", "#x", " &&", " | ", " ;;", "\n&& git log")),
        *(f"git status {end}" for end in (">x", "<x", "2>x", "<(id)", "'", '"', "(a)", "|& cat")),
        *(f"git status {end}" for end in (">/dev/null/x", ">>/dev/null", "3>&1", "<<<a", "<<E\nE")),
        *(f"git add {word}" for word in ("$(id)", "`id`", "$X", '"$X"', '"`id`"', '"a\\"', "$'a'")),
        *(
            f"git add {word}"
            for word in ("*", "a?", "*/a", "a/.*", "a/**", "[a]", "{a,b}", "~", "a=~", "=id", "a^b")
        ),
        *(
            f"git log | {end}"
            for end in ("sh", "head a", "cat - a", "tail -f", "grep a b", "git log")
        ),
        *(f"git log | {end}" for end in ("grep -r a", "grep -e a b", "sort -o a", "uniq -- a b")),
        *(f"git commit -m {substituted(text)}" for text in ("EOF)", "EO\\\nF", "a\\", "EOF\nid")),
        *(f"git {start} {substituted('a')}" for start in ("add", "commit -F", "log --grep")),
        *('git commit -m "$(cat <<EOF\n$(id)\nEOF\n)"', "git commit -F - <<EOF\n`id`\nEOF"),
        *("git commit -m \"$(cat a <<'E'\nE\n)\"", "git commit -F - <<'E' -m 'a\nE\n'\nE"),
        *(
            "",
            "git",
            "git st",
            "git stash -u",
            "git stash drop",
            "git 'stash list'",
            "git worktree add a",
        ),
        *("git -c alias.x=y x", "git -c core.pager=id log", "git --git-dir=x log", "git -p log"),
        *("git commit -m a/*", "git -C a add a/*", "# git status", "git status && # a"),
        *("git config --list", "git push", "git fetch --upload-pack=x", "git apply x"),
        *("git diff --output=x", "git diff --ext-diff", "git diff --no-index a b", "git diff -Ox"),
        *("git log --outp=x", "git log --onel", "git log --full-diff", "git rev-list --objects @"),
        *("git log --format=%GS", "git log -L1,2:a", "git log -S --output=x", "git log --help"),
        *("git commit -m", "git commit -m -- x", "git commit -a-amend", "git commit --all=x"),
        *("git add --pathspec-from-file=x", "git add -", "git add -f a", "git status --ignored"),
        *("git grep -Ox a", "git grep -f x", "git grep a -n", "git blame --contents x a"),
        *("git grep --untracked a", "git grep --no-index a", "git ls-files -i", "git status -v"),
        *("git reset --hard", "git switch -f main", "git tag '--format=%(raw)'", "git tag -d a"),
        *("git branch --sort=signature", "git branch '--format=%(push:remotename)'"),
    ]:
        with pytest.raises(Denied, match="bash:git"):  # noqa: PT012
            for first, *filters in (each.commands for each in read_script(script)):
                parse_git(first)
                list(map(check_filter, filters))
            pytest.fail(script)
