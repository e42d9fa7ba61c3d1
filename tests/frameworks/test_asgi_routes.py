"""The route that is judged is the route that runs, and a caller is that of its own request."""

import asyncio
import contextlib

import httpx
import pytest
from fastapi import APIRouter, BackgroundTasks, FastAPI, Response, WebSocket
from fastapi.middleware.cors import CORSMiddleware
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.routing import APIRoute
from starlette.endpoints import HTTPEndpoint
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Match

import capneg
from capneg._client import serving
from capneg._gateway import GrantPermit
from capneg.asgi import HANDLER, PUBLIC, GrantMiddleware
from tests.frameworks.drivers import DRIVERS

URL = "https://shop.example"


@pytest.fixture
def guarded(provider):
    def guard(app, routes, *, wraps=False):
        if wraps:
            return GrantMiddleware(app, provider.agent, url=URL, routes=routes)
        app.add_middleware(GrantMiddleware, provider.agent, url=URL, routes=routes)
        return app

    return guard


async def ask(app, route, grant=None, *, url=URL, raises=True, **headers):
    method, path = route.split()
    headers |= grant.headers(method, URL + path) if grant else {}
    transport = httpx.ASGITransport(app, raise_app_exceptions=raises)
    async with httpx.AsyncClient(transport=transport) as http:
        return await http.request(method, url + path, headers=headers)


async def statuses(app, *routes, **options):
    return [(await ask(app, each, **options)).status_code for each in routes]


def serving_paths(*paths):
    app = FastAPI()
    for path in paths:
        app.get(path)(lambda: "served")
    return app


def opaque(app):
    async def call(scope, receive, send):
        await app(scope, receive, send)

    return call


def name_of_caller():
    with contextlib.suppress(capneg.Denied):
        return capneg.caller().name
    return None


async def test_a_public_route_opens_no_other_that_it_overlaps(guarded):
    routes = {
        "GET /{rest:path}": PUBLIC,
        "GET /users/{name}": PUBLIC,
        "GET /users/{id:int}": "read",
        "GET /repos/{repo}/files/{path:path}": "read",
    }
    app = guarded(serving_paths(*(each[4:] for each in reversed(routes))), routes)
    closed = "GET /users/7", "GET /repos/a/files/b", "GET /openapi.json"
    assert await statuses(app, *closed, "GET /users/ada", "GET /a/b") == [401] * 3 + [200] * 2


@pytest.mark.parametrize(
    "routes",
    [
        {"GET /admin": "admin"},
        {"POST /admin/": "admin"},
        {"GET /{path:path}": PUBLIC},
        {"GET /versioned": PUBLIC},
        {"GET /users/{id}": PUBLIC},
        {"GET /old/{id}": PUBLIC},
        {"GET /old/open/{path:path}": PUBLIC},
        {"GET /old/{path:path}": PUBLIC, "GET /old/admin": "admin"},
        {"GET /users/{a:int}": PUBLIC, "GET /users/{b:int}": "read"},
    ],
)
async def test_a_declaration_that_names_no_one_route_is_refused(guarded, routes):
    app = serving_paths("/admin/", "/users/{id:int}", "/versioned", "/versioned")
    app.mount("/old", opaque(FastAPI()))
    with pytest.raises(capneg.InvalidInput, match="routes"):
        await ask(guarded(app, routes), "GET /admin/")


@pytest.mark.parametrize("how", ["wrapped", "mounted", "behind gzip", "behind a closure", "nested"])
async def test_routes_and_denials_are_seen_however_the_application_is_built(guarded, provider, how):
    app = inner = serving_paths("/users/export", "/users/{id}")
    inner.post("/refund")(lambda: capneg.caller().check(tool="refund"))
    inner.post("/broken")(lambda: 1 / 0)
    inner.post("/failed")(lambda: Response("its own", 500))
    prefix = "" if how in ("wrapped", "behind a closure") else "/v1"
    if how == "behind a closure":
        app.add_middleware(opaque)
    elif how == "nested":
        inner.add_middleware(BaseHTTPMiddleware, lambda request, onward: onward(request))
        (router := APIRouter()).mount("/", inner)
        (app := FastAPI()).include_router(router, prefix=prefix)
    elif prefix:
        (app := FastAPI()).mount(prefix, inner if how == "mounted" else GZipMiddleware(inner))
    routes = {f"POST {prefix}/{each}": HANDLER for each in ("refund", "broken", "failed")}
    app = guarded(app, routes | {f"GET {prefix}/users/{{id}}": PUBLIC}, wraps=how == "wrapped")
    assert await statuses(app, f"GET {prefix}/users/7", f"GET {prefix}/users/export") == [200, 401]
    grant = await provider.grant("other")
    answers = [await ask(app, each, grant, raises=False) for each in routes]
    assert [each.status_code for each in answers] == [403, 500, 500]
    assert [each.text for each in answers[1:]] == ["Internal Server Error", "its own"]


