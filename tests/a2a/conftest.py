import contextlib

import httpx
import pytest

from capneg._gateway.a2a.connect import connecting
from capneg._gateway.a2a.serve import serving
from capneg._gateway.web import Listener
from capneg_schemas.convert import convert
from capneg_schemas.documents import Request
from capneg_workers.audit import read_reports
from tests.a2a.agent import ANY_PORT, SdkAgent
from tests.a2a.callers import TEXT, Caller
from tests.support.waiting import PATIENCE, until


class Served:
    """An agent behind `serve`, in this process."""

    def __init__(self, stack, http, planner, provider, upstream):
        self._stack, self._http, self._planner = stack, http, planner
        self.provider, self.upstream = provider, upstream
        self.running = contextlib.AsyncExitStack()

    async def start(self, headers=None, **options):
        proxy = serving(self.provider, Listener(ANY_PORT), self.upstream.url, headers, **options)
        self.url = await self.running.enter_async_context(proxy)

    async def caller(self, *features, version="1.0", skills="*", agent=None, text=TEXT, **more):
        agent = agent or self._planner
        request = {
            "agent": agent.name,
            "protocols": [{"name": "a2a", "versions": [version]}],
            "options": {"transport": ["JSONRPC"]},
            "require": {"features": [*text, *features]},
            "want": {"skills": skills},
        }
        grant = await agent.negotiate(self.provider.name, request | more)
        return Caller(self._http, self, agent, grant)

    @property
    def last_params(self):
        return self.upstream.received[-1][1]["params"]

    async def audit(self, count):
        async def calls():
            async with self._stack.store() as store:
                reports = [r async for r in read_reports(store) if r.agent == self.provider.name]
            found = [call for report in reports for call in report.calls]
            return found if len(found) >= count else None

        # Closing sends the last batch at once.
        await self.running.aclose()
        return await until(calls)


@pytest.fixture
async def http():
    async with httpx.AsyncClient(verify=False, trust_env=False, timeout=PATIENCE) as client:
        yield client


@pytest.fixture
async def later(join, planner, http):
    """Closes what a test opens, ahead of the agents."""
    async with contextlib.AsyncExitStack() as opened:
        yield opened


@pytest.fixture
def serve(stack, join, planner, http, later):
    async def started(upstream=None, prefix="coder", **options):
        served = Served(stack, http, planner, await join(prefix), upstream or SdkAgent())
        await served.upstream.start()
        later.push_async_callback(served.upstream.stop)
        later.push_async_callback(served.running.aclose)
        await served.start(**options)
        return served

    return started


@pytest.fixture
async def served(serve):
    return await serve()


@pytest.fixture
def connect(planner, later):
    async def connected(served, *features, address=ANY_PORT, **more):
        asked = {"agent": planner.name, "want": {"skills": "*", "features": list(features)}} | more
        request = convert(asked, Request, "request")
        front = connecting(planner, served.provider.name, request, address)
        return await later.enter_async_context(front)

    return connected
