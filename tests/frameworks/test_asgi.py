"""A FastAPI application behind the middleware, served by uvicorn."""

import asyncio
import json
import socket
import time
from typing import Annotated

import httpx
import pytest
import uvicorn
from fastapi import APIRouter, Body, FastAPI, WebSocket
from fastapi.responses import StreamingResponse
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosedError, InvalidStatus

import capneg
from capneg.asgi import HANDLER, PUBLIC, GrantMiddleware
from tests.support.confirming import answer, waiting
from tests.support.waiting import eventually

PUBLIC_URL = "https://shop.example/api"
ROUTES = {
    "GET /health": PUBLIC,
    "GET /orders/{id}": "read_order",
    "POST /review": {"skill": "review"},
    "POST /refund": HANDLER,
    "GET /forgetful": HANDLER,
    "GET /ticks": "watch",
    "WEBSOCKET /echo": "watch",
}


def application(ran):
    app, orders = FastAPI(), APIRouter(prefix="/orders")
    app.get("/health")(lambda: "well")
    app.get("/forgetful")(lambda: "a secret")
    app.post("/review")(lambda: "reviewed")
    app.get("/undeclared")(lambda: ran.append("undeclared"))
    orders.get("/export")(lambda: ran.append("export"))
    orders.get("/{number}")(lambda number: f"{number} for {capneg.caller().name}")
    app.include_router(orders)

    @app.post("/refund")
    async def refund(amount: Annotated[float, Body(embed=True)]):
        await capneg.caller().authorize(tool="refund", arguments={"amount": amount})
        ran.append(amount)

    @app.get("/ticks")
    def ticks():
        async def lines():
            try:
                yield "first\n"
                await asyncio.Event().wait()
            finally:
                ran.append("stopped")

        return StreamingResponse(lines())

    @app.websocket("/echo")
    async def echo(websocket: WebSocket):
        await websocket.accept()
        async for text in websocket.iter_text():
            await capneg.caller().authorize(tool="watch")
            await websocket.send_text(text)

    return app


class Shop:
    """It is reached as if a proxy had taken `PUBLIC_URL` off each request."""

    def __init__(self, http, ran):
        self.http, self.ran = http, ran

    async def ask(self, grant, route, **options):
        method, path = route.split()
        headers = grant.headers(method, PUBLIC_URL + path) if grant else {}
        response = await self.http.request(method, path, headers=headers, **options)
        body = response.json()
        return response.status_code, body["error"]["code"] if "error" in str(body) else body

    def socket(self, grant):
        headers = grant.headers("GET", f"{PUBLIC_URL}/echo") if grant else {}
        url = f"ws://127.0.0.1:{self.http.base_url.port}/echo"
        return connect(url, additional_headers=headers, proxy=None)


@pytest.fixture(params=[""])
async def shop(request, provider):
    app = application(ran := [])
    app.add_middleware(GrantMiddleware, provider.agent, url=PUBLIC_URL, routes=ROUTES)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, root_path=request.param))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=30) as http:
            yield Shop(http, ran)
        server.should_exit = True
        await serving


@pytest.mark.parametrize("shop", ["", "/api"], indirect=True)
async def test_a_route_opens_only_to_a_grant_that_covers_it(shop, provider):
    grant = await provider.grant("read_order")
    assert await shop.ask(None, "GET /health") == (200, "well")
    assert await shop.ask(None, "GET /orders/7") == (401, "no_grant")
    assert await shop.ask(grant, "GET /orders/7") == (200, f"7 for {grant.holder}")
    for route in ("POST /review", "GET /undeclared", "GET /orders/export", "GET /openapi.json"):
        assert await shop.ask(grant, route) == (403, "not_granted")
    assert await shop.ask(grant, "GET /forgetful") == (403, "unchecked")
    assert not shop.ran
    reviewer = await provider.grant(skills=["review"])
    assert await shop.ask(reviewer, "POST /review") == (200, "reviewed")


async def test_a_proof_counts_once_and_only_for_the_public_url(shop, provider):
    grant = await provider.grant("read_order")
    headers = grant.headers("GET", f"{PUBLIC_URL}/orders/7")
    own = grant.headers("GET", str(shop.http.base_url.join("/orders/7")))
    answers = [await shop.http.get("/orders/7", headers=each) for each in (headers, headers, own)]
    assert [each.status_code for each in answers] == [200, 401, 401]
    assert answers[1].headers["www-authenticate"].startswith("DPoP")


async def test_a_handler_authorises_its_own_arguments(shop, provider, stack):
    terms = {"arguments": {"refund": {"amount": {"max": 50}}}}
    grant = await provider.grant("refund", budgets=[{"tool": "refund", "calls": 1}], **terms)
    answers = [
        await shop.ask(grant, "POST /refund", json={"amount": each}) for each in ("500", 20, 20)
    ]
    assert answers == [(403, "not_granted"), (200, None), (403, "over_budget")]
    assert (await shop.ask(grant, "POST /refund", json={}))[0] == 422
    assert shop.ran == [20]


