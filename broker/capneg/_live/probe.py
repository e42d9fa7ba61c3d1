"""Find out which revisions an MCP server really speaks, and what it offers under them.

One handshake reveals one revision, so each gets a fresh connection. The first offers a revision
that does not exist: an honest server counters with a real one, which saves a connection, and a
server that accepts it would accept anything.

A program is slow to start. If it behaves alike under that revision and under the oldest, those in
between are offered to the process that is running. Only an echo counts there, and only if the
made-up revision still gets none. Any other answer proves nothing, and leads to a fresh start.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any, Final

from capneg._live.rpc import Client, Failed, Message, Refused, Silent, Transport
from capneg._live.stdio import StdioTransport
from capneg._readers.files import check_size
from capneg._readers.foreign import Origin, quoted
from capneg._readers.formats import is_revision
from capneg._readers.mcp.server import (
    HANDSHAKE_REVISIONS,
    META,
    OLDEST_REVISION,
    STATELESS_REVISION,
    Server,
    features_of,
)
from capneg._readers.mcp.tools import MAX_TOOLS

MADE_UP_REVISION: Final = "2099-01-01"
MAX_PAGES: Final = 10_000
TIMEOUTS_FOR_A_LISTING: Final = 10

_LEAST_PATIENCE: Final = 2.0
_PATIENCE_WITH_THE_RUNNING: Final = 1.0
_NOT_ABOUT_THE_REVISION: Final = (401, 403, 429, 502, 503, 504)


def probe_server(connect: Callable[[], Transport], origin: Origin, timeout: float) -> Server:
    return Probe(connect, origin, timeout).run()


class Probe:
    """Used once. `capabilities` are those that it claims as a client."""

    def __init__(
        self,
        connect: Callable[[], Transport],
        origin: Origin,
        timeout: float,
        capabilities: Message | None = None,
    ) -> None:
        self._connect = connect
        self._capabilities = capabilities or {}
        self._origin = origin
        self._timeout = timeout
        self._patience = timeout
        """The wait for a greeting. It shrinks once we know how fast this server starts."""
        self._server = Server(origin)
        self._identity = {"name": "capneg", "version": version("capneg")}
        self._failures: list[Failed] = []
        self._echoes = False
        self._is_program = False
        self._lists_each = False

    def run(self, *, listing_each: bool = False, briefly: bool = False) -> Server:
        """`listing_each` lists the tools under every revision. `briefly` stops at the first."""
        self._lists_each = listing_each
        found = self._server.features
        self._shake_hands(MADE_UP_REVISION)
        offers = [OLDEST_REVISION] if self._echoes else list(HANDSHAKE_REVISIONS)
        if self._is_program and found:
            offers.insert(0, offers.pop())
        for revision in offers:
            if not (revision in found or self._is_mute() or (briefly and found)):
                self._shake_hands(revision)
        failures = self._failures[-1:]
        try:
            if not (briefly and found):
                self._discover()
        except Failed as failure:
            failures.append(failure)
            if isinstance(failure, Silent) and self._server.features:
                self._origin.warn(f"gave no answer under {STATELESS_REVISION}, which is left out")
        if not self._server.features:
            raise self._failures[0] if self._is_mute() else failures[0]
        if self._echoes:
            self._origin.warn(
                f"accepted the made-up revision {MADE_UP_REVISION}, so its handshake proves "
                f"nothing; assuming the oldest, {OLDEST_REVISION}"
            )
        return self._server

    def glance(self, revision: str, patience: float | None = None) -> Server:
        """What one connection shows when that revision is offered. It may show another."""
        self._patience = min(self._timeout, patience or self._timeout)
        if revision == STATELESS_REVISION:
            self._discover()
        else:
            self._shake_hands(revision)
        if not self._server.features:
            raise self._failures[0]
        return self._server

    def _is_mute(self) -> bool:
        """Whether it has let a real revision time out as well, and answered nothing."""
        silences = [failure for failure in self._failures if isinstance(failure, Silent)]
        return len(silences) > 1 and not self._server.features

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Client]:
        with contextlib.closing(self._connect()) as transport:
            self._is_program = isinstance(transport, StdioTransport)
            yield Client(transport, self._origin)

    def _shake_hands(self, offer: str) -> None:
        with self._connection() as client:
            result = self._initialize(client, offer)
            if result is None:
                return
            revision = result["protocolVersion"]
            if revision == MADE_UP_REVISION:
                self._echoes = True
                return
            if (is_newest := self._is_newest(revision)) or self._lists_each:
                client.transport.revision = revision
                client.notify("notifications/initialized", self._timeout)
                self._server.listings[revision] = tools = self._tools(client, result, {})
                if is_newest:
                    self._server.tools = tools
            self._server.greeted(result, [revision])
            if self._is_program and offer == revision == OLDEST_REVISION:
                self._confirm_those_between(client, result)

    def _confirm_those_between(self, client: Client, oldest: Message) -> None:
        features, listings = self._server.features, self._server.listings
        newest = max(features)
        between = [each for each in HANDSHAKE_REVISIONS if OLDEST_REVISION < each < newest]
        if not between or features[newest] != features[OLDEST_REVISION]:
            return
        if self._lists_each and listings[newest] != listings[OLDEST_REVISION]:
            return
        patience = min(self._timeout, _PATIENCE_WITH_THE_RUNNING)
        try:
            answers = {each: self._offer(client, each, patience) for each in between}
            with contextlib.suppress(Refused):
                counter = self._offer(client, MADE_UP_REVISION, patience).get("protocolVersion")
                if counter == MADE_UP_REVISION:
                    return
        except Failed:
            return
        for revision, answer in answers.items():
            if answer == oldest | {"protocolVersion": revision}:
                self._server.greeted(answer, [revision])
                if self._lists_each:
                    listings[revision] = listings[newest]

    def _offer(self, client: Client, revision: str, patience: float) -> Message:
        params = {
            "protocolVersion": revision,
            "capabilities": self._capabilities,
            "clientInfo": self._identity,
        }
        return client.request("initialize", params, patience)

    def _initialize(self, client: Client, offer: str) -> Message | None:
        started = time.monotonic()
        try:
            result = self._offer(client, offer, self._patience)
        except Failed as failure:
            if isinstance(failure, Refused) and failure.status in _NOT_ABOUT_THE_REVISION:
                raise
            if self._server.features and not isinstance(failure, Refused):
                self._origin.warn(f"gave no answer when offered {offer}, which is left out")
            if isinstance(failure, Silent) and not self._server.features:
                # It is most likely hung. What is left to try must not multiply the wait.
                self._patience = min(self._patience, max(_LEAST_PATIENCE, self._timeout / 4))
            self._failures.append(failure)
            return None
        self._patience = min(self._timeout, _LEAST_PATIENCE + 3 * (time.monotonic() - started))
        if is_revision(result.get("protocolVersion")):
            return result
        stated = quoted(result.get("protocolVersion"))
        problem = f"answered initialize with the version {stated}, which is no revision of MCP"
        self._failures.append(Refused(f"{self._origin.source}: {problem}"))
        return None

    def _discover(self) -> None:
        meta = {
            f"{META}protocolVersion": STATELESS_REVISION,
            f"{META}clientCapabilities": self._capabilities,
            f"{META}clientInfo": self._identity,
        }
        with self._connection() as client:
            client.transport.revision = STATELESS_REVISION
            result = client.request("server/discover", {"_meta": meta}, self._patience)
            listed = result.get("supportedVersions")
            if not isinstance(listed, list) or STATELESS_REVISION not in listed:
                raise Refused(f"{self._origin.source}: server/discover lists no known revision")
            try:
                self._server.tools = self._tools(client, result, {"_meta": meta})
            except Failed:
                self._origin.warn(f"lists no tools under {STATELESS_REVISION}, which is left out")
                raise
            self._server.listings[STATELESS_REVISION] = self._server.tools
            # For the older ones, only the handshake is proof.
            stateless = [r for r in listed if is_revision(r) and r >= STATELESS_REVISION]
            self._server.greeted(result, stateless)

    def _is_newest(self, revision: str) -> bool:
        return all(revision > known for known in self._server.features)

    def _tools(self, client: Client, greeting: Message, params: Message) -> list[Any]:
        features = set(features_of(greeting))
        if "tools" in features:
            return self._every_page(client, params)
        if not features:
            # Some servers declare nothing at all, and have tools all the same.
            with contextlib.suppress(Failed):
                return self._every_page(client, params)
        return []

    def _every_page(self, client: Client, params: Message) -> list[Any]:
        tools: list[Any] = []
        cursors: set[object] = set()
        allowed = TIMEOUTS_FOR_A_LISTING * self._timeout
        deadline = time.monotonic() + allowed
        while len(cursors) < MAX_PAGES:
            page = client.request("tools/list", params, self._timeout)
            check_size(client.transport.received, f"{self._origin.source}: its list of tools")
            cursor = page.get("nextCursor")
            if not (isinstance(page.get("tools"), list) and isinstance(cursor, str | int | None)):
                raise self._origin.error("answered tools/list with no list, or with a bad cursor")
            tools = self._origin.entries(tools + page["tools"], "tools", MAX_TOOLS)
            if cursor is None:
                return tools
            if cursor in cursors:
                raise self._origin.error(f"its pages loop: the cursor {quoted(cursor)} came twice")
            if time.monotonic() > deadline:
                problem = (
                    f"lists its tools for over {allowed:g} s ({TIMEOUTS_FOR_A_LISTING} timeouts)"
                )
                raise Silent(f"{self._origin.source}: {problem}")
            cursors.add(cursor)
            params = params | {"cursor": cursor}
        raise self._origin.error(f"has more than {MAX_PAGES:,} pages of tools")
