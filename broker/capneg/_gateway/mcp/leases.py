"""The leases of `connect`: one for each revision of MCP that its clients speak."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from http import HTTPStatus
from typing import Final, Self

from capneg._client import Agent, Grant, Lease, next_grant, renew_soon, renew_with
from capneg._gateway.mcp import protocol
from capneg._tasks import end
from capneg._upstream import Destination, ErrorAnswer, HttpClient, Message
from capneg_schemas.decision import Agreement, Decision, Rejected
from capneg_schemas.documents import Request
from capneg_schemas.encoding import plain
from capneg_schemas.errors import Denied, Error

_NEXT_GRANT_SECONDS: Final = 3.0
_OTHER_REPLICA_SECONDS: Final = 0.5
_DOWN_SECONDS: Final = 5.0
"""How long a replica that could not be reached is passed over."""

_log = logging.getLogger("capneg")


class LeasedServer(Destination):
    """The provider under one lease. It keeps to one replica, since that has the sessions."""

    refusing_statuses = (HTTPStatus.UNAUTHORIZED, HTTPStatus.SERVICE_UNAVAILABLE)

    def __init__(self, lease: Lease, grant: Grant) -> None:
        self.lease = lease
        self.revision = protocol.agreed_revision(_agreement(grant)) or ""
        self.pins = pins_of(grant)
        self.on_tools_changed: set[Callable[[], None]] = set()
        self._clients: dict[str, HttpClient] = {}
        self._url = ""
        self._down_until: dict[str, float] = {}
        self._watching = asyncio.create_task(self._watch_tools(grant))

    async def aclose(self) -> None:
        await end(self._watching)
        await self.lease.__aexit__()
        await asyncio.gather(*(http.aclose() for http in self._clients.values()))

    async def server(self) -> HttpClient:
        listed = _agreement(await self.lease.current()).endpoints
        usable = self._reachable(listed) or listed
        if self._url not in usable:
            if self._url:
                _log.warning("going on at another replica, which has none of the sessions' state")
            self._url = usable[0]
        if self._url not in self._clients:
            self._clients[self._url] = HttpClient(self._url)
        return self._clients[self._url]

    async def credentials(self, server: HttpClient, method: str) -> Mapping[str, str]:
        return (await self.lease.current()).headers(method, self._url_of(server))

    async def recover(
        self, server: HttpClient, credentials: Mapping[str, str], failure: Error
    ) -> bool:
        if isinstance(failure, ErrorAnswer):
            if failure.status == HTTPStatus.UNAUTHORIZED:
                used = credentials["Authorization"]
                return await self.awaits(lambda grant: not used.endswith(grant.token))
            # A proxy's own 503 does not show that the request did not run.
            if failure.rpc_error.get("data") != {"capneg": "closed"}:
                return False
        now = time.monotonic()
        self._down_until = {url: until for url, until in self._down_until.items() if until > now}
        if self._url_of(server) not in self._down_until:
            self._down_until[self._url_of(server)] = now + _DOWN_SECONDS
            # The next grant lists the replicas of the moment.
            renew_soon(self.lease)
        await self.awaits(self._lists_another, _OTHER_REPLICA_SECONDS)
        # With no other, the same URL may lead to another replica, or to one that has restarted.
        return True

    def _lists_another(self, grant: Grant) -> bool:
        return bool(self._reachable(_agreement(grant).endpoints))

    async def awaits(
        self, is_wanted: Callable[[Grant], bool], seconds: float = _NEXT_GRANT_SECONDS
    ) -> bool:
        """Whether the lease has such a grant, or gets one in time. Raises what ends it."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                grant = await self.lease.current()
                while not is_wanted(grant):
                    grant = await next_grant(self.lease, grant)
                return True
        return False

    def _reachable(self, urls: Sequence[str]) -> list[str]:
        return [url for url in urls if self._down_until.get(url, 0) <= time.monotonic()]

    def _url_of(self, server: HttpClient) -> str:
        return next(url for url, http in self._clients.items() if http is server)

    async def _watch_tools(self, grant: Grant) -> None:
        with contextlib.suppress(Error):
            while True:
                grant = await next_grant(self.lease, grant)
                if pins_of(grant) != self.pins:
                    self.pins = pins_of(grant)
                    for tell in list(self.on_tools_changed):
                        tell()


