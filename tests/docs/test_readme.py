"""The commands of README.md that need a checkout or an MCP client's project."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.manual import example
from tests.support.processes import CAPNEG, ROOT, cli

pytestmark = pytest.mark.environment


def commands(containing):
    lines = example("README.md", containing).splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def test_the_demo_runs_and_the_test_command_is_the_one_that_ci_runs(tmp_path):
    demo, test = commands("ops/run demo")
    assert " ".join(test).removeprefix("./") in (ROOT / ".ci" / "run").read_text()

    # A checkout that the script has set up already, so that it leaves the real one alone.
    venv = tmp_path / ".venv"
    (venv / "bin").mkdir(parents=True)
    (venv / "bin" / "capneg").symlink_to(CAPNEG)
    (venv / "bin" / "python").symlink_to(shutil.which("false"))
    (tmp_path / "ops").mkdir()
    for name in ("pyproject.toml", "ops/constraints.txt", "ops/run"):
        shutil.copy(ROOT / name, tmp_path / name)
    (venv / "made-for").write_text(str(tmp_path))
    mark = "cat pyproject.toml ops/constraints.txt | cksum > .venv/installed"
    subprocess.run(mark, shell=True, check=True, cwd=tmp_path)

    shown = cli(*demo[1:], program=demo[0], cwd=tmp_path).stdout
    assert all(word in shown for word in ("agreed", "called", "denied", "delegation", "revoked"))


def test_one_command_protects_a_clients_servers(tmp_path):
    ((_, *protect),) = commands("mcp protect")
    project = tmp_path / "project"
    project.mkdir()
    server = {"command": sys.executable, "args": ["-m", "mcp_server_time"]}
    (project / ".mcp.json").write_text(before := json.dumps({"mcpServers": {"time": server}}))
    there = {"cwd": project, "env": {"HOME": str(tmp_path)}}

    assert "time: protected" in cli(*protect, "--yes", **there).stdout
    assert list(project.glob(".capneg/*/time.request.yaml"))
    cli(*protect, "--undo", "--yes", **there)
    assert (project / ".mcp.json").read_text() == before
