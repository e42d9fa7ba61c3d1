"""Agents, cards and reverse proxies as they are found, and not as the specification has them."""

import asyncio
import json

import httpx
import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import request_response

from capneg._gateway import Listener
from tests.a2a.agent import ANY_PORT
from tests.a2a.callers import code_of, old_send, rpc, send
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.asyncio(loop_scope="module")

CARD = ".well-known/agent-card.json"
NEW = {"a2a-version": "1.0"}
SAID = {"jsonrpc": "2.0", "id": 7, "result": {"kind": "message", "parts": []}}


class Backend:
    """Its card is under `home` and names `named`, but it takes calls only at `real`."""

    def __init__(self, home, named, real, elsewhere):
        self._listener = Listener(ANY_PORT)
        self.url, self.posted = self._listener.url + home, []
        card = {"name": "A", "protocolVersion": "0.3.0", "skills": ["talk"]}
        card["url"] = named.replace("SELF", self._listener.url)

        async def site(request):
            if request.method == "GET":
                return JSONResponse(card, 200 if request.url.path == f"{home}/{CARD}" else 404)
            self.posted.append(request.url.path)
            if request.url.path == real:
                return JSONResponse(SAID)
            return JSONResponse({"detail": "not here"}, elsewhere)

        self._serving = self._listener.serving(request_response(site))

    async def start(self):
        await self._serving.__aenter__()

    async def stop(self):
        await self._serving.__aexit__(None, None, None)


@pytest.mark.environment
@pytest.mark.environment
@pytest.mark.parametrize(
    ("home", "named", "real", "elsewhere"),
    [
        ("/inner/helper", "SELF/public/helper", "/inner/helper", 401),
        ("/inner", "https://agents.invalid/public/helper/rpc", "/inner/rpc", 405),
        ("", "https://agents.invalid/agents/helper/", "/", 404),
        ("/cards/helper", "SELF/rpc", "/rpc", 404),
        ("", "/a2a/v1", "/a2a/v1", 404),
        ("/helper", "", "/helper", 404),
    ],
)
async def test_the_path_to_call_is_found_and_kept(serve, home, named, real, elsewhere):
    backend = Backend(home, named, real, elsewhere)
    caller = await (await serve(backend)).caller(version="0.3")
    await caller.result(old_send())
    backend.posted.clear()
    await caller.result(old_send())
    assert backend.posted == [real]


@pytest.mark.environment
async def test_a_card_that_names_its_own_place_is_not_second_guessed(serve):
    backend = Backend("", "SELF/helper", "/", 404)
    caller = await (await serve(backend)).caller(version="0.3")
    assert (await caller.post(old_send())).status_code == 503
    assert backend.posted == ["/helper"]


@pytest.mark.environment
@pytest.mark.environment
@pytest.mark.parametrize("before", [0, 1], ids=["before the first event", "between events"])
async def test_a_silent_stream_is_kept_alive(served, connect, http, monkeypatch, before):
    monkeypatch.setattr("capneg._gateway.web._KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr("capneg._gateway.a2a.relay._FIRST_EVENT_SECONDS", 0.05)
    heard, event = asyncio.Event(), f"data: {json.dumps(SAID)}\n\n"

    async def slowly():
        yield event * before or ": ping\n\n"
        await heard.wait()
        yield event

    served.upstream.answer = lambda _: StreamingResponse(slowly(), media_type="text/event-stream")
    url, lines = await connect(served, "streaming"), []
    async with http.stream("POST", url, json=send(method="message/stream")) as response:
        assert response.headers["x-accel-buffering"] == "no"
        async for line in response.aiter_lines():
            lines.append(line[:5])
            if line == ":" and lines.count("data:") == before:
                heard.set()
    assert lines.count("data:") == before + 1


async def test_a_null_error_is_none_and_lets_no_list_through_unfiltered(served, rival):
    mine, other = await served.caller(), await served.caller(agent=rival)
    own, foreign = [{"id": (await each.result(send()))["task"]["id"]} for each in (mine, other)]
    reply = {"jsonrpc": "2.0", "id": 7, "error": None, "result": {"tasks": [foreign, own]}}
    served.upstream.answer = lambda _: JSONResponse(reply)
    assert (await mine.result(rpc("ListTasks")))["tasks"] == [own]
    served.upstream.answer = lambda _: JSONResponse(reply | {"error": {"code": 1, "message": ""}})
    assert foreign["id"] not in (await mine.post(rpc("ListTasks"))).text


@pytest.mark.environment
async def test_an_odd_reply_fails_only_its_own_call(served, connect, http, monkeypatch):
    url = await connect(served)
    monkeypatch.setattr("capneg._upstream.http.MAX_MESSAGE_BYTES", 1 << 16)
    cards = served.upstream.card_requests
    for odd in [
        JSONResponse(SAID | {"result": "x" * (1 << 17)}),
        Response(b"\xff<html>"),
        Response(status_code=204),
        Response(status_code=429),
        Response("[" * 5000),
    ]:
        served.upstream.answer = lambda _, odd=odd: odd
        assert code_of((await http.post(url, json=old_send())).json()) == "upstream"
        served.upstream.answer = None
        assert "result" in (await http.post(url, json=old_send())).json()
    assert served.upstream.card_requests <= cards + 1


@pytest.mark.environment
async def test_each_version_has_the_stable_code_in_its_own_form(served, connect, http):
    url = await connect(served)
    old = (await http.post(url, json=rpc("tasks/get", id="none"))).json()
    assert old["error"]["data"] == {"capneg": "unknown_task"}
    info = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "domain": "a2a-protocol.org"}
    for headers, reason, code in [
        (NEW, "TASK_NOT_FOUND", "unknown_task"),
        ({"a2a-version": "9.0"}, "VERSION_NOT_SUPPORTED", "wrong_version"),
    ]:
        new = (await http.post(url, json=rpc("GetTask", id="none"), headers=headers)).json()
        assert new["error"]["data"] == [info | {"reason": reason, "metadata": {"capneg": code}}]
    (stranger,) = (await http.post(served.url, json=send(), headers=NEW)).json()["error"]["data"]
    assert (stranger["domain"], stranger["reason"]) == ("capneg", "NO_GRANT")


@pytest.mark.environment
async def test_a_card_can_be_revalidated(served, connect):
    async with httpx.AsyncClient(trust_env=False, timeout=PATIENCE) as http:
        for url in (served.url + CARD, await connect(served) + CARD):
            tag = (await http.get(url)).headers["etag"]
            for known, status in [(tag, 304), (f'"old", W/{tag}', 304), ('"old"', 200)]:
                assert (await http.get(url, headers={"if-none-match": known})).status_code == status
