"""Find out which revisions an MCP server really speaks, and what it offers under them.

One handshake reveals one revision, so each gets a fresh connection. The first offers a revision
that does not exist. An honest server counters with a real one, which saves a connection, and a
server that accepts it would accept anything.

Starting a program is slow. So if it answers alike under its newest and its oldest revision, those
in between are offered to the process that is already running. Such a repeated handshake counts
only if it echoes the offer and still rejects the made-up revision; otherwise the program is
started again for that revision.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any, Final

from capneg._readers import (
    HANDSHAKE_REVISIONS,
    MAX_TOOLS,
    META,
    OLDEST_REVISION,
    STATELESS_REVISION,
    Origin,
    ServerDescription,
    features_of,
    is_revision,
    quoted,
)
from capneg._upstream.errors import ErrorAnswer, ExchangeFailed, NoReply
from capneg._upstream.jsonrpc import Message
from capneg._upstream.mcp.client import INITIALIZED, McpClient
from capneg._upstream.mcp.messages import CAPABILITIES_KEY, VERSION_KEY

MADE_UP_REVISION: Final = "2099-01-01"

_LEAST_PATIENCE: Final = 2.0
_REPEATED_HANDSHAKE_SECONDS: Final = 1.0
_NOT_ABOUT_THE_REVISION: Final = (401, 403, 429, 502, 503, 504)


def patience_after(seconds: float) -> float:
    """How long to wait for a handshake with a server whose last one took that long."""
    return _LEAST_PATIENCE + 3 * seconds


class Probe:
    """Used once. `connect` gives a new client for a revision, which claims `client_features`."""

    def __init__(
        self,
        connect: Callable[[str], McpClient],
        origin: Origin,
        timeout: float,
        client_features: Iterable[str],
        *,
        is_program: bool,
    ) -> None:
        self._connect = connect
        self._origin = origin
        self._timeout = timeout
        self._capabilities = _as_capabilities(client_features)
        self._is_program = is_program
        self._patience = timeout
        """The wait for a handshake. It shrinks once we know how fast this server starts."""
        self._server = ServerDescription(origin)
        self._identity = {"name": "capneg", "version": version("capneg")}
        self._failures: list[ExchangeFailed] = []
        self._accepts_anything = False
        self._lists_each = False

    async def run(self, *, listing_each: bool = False, briefly: bool = False) -> ServerDescription:
        """`listing_each` lists the tools under every revision. `briefly` stops at the first."""
        self._lists_each = listing_each
        found = self._server.features
        await self._shake_hands(MADE_UP_REVISION)
        offers = [OLDEST_REVISION] if self._accepts_anything else list(HANDSHAKE_REVISIONS)
        if self._is_program and found:
            offers.insert(0, offers.pop())
        for revision in offers:
            if not (revision in found or self._is_hung() or (briefly and found)):
                await self._shake_hands(revision)
        failures = self._failures[-1:]
        try:
            if not (briefly and found):
                await self._discover()
        except ExchangeFailed as failure:
            failures.append(failure)
            if isinstance(failure, NoReply) and found:
                self._origin.warn(f"gave no answer under {STATELESS_REVISION}, which is left out")
        if not found:
            raise self._failures[0] if self._is_hung() else failures[0]
        if self._accepts_anything:
            self._origin.warn(
                f"accepted the made-up revision {MADE_UP_REVISION}, so its handshake proves "
                f"nothing; assuming the oldest, {OLDEST_REVISION}"
            )
        return self._server

    async def try_revision(self, revision: str, patience: float | None = None) -> ServerDescription:
        """What one connection shows when that revision is offered. It may show another."""
        self._patience = min(self._timeout, patience or self._timeout)
        if revision == STATELESS_REVISION:
            await self._discover()
        else:
            await self._shake_hands(revision)
        if not self._server.features:
            raise self._failures[0]
        return self._server

    def _is_hung(self) -> bool:
        """Whether it has let a real revision time out as well, and answered nothing."""
        timeouts = [failure for failure in self._failures if isinstance(failure, NoReply)]
        return len(timeouts) > 1 and not self._server.features

    async def _shake_hands(self, offer: str) -> None:
        async with contextlib.aclosing(self._connect(offer)) as client:
            result = await self._first_handshake(client, offer)
            if result is None:
                return
            revision = result["protocolVersion"]
            if revision == MADE_UP_REVISION:
                self._accepts_anything = True
                return
            is_newest = all(revision > known for known in self._server.features)
            if is_newest or self._lists_each:
                # If the server minds, the listing fails, and says more about why.
                with contextlib.suppress(ExchangeFailed, TimeoutError):
                    await asyncio.wait_for(client.send(INITIALIZED), self._timeout)
                self._server.listings[revision] = tools = await _tools(client, result, {})
                if is_newest:
                    self._server.tools = tools
            self._server.greeted(result, [revision])
            if self._is_program and offer == revision == OLDEST_REVISION:
                await self._confirm_those_between(client, result)

    async def _confirm_those_between(self, client: McpClient, oldest: Message) -> None:
        features, listings = self._server.features, self._server.listings
        newest = max(features)
        between = [each for each in HANDSHAKE_REVISIONS if OLDEST_REVISION < each < newest]
        if not between or features[newest] != features[OLDEST_REVISION]:
            return
        if self._lists_each and listings[newest] != listings[OLDEST_REVISION]:
            return
        patience = min(self._timeout, _REPEATED_HANDSHAKE_SECONDS)
        try:
            answers = {each: await self._initialize(client, each, patience) for each in between}
            with contextlib.suppress(ErrorAnswer):
                counter = await self._initialize(client, MADE_UP_REVISION, patience)
                if counter.get("protocolVersion") == MADE_UP_REVISION:
                    return
        except ExchangeFailed:
            return
        for revision, answer in answers.items():
            if answer == oldest | {"protocolVersion": revision}:
                self._server.greeted(answer, [revision])
                if self._lists_each:
                    listings[revision] = listings[newest]

    async def _initialize(self, client: McpClient, revision: str, patience: float) -> Message:
        params = {
            "protocolVersion": revision,
            "capabilities": self._capabilities,
            "clientInfo": self._identity,
        }
        return await client.request("initialize", params, patience)

    async def _first_handshake(self, client: McpClient, offer: str) -> Message | None:
        """None if it fails in a way that another revision might not."""
        started = time.monotonic()
        try:
            result = await self._initialize(client, offer, self._patience)
        except ExchangeFailed as failure:
            if isinstance(failure, ErrorAnswer) and failure.status in _NOT_ABOUT_THE_REVISION:
                raise
            if self._server.features and not isinstance(failure, ErrorAnswer):
                self._origin.warn(f"gave no answer when offered {offer}, which is left out")
            if isinstance(failure, NoReply) and not self._server.features:
                # It is most likely hung. What is left to try must not multiply the wait.
                self._patience = min(self._patience, max(_LEAST_PATIENCE, self._timeout / 4))
            self._failures.append(failure)
            return None
        self._patience = min(self._timeout, patience_after(time.monotonic() - started))
        if is_revision(result.get("protocolVersion")):
            return result
        stated = quoted(result.get("protocolVersion"))
        problem = f"answered initialize with the version {stated}, which is no revision of MCP"
        self._failures.append(ErrorAnswer(problem))
        return None

    async def _discover(self) -> None:
        """The stateless revision has no handshake."""
        meta = {
            VERSION_KEY: STATELESS_REVISION,
            CAPABILITIES_KEY: self._capabilities,
            f"{META}clientInfo": self._identity,
        }
        async with contextlib.aclosing(self._connect(STATELESS_REVISION)) as client:
            result = await client.request("server/discover", {"_meta": meta}, self._patience)
            listed = result.get("supportedVersions")
            if not isinstance(listed, list) or STATELESS_REVISION not in listed:
                raise ErrorAnswer("server/discover lists no known revision")
            try:
                self._server.tools = await _tools(client, result, {"_meta": meta})
            except ExchangeFailed:
                self._origin.warn(f"lists no tools under {STATELESS_REVISION}, which is left out")
                raise
            self._server.listings[STATELESS_REVISION] = self._server.tools
            # For the older revisions that it lists, only a handshake is proof.
            stateless = [r for r in listed if is_revision(r) and r >= STATELESS_REVISION]
            self._server.greeted(result, stateless)


async def _tools(client: McpClient, greeting: Message, params: Message) -> list[Any]:
    features = set(features_of(greeting))
    if "tools" in features:
        return await client.list_all("tools", params, MAX_TOOLS)
    if not features:
        # Some servers declare nothing at all, and have tools all the same.
        with contextlib.suppress(ExchangeFailed):
            return await client.list_all("tools", params, MAX_TOOLS)
    return []


def _as_capabilities(features: Iterable[str]) -> Message:
    """What a client with those features would declare."""
    capabilities: Message = {}
    for name, _, flag in (feature.partition(".") for feature in sorted(features)):
        if not flag:
            capabilities[name] = {"form": {}} if name == "elicitation" else {}
        elif name in capabilities:
            capabilities[name][flag] = {}
    return capabilities
