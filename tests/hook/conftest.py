import io
import json
import os
import shutil
import sys
from functools import cache
from pathlib import Path

import pytest

from capneg._hook.bindings import Bindings
from capneg_ops.cli import build_parser
from capneg_ops.cli.hook import run_hook
from tests.hook.support import KEY, event, git

_parser = cache(build_parser)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("CAPNEG_", "CLAUDE_", "GIT_"))]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("CAPNEG_SECRET_KEY", KEY)
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    root = tmp_path_factory.mktemp("template")
    for name in ("README.md", "src/app.py", "src/lib/util.py", "docs/guide.md", "secrets/key"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("hunter2\n" if name == "secrets/key" else f"# {name}\n")
    git(root, "init", "--template=", "-b", "main")
    git(root, "config", "user.name", "Ada")
    git(root, "config", "user.email", "ada@example.org")
    git(root, "add", ".")
    git(root, "commit", "-m", "First")
    git(root, "commit", "--allow-empty", "-m", "Second")
    return root


@pytest.fixture
def project(template, tmp_path):
    return shutil.copytree(template, tmp_path / "project")


@pytest.fixture
def verified_once(monkeypatch):
    """For tables of calls, where judging the same binding anew would take a third of the time."""
    verify, known = Bindings.verify, {}

    def remembering(self, where, subagent):
        if (text := Path(where).read_text()) not in known:
            known[text] = verify(self, where, subagent)
        return known[text]

    monkeypatch.setattr(Bindings, "verify", remembering)


@pytest.fixture
def hook(project, monkeypatch, capsys):
    """Runs the command in this process. Returns why the call is blocked, `ask`, or nothing."""

    def running(flags, tool=None, arguments=None, *, text=None, **members):
        text = json.dumps(event(project, tool, arguments, **members)) if text is None else text
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        # The deadline ends the process, which here is pytest's.
        code = run_hook(_parser().parse_args(["hook", "--hook-timeout=50", *map(str, flags)]))
        output, reason = capsys.readouterr()
        if output:
            assert (code, reason) == (0, "")
            return json.loads(output)["hookSpecificOutput"]["permissionDecision"]
        assert (code, output) == (2 if reason else 0, "")
        return reason

    return running
