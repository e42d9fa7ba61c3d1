import pytest

from capneg._gateway.mcp import source
from tests.gateway.scripted_mcp import Script


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


@pytest.fixture(autouse=True)
def quick_surveys(monkeypatch):
    monkeypatch.setattr(source, "_LATE_SECONDS", 0)
    monkeypatch.setattr(source, "_TICK_SECONDS", 0)
