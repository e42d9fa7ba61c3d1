"""The leases of `connect`: one for each revision of MCP that its clients speak."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from http import HTTPStatus
from typing import Final, Self

from capneg._client import Agent, Grant, next_grant, report_miss
from capneg._gateway.lease_group import LeaseGroup
from capneg._gateway.mcp import protocol
from capneg._tasks import end
from capneg._upstream import (
    Destination,
    ErrorAnswer,
    HttpClient,
    Message,
    StreamableHttpTransport,
    TaskRoutes,
)
from capneg_schemas.decision import Agreement, Decision, Rejected, digests_in
from capneg_schemas.documents import Request
from capneg_schemas.errors import Denied, Error

_NEXT_GRANT_SECONDS: Final = 3.0
_OTHER_REPLICA_SECONDS: Final = 1.0
_DOWN_SECONDS: Final = 5.0
"""How long a replica that could not be reached is passed over."""
_STAY_SECONDS: Final = 60.0
"""How long it stays with a replica that is not listed. Later, the address may be another's."""

_log = logging.getLogger("capneg")


class LeasedServer(Destination):
    """The provider under one lease. It keeps to one replica, since that has the sessions."""

    refusing_statuses = (HTTPStatus.UNAUTHORIZED, HTTPStatus.SERVICE_UNAVAILABLE)

    def __init__(self, leases: LeaseGroup, grant: Grant) -> None:
        self.revision = leases.version_of(grant)
        self._leases = leases
        self._lease = leases.leases[self.revision]
        self.pins = pins_of(grant)
        self.agreed = _agreement(grant)
        self.on_tools_changed: set[Callable[[], None]] = set()
        self.transports: set[StreamableHttpTransport] = set()
        """Those that use it, and may still have sessions at former replicas."""
        self.stateless_tasks = TaskRoutes()
        self._clients: dict[str, HttpClient] = {}
        self._url = ""
        self._pins_when_listed = self.pins
        self._unlisted_at: float | None = None
        self._down_until: dict[str, float] = {}
        self._watching = asyncio.create_task(self._watch_grants(grant))

    async def aclose(self) -> None:
        await end(self._watching)
        await asyncio.gather(*(http.aclose() for http in self._clients.values()))

    async def server(self) -> HttpClient:
        grant = await self._lease.current()
        listed = _agreement(grant).endpoints
        usable = self._reachable(listed) or listed
        self._note_listing(grant)
        if self._url not in usable and not self._may_stay(grant):
            if self._url:
                _log.warning("going on at another replica, which has none of the sessions' state")
            self._url = usable[0]
            self._note_listing(grant)
        if self._url not in self._clients:
            self._clients[self._url] = HttpClient(self._url)
        return self._clients[self._url]

    async def credentials(self, server: HttpClient, method: str) -> Mapping[str, str]:
        return (await self._lease.current()).headers(method, self._url_of(server))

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
        self._down_until.setdefault(self._url_of(server), now + _DOWN_SECONDS)
        grant = await self._lease.current()
        if not self._reachable(_agreement(grant).endpoints):
            # The next grant lists the replicas of the moment.
            await self._leases.after(grant, _OTHER_REPLICA_SECONDS, renews=True)
        # With no other, the same URL may lead to another replica, or to one that has restarted.
        return True

    def report_miss(self, tool: str, *, is_outage: bool = False) -> None:
        """The broker would refuse the report of a tool that is not granted."""
        with contextlib.suppress(Error):
            if tool in self.agreed.tools:
                report_miss(self._lease.grant, f"tool:{tool}", is_outage=is_outage)

    async def awaits(self, is_wanted: Callable[[Grant], bool]) -> bool:
        """Whether the lease has such a grant, or gets one within moments. Raises what ends it."""
        deadline = time.monotonic() + _NEXT_GRANT_SECONDS
        grant: Grant | None = await self._lease.current()
        while grant and not is_wanted(grant):
            grant = await self._leases.after(grant, deadline - time.monotonic(), renews=False)
        return grant is not None

    def _note_listing(self, grant: Grant) -> None:
        if grant.decision.agreed and self._url in grant.decision.agreed.endpoints:
            self._pins_when_listed, self._unlisted_at = pins_of(grant), None
        elif self._url:
            self._unlisted_at = self._unlisted_at or time.monotonic()

    def _may_stay(self, grant: Grant) -> bool:
        """With a draining replica, while it takes calls and the grant still pins its tools."""
        if self._unlisted_at is None or time.monotonic() > self._unlisted_at + _STAY_SECONDS:
            return False
        before = self._pins_when_listed
        return self._url not in self._down_until and all(
            digests_in(before.get(tool, pin)) <= digests_in(pin)
            for tool, pin in pins_of(grant).items()
        )

    async def _close_unused(self) -> None:
        used = self.stateless_tasks.servers.union(*(each.servers for each in self.transports))
        unused = [url for url, http in self._clients.items() if http not in used]
        closing = [self._clients.pop(url).aclose() for url in unused if url != self._url]
        await asyncio.gather(*closing)

    def _reachable(self, urls: Sequence[str]) -> list[str]:
        return [url for url in urls if self._down_until.get(url, 0) <= time.monotonic()]

    def _url_of(self, server: HttpClient) -> str:
        return next(url for url, http in self._clients.items() if http is server)

    async def _watch_grants(self, grant: Grant) -> None:
        with contextlib.suppress(Error):
            while True:
                grant = await next_grant(self._lease, grant)
                before, self.agreed = self.agreed, grant.decision.agreed or self.agreed
                if protocol.shown_terms(self.agreed) != protocol.shown_terms(before):
                    self.pins = pins_of(grant)
                    for tell in list(self.on_tools_changed):
                        tell()
                self._note_listing(grant)
                await self._close_unused()


