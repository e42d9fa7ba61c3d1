"""capneg works when installed, away from the checkout. The test downloads the build tool."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.manual import example, follow
from tests.support.processes import ROOT, cli

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
SHADOWS = ["schemas", "workers", "broker", "ops", "redis", "nats"]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes count."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("broker", "ops", "schemas", "workers"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    settings = ["-c", "user.name=test", "-c", "user.email=test@test", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*settings, "commit", "-m", "Snapshot"]):
        run("git", *command, cwd=folder)
    return folder


def needed_by(requirements, extras=()):
    """The names of the distributions that pip would install for them."""
    names = set()
    for each in map(Requirement, requirements):
        if not each.marker or any(each.marker.evaluate({"extra": e}) for e in ("", *extras)):
            found = distribution(each.name)
            names |= {found.name, *needed_by(found.requires or [], each.extras)}
    return names


@pytest.fixture
def programs(tmp_path_factory):
    """A new environment, with links to the declared dependencies and to nothing else.

    They are at their pinned versions here already, and compiled.
    """
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for name in needed_by(project["dependencies"]):
        for file in set(distribution(name).files):
            if ".." not in file.parts and file.locate().exists():
                (packages / file).parent.mkdir(parents=True, exist_ok=True)
                (packages / file).symlink_to(file.locate())
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, repository)
    (built,) = folder.glob("*.whl")
    return built


def install(programs, *arguments, **options):
    pinned = ["--no-compile", "--constraint", ROOT / "ops" / "constraints.txt"]
    run(*PIP, "--python", programs / "python", "install", *pinned, *arguments, **options)


@pytest.mark.parametrize("source", ["checkout", "wheel", "git"])
def test_the_readmes_first_program_runs(source, repository, wheel, programs, tmp_path, monkeypatch):
    checkout = example("README.md", "pip install").removeprefix("pip install").strip()
    sources = {"checkout": checkout, "wheel": wheel, "git": f"git+{repository.as_uri()}"}
    install(programs, sources[source], cwd=repository)
    monkeypatch.setattr("tests.support.manual.CAPNEG", programs / "capneg")
    follow("README.md", tmp_path)
    # Nothing is compiled on installation, so these show that it was this copy that ran.
    (package,) = programs.parent.glob("lib/*/site-packages/capneg")
    assert list(package.glob("__pycache__/_blocking.*"))
    assert list(package.with_name("capneg_workers").glob("__pycache__/worker.*"))


def test_demo_and_check_work_among_an_applications_own_modules(wheel, programs, tmp_path):
    install(programs, wheel)
    for name in SHADOWS:
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    temporary = tmp_path / "temporary"
    temporary.mkdir()

    installed = {"program": programs / "capneg", "cwd": tmp_path, "env": {"TMPDIR": str(temporary)}}
    cli("init", **installed)
    check = cli("check", "request.yaml", "descriptor.yaml", "--policy", "policy.yaml", **installed)
    assert "planner asks coder: agreed" in check.stdout
    *scenes, call, denial, delegation, revocation = cli("demo", **installed).stdout.split("\n\n")[
        1:-1
    ]
    outcomes = [scene.splitlines()[1].strip() for scene in scenes]
    assert outcomes == ["agreed", "partial", "partial, by fallback 1", "rejected", "agreed"]
    assert "rule 'baseline' denies it" in scenes[3]
    assert ["from the cache" in scene for scene in scenes] == [False] * 4 + [True]
    assert call.splitlines()[1:] == [
        "   found      shop",
        "   granted    refund, watch_orders",
        "   called     refunded 20 for A-1",
    ]
    assert re.search(r"denied .*amount", denial)
    assert delegation.count("streamed   order A-") == 3
    assert re.search(r"stopped .*revoked", revocation)
    assert not list(temporary.iterdir())
