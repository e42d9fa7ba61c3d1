"""What `ops/run test` installs in CI and elsewhere, seen through stand-ins for the system."""

import shutil
import subprocess

import pytest

from tests.support.processes import ROOT

PRESENT = ("nats-server", "redis-server", "openssl", "wget", "systemctl", "apt-get")


@pytest.fixture
def installed_by(tmp_path):
    for folder in ("ops", "bin", ".venv/bin"):
        (tmp_path / folder).mkdir(parents=True)
    script = (ROOT / "ops" / "run").read_text().replace("PATH=$PATH:", "UNUSED=")
    (tmp_path / "ops" / "run").write_text(script.replace("/run/systemd/system", str(tmp_path)))
    (tmp_path / ".venv" / "made-for").write_text(str(tmp_path))
    for tool in ("dirname", "env", "cat", "cksum"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))

    def run(*programs, **variables):
        for name in ("id", "../.venv/bin/python", *PRESENT, *programs):
            body = "echo 0" if name == "id" else f'echo "ran {name} $*" >&2'
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        said = subprocess.run(
            ["/bin/sh", tmp_path / "ops" / "run", "test"],
            env={"PATH": str(tmp_path / "bin")} | variables,
            capture_output=True,
            text=True,
            check=False,
        ).stderr
        assert "pip install" in said
        changes = ("ran apt-get install", "ran micromamba", "ran systemctl disable")
        lines = [line.split() for line in said.splitlines() if line.startswith(changes)]
        return [(words[1], words[-1]) for words in lines if words[-1] not in ("nodejs", "npm")]

    return run


@pytest.mark.parametrize("installer", ["micromamba", "apt-get"])
def test_ci_installs_each_program_and_leaves_no_service(installed_by, installer):
    assert installed_by(installer, CI="true") == [
        ("apt-get", "prometheus"),
        ("systemctl", "prometheus"),
        ("apt-get", "nginx"),
        ("systemctl", "nginx"),
        ("apt-get", "chromium"),
        ("apt-get", "ripgrep"),
        (installer, "docker-compose"),
        *([(installer, "nodejs=22")] if installer == "micromamba" else []),
    ]


def test_a_service_that_was_there_before_is_left_alone(installed_by):
    present = "prometheus", "nginx", "chromium", "rg", "docker-compose"
    assert installed_by(*present, CI="true") == []


def test_a_user_has_nothing_heavy_installed(installed_by):
    assert installed_by("micromamba") == []
