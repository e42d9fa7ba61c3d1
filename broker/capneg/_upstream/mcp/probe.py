"""Find out which revisions an MCP server really speaks, and what it offers under them.

One handshake reveals one revision, so each gets a fresh connection. The first offers a revision
that does not exist. An honest server counters with a real one, which saves a connection, and a
server that accepts it would accept anything. One that lists what it supports is offered only that.

Starting a program is slow. So the process that refuses `server/discover` is also offered the oldest
revision. If it answers alike under that and its newest, it is offered those in between as well.
Such a repeated handshake counts only if it echoes the offer and still rejects the made-up revision;
otherwise the program is started again for that revision.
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
_RELEASE_SECONDS: Final = 1.0
_UNAUTHORIZED: Final = (401, 403)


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
        self._slowest = 0.0
        self._server = ServerDescription(origin)
        self._identity = {"name": "capneg", "version": version("capneg")}
        self._cause = ExchangeFailed("the server speaks no known revision")
        """What to raise if nothing is found."""
        self._timeouts = 0
        self._supported: list[str] = []
        """The revisions that the server has named in a refusal."""
        self._offered: set[str] = set()
        self._may_try_again = True
        self._accepts_anything = False
        self._lists_each = False
        self._linger = 0.0

    async def run(self, *, listing_each: bool = False, briefly: bool = False) -> ServerDescription:
        """`listing_each` lists the tools under every revision. `briefly` stops at the first."""
        self._lists_each = listing_each
        found = self._server.features
        await self._shake_hands(MADE_UP_REVISION)
        discovers_early = self._is_program and bool(found) and not briefly
        if discovers_early:
            await self._discover(then_shakes_hands=OLDEST_REVISION not in found)
        while (offer := self._next_offer()) and not (briefly and found):
            await self._shake_hands(offer)
        if not (discovers_early or (briefly and found)):
            await self._discover()
        if not found:
            raise self._cause
        if self._accepts_anything:
            self._origin.warn(
                f"accepted the made-up revision {MADE_UP_REVISION}, so its handshake proves "
                f"nothing; assuming the oldest, {OLDEST_REVISION}"
            )
        return self._server

    async def try_revision(
        self, revision: str, patience: float | None = None, *, linger: float = 0
    ) -> ServerDescription:
        """What one connection shows when that revision is offered. It may show another.

        If the server's tools may change, `listings` has them as they are `linger` seconds later.
        """
        self._linger = linger
        self._patience = min(self._timeout, patience or self._timeout)
        if revision == STATELESS_REVISION:
            await self._discover()
        else:
            await self._shake_hands(revision)
        if not self._server.features:
            raise self._cause
        return self._server

    def _next_offer(self) -> str | None:
        found = self._server.features
        offers = [OLDEST_REVISION] if self._accepts_anything else HANDSHAKE_REVISIONS
        left = [each for each in offers if not (each in found or each in self._offered)]
        if self._is_program and found and OLDEST_REVISION in left:
            left.insert(0, left.pop())
        if named := [each for each in left if each in self._supported]:
            return named[0]
        is_told_all = self._supported and (found or STATELESS_REVISION in self._supported)
        return left[0] if left and not (is_told_all or self._is_hung()) else None

    def _is_hung(self) -> bool:
        """Whether it has let a real revision time out as well, and answered nothing."""
        return self._timeouts > 1 and not self._server.features

    async def _shake_hands(self, offer: str) -> None:
        self._offered.add(offer)
        failure = await self._try_handshake(offer)
        if failure and self._server.features and self._may_try_again and _may_pass(failure):
            # A server that allows one client at a time may not have let go of the last.
            await asyncio.sleep(_RELEASE_SECONDS)
            failure = await self._try_handshake(offer)
            self._may_try_again = failure is None
        if failure is None:
            return
        if self._server.features and not isinstance(failure, ErrorAnswer):
            self._origin.warn(f"gave no answer when offered {offer}, which is left out")
        if isinstance(failure, NoReply) and not self._server.features:
            # It is most likely hung. What is left to try must not multiply the wait.
            self._patience = min(self._patience, max(_LEAST_PATIENCE, self._timeout / 4))
            self._timeouts += 1
        if not self._is_hung():
            self._cause = failure

    async def _try_handshake(self, offer: str) -> ExchangeFailed | None:
        """Returns a failure that another revision might not meet, and raises any other."""
        started = time.monotonic()
        result: Message = {}
        async with contextlib.aclosing(self._connect(offer)) as client:
            try:
                result = await self._initialize(client, offer, self._patience)
                self._note_speed(started)
                await self._take_in(client, offer, result)
            except ExchangeFailed as failure:
                if isinstance(failure, ErrorAnswer):
                    if failure.is_overload or failure.status in _UNAUTHORIZED:
                        raise
                    self._note_speed(started)
                    self._supported += _supported_in(failure)
                is_greeted = is_revision(result.get("protocolVersion"))
                if is_greeted and not self._server.features:
                    raise
                return failure
        return None

    def _note_speed(self, started: float) -> None:
        self._slowest = max(self._slowest, time.monotonic() - started)
        self._patience = min(self._timeout, patience_after(self._slowest))

    async def _take_in(self, client: McpClient, offer: str, greeting: Message) -> None:
        revision = greeting.get("protocolVersion")
        if not (isinstance(revision, str) and is_revision(revision)):
            problem = f"the version {quoted(revision)}, which is no revision of MCP"
            raise ErrorAnswer(f"answered initialize with {problem}")
        if revision == MADE_UP_REVISION:
            self._accepts_anything = True
            return
        is_newest = all(revision > known for known in self._server.features)
        if is_newest or (self._lists_each and revision not in self._server.listings):
            # If the server minds, the listing fails, and says more about why.
            with contextlib.suppress(ExchangeFailed, TimeoutError):
                await asyncio.wait_for(client.send(INITIALIZED), self._timeout)
            self._server.listings[revision] = tools = await self._tools(client, greeting, {})
            if is_newest:
                self._server.tools = tools
            if self._linger and "tools.listChanged" in features_of(greeting):
                await asyncio.sleep(self._linger)
                with contextlib.suppress(ExchangeFailed):
                    self._server.listings[revision] = await self._tools(client, greeting, {})
        self._server.greeted(greeting, [revision])
        if self._is_program and offer == revision == OLDEST_REVISION:
            await self._confirm_those_between(client, greeting)

    async def _confirm_those_between(self, client: McpClient, oldest: Message) -> None:
        features, listings = self._server.features, self._server.listings
        newest = max(each for each in features if each < STATELESS_REVISION)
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

    async def _discover(self, *, then_shakes_hands: bool = False) -> None:
        """The stateless revision has no handshake. A server that refuses it is ready for one."""
        async with contextlib.aclosing(self._connect(STATELESS_REVISION)) as client:
            try:
                await self._ask_stateless(client)
            except ExchangeFailed as failure:
                if isinstance(failure, ErrorAnswer) and failure.is_rate_limit:
                    raise
                if isinstance(failure, NoReply) and self._server.features:
                    problem = f"gave no answer under {STATELESS_REVISION}, which is left out"
                    self._origin.warn(problem)
                is_main_cause = not self._offered or STATELESS_REVISION in self._supported
                self._cause = failure if is_main_cause else self._cause
                if then_shakes_hands and isinstance(failure, ErrorAnswer):
                    await self._offer_oldest_after_refusal(client)

    async def _offer_oldest_after_refusal(self, client: McpClient) -> None:
        """A failure proves nothing here: the unknown request may have upset the server."""
        with contextlib.suppress(ExchangeFailed):
            greeting = await self._initialize(client, OLDEST_REVISION, _REPEATED_HANDSHAKE_SECONDS)
            await self._take_in(client, OLDEST_REVISION, greeting)
            self._offered.add(OLDEST_REVISION)

    async def _ask_stateless(self, client: McpClient) -> None:
        meta = {
            VERSION_KEY: STATELESS_REVISION,
            CAPABILITIES_KEY: self._capabilities,
            f"{META}clientInfo": self._identity,
        }
        result = await client.request("server/discover", {"_meta": meta}, self._patience)
        listed = result.get("supportedVersions")
        if not isinstance(listed, list) or STATELESS_REVISION not in listed:
            raise ErrorAnswer("server/discover lists no known revision")
        try:
            self._server.tools = await self._tools(client, result, {"_meta": meta})
        except ExchangeFailed:
            self._origin.warn(f"lists no tools under {STATELESS_REVISION}, which is left out")
            raise
        self._server.listings[STATELESS_REVISION] = self._server.tools
        # For the older revisions that it lists, only a handshake is proof.
        stateless = [r for r in listed if is_revision(r) and r >= STATELESS_REVISION]
        self._server.greeted(result, stateless)

    async def _tools(self, client: McpClient, greeting: Message, params: Message) -> list[Any]:
        features = set(features_of(greeting))
        if "tools" in features:
            return await client.list_all("tools", params, MAX_TOOLS)
        if not features:
            # Some servers declare nothing at all, and have tools all the same.
            with contextlib.suppress(ExchangeFailed, TimeoutError):
                async with asyncio.timeout(self._patience):
                    return await client.list_all("tools", params, MAX_TOOLS)
        return []


def _supported_in(refusal: ErrorAnswer) -> list[str]:
    data = refusal.rpc_error.get("data")
    listed = (
        data.get("supported", data.get("supportedVersions")) if isinstance(data, dict) else None
    )
    return list(filter(is_revision, listed)) if isinstance(listed, list) else []


def _may_pass(failure: ExchangeFailed) -> bool:
    """Whether the same offer might work a moment later."""
    if isinstance(failure, ErrorAnswer):
        return not (_supported_in(failure) or "version" in failure.detail.lower())
    return True


def _as_capabilities(features: Iterable[str]) -> Message:
    """What a client with those features would declare."""
    capabilities: Message = {}
    for name, _, flag in (feature.partition(".") for feature in sorted(features)):
        if not flag:
            capabilities[name] = {"form": {}} if name == "elicitation" else {}
        elif name in capabilities:
            capabilities[name][flag] = {}
    return capabilities
