import asyncio
import contextlib
import json
from urllib.error import HTTPError
from urllib.parse import urlsplit

import pytest
from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from capneg._nats import Bus
from capneg._readers.credentials import read_credentials
from capneg_schemas.credentials import WorkerCredentials
from capneg_workers.server.http import PROBE_INBOX, Health, WebServer
from capneg_workers.store.jetstream import open_store
from capneg_workers.store.redis import open_redis
from tests.support.proxy import proxy_to
from tests.support.stack import http_get

WELL = 200, set()


def probe(url):
    """The status, and the checks that failed."""
    try:
        status, body = 200, http_get(url)
    except HTTPError as error:
        with error:
            status, body = error.code, error.read()
    return status, {name for name, result in json.loads(body)["checks"].items() if result != "ok"}


async def both_routes(url):
    return await asyncio.gather(*(asyncio.to_thread(probe, url + p) for p in ("healthz", "readyz")))


@pytest.fixture
async def port(stack):
    """A worker's HTTP port, its `Health`, and a proxy in each of its three connections."""
    worker = read_credentials(stack.folder / "worker.creds", WorkerCredentials)
    urls = {"nats": worker.bus.url, "jetstream": worker.store.url, "redis": worker.redis_url}
    async with contextlib.AsyncExitStack() as parts:
        links = {name: await parts.enter_async_context(proxy_to(url)) for name, url in urls.items()}
        bus = Bus()
        await bus.open(replace(worker.bus, url=links["nats"].url), name="test", inbox=PROBE_INBOX)
        parts.push_async_callback(bus.shut)
        access = replace(worker.store, url=links["jetstream"].url)
        store = await parts.enter_async_context(open_store(access, "test"))
        redis_url = links["redis"].url.replace("//", f"//:{urlsplit(worker.redis_url).password}@")
        redis = await parts.enter_async_context(open_redis(redis_url))
        health = Health([bus], store, redis.ping, is_draining=lambda: False)
        web = WebServer("127.0.0.1", 0, CollectorRegistry(), bytes)
        parts.callback(web.stop)
        web.start(health)
        yield f"http://127.0.0.1:{web.server_port}/", health, links


async def test_each_worker_of_a_stack_is_alive_and_ready(stack):
    before = stack.metrics()
    for url in stack.info["metrics_urls"]:
        assert await both_routes(url.removesuffix("metrics")) == [WELL, WELL]
    assert not [key for key in stack.metrics() - before if key[0] == "capneg_bad_messages_total"]


@pytest.mark.parametrize("silent", ["nats", "jetstream", "redis"])
@pytest.mark.environment
async def test_a_connection_that_is_open_but_silent_is_noticed(port, silent):
    url, _, links = port
    assert await both_routes(url) == [WELL, WELL]
    links[silent].cut()
    failing = 503, {silent}
    assert await both_routes(url) == [failing if silent == "nats" else WELL, failing]


async def test_a_draining_worker_is_alive_but_not_ready(port):
    url, health, _ = port
    health.is_draining = lambda: True
    assert await both_routes(url) == [WELL, (503, {"worker"})]


@pytest.mark.environment
async def test_a_stuck_event_loop_is_not_alive(port, monkeypatch):
    monkeypatch.setattr("capneg_workers.server.http._CHECK_SECONDS", 0)
    # Asking from the loop's own thread is what blocks it.
    assert probe(port[0] + "healthz") == (503, {"worker"})
