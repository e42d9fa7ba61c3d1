"""`connect --listen`, for clients that speak only HTTP."""

import asyncio

import httpx
import pytest

from capneg import InvalidInput
from capneg_ops.cli import mcp as commands
from tests.gateway.callers import HELLO, mirrored, request
from tests.gateway.fronts import denial, listening, parsed, served, stateless
from tests.support.waiting import eventually, until

CALL = request("tools/call", name="read")
STATELESS_CALL = request("tools/call", name="read", **stateless())


@pytest.fixture
async def post(stack, script, planner):
    asked = {"want": {"tools": ["read", "hang"]}}
    async with (
        served(stack, "--", *script.command) as (provider, _),
        listening(stack, planner.name, provider, script.folder, asked) as url,
        httpx.AsyncClient(trust_env=False, timeout=30) as http,
    ):
        yield lambda body, method="POST", **headers: http.request(
            method, url, json=body, headers=mirrored(body) | headers
        )


async def session(post, revision):
    greeting = await post(request("initialize", **HELLO | {"protocolVersion": revision}))
    assert greeting.json()["result"]["protocolVersion"] == revision
    return {"mcp-session-id": greeting.headers["mcp-session-id"]}


async def test_clients_of_any_revision_share_the_port_until_one_grant_is_revoked(
    stack, script, planner, post
):
    older, newer = await session(post, "2025-03-26"), await session(post, "2025-11-25")
    hang = request("tools/call", name="hang", **stateless())
    waiting = asyncio.create_task(post(hang))
    await eventually(script.called)
    # All of these have the id of the call that is waiting.
    replies = [await post(CALL, **older), await post(CALL, **newer), await post(STATELESS_CALL)]
    assert [denial(reply.json()) for reply in replies] == [None] * 3
    refused = await post(request("tools/call", name="send"), **newer)
    assert denial(refused.json()) == "not_granted"
    assert (await post(CALL)).status_code == 400
    assert (await post(None, "DELETE", **older)).status_code == 204
    assert (await post(CALL, **older)).status_code == 404

    async def is_refused():
        return denial((await post(request("initialize", **HELLO | oldest))).json()) == "revoked"

    oldest = {"protocolVersion": "2024-11-05"}
    await planner.revoke((await stack.records(planner.name))[-1].grant_id, "enough")
    assert denial((await waiting).json()) == "revoked"
    await until(is_refused)


async def test_a_web_page_cannot_use_it(script, post):
    for headers in [
        {"origin": "http://localhost:1"},
        {"host": "rebound.example"},
        {"sec-fetch-site": "cross-site"},
    ]:
        assert (await post(STATELESS_CALL, **headers)).status_code == 403
    assert script.called() == []


async def test_it_listens_only_on_loopback():
    arguments = parsed("connect", "tools", "--request", "none", "--listen", "0.0.0.0:0")
    with pytest.raises(InvalidInput, match="must be a loopback address"):
        await commands.listening(arguments).__aenter__()