class RevisionLeases(LeaseGroup):
    """Entering it raises `Rejected` if no client could get a grant. `report` is shown new terms."""

    def __init__(
        self, agent: Agent, provider: str, request: Request, report: Callable[[str, Decision], None]
    ) -> None:
        super().__init__(agent, provider, request)
        self.request = request
        self._report = partial(report, f"{agent.name} asks {provider}")
        self._lock = asyncio.Lock()
        self._servers: dict[str, LeasedServer] = {}
        self._best: dict[tuple[str, ...], str] = {}
        """Of each set of revisions that was asked for."""

    @property
    def first_server(self) -> LeasedServer:
        return next(iter(self._servers.values()))

    def request_for(self, versions: Sequence[str]) -> Request:
        return protocol.restrict_revisions(self.request, versions, protocol.STREAMABLE_HTTP)

    def version_of(self, grant: Grant) -> str:
        return protocol.agreed_revision(_agreement(grant)) or ""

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
            self.check_not_revoked()
            for choice in protocol.choices(request):
                for asked, best in self._best.items():
                    if best in choice and best in self._servers and set(choice) <= set(asked):
                        return self._servers[best]
                with contextlib.suppress(Rejected):
                    return await self._take(choice)
            raise protocol.unsupported(request, max(self._servers))

    async def keep_only(self, kept: LeasedServer | None) -> None:
        if kept and self.shares_budgets:
            return
        for revision, server in list(self._servers.items()):
            if server is not kept:
                await self._servers.pop(revision).aclose()
                await self.release(revision)

    async def _take(self, revisions: tuple[str, ...]) -> LeasedServer:
        grant = await self.add(revisions)
        revision = self._best[revisions] = self.version_of(grant)
        if revision not in self._servers:
            self._servers[revision] = LeasedServer(self, grant)
            self._report(grant.decision)
        return self._servers[revision]


def pins_of(grant: Grant) -> Mapping[str, str]:
    agreed = grant.decision.agreed
    return agreed.tool_digests if agreed else {}


def _agreement(grant: Grant) -> Agreement:
    agreed = grant.decision.agreed
    if agreed and agreed.endpoints and protocol.agreed_revision(agreed):
        return agreed
    problem = f"{grant.provider} offers no MCP endpoint; it can serve one with `capneg mcp serve`"
    raise Denied(problem, code="no_endpoint")
