"""`connect`: let an unmodified client use a served server. It holds a lease and adds the proofs.

It enforces nothing, since a requester could leave it out. The provider's gateway does.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from capneg._client.agent import Agent
from capneg._client.grant import Grant
from capneg._client.lease import Lease
from capneg._gateway.jsonrpc import DENIED, Fault, Id, Message, result
from capneg._gateway.mcp import revisions
from capneg._gateway.mcp.features import TOOLS_CHANGED
from capneg._gateway.mcp.http_link import HttpLink
from capneg._gateway.mcp.refusals import refusal
from capneg._gateway.mcp.stdio import Client
from capneg._gateway.remote import Remote
from capneg._messages import printable
from capneg_schemas.canonical import plain
from capneg_schemas.decision import Agreement, Decision
from capneg_schemas.documents import Request
from capneg_schemas.errors import Denied, Error, Rejected, Unavailable

_log = logging.getLogger("capneg")


class Connect:
    """Entering it raises `Rejected` if no client could get a grant. `report` is shown new terms."""

    def __init__(
        self,
        client: Client,
        agent: Agent,
        provider: str,
        request: Request,
        report: Callable[[str, Decision], None],
    ) -> None:
        self._client = client
        self._agent = agent
        self._provider = provider
        self._request = request
        self._report = report
        self._turn = asyncio.Lock()
        self._leasing = asyncio.Lock()
        self._lease: Lease | None = None
        self._link: HttpLink | None = None
        self._remotes: dict[str, Remote] = {}
        self._has_shaken_hands = False
        self._asked: dict[Id, Message] = {}

    async def __aenter__(self) -> Self:
        try:
            await self._take_lease(revisions.REVISIONS)
        except Rejected as rejection:
            self._report(f"{self._agent.name} asks {self._provider}", rejection.decision)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close_link()
        await self._give_back(self._lease)
        for remote in self._remotes.values():
            await remote.close()

    def malformed(self, fault: Fault) -> None:
        _log.warning("refused: %s", fault)

    async def handle(self, message: Message, size: int) -> None:
        if "method" not in message:
            if self._link:
                await self._link.send(message)
            return
        async with self._turn:
            spoken = self._revision if self._link else None
            if revisions.opens_anew(message, spoken, self._has_shaken_hands):
                await self._open_link(message)
            if self._link is None:
                if "id" in message:
                    self._client.tell(result(message["id"], {}))
                return
            if "id" in message:
                self._asked[message["id"]] = message
            elif isinstance(cancelled := message.get("params", {}).get("requestId"), Id):
                self._asked.pop(cancelled, None)
            await self._link.send(message)
            if message["method"] == "initialize":
                await self._greeted.wait()

    def received(self, message: Message, during: Id | None) -> None:
        request = {} if "method" in message or during is None else self._asked.pop(during, {})
        if request.get("method") == "initialize":
            self._has_shaken_hands = "result" in message
            self._greeted.set()
        error = message.get("error")
        if isinstance(error, dict) and error.get("code") == DENIED and request:
            cause = str(error.get("message")).removeprefix("capneg: ")
            code = error["data"].get("capneg") if isinstance(error.get("data"), dict) else None
            _log.warning("denied: %s", printable(cause))
            message = refusal(request, Denied(cause, code=str(code or "denied")))
        self._client.tell(message)

    def ended(self, cause: Error) -> None:
        self._client.stop(cause)

    async def _open_link(self, request: Message) -> None:
        for choice in revisions.choices(request):
            with contextlib.suppress(Rejected):
                if self._revision not in choice:
                    await self._close_link()
                    await self._take_lease(choice)
                break
        else:
            raise revisions.unsupported(request, self._revision)
        await self._close_link()
        self._greeted = asyncio.Event()
        self._link = HttpLink(self._route, self, self._revision)

    async def _close_link(self) -> None:
        link, self._link = self._link, None
        if link:
            await link.close()

    async def _take_lease(self, choice: Sequence[str]) -> None:
        request = revisions.fitted(self._request, choice, revisions.STREAMABLE_HTTP)
        lease = await self._agent.lease(self._provider, plain(request)).__aenter__()
        earlier, self._lease = self._lease, lease
        await self._give_back(earlier)
        grant = await lease.current()
        self._agreed = _agreement(grant)
        self._revision: str = revisions.agreed_revision(self._agreed) or ""
        self._report(f"{self._agent.name} asks {self._provider}", grant.decision)

    async def _give_back(self, lease: Lease | None) -> None:
        """A grant that is no longer needed should not stay live."""
        if lease is None:
            return
        with contextlib.suppress(Error):
            try:
                grant = lease.grant
            finally:
                await lease.__aexit__()
            await self._agent.revoke(grant, "its client is done", timeout=1)

    async def _route(self, method: str) -> tuple[Remote, Mapping[str, str]]:
        grant = await self._grant()
        agreed = _agreement(grant)
        if self._has_shaken_hands and agreed.tool_digests != self._agreed.tool_digests:
            self._client.tell(TOOLS_CHANGED)
        self._agreed = agreed
        url = agreed.endpoints[0]
        if url not in self._remotes:
            self._remotes[url] = Remote(url)
        return self._remotes[url], grant.headers(method, url)

    async def _grant(self) -> Grant:
        """The client keeps its revision, so a renewal at another is of no use to it."""
        async with self._leasing:
            with contextlib.suppress(Rejected):
                grant = await self._current()
                if revisions.agreed_revision(_agreement(grant)) == self._revision:
                    return grant
            # A refusal may since have been lifted. An order to stop is no `Rejected`, and stands.
            await self._take_lease([self._revision])
            return await self._current()

    async def _current(self) -> Grant:
        if self._lease is None:
            raise Unavailable("there is no lease yet")
        return await self._lease.current()


def _agreement(grant: Grant) -> Agreement:
    agreed = grant.decision.agreed
    if agreed and agreed.endpoints and revisions.agreed_revision(agreed):
        return agreed
    problem = f"{grant.provider} offers no MCP endpoint; it can serve one with `capneg mcp serve`"
    raise Denied(problem, code="no_endpoint")
