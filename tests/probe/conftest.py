import asyncio
import json
import secrets
import socket

import pytest

from capneg._gateway.mcp import source
from tests.gateway.scripted_mcp import Script
from tests.probe.support import POLICY
from tests.support.stack import running_stack


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("stack"), POLICY) as running:
        yield running


@pytest.fixture
def tool():
    return f"tool_{secrets.token_hex(4)}"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_LATE_SECONDS", 0)
    monkeypatch.setattr(source, "_TICK_SECONDS", 0)
    return Script(tmp_path)


@pytest.fixture
def dead_url():
    """The port is this test's, and nothing listens on it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}/mcp"


@pytest.fixture
async def prober(join):
    return await join("prober")


@pytest.fixture
def probe(stack, prober):
    """Runs the command, and returns each provider's row."""

    async def run(*words, code=0):
        words = "probe", *words, "--agent", prober.name, "--json"
        shown = await asyncio.to_thread(stack.command, *words, code=code)
        return {row["provider"]: row for row in json.loads(shown.stdout)["providers"]}

    return run