class RevisionLeases:
    """Entering it raises `Rejected` if no client could get a grant. `report` is shown new terms.

    An order that revokes one lease ends them all, and no other is taken.
    """

    def __init__(
        self, agent: Agent, provider: str, request: Request, report: Callable[[str, Decision], None]
    ) -> None:
        self._agent = agent
        self._provider = provider
        self._request = request
        self._report = partial(report, f"{agent.name} asks {provider}")
        self._lock = asyncio.Lock()
        self._held: dict[str, tuple[LeasedServer, asyncio.Task[None]]] = {}
        self._best: dict[tuple[str, ...], str] = {}
        """Of each set of revisions that was asked for."""
        self._revocation: Error | None = None

    async def __aenter__(self) -> Self:
        try:
            await self._take(protocol.REVISIONS)
        except Rejected as rejection:
            self._report(rejection.decision)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.keep_only(None)

    async def opened_by(self, request: Message) -> LeasedServer:
        """For the request that opens a conversation."""
        async with self._lock:
            if self._revocation:
                raise self._revocation.with_traceback(None)
            for choice in protocol.choices(request):
                for asked, best in self._best.items():
                    if best in choice and best in self._held and set(choice) <= set(asked):
                        return self._held[best][0]
                with contextlib.suppress(Rejected):
                    return await self._take(choice)
            raise protocol.unsupported(request, max(self._held))

    async def keep_only(self, kept: LeasedServer | None) -> None:
        """A grant that is no longer needed should not stay live."""
        for server, watching in list(self._held.values()):
            if server is not kept:
                del self._held[server.revision]
                await end(watching)
                await self._release(server)

    async def _release(self, server: LeasedServer) -> None:
        await self._give_back(server.lease, "its client is done")
        await server.aclose()

    async def _take(self, revisions: tuple[str, ...]) -> LeasedServer:
        lease = await self._agent.lease(self._provider, self._asking(revisions)).__aenter__()
        try:
            grant = await lease.current()
            server = LeasedServer(lease, grant)
        except BaseException:
            await lease.__aexit__()
            raise
        self._best[revisions] = server.revision
        if server.revision in self._held:
            await self._release(server)
            return self._held[server.revision][0]
        # A client keeps its revision, so a renewal at another would be of no use to it.
        renew_with(lease, self._asking([server.revision]))
        self._held[server.revision] = server, asyncio.create_task(self._watch(lease))
        self._report(grant.decision)
        return server

    def _asking(self, revisions: Sequence[str]) -> Message:
        request = protocol.restrict_revisions(self._request, revisions, protocol.STREAMABLE_HTTP)
        asking: Message = plain(request)
        return asking

    async def _watch(self, lease: Lease) -> None:
        ending = await lease.wait()
        if ending.code == "revoked" and not self._revocation:
            self._revocation = ending
            for other, _ in list(self._held.values()):
                await self._give_back(other.lease, "the grant for another revision is revoked")

    async def _give_back(self, lease: Lease, reason: str) -> None:
        with contextlib.suppress(Error):
            await self._agent.revoke(lease.grant, reason, timeout=1)


def pins_of(grant: Grant) -> Mapping[str, str]:
    agreed = grant.decision.agreed
    return agreed.tool_digests if agreed else {}


def _agreement(grant: Grant) -> Agreement:
    agreed = grant.decision.agreed
    if agreed and agreed.endpoints and protocol.agreed_revision(agreed):
        return agreed
    problem = f"{grant.provider} offers no MCP endpoint; it can serve one with `capneg mcp serve`"
    raise Denied(problem, code="no_endpoint")
