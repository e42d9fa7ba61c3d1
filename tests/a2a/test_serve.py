"""The card that `serve` shows, and how it follows the agent and the grant over time."""

import asyncio
import json
import select
import socket

import pytest
from a2a.compat.v0_3.types import AgentCard as OldCard
from starlette.responses import JSONResponse, Response
from starlette.routing import request_response

import capneg
from capneg._gateway import Listener, serve_a2a
from capneg._gateway.a2a.upstream import A2aUpstream
from capneg._upstream import HttpClient
from tests.a2a.agent import ANY_PORT, SdkAgent, skill
from tests.a2a.callers import code_of, rpc, send
from tests.support.waiting import eventually, take, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

CARD = ".well-known/agent-card.json"


async def test_the_card_and_the_grant_name_the_proxy_and_what_it_speaks(serve, http):
    signed = {"signatures": [{"protected": "e30", "signature": "AA"}]}
    guarded = {
        "securitySchemes": {
            "key": {"apiKeySecurityScheme": {"location": "header", "name": "X-Key"}}
        },
        "securityRequirements": [{"schemes": {"key": {}}}],
    }
    upstream = SdkAgent(["1.0"], key="k", hidden_skills=["audit"], **signed, **guarded)
    served = await serve(upstream, headers={"x-key": "k"})
    response = await http.get(served.url + CARD)
    for absent in (upstream.url.removeprefix("http://"), "signatures", "X-Key", "audit"):
        assert absent not in response.text
    interface = {"url": served.url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    assert response.json()["supportedInterfaces"] == [interface]
    agreed = (await served.caller()).grant.decision.agreed
    assert (agreed.endpoints, agreed.protocol.version) == ((served.url,), "1.0")
    assert agreed.options == {"transport": "JSONRPC"}
    for other in ({"version": "0.3"}, {"options": {"transport": ["HTTP+JSON"]}}):
        with pytest.raises(capneg.Rejected):
            await served.caller(**other)


async def offer_of(pages, path=""):
    async def site(request):
        page = pages.get(request.url.path, 404)
        return Response(status_code=page) if isinstance(page, int) else JSONResponse(page)

    listener = Listener(ANY_PORT)
    http_client = HttpClient(listener.url + path)
    async with listener.serving(request_response(site)):
        try:
            return await A2aUpstream(http_client).refresh(), listener.url
        finally:
            await http_client.aclose()


OLD = {
    "name": "Old",
    "url": "https://elsewhere.invalid/a",
    "protocolVersion": "0.3.0",
    "skills": ["x"],
}


async def test_an_old_card_gives_its_path_but_cannot_name_another_host():
    offer, home = await offer_of({"/.well-known/agent.json": OLD}, "/a")
    assert {version: r.urls for version, r in offer.interfaces.items()} == {"0.3": (f"{home}/a",)}
    shown = offer.public.shown("http://proxy/", ["0.3"], lambda *_: True, guarded=True)
    card = OldCard.model_validate(shown)
    assert (card.url, card.default_input_modes) == ("http://proxy/", ["text/plain"])


@pytest.mark.environment
@pytest.mark.parametrize(
    ("page", "path", "error", "problem"),
    [
        (OLD, "/b", capneg.InvalidInput, "no A2A agent card"),
        (OLD | {"preferredTransport": "GRPC"}, "", capneg.InvalidInput, "over JSON-RPC"),
        (OLD | {"protocolVersion": "0.2.5"}, "", capneg.InvalidInput, "0.3 or 1.0"),
        (401, "", capneg.InvalidInput, "--headers-file"),
        (503, "", capneg.Unavailable, "HTTP 503"),
    ],
)
async def test_an_upstream_that_cannot_be_served_says_why(page, path, error, problem):
    with pytest.raises(error, match=problem):
        await offer_of({f"/{CARD}": page}, path)


async def test_it_does_not_start_if_a_proxy_would_read_the_grants(planner, monkeypatch):
    with socket.create_server(ANY_PORT) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(capneg.InvalidInput, match=r"add agent\.invalid to NO_PROXY"):
            async with serve_a2a(planner, Listener(ANY_PORT), "http://agent.invalid"):
                pass
        with pytest.raises(capneg.InvalidInput, match="NO_PROXY"):
            async with HttpClient("http://agent.invalid").open("POST", {"Capneg-Grant": "secret"}):
                pass
        assert not select.select([proxy], [], [], 0)[0]


@pytest.mark.environment
async def test_an_agent_may_go_away_and_come_back_with_more_skills(serve):
    served = await serve()
    caller, upstream = await served.caller(), served.upstream
    await upstream.stop()
    for _ in range(10):
        assert await caller.refusal(send()) == (503, -32603, "upstream")
    assert upstream.url not in (await caller.post(send())).text
    upstream.card["skills"].append(skill("wire"))
    upstream.card_requests = 0
    await upstream.start()

    async def refused_for_the_new_skill():
        codes = {
            code for *_, code in await asyncio.gather(*(caller.refusal(send()) for _ in "abc"))
        }
        return codes == {"skills_unchecked"}

    async def offered():
        renewed = await served.caller()
        return renewed if "wire" in renewed.grant.decision.agreed.skills else None

    await until(refused_for_the_new_skill)
    await (await until(offered)).result(send())
    assert upstream.card_requests <= 2


@pytest.mark.environment
async def test_the_card_is_read_again_with_no_call_to_prompt_it(serve):
    served = await serve(refresh_seconds=0.05)
    await eventually(lambda: served.upstream.card_requests > 2)


async def test_an_agents_failure_is_passed_on_without_its_page(served):
    caller = await served.caller()
    served.upstream.answer = lambda _: Response(f"broken at {served.upstream.url}", 500)
    response = await caller.post(send())
    assert (response.status_code, served.upstream.url in response.text) == (503, False)
    error = {"jsonrpc": "2.0", "id": None, "error": {"code": 403, "message": "not this skill"}}
    served.upstream.answer = lambda _: JSONResponse(error, 403)
    response = await caller.post(send())
    assert (response.status_code, response.json()) == (403, error | {"id": 7})


@pytest.mark.parametrize(
    ("ending", "ttl"), [("revoked", 900), pytest.param("expired", 3, marks=pytest.mark.environment)]
)
async def test_a_stream_ends_with_its_grant(served, ending, ttl):
    caller = await served.caller("streaming", ttl=ttl)
    async with caller.stream(send("hold", method="SendStreamingMessage")) as events:
        await take(events, 2)
        if ending == "revoked":
            await caller.agent.revoke(caller.grant)
        (last,) = [event async for event in events]
    assert (last["id"], code_of(last)) == (7, ending)
    await eventually(lambda: served.upstream.open_calls == 0)
    assert await caller.refusal(send()) == (401, 403, ending)


async def test_a_waiting_call_ends_with_its_grant(served):
    caller = await served.caller()
    waiting = asyncio.create_task(caller.post(send("hold")))
    await eventually(lambda: served.upstream.received)
    await caller.agent.revoke(caller.grant)
    assert code_of((await waiting).json()) == "revoked"


@pytest.mark.environment
async def test_a_caller_may_leave_a_stream_and_subscribe_again(served):
    caller = await served.caller("streaming")
    async with caller.stream(send("hold", method="SendStreamingMessage")) as events:
        task = (await anext(events))["result"]["task"]["id"]
    await eventually(lambda: served.upstream.open_calls == 0)
    async with caller.stream(rpc("SubscribeToTask", id=task)) as events:
        await anext(events)
        served.upstream.echo.release.set()
        assert "echo: hold" in json.dumps([event async for event in events])


@pytest.mark.environment
async def test_a_failure_within_the_agents_stream_reaches_the_caller(served):
    caller = await served.caller("streaming")
    begun = json.dumps({"jsonrpc": "2.0", "id": 7, "result": {"message": {}}})
    failed = json.dumps({"jsonrpc": "2.0", "id": 7, "error": {"code": -32006, "message": "no"}})
    for data, code in [(failed, -32006), ("not JSON", -32603)]:
        text = f"event: update\ndata: {begun}\n\nevent: error\ndata: {data}\n\n"
        served.upstream.answer = lambda _, text=text: Response(text, media_type="text/event-stream")
        async with caller.stream(send(method="SendStreamingMessage")) as events:
            first, last = [event async for event in events]
        assert ("result" in first, last["error"]["code"]) == (True, code)
