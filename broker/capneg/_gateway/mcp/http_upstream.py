"""An upstream at a URL, over whichever of the two HTTP transports it speaks."""

from collections.abc import Callable, Mapping

from capneg._gateway.mcp.http_link import HttpLink
from capneg._gateway.mcp.link import Inbox, Link
from capneg._gateway.mcp.sse_link import SseLink
from capneg._gateway.mcp.upstream import Upstream
from capneg._gateway.remote import Remote
from capneg._live.http import over_either_transport
from capneg._live.rpc import Transport
from capneg._live.web import Site
from capneg._readers.foreign import Origin
from capneg._readers.mcp.server import Server
from capneg._urls import is_loopback


class HttpUpstream(Upstream):
    def __init__(
        self, url: str, headers: Mapping[str, str], timeout: float, *, is_local: bool | None
    ) -> None:
        self._remote = Remote(url, headers)
        self._site = Site(url, headers, timeout)
        self._is_streamable = True
        is_local = is_loopback(self._remote.url.host) if is_local is None else is_local
        super().__init__(Origin(self._remote.name), timeout, is_local=is_local)

    async def link(self, inbox: Inbox, revision: str) -> Link:
        async def route(_method: str) -> tuple[Remote, Mapping[str, str]]:
            return self._remote, {}

        if self._is_streamable:
            return HttpLink(route, inbox, revision)
        return SseLink(self._remote, inbox)

    async def aclose(self) -> None:
        await super().aclose()
        await self._remote.close()

    def _survey(self, ask: Callable[[Callable[[], Transport]], Server]) -> Server:
        server, self._is_streamable = over_either_transport(self._site, ask)
        return server
