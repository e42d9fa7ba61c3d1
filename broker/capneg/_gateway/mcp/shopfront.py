"""Keep a served server's descriptor advertised and true. One survey runs at a time."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from typing import Any, Final

from capneg._client.agent import Agent
from capneg._gateway.mcp.features import CLIENT_FEATURES
from capneg._gateway.mcp.offer import Offer, Tailoring
from capneg._gateway.mcp.revisions import STREAMABLE_HTTP
from capneg._gateway.mcp.upstream import Upstream
from capneg._readers.mcp.server import HANDSHAKE_REVISIONS, Server
from capneg._tasks import pause
from capneg_schemas.canonical import plain
from capneg_schemas.errors import Error, Unavailable

_PAUSES: Final = (0.1, 5.0)

_log = logging.getLogger("capneg")


class Shopfront:
    def __init__(
        self, agent: Agent, upstream: Upstream, tailoring: Tailoring, url: str, refresh: float
    ) -> None:
        self._agent = agent
        self._upstream = upstream
        self._tailoring = tailoring
        self._url = url
        self._refresh = refresh
        self._is_doubted = asyncio.Event()
        self._is_advertised = False

    async def open(self) -> None:
        """Wait until the server answers and is advertised. Bad input is raised."""
        await self._persist(self._survey, Unavailable)
        await self._persist(self._advertise, Unavailable)

    def doubt(self) -> None:
        self._is_doubted.set()

    async def keep_true(self) -> None:
        rest = _PAUSES[0]
        while True:
            await pause(self._refresh, self._is_doubted)
            before = self.offer
            await self._persist(self._look_again, Error)
            # A doubt that a survey does not bear out must not start one after another.
            rest = _PAUSES[0] if self.offer is not before else min(2 * rest, self._refresh)
            await asyncio.sleep(rest)
            if not self._is_doubted.is_set():
                rest = _PAUSES[0]

    async def _persist(self, work: Callable[[], Awaitable[None]], passing: type[Error]) -> None:
        wait, trouble = _PAUSES[0], None
        while True:
            try:
                return await work()
            except passing as error:
                if str(error) != trouble:
                    _log.warning("%s; trying again", error)
                trouble = str(error)
            await asyncio.sleep(wait * random.uniform(0.5, 1))
            wait = min(2 * wait, _PAUSES[1])

    async def _look_again(self) -> None:
        """One connection shows whether anything has changed."""
        revision, features = self._sample
        try:
            seen = _looks(await self._glance(revision, features), revision)
        except Unavailable:
            seen = None
        if seen != self._looked:
            await self._survey()
        if not self._is_advertised:
            await self._advertise()

    async def _survey(self) -> None:
        server = await self._upstream.survey(lambda probe: probe.run(listing_each=True))
        listings = list(server.listings.values())
        # Under a handshake, a server may have more tools for a client that can do more.
        spoken = [revision for revision in HANDSHAKE_REVISIONS if revision in server.features]
        sample: tuple[str, tuple[str, ...]] = max(server.features), ()
        looked = _looks(server, sample[0])
        if spoken:
            able = await self._glance(spoken[0], CLIENT_FEATURES)
            listings.append(able.tools)
            if able.tools != server.listings.get(spoken[0]):
                listings += [(await self._glance(r, CLIENT_FEATURES)).tools for r in spoken[1:]]
            sample, looked = (spoken[0], CLIENT_FEATURES), _looks(able, spoken[0])
        # Later, a tool that no longer fits is denied, and the others are still served.
        if not hasattr(self, "offer"):
            self._tailoring.check_fit(listings)
        self.offer = Offer(server, listings, self._tailoring, STREAMABLE_HTTP, self._url)
        self._sample, self._looked = sample, looked
        self._is_advertised = False
        self.offer.report_unmapped(self.offer.descriptor.tools)

    async def _glance(self, revision: str, features: tuple[str, ...]) -> Server:
        return await self._upstream.survey(lambda probe: probe.glance(revision), features)

    async def _advertise(self) -> None:
        await self._agent.advertise(plain(self.offer.descriptor))
        self._is_advertised = True


def _looks(server: Server, revision: str) -> tuple[Any, ...]:
    return server.info.get("version"), server.features.get(revision), server.tools
