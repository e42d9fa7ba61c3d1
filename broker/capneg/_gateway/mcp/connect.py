"""`capneg mcp connect`: hold a lease for an unmodified client, and add a proof to each request.

It enforces nothing, since a requester could leave it out. The provider's gateway does.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from capneg._client import Agent, Grant, Lease
from capneg._gateway.mcp import protocol
from capneg._gateway.mcp.protocol import TOOLS_CHANGED, refusal
from capneg._gateway.mcp.stdio import StdioEndpoint
from capneg._messages import printable
from capneg._upstream import (
    DENIED,
    Fault,
    HttpClient,
    Id,
    Message,
    StreamableHttpTransport,
    reply_for,
    result,
)
from capneg_schemas.decision import Agreement, Decision, Rejected
from capneg_schemas.documents import Request
from capneg_schemas.encoding import plain
from capneg_schemas.errors import Denied, Error, Unavailable

_log = logging.getLogger("capneg")


class ConnectGateway:
    """Entering it raises `Rejected` if no client could get a grant. `report` is shown new terms."""

    def __init__(
        self,
        client: StdioEndpoint,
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
        self._lock = asyncio.Lock()
        self._leasing = asyncio.Lock()
        self._lease: Lease | None = None
        self._transport: StreamableHttpTransport | None = None
        self._http_clients: dict[str, HttpClient] = {}
        self._is_initialized = False
        self._asked: dict[Id, Message] = {}

    async def __aenter__(self) -> Self:
        try:
            await self._take_lease(protocol.REVISIONS)
        except Rejected as rejection:
            self._report(f"{self._agent.name} asks {self._provider}", rejection.decision)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close_transport()
        await self._give_back(self._lease)
        for http in self._http_clients.values():
            await http.aclose()

    def malformed(self, fault: Fault) -> None:
        _log.warning("refused: %s", fault)

    async def handle(self, message: Message, size: int) -> None:
        if "method" not in message:
            if self._transport:
                await self._transport.send(message)
            return
        async with self._lock:
            spoken = self._revision if self._transport else None
            if protocol.needs_agreement(message, spoken, self._is_initialized):
                await self._open_transport(message)
            if self._transport is None:
                if "id" in message:
                    self._client.tell(result(message["id"], {}))
                return
            if "id" in message:
                self._asked[message["id"]] = message
            elif isinstance(cancelled := message.get("params", {}).get("requestId"), Id):
                self._asked.pop(cancelled, None)
            await self._transport.send(message)
            if message["method"] == "initialize":
                await self._initialized.wait()

    def received(self, message: Message, during: Id | None) -> None:
        request = {} if "method" in message or during is None else self._asked.pop(during, {})
        if request.get("method") == "initialize":
            self._is_initialized = "result" in message
            self._initialized.set()
        error = message.get("error")
        if isinstance(error, dict) and error.get("code") == DENIED and request:
            cause = str(error.get("message")).removeprefix("capneg: ")
            code = error["data"].get("capneg") if isinstance(error.get("data"), dict) else None
            _log.warning("denied: %s", printable(cause))
            message = refusal(request, Denied(cause, code=str(code or "denied")))
        self._client.tell(message)

    def failed(self, request_id: Id, error: Error) -> None:
        self.received(reply_for(request_id, error), request_id)

    def ended(self, cause: Error) -> None:
        self._client.stop(cause)

    async def _open_transport(self, request: Message) -> None:
        for choice in protocol.choices(request):
            with contextlib.suppress(Rejected):
                if self._revision not in choice:
                    await self._close_transport()
                    await self._take_lease(choice)
                break
        else:
            raise protocol.unsupported(request, self._revision)
        await self._close_transport()
        self._initialized = asyncio.Event()
        self._transport = StreamableHttpTransport(self._destination, self, self._revision)

    async def _close_transport(self) -> None:
        transport, self._transport = self._transport, None
        if transport:
            await transport.aclose()

    async def _take_lease(self, choice: Sequence[str]) -> None:
        request = protocol.restrict_revisions(self._request, choice, protocol.STREAMABLE_HTTP)
        lease = await self._agent.lease(self._provider, plain(request)).__aenter__()
        earlier, self._lease = self._lease, lease
        await self._give_back(earlier)
        grant = await lease.current()
        self._agreed = _agreement(grant)
        self._revision: str = protocol.agreed_revision(self._agreed) or ""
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

    async def _destination(self, method: str) -> tuple[HttpClient, Mapping[str, str]]:
        grant = await self._grant()
        agreed = _agreement(grant)
        if self._is_initialized and agreed.tool_digests != self._agreed.tool_digests:
            self._client.tell(TOOLS_CHANGED)
        self._agreed = agreed
        url = agreed.endpoints[0]
        if url not in self._http_clients:
            self._http_clients[url] = HttpClient(url)
        return self._http_clients[url], grant.headers(method, url)

    async def _grant(self) -> Grant:
        """The client keeps its revision, so a renewal at another is of no use to it."""
        async with self._leasing:
            with contextlib.suppress(Rejected):
                grant = await self._current()
                if protocol.agreed_revision(_agreement(grant)) == self._revision:
                    return grant
            # A rejection may no longer hold. An ordered revocation is `Denied`, and is final.
            await self._take_lease([self._revision])
            return await self._current()

    async def _current(self) -> Grant:
        if self._lease is None:
            raise Unavailable("there is no lease yet")
        return await self._lease.current()


def _agreement(grant: Grant) -> Agreement:
    agreed = grant.decision.agreed
    if agreed and agreed.endpoints and protocol.agreed_revision(agreed):
        return agreed
    problem = f"{grant.provider} offers no MCP endpoint; it can serve one with `capneg mcp serve`"
    raise Denied(problem, code="no_endpoint")
