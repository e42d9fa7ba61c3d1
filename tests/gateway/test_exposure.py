"""Nothing serves HTTP beyond loopback unless it has TLS, its own or in front of it."""

import contextlib
import socket

import httpx
import pytest
from starlette.responses import Response
from starlette.routing import request_response

from capneg._gateway import Listener
from tests.cli.test_up import self_signed
from tests.support.processes import CAPNEG, background, cli
from tests.support.waiting import eventually


@pytest.fixture
def address():
    """Of a port that is free on every interface."""
    with socket.create_server(("0.0.0.0", 0)) as probe:
        return probe.getsockname()


@pytest.mark.parametrize("name", ["mcp serve", "a2a serve", "dashboard"])
@pytest.mark.environment
async def test_a_command_is_refused_without_tls(stack, address, name):
    flags = ["--listen", f"0.0.0.0:{address[1]}", "--public-url", "http://gateway.invalid"]
    if name == "dashboard":
        flags += ["--dir", stack.folder]
    else:
        (provider,) = await stack.enrol("coder")
        flags += ["--creds", stack.creds(provider), "--upstream", f"http://127.0.0.1:{address[1]}"]
    refused = cli(*name.split(), *flags, code=2)
    assert "--listen: 0.0.0.0 is open to other machines" in refused.stderr
    assert "--behind-tls" in refused.stderr


@pytest.mark.environment
async def test_the_dashboards_own_loopback_url_is_no_excuse_but_the_flag_is(stack, tmp_path):
    words, log = ["dashboard", "--dir", stack.folder, "--listen", "0.0.0.0:0"], tmp_path / "log"
    assert "open to other machines" in cli(*words, code=2).stderr
    with background([CAPNEG, *words, "--behind-tls"], log) as process:
        await eventually(lambda: process.poll() is not None or "token=" in log.read_text())
        url = httpx.URL(log.read_text().strip()).copy_with(raw_path=b"/healthz")
        assert httpx.get(url, trust_env=False).status_code == 200


@pytest.mark.parametrize("tls", ["own", "in front"])
async def test_either_kind_of_tls_will_do(address, tmp_path, tls):
    async def answer(_):
        return Response("ok")

    pair = self_signed(tmp_path, "gateway") if tls == "own" else None
    listener = Listener(address, public_url="https://gateway.invalid", tls=pair)
    client = httpx.AsyncClient(verify=False, trust_env=False)
    async with listener.serving(request_response(answer)), contextlib.aclosing(client):
        reply = await client.get(f"{'https' if pair else 'http'}://127.0.0.1:{address[1]}")
    assert reply.text == "ok"
