import asyncio
from types import SimpleNamespace

from opentelemetry.sdk.resources import Resource

from capneg_workers.labels import Result
from capneg_workers.telemetry import Telemetry
from capneg_workers.web import WebServer
from tests.support.stack import http_get


async def test_scrapes_at_the_same_time_each_get_every_series_once():
    telemetry = Telemetry(Resource.get_empty())
    for number in range(500):
        telemetry.count_negotiation(Result("agreed", f"type-{number}", "none"))
    web = WebServer("127.0.0.1", 0, telemetry.registry, bytes)
    web.start(SimpleNamespace(liveness=None, readiness=None))
    url = f"http://127.0.0.1:{web.server_port}/metrics"
    try:
        pages = await asyncio.gather(*(asyncio.to_thread(http_get, url) for _ in range(6)))
    finally:
        web.stop()
    assert [page.count("capneg_outcomes_total{") for page in pages] == [500] * 6
