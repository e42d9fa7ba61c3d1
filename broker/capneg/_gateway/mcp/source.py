"""Where `serve` gets its offer: from surveys of the server."""

import asyncio
from typing import NamedTuple, Self

from capneg._gateway.mcp.offer import ServerOffer, ServerSettings
from capneg._gateway.mcp.protocol import CLIENT_FEATURES, STREAMABLE_HTTP
from capneg._readers import (
    HANDSHAKE_REVISIONS,
    ServerDescription,
)
from capneg._upstream import (
    McpUpstream,
    Message,
)
from capneg_schemas.encoding import plain
from capneg_schemas.errors import Unavailable


class OfferSource:
    """Surveys the server, and keeps the offer that the last survey gave."""

    offer: ServerOffer

    def __init__(self, upstream: McpUpstream, settings: ServerSettings, url: str) -> None:
        self._upstream = upstream
        self._settings = settings
        self._url = url
        self._sample: _Sample | None = None
        self.is_suspect = asyncio.Event()
        """Set by a session that finds a tool changed."""

    async def describe(self) -> Message:
        """The descriptor. After the first survey, one connection shows if another is needed."""
        if self._sample is None or await self._has_changed(self._sample):
            await self._survey()
        descriptor: Message = plain(self.offer.descriptor)
        return descriptor

    async def _has_changed(self, sample: "_Sample") -> bool:
        try:
            server = await self._try_revision(sample.revision, sample.client_features)
        except Unavailable:
            return True
        return _Sample.of(server, sample.revision, sample.client_features) != sample

    async def _survey(self) -> None:
        server = await self._upstream.survey(lambda probe: probe.run(listing_each=True))
        listings = list(server.listings.values())
        sample = _Sample.of(server, max(server.features), ())
        # Under a handshake, a server may list more tools for a client that has more features.
        if spoken := [each for each in HANDSHAKE_REVISIONS if each in server.features]:
            newest, *older = spoken
            fuller = await self._try_revision(newest, CLIENT_FEATURES)
            listings.append(fuller.tools)
            if fuller.tools != server.listings.get(newest):
                listings += [(await self._try_revision(r, CLIENT_FEATURES)).tools for r in older]
            sample = _Sample.of(fuller, newest, CLIENT_FEATURES)
        # A map that does not fit stops the start. Later, it only denies that tool.
        if self._sample is None:
            self._settings.check_fit(listings)
        self.offer = ServerOffer(server, listings, self._settings, STREAMABLE_HTTP, self._url)
        self._sample = sample
        self.offer.report_unmapped(self.offer.descriptor.tools)

    async def _try_revision(self, revision: str, features: tuple[str, ...]) -> ServerDescription:
        return await self._upstream.survey(lambda probe: probe.try_revision(revision), features)


class _Sample(NamedTuple):
    """What the server showed one client, under one revision."""

    revision: str
    client_features: tuple[str, ...]
    shown: object

    @classmethod
    def of(cls, server: ServerDescription, revision: str, client_features: tuple[str, ...]) -> Self:
        shown = server.info.get("version"), server.features.get(revision), server.tools
        return cls(revision, client_features, shown)
