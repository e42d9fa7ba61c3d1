"""The official MCP conformance suite scores the same through the gateways as directly."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml
from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from capneg._gateway import CLIENT_FEATURES, Listener
from tests.gateway.fronts import listening, served
from tests.support.processes import ROOT

HERE = Path(__file__).parent
SUITE = HERE / "servers/node_modules/@modelcontextprotocol/conformance"
ONLY_FOR_STREAMS = "server-sse-streams-functional"
"""The suite skips it for replies that come as JSON, as the gateways' prompt ones do."""
SERVER_FEATURES = "prompts", "resources", "resources.subscribe", "logging", "completions"
EVERYTHING = {"want": {"tools": ["*"], "features": [*SERVER_FEATURES, *CLIENT_FEATURES]}}


@pytest.fixture(scope="module")
def node():
    """The suite needs Node 22, which `ops/run` keeps apart if the machine's is older."""
    found = shutil.which("node", path=f"{ROOT}/.venv/node/bin:{os.environ['PATH']}")
    version = found and subprocess.check_output([found, "-p", "parseInt(process.versions.node)"])
    if not (SUITE.exists() and version and int(version) >= 22):
        assert os.environ.get("CI") != "true", "the conformance suite or Node 22 is not installed"
        pytest.skip("the conformance suite needs Node 22")
    return found


@pytest.fixture(scope="module")
def upstream():
    with socket.create_server(("127.0.0.1", 0)) as bound:
        command = [sys.executable, "-Wignore", HERE / "conformant_mcp.py", str(bound.fileno())]
        with subprocess.Popen(command, pass_fds=[bound.fileno()]) as server:
            yield f"http://127.0.0.1:{bound.getsockname()[1]}/mcp"
            server.kill()


@contextlib.asynccontextmanager
async def with_grant(grant):
    """Yields the URL of a relay that only adds the grant and a proof, which the suite cannot."""
    (url,), listener = grant.decision.agreed.endpoints, Listener(("127.0.0.1", 0))

    async def relay(request):
        headers = [*request.headers.items(), *grant.headers(request.method, url).items()]
        sent = http.build_request(
            request.method, url, headers=headers, content=await request.body()
        )
        reply = await http.send(sent, stream=True)
        closing = BackgroundTask(reply.aclose)
        return StreamingResponse(reply.aiter_raw(), reply.status_code, reply.headers, None, closing)

    route = Route("/mcp", relay, methods=["GET", "POST", "DELETE"])
    async with (
        httpx.AsyncClient(trust_env=False, timeout=None) as http,
        listener.routing([route], Response(status_code=404)),
    ):
        yield f"{listener.url}/mcp"


async def checks(node, url, revision, folder):
    """Runs the scenarios that the revision requires, and returns their checks. Each must pass."""
    flags = "--url", url, "--requirements", revision, "--output-dir", folder
    suite = await asyncio.create_subprocess_exec(
        node, SUITE / "dist/index.js", "server", *flags, stdout=subprocess.DEVNULL
    )
    await suite.wait()
    found = await asyncio.to_thread(read_checks, revision, folder)
    failures = {check: result for check, result in found.items() if result[0] != "SUCCESS"}
    assert not failures, url
    return set(found)


def read_checks(revision, folder):
    scenarios = yaml.safe_load((SUITE / f"requirements/{revision}.yaml").read_text())["server"]
    found = {}
    for scenario in scenarios:
        (results,) = folder.glob(f"server-{scenario}-20*/checks.json")
        for check in json.loads(results.read_text()):
            if check["status"] != "INFO" and check["id"] != ONLY_FOR_STREAMS:
                found[scenario, check["id"]] = check["status"], check.get("errorMessage")
    return found


@pytest.mark.parametrize("revision", ["2025-11-25", "2026-07-28"])
async def test_every_required_check_passes_through_the_gateways(
    stack, planner, node, upstream, revision, tmp_path
):
    direct = await checks(node, upstream, revision, tmp_path / "direct")
    assert len(direct) > 60
    async with served(stack, "--upstream", upstream, "--no-files") as (provider, _):
        protocols = [{"name": "mcp", "versions": [revision]}]
        grant = await planner.negotiate(
            provider, EVERYTHING | {"agent": planner.name, "protocols": protocols}
        )
        async with with_grant(grant) as url:
            assert await checks(node, url, revision, tmp_path / "serve") == direct
        async with listening(stack, planner.name, provider, tmp_path, EVERYTHING) as url:
            assert await checks(node, url, revision, tmp_path / "connect") == direct
