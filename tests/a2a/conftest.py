"""A module's tests share one event loop, one planner and one agent, to keep the suite short."""

import contextlib
from functools import partial

import httpx
import pytest
import pytest_asyncio

from capneg._client import withdraw
from capneg._gateway import Listener, connect_a2a, serve_a2a
from capneg_schemas.documents import Request, convert
from capneg_workers import read_reports
from tests.a2a.agent import ANY_PORT, SdkAgent
from tests.a2a.callers import TEXT, Caller
from tests.support.waiting import PATIENCE, until

shared = pytest_asyncio.fixture(scope="module", loop_scope="module")


class Served:
    """An agent behind `serve`, in this process."""

    def __init__(self, stack, http, planner, provider, upstream):
        self._stack, self._http, self._planner = stack, http, planner
        self.provider, self.upstream = provider, upstream
        self.running = contextlib.AsyncExitStack()

    async def start(self, headers=None, **options):
        self.listener = Listener(ANY_PORT)
        proxy = serve_a2a(self.provider, self.listener, self.upstream.url, headers, **options)
        self.url = await self.running.enter_async_context(proxy)

    async def replica(self, opened, upstream=None, **options):
        """Another `serve` of the same provider, with a connection of its own."""
        provider = self._stack.connect(self.provider.name, timeout=PATIENCE)
        other = Served(self._stack, self._http, self._planner, provider, upstream or self.upstream)
        opened.push_async_callback(other.running.aclose)
        await other.running.enter_async_context(provider)
        await other.start(**options)
        return other

    async def drain(self, seconds):
        """As the command does on SIGTERM."""
        await withdraw(self.provider)
        await self.listener.drain(seconds)

    async def stop(self):
        await self.drain(0)
        await self.running.aclose()
        await self.provider.close()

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


async def joined(stack, opened, prefix):
    (name,) = await stack.enrol(prefix)
    return await opened.enter_async_context(stack.connect(name, timeout=PATIENCE))


async def started(stack, http, planner, opened, upstream=None, prefix="coder", **options):
    provider = await joined(stack, opened, prefix)
    served = Served(stack, http, planner, provider, upstream or SdkAgent())
    await served.upstream.start()
    opened.push_async_callback(served.upstream.stop)
    opened.push_async_callback(served.running.aclose)
    await served.start(**options)
    return served


@shared
async def lasting():
    async with contextlib.AsyncExitStack() as opened:
        yield opened


@pytest_asyncio.fixture(loop_scope="module")
async def later():
    """Closes what one test opens."""
    async with contextlib.AsyncExitStack() as opened:
        yield opened


@shared
async def http(lasting):
    client = httpx.AsyncClient(verify=False, trust_env=False, timeout=PATIENCE)
    return await lasting.enter_async_context(client)


@shared
async def planner(stack, lasting):
    return await joined(stack, lasting, "planner")


@shared
async def rival(stack, lasting):
    return await joined(stack, lasting, "planner")


@shared
async def usual(stack, http, planner, lasting):
    return await started(stack, http, planner, lasting)


@pytest.fixture
def served(usual):
    """The shared agent. A test that stops or changes its own takes `serve`."""
    usual.upstream.received.clear()
    usual.upstream.answer = None
    usual.upstream.echo.release.clear()
    return usual


@pytest.fixture
def serve(stack, http, planner, later):
    return partial(started, stack, http, planner, later)


@pytest.fixture
def connect(planner, later):
    async def connected(served, *features, address=ANY_PORT, **more):
        asked = {"agent": planner.name, "want": {"skills": "*", "features": list(features)}} | more
        request = convert(asked, Request, "request")
        front = connect_a2a(planner, served.provider.name, request, address)
        return await later.enter_async_context(front)

    return connected