async def test_a_handlers_call_is_confirmed_by_a_person(shop, provider, stack):
    grant = await provider.grant("refund", confirm=[{"tool": "refund"}])
    status, _ = await shop.ask(grant, "POST /refund", json={"amount": 5})
    assert (status, shop.ran) == (403, [])
    (asked,) = await waiting(stack, provider.requester)
    await answer(stack, asked["id"])
    answers = [await shop.ask(grant, "POST /refund", json={"amount": 5}) for _ in range(2)]
    assert ([status for status, _ in answers], shop.ran) == ([200, 403], [5])


@pytest.mark.parametrize(
    ("terms", "code"),
    [
        ({"arguments": {"read_order": {"id": {"max": 5, "optional": True}}}}, "unenforceable"),
        ({"confirm": [{"tool": "read_order"}]}, "unenforceable"),
        ({"limits": {"max_calls": 3}}, "unenforceable"),
        ({"scope": {"read": ["/public/**"]}}, "unmapped"),
    ],
)
async def test_terms_that_a_mapped_route_cannot_enforce_deny_it(shop, provider, terms, code):
    grant = await provider.grant("read_order", **terms)
    assert await shop.ask(grant, "GET /orders/7") == (403, code)


async def test_a_body_is_held_to_the_payload_limit_whether_or_not_it_states_a_length(
    shop, provider
):
    async def chunks():
        yield body

    grant = await provider.grant("refund", limits={"max_payload_bytes": 50})
    body = json.dumps({"amount": 1, "note": "x" * 50}).encode()
    for content in (body, chunks()):
        assert await shop.ask(grant, "POST /refund", content=content) == (403, "over_limit")
    assert await shop.ask(grant, "POST /refund", json={"amount": 1}) == (200, None)


async def test_a_revocation_cuts_a_stream_and_closes_a_websocket(shop, provider):
    grant = await provider.grant("watch")
    with pytest.raises(InvalidStatus, match="401"):
        await shop.socket(None)
    headers = grant.headers("GET", f"{PUBLIC_URL}/ticks")
    async with (
        shop.socket(grant) as echo,
        shop.http.stream("GET", "/ticks", headers=headers) as got,
    ):
        await echo.send("hello")
        lines = got.aiter_lines()
        assert (await echo.recv(), await anext(lines)) == ("hello", "first")
        await provider.requester.revoke(grant)
        with pytest.raises(httpx.RemoteProtocolError):
            await anext(lines)
        with pytest.raises(ConnectionClosedError, match=r"1008.*revoked"):
            await echo.recv()
    await eventually(lambda: shop.ran == ["stopped"])
    assert await shop.ask(grant, "GET /ticks") == (401, "revoked")


async def test_a_websocket_outlives_its_grant_under_a_lease(shop, provider):
    await provider.grant("watch")
    request = {"require": {"tools": ["watch"]}, "ttl": "3s"}
    async with provider.requester.lease(provider.agent.name, request) as lease:
        first = lease.grant
        async with shop.socket(first) as echo:
            await eventually(lambda: time.time() > first.expires_at + 0.5)
            await echo.send("still")
            assert await echo.recv() == "still"
            await provider.requester.revoke(lease.grant)
            with pytest.raises(ConnectionClosedError, match=r"1008.*revoked"):
                await echo.recv()


async def test_a_provider_that_is_not_connected_answers_503(shop, provider):
    grant = await provider.grant("read_order")
    await provider.agent.close()
    assert (await shop.ask(grant, "GET /orders/7"))[0] == 503


async def test_the_agent_may_connect_after_the_middleware_is_added(planner, stack, monkeypatch):
    (name,) = await stack.enrol("coder")
    monkeypatch.setenv("CAPNEG_CREDS", str(stack.creds(name)))
    shop, app, url = capneg.connect(), FastAPI(), "https://shop.example/refund"
    routes = {"POST /refund": HANDLER}
    app.add_middleware(GrantMiddleware, shop, url="https://shop.example", routes=routes)

    @app.post("/refund")
    async def refund(amount: float):
        await capneg.caller().authorize(tool="refund", arguments={"amount": amount})

    request = {"want": {"tools": "*"}, "arguments": {"refund": {"amount": {"max": 50}}}}
    async with shop, httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
        await shop.advertise({"tools": ["refund"]})
        grant = await planner.negotiate(name, request)
        for amount, status in ((50, 200), (51, 403)):
            got = await http.post(
                url, params={"amount": amount}, headers=grant.headers("POST", url)
            )
            assert got.status_code == status


async def test_starlette_with_a_mount(provider):
    def say(request):
        return PlainTextResponse("ok")

    app = Starlette(routes=[Mount("/v1", routes=[Route("/me", say), Route("/{name}", say)])])
    app.add_middleware(
        GrantMiddleware, provider.agent, url=PUBLIC_URL, routes={"GET /v1/{x}": PUBLIC}
    )
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url=PUBLIC_URL[:-4]
    ) as http:
        assert [(await http.get(f"/v1/{each}")).status_code for each in ("a", "me")] == [200, 401]


@pytest.mark.parametrize("routes", [{"/a": "t"}, {"GET /a": None}, {"GET /a": {"read": "/p"}}])
async def test_a_malformed_route_is_refused(provider, routes):
    with pytest.raises(capneg.InvalidInput, match="routes"):
        GrantMiddleware(FastAPI(), provider.agent, url=PUBLIC_URL, routes=routes)