async def test_a_foreign_application_opens_by_literal_paths_or_as_a_whole(guarded):
    app = FastAPI()
    for prefix in ("/old", "/static"):
        app.mount(prefix, PlainTextResponse("served"))
    guarded(app, {"GET /old/health": PUBLIC, "GET /static/{file:path}": PUBLIC})
    routes = "GET /old/health", "GET /static/a/b", "GET /old/health/", "POST /static/a"
    assert await statuses(app, *routes) == [200, 200, 401, 401]


async def test_a_host_is_part_of_a_route(guarded):
    app = FastAPI()
    app.host("admin.example", serving_paths("/", "/health"))
    app.get("/")(lambda: "served")
    guarded(app, {"GET /": PUBLIC, "GET //admin.example/health": PUBLIC})
    assert await statuses(app, "GET /") == [200]
    assert await statuses(app, "GET /", "GET /health", url="https://admin.example") == [401, 200]


@pytest.mark.parametrize("change", [{"path": "/admin"}, {"method": "DELETE"}])
async def test_a_request_that_is_rerouted_after_the_check_is_denied(guarded, change):
    def rewriting(app):
        return lambda scope, receive, send: app(scope | change, receive, send)

    app = serving_paths("/open", "/admin")
    app.delete("/open")(lambda: "deleted")
    app.add_middleware(rewriting)
    answer = await ask(guarded(app, {"GET /open": PUBLIC}), "GET /open")
    assert (answer.status_code, answer.json()["error"]["code"]) == (403, "unchecked")


async def test_head_and_options(guarded):
    app = serving_paths("/open", "/split", "/closed")
    app.head("/split")(lambda: "another handler")
    app.options("/open")(lambda: "another handler")
    guarded(app, {"GET /open": PUBLIC, "GET /split": PUBLIC, "GET /closed": "read"})
    app.add_middleware(CORSMiddleware, allow_origins=["*"])
    routes = "HEAD /open", "HEAD /split", "HEAD /closed", "OPTIONS /open"
    assert await statuses(app, *routes) == [200, 401, 401, 401]
    preflight = {"origin": URL, "access-control-request-method": "GET"}
    assert await statuses(app, "OPTIONS /closed", **preflight) == [200]


async def test_a_caller_ends_with_its_request_and_reaches_no_other(guarded, provider):
    app, seen, tasks, over = FastAPI(), [], [], asyncio.Event()
    app.get("/who")(lambda: [name_of_caller()])

    async def later():
        await over.wait()
        return name_of_caller()

    @app.post("/job")
    async def job(background: BackgroundTasks):
        tasks.append(asyncio.create_task(later()))
        background.add_task(lambda: seen.append(name_of_caller()))

    guarded(app, {"POST /job": "job", "GET /who": PUBLIC})
    whom = await provider.caller("job")

    async def server(scope, receive, send):
        async def sending(message):
            assert name_of_caller() is None
            await send(message)

        await app(scope, receive, sending)

    await ask(server, "POST /job", provider.latest)
    over.set()
    assert (seen, await tasks[0]) == ([whom.name], None)
    with serving(whom):
        assert (await ask(app, "GET /who")).json() == [None]


@pytest.mark.parametrize("name", DRIVERS)
async def test_a_handler_authorises_by_running_an_enforced_agent(guarded, provider, name):
    def refund(amount: int) -> str:
        return "paid"

    app = FastAPI()

    @app.post("/chat/{calls}")
    async def chat(calls: int):
        return (await DRIVERS[name].run([refund], [("refund", {"amount": 5})] * calls)).told

    guarded(app, {"POST /chat/{calls}": HANDLER})
    grant = await provider.grant("refund")
    assert [(await ask(app, f"POST /chat/{n}", grant)).json() for n in (0, 1)] == [[], ["paid"]]


async def test_a_fault_in_the_check_blocks_the_request(guarded, provider, monkeypatch):
    app, ran = FastAPI(), []
    app.post("/job")(lambda: ran.append("job"))
    guarded(app, {"POST /job": "job"})
    monkeypatch.setattr(GrantPermit, "require_limits", lambda *_: 1 / 0)
    answer = await ask(app, "POST /job", await provider.grant("job"), raises=False)
    assert (answer.status_code, ran) == (500, [])


async def test_what_matches_no_route_and_each_frontend_have_entries_of_their_own(guarded, tmp_path):
    (tmp_path / "a.js").write_text("served")
    app, router = serving_paths("/open/"), APIRouter()
    app.frontend("/site", directory=tmp_path)
    router.frontend("/admin", directory=tmp_path)
    app.include_router(router, prefix="/site")
    app.frontend("/undeclared", directory=tmp_path)
    app.mount("/old", opaque(serving_paths("/export")))
    routes = {"GET /site/{p:path}": PUBLIC, "GET /site/admin/{p:path}": "admin"}
    guarded(app, routes | {"GET *": PUBLIC, "POST *": PUBLIC})
    opened = "GET /site/a.js", "GET /nothing", "GET /open", "POST /open/"
    assert await statuses(app, *opened) == [200, 404, 307, 405]
    closed = "GET /site/admin/a.js", "GET /undeclared/a.js", "GET /old/export", "GET /open/"
    assert await statuses(app, *closed) == [401] * 4


