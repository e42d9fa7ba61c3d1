import os

import pytest

from tests.gateway.scripted_mcp import Script
from tests.support.processes import CAPNEG


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("CAPNEG_", "CLAUDE_", "GIT_"))]:
        monkeypatch.delenv(name)
    (folder := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("PATH", f"{CAPNEG.parent}:{os.environ['PATH']}")
    return folder


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project" / ".git").mkdir(parents=True)
    return folder.parent


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script").mkdir()
    made = Script(tmp_path / "script")
    made.set(speaks=["2024-11-05"])
    return made
