"""What `ops/run` asks of the system, seen through stand-ins for the package managers."""

import shutil
import subprocess

import pytest

from tests.support.processes import ROOT


@pytest.fixture
def run_without_servers(tmp_path):
    (tmp_path / "ops").mkdir()
    (tmp_path / "bin").mkdir()
    # The stand-ins are the whole system: its real folders and services are out of sight.
    script = (ROOT / "ops" / "run").read_text().replace("PATH=$PATH:", "UNUSED=")
    script = script.replace("/run/systemd/system", str(tmp_path))
    (tmp_path / "ops" / "run").write_text(script)
    for tool in ("dirname", "env", "cat"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))

    def run(*programs, command="demo"):
        for name in ("id", *programs):
            body = "echo 0" if name == "id" else f'echo "ran {name} $*" >&2'
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        result = subprocess.run(
            ["/bin/sh", tmp_path / "ops" / "run", command],
            env={"PATH": str(tmp_path / "bin")},
            capture_output=True,
            text=True,
            check=False,
        )
        assert (result.returncode, result.stdout) == (3, "")
        return result.stderr.splitlines()

    return run


def test_apt_installs_only_what_is_missing_says_so_first_and_leaves_no_service(run_without_servers):
    assert run_without_servers("apt-get", "systemctl", "redis-server") == [
        "ops/run: installing with apt: nats-server",
        "ran apt-get update -qq",
        "ran apt-get install -y -qq --no-install-recommends nats-server",
        "ran systemctl disable --now nats-server",
        "ops/run: Python 3.11 or later is needed",
    ]


def test_homebrew_installs_both(run_without_servers):
    ran = [line for line in run_without_servers("brew") if line.startswith("ran")]
    assert ran == ["ran brew install nats-server", "ran brew install redis"]


def test_an_offline_command_installs_no_server(run_without_servers):
    assert run_without_servers("apt-get", command="check") == [
        "ops/run: Python 3.11 or later is needed"
    ]