async def test_a_route_that_matches_in_part_and_runs_is_guarded(guarded):
    class Versioned(APIRoute):
        def matches(self, scope):
            match, child = super().matches(scope)
            return Match.PARTIAL if match == Match.FULL else match, child

    (app := FastAPI()).router.add_api_route("/x", lambda: "secret", route_class_override=Versioned)
    guarded(app, {"GET /x": "read", "GET *": PUBLIC})
    assert await statuses(app, "GET /x") == [401]


async def test_a_path_belongs_to_the_mount_that_serves_it(guarded):
    app = FastAPI()
    for prefix in ("/reports", "/"):
        app.mount(prefix, PlainTextResponse("served"))
    guarded(app, {"GET /reports/r.pdf": "read", "GET /{p:path}": PUBLIC})
    assert await statuses(app, "GET /a", "GET /reports/r.pdf", "GET /reports/b") == [200, 401, 401]


async def test_an_endpoints_own_head_is_not_opened_by_get(guarded):
    class Both(HTTPEndpoint):
        async def get(self, _request):
            return Response()

        head = get

    (app := FastAPI()).add_route("/both", Both)
    assert await statuses(guarded(app, {"GET /both": PUBLIC}), "GET /both", "HEAD /both") == [
        200,
        401,
    ]


@pytest.mark.filterwarnings("ignore:The `root_path` parameter")
async def test_a_wrapped_applications_own_root_path(provider):
    (app := FastAPI(root_path="/api")).get("/job")(lambda: "served")
    app = GrantMiddleware(app, provider.agent, url=f"{URL}/api", routes={"GET /job": "job"})
    assert await statuses(app, "GET /api/job", grant=await provider.grant("job")) == [200]


async def exchange(app, grant, kind, path, on_sent=lambda _message: None):
    """What the server is sent."""

    async def send(message):
        sent.append(message)
        on_sent(message)

    sent, received = [], asyncio.Queue()
    received.put_nowait({"type": "http.request" if kind == "http" else "websocket.connect"})
    headers = [
        (k.lower().encode(), v.encode()) for k, v in grant.headers("GET", URL + path).items()
    ]
    scope = {"type": kind, "path": path, "headers": headers, "query_string": b""}
    await app(scope | ({"method": "GET"} if kind == "http" else {}), received.get, send)
    return sent


@pytest.mark.parametrize("kind", ["http", "websocket"])
async def test_a_stream_may_authorise_until_its_first_part(guarded, provider, kind):
    async def parts(how):
        if how == "agent":
            await DRIVERS["pydantic-ai"].run([], [])
        yield "a secret"

    app = FastAPI()
    app.get("/{how}")(lambda how: StreamingResponse(parts(how)))

    @app.websocket("/{how}")
    async def talk(websocket: WebSocket, how: str):
        await websocket.accept()
        async for each in parts(how):
            await websocket.send_text(each)

    guarded(app, {"GET /{how}": HANDLER, "WEBSOCKET /{how}": HANDLER})
    grant = await provider.grant("chat")
    assert "a secret" in str(await exchange(app, grant, kind, "/agent"))
    refused = await exchange(app, grant, kind, "/forgetful")
    assert refused[0].get("status") == (403 if kind == "http" else None)
    assert ("unchecked" in str(refused), "a secret" in str(refused)) == (True, False)


async def test_a_handlers_own_500_does_not_wait_for_its_background_tasks(guarded, provider):
    app, answered = FastAPI(), asyncio.Event()

    @app.get("/job")
    def job(background: BackgroundTasks):
        background.add_task(answered.wait)
        return Response("its own", 500)

    guarded(app, {"GET /job": "job"})
    grant = await provider.grant("job")
    async with asyncio.timeout(30):
        sent = await exchange(app, grant, "http", "/job", lambda m: "body" in m and answered.set())
    assert (sent[0]["status"], sent[1]["body"]) == (500, b"its own")


async def test_a_request_does_not_keep_each_path_that_it_authorises(guarded, provider):
    app = FastAPI()

    @app.get("/files")
    async def files():
        for number in range(20):
            capneg.caller().check(tool="read", read=f"/open/{number}")
        return len(capneg.caller().permit.reliance.items)

    grant = await provider.grant("read", scope={"read": ["/open/**"]})
    assert (await ask(guarded(app, {"GET /files": HANDLER}), "GET /files", grant)).json() == 2
